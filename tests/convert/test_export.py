import json
import os
import re
from pathlib import Path

import pytest
import torch
from chat_models import tokenizer_json
from helpers import TINY, WORDS, fork, llama_server, needs_llama_cpp, ok, refused, scripts_of
from safetensors.torch import load_file
from torch.testing import assert_close

import steadygpt
from model import GPT
from steadygpt.convert.hf_folder import rounded
from steadygpt.convert.load import load_saved
from steadygpt.data.vocabularies import words_file
from steadygpt.errors import BadInput

PROMPT = "the king and café 42"
CASES = [
    "--tokenizer=char",
    "--tokenizer=bpe:290 --n_head=4 --n_kv_head=2 --documents=line",
    "--tokenizer=byte --documents=line --qk_norm=false --tie_embeddings=true --n_kv_head=1",
    "--tokenizer=char --arch=gpt2 --bias=false --documents=line",
    pytest.param("--tokenizer=gpt2 --arch=gpt2 --learning_rate=0.06", marks=pytest.mark.hub),
]


def train_and_sample(text, flags):
    ok("train", *TINY, text, "--epochs=2", "--max_iters=auto", "--eval_interval=99", "--block_size=64", *flags.split())
    return ok("sample", f"--start={PROMPT}", "--temperature=0", "--num_samples=1", "--max_new_tokens=30", "--json").json


@pytest.mark.parametrize("flags", CASES)
def test_transformers_loads_an_export_and_it_comes_back(text, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    train_and_sample(text, flags)
    ok("export", "--format=hf", "--to=hf")
    source, tokenizer = load_saved("out/my"), AutoTokenizer.from_pretrained("hf")
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    assert ids[0].tolist() == source.tokenizer.encode_prompt(PROMPT)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == PROMPT
    expected, back = source.build(GPT).eval()(ids), load_saved("hf")
    logits, pad_rows = AutoModelForCausalLM.from_pretrained("hf")(ids).logits, int(source.tokenizer.eot is None)
    assert_close(logits[..., : logits.size(-1) - pad_rows], expected, atol=1e-4, rtol=0)
    assert_close(back.build(GPT).eval()(ids), expected, atol=1e-4, rtol=0)
    assert back.tokenizer.encode_prompt(PROMPT) == ids[0].tolist()
    prompts, write = [PROMPT, "a boat"], pipeline("text-generation", "hf", device="cpu")
    found = write(prompts, batch_size=2, do_sample=False, max_new_tokens=20, return_full_text=False)
    expected = steadygpt.load("out/my").generate(prompts, temperature=0, max_new_tokens=20)
    assert [texts[0]["generated_text"] for texts in found] == expected


def llama_cpp_completion(model, prompt, length):
    with llama_server(model) as ask:
        return ask("/completion", prompt=prompt, n_predict=length, temperature=0)["content"]


@needs_llama_cpp
@pytest.mark.parametrize("flags", CASES)
def test_llama_cpp_gives_the_same_greedy_text(text, flags):
    expected = train_and_sample(text, flags)["completion"]
    ok("export", "--format=gguf", "--to=my.gguf")
    assert expected.strip() and llama_cpp_completion("my.gguf", PROMPT, 30) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_the_rounded_weights(trained, dtype):
    from transformers import AutoModelForCausalLM

    for name in ("float32", dtype):
        ok("export", f"--out_dir={trained}", f"--to={name}", f"--dtype={name}")
    whole, half = (load_file(f"{name}/model.safetensors") for name in ("float32", dtype))
    assert_close(half, {name: weight.to(getattr(torch, dtype)) for name, weight in whole.items()}, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(dtype).dtype == getattr(torch, dtype)
    ok("sample", f"--init_from={dtype}", "--max_new_tokens=5")


@needs_llama_cpp
@pytest.mark.parametrize("flags", ["--mlp_width=40", "--arch=gpt2 --learning_rate=0.03"])
def test_llama_cpp_runs_every_dtype(text, flags):
    import gguf

    expected = train_and_sample(text, flags)["completion"]
    for dtype, kind in {"float16": "F16", "bfloat16": "BF16", "Q8_0": "Q8_0"}.items():
        ok("export", f"--to={kind}.gguf", f"--dtype={dtype}")
        types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(f"{kind}.gguf").tensors}
        assert (types["blk.0.ffn_up.weight"], types["output_norm.weight"]) == (kind, "F32")
        assert llama_cpp_completion(f"{kind}.gguf", PROMPT, 5) == expected[:5]


def test_a_dtype_that_cant_hold_the_model_is_refused(trained):
    assert "--format=gguf" in refused("export", f"--out_dir={trained}", "--to=hf", "--dtype=q8_0")
    with pytest.raises(BadInput, match="too large for float16"):
        rounded(torch.tensor([1e5]), "float16")


def test_the_chat_template_travels():
    from transformers import AutoTokenizer

    Path("qa.json").write_text(json.dumps([{"prompt": f"say {i}", "response": str(i)} for i in range(99)]))
    ok("train", *TINY, "--dataset=qa.json", "--tokenizer=byte", "--max_iters=1", "--block_size=64")
    ok("export", "--to=hf")
    chat = [{"role": "user", "content": "say é"}]
    ids = AutoTokenizer.from_pretrained("hf").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == load_saved("out/qa").tokenizer.encode_prompt("say é")


def test_an_export_replaces_only_an_export_and_only_on_request(trained):
    ok("export", f"--out_dir={trained}", "--to=hf")
    assert "--overwrite=true" in refused("export", f"--out_dir={trained}", "--to=hf")
    ok("export", f"--out_dir={trained}", "--to=hf", "--overwrite=true")
    assert "Choose another" in refused("export", f"--out_dir={trained}", "--to=.", "--overwrite=true")
    assert os.listdir() == ["hf"]


def test_an_edited_model_is_refused(trained):
    with scripts_of(fork(model=[("F.silu(gate)", "F.gelu(gate)")])):
        assert "no longer matches the stock class" in refused("export", f"--out_dir={trained}", "--to=hf")
    assert not Path("hf").exists()


def test_heads_that_dont_divide_the_width_load_in_transformers(text):
    from transformers import AutoModelForCausalLM

    flags = [*TINY, text, "--max_iters=4", "--qk_norm=false", "--n_head=3", "--head_dim=8", "--tokenizer=byte"]
    ok("train", *flags)
    ok("export", "--to=hf")
    ids = torch.tensor([list(PROMPT.encode())])
    assert_close(AutoModelForCausalLM.from_pretrained("hf")(ids).logits, steadygpt.load().model(ids))
    ok("train", *flags, "--bias=true", "--out_dir=out/biased")
    assert "--format=hf_code" in refused("export", "--to=biased")


@pytest.mark.parametrize("flag", ["--bias=true", "--tokenizer=metaspace.json", "--tokenizer=words.json"])
def test_a_refused_gguf_gives_advice_that_can_be_followed(text, flag):
    Path("metaspace.json").write_text(tokenizer_json("zephyr"), encoding="utf-8")
    Path("words.json").write_text(json.dumps(words_file(["<unk>", *WORDS])))
    ok("train", *TINY, text, "--max_iters=1", flag)
    advice = re.search(r"--format=\S+ --to=\w+", refused("export", "--to=my.gguf"))[0]
    ok("export", *advice.split())
    assert Path("FOLDER/config.json").exists() and not Path("my.gguf").exists()
