"""Each family of models comes in, trains and goes out, and its folder means what it means to transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from chat_models import FAMILIES, QWEN, chat, edit_json, family_folder
from helpers import CASES, TINY, documents_of, llama_server, needs_llama_cpp, ok, refused, stock_folder, write_records
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import steadygpt
from steadygpt.atomic import read_json
from steadygpt.convert.load import load_saved
from steadygpt.data.dataset import open_dataset
from steadygpt.data.hub import hub_folder
from steadygpt.data.model_tokenizer import GPT2_FILES
from steadygpt.keys import DataSettings

TEXT = "the queen went to sea in a boat,\nwith 12345 crêpes  and the king of café Ω"
SAMPLING = {"do_sample": True, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25}


def their_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def their_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_comes_in_trains_and_goes_out_as_transformers_has_it(family, text):
    theirs, came = family_folder(family), their_tokenizer("model")
    edit_json("model/generation_config.json", **SAMPLING)
    lm, ids = steadygpt.load("model"), torch.tensor([came(TEXT).input_ids])
    assert lm.tokenizer.encode_prompt(TEXT) == ids[0].tolist()
    assert_close(lm.model(ids), theirs(ids).logits[..., :-4], atol=1e-4, rtol=1e-4)

    flags = ["--init_from=model", text, "--documents=line", "--max_iters=2", "--learning_rate=1e-3", "--block_size=32"]
    with torch.enable_grad():
        ok("train", *flags, "--stop_at=1")
        ok("train", "--init_from=resume")
    ok("export", "--to=hf")
    tuned, exported, went = steadygpt.load("out/my"), their_model("hf"), their_tokenizer("hf")
    assert_close(exported(ids).logits, tuned.model(ids), atol=1e-4, rtol=1e-4)
    assert 0 < (tuned.model(ids) - lm.model(ids)).std() < 0.5 * lm.model(ids).std()
    assert went(TEXT).input_ids == tuned.tokenizer.encode_prompt(TEXT) == ids[0].tolist()
    assert (went.bos_token, exported.config.bos_token_id) == (came.bos_token, came.bos_token_id)
    assert {key: getattr(exported.generation_config, key) for key in SAMPLING} == SAMPLING


@needs_llama_cpp
@pytest.mark.parametrize("family", ["llama3", "qwen2", "mistral"])
def test_llama_cpp_has_a_familys_ids_and_probabilities(family):
    theirs, ids = family_folder(family), their_tokenizer("model")(TEXT).input_ids
    edit_json("model/generation_config.json", **SAMPLING)
    ok("export", "--init_from=model", "--to=my.gguf")
    with llama_server("my.gguf") as ask:
        assert ask("/tokenize", content=TEXT, add_special=True)["tokens"] == ids
        found = ask("/completion", prompt=ids, n_predict=1, n_probs=5, grammar="root ::= [a-z]")
    assert (found["generation_settings"]["top_k"], found["generation_settings"]["top_p"]) == (20, 0.75)
    best = theirs(torch.tensor([ids])).logits[0, -1, :-4].log_softmax(-1).topk(5)
    expected = dict(zip(best.indices.tolist(), best.values.tolist(), strict=True))
    top = found["completion_probabilities"][0]["top_logprobs"]
    assert {token["id"]: token["logprob"] for token in top} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("change", [{}, {"legacy": True}, {"legacy": None}, {"add_prefix_space": False}], ids=str)
def test_llamas_tokenizer_class_decides_where_spaces_go(change):
    family_folder("llama2")
    edit_json("model/tokenizer_config.json", **change)
    ours, theirs, messages = load_saved("model").tokenizer, their_tokenizer("model"), chat("the king", "a boat", "sea")
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    for text in ("the</s>king", " the </s> king"):
        assert ours.encode_prompt(text) == theirs(text).input_ids


@pytest.mark.parametrize("where", ["added_tokens_decoder", "added_tokens.json", "additional_special_tokens"])
def test_tokens_that_only_the_settings_list_keep_their_rows(where):
    theirs = family_folder("qwen2")
    first = theirs.config.vocab_size - 4
    if where == "added_tokens_decoder":
        listed = {token.pop("id"): token for token in read_json(Path("model/tokenizer.json"))["added_tokens"]}
        listed |= {first: {"content": "<a>", "special": True}, first + 1: {"content": "<b>"}}
        edit_json("model/tokenizer_config.json", added_tokens_decoder=listed)
    elif where == "added_tokens.json":
        edit_json("model/added_tokens.json", **{"<b>": first + 1, "<a>": first})
    else:
        edit_json("model/special_tokens_map.json", additional_special_tokens=["<a>", "<b>"])
    lm, ids = steadygpt.load("model"), their_tokenizer("model")("<a>the<b>").input_ids
    assert lm.tokenizer.encode_prompt("<a>the<b>") == ids and (ids[0], ids[-1]) == (first, first + 1)
    assert_close(lm.model(torch.tensor([ids])), theirs(torch.tensor([ids])).logits[..., :-2], atol=1e-4, rtol=1e-4)
    ok("export", "--init_from=model", "--to=hf")
    assert their_tokenizer("hf")("<a>the<b>").input_ids == ids


def test_a_named_token_with_no_row_is_left_out_with_a_warning():
    stock_folder("llama")
    edit_json("stock/tokenizer_config.json", pad_token="<pad>")  # which no text needs
    assert "no row for" not in ok("sample", "--init_from=stock", "--max_new_tokens=1").err
    edit_json("stock/tokenizer_config.json", sep_token="<sep>")
    assert "no row for <sep>," in ok("sample", "--init_from=stock", "--max_new_tokens=1").err


@pytest.mark.hub
def test_gpt2s_own_files_with_added_tokens():
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(CASES / "added_tokens", "model")
    for name in GPT2_FILES:
        shutil.copy(hub_folder("openai-community/gpt2", [name], "model", "") / name, "model")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("model")).save_pretrained("model")
    saved, text = load_saved("model"), "<|startoftext|><title>Hello"
    assert saved.tokenizer.encode_prompt(text) == their_tokenizer("model")(text).input_ids == [50258, 50259, 15496]
    assert saved.config["vocab_size"] == 50260


@pytest.mark.parametrize("family", ["llama2", "qwen2"])
def test_a_document_opens_as_the_models_tokenizer_opens_a_text(family):
    family_folder(family)
    theirs, texts = their_tokenizer("model"), ["the king", "a boat", "the sea"]
    settings = DataSettings(write_records("a.jsonl", [{"text": text} for text in texts]))
    data = open_dataset(settings, load_saved("model").tokenizer, whole=True)
    expected = [[*theirs(text).input_ids, theirs.eos_token_id] for text in texts]
    found = [(inputs[: len(targets)], targets) for inputs, targets in documents_of(data.val)]
    assert found == [(ids[:-1], ids[1:]) for ids in expected]
    # A new model with that tokenizer needs some token to start from.
    data = open_dataset(DataSettings("a.jsonl", tokenizer="model"), whole=True)
    assert data.tokenizer.opening == [theirs.bos_token_id or theirs.eos_token_id]


def test_tied_weights_may_be_stored_as_the_head():
    family_folder("llama3")
    weights, ids = load_file("model/model.safetensors"), torch.tensor([[1, 2, 3]])
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, "model/model.safetensors", metadata={"format": "pt"})
    model = steadygpt.load("model").model
    assert_close(model(ids), their_model("model")(ids).logits[..., :-4], atol=1e-4, rtol=1e-4)
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("name", ["../other.safetensors", "..\\other.safetensors", "{folder}/other.safetensors"])
def test_a_shard_lies_in_its_models_folder(name, tmp_path):
    stock_folder("llama")
    edit_json("stock/model.safetensors.index.json", weight_map={"lm_head.weight": name.format(folder=tmp_path)})
    load_saved("stock")  # as in transformers, the whole file comes first
    Path("stock/model.safetensors").rename("other.safetensors")
    assert "must be in the same folder" in refused("sample", "--init_from=stock")


def test_a_peft_adapter_is_named():
    said = refused("sample", f"--init_from={CASES / 'peft_adapter'}")
    assert "PEFT adapter" in said and "merge_and_unload" in said


def test_each_edit_to_an_export_counts_and_the_rest_stays_as_the_run_had_it():
    ok("train", *TINY, f"--dataset={CASES / 'caps.jsonl'}", "--max_iters=1", "--block_size=64")
    ok("export", "--to=hf")
    own = load_saved("out/caps").tokenizer
    edit_json("hf/generation_config.json", temperature=0.5)
    back = load_saved("hf").tokenizer
    assert (back.spec, back.template, back.generation["temperature"]) == (own.spec, own.template, 0.5)
    edit_json("hf/tokenizer_config.json", chat_template="{{ messages[0].content }}?")
    assert load_saved("hf").tokenizer.encode_prompt("Rome") == own.encode("Rome?").tolist()
    edit_json("hf/steadygpt_tokenizer.json", vocabulary=None)  # as earlier releases wrote it
    assert load_saved("hf").tokenizer.spec == own.spec
    ok("export", "--to=hf", "--overwrite=true")
    edit_json("hf/tokenizer.json", normalizer={"type": "Lowercase"})
    assert load_saved("hf").tokenizer.encode_prompt("Capital") == their_tokenizer("hf")("capital").input_ids


def add_chat_tokens(folder):
    """As people do in transformers. The new rows all lie at the mean of the old ones, like a base model's."""
    tokenizer, model = their_tokenizer(folder), their_model(folder)
    names = [f"<|reserved_{i}|>" for i in range(20)] + ["<|im_start|>", "<|im_end|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": names})
    tokenizer.chat_template = QWEN.replace("loop.last or ", "")
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.mark.slow
def test_an_edited_export_is_read_as_edited_and_lora_learns_its_new_tokens():
    small = ["--n_layer=1", "--n_embd=64", "--n_head=2", "--dtype=float32", "--eval_interval=999"]
    base = [f"--dataset={CASES / 'chat_base.txt'}", "--documents=paragraph", "--tokenizer=byte", "--max_iters=80"]
    ok("train", *small, *base, "--block_size=96", "--batch_size=8")
    ok("export", "--to=hf")
    add_chat_tokens("hf")
    before = load_saved("hf")
    assert (before.tokenizer.vocab_size, before.tokenizer.chat) == (279, their_tokenizer("hf").chat_template)

    flags = ["--init_from=hf", f"--dataset={CASES / 'short_chats.jsonl'}", "--lora_rank=8", "--learning_rate=5e-3"]
    assert "can't run without weights" not in ok("train", *flags, "--dry_run").err
    ok("train", *flags, *small[3:], "--max_iters=80", "--batch_size=8", "--out_dir=tuned", "--stop_at=40")
    assert "falls back" not in ok("train", "--init_from=resume", "--out_dir=tuned").err
    records = [json.loads(line) for line in (CASES / "short_chats.jsonl").read_text().splitlines()[:20]]
    lm = steadygpt.load("tuned")
    samples = lm.sample([record["messages"][:1] for record in records], temperature=0, max_new_tokens=40)
    assert [sample.completion_ids[-1] for sample in samples] == [278] * 20
    assert torch.equal(lm.model.head.weight[:256], before.weights["head.weight"][:256])
    assert sum(map(torch.numel, load_file("tuned/checkpoints/step_80/model.safetensors").values())) < 12_000

    Path("hf/README.md").write_text("mine")
    ok("export", "--out_dir=out/chat_base", "--to=hf", "--overwrite=true")
    assert their_tokenizer("hf").chat_template is None and Path("hf/README.md").exists()
    assert load_saved("hf").tokenizer.spec == {"kind": "byte"}
