"""Weights coming in, and fine-tuning."""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import PASSAGE, generated, ok, recorded, refused, rows, saved_steps, state, stock_folder
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from model import GPT
from steadygpt.convert.load import load_saved
from steadygpt.device import Device
from steadygpt.fast.inference import InferenceSettings


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
@torch.no_grad()
def test_hub_models_match_transformers(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = load_saved(name.removeprefix("openai-community/"))
    ours, theirs = source.build(GPT).eval(), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name)(PASSAGE, return_tensors="pt").input_ids
    assert source.tokenizer.encode_prompt(PASSAGE) == ids[0].tolist()
    expected = theirs(ids)
    assert_close(ours(ids), expected.logits, atol=1e-3, rtol=0)
    assert torch.equal(ours(ids.int()), ours(ids))
    greedy = theirs.generate(ids[:, :9], do_sample=False, max_new_tokens=50)[:, 9:].tolist()
    settings = {"temperature": 0, "num_samples": 1, "max_new_tokens": 50}
    assert generated(ours, ids[0, :9].tolist(), Device("cpu", "float32", "int32"), **settings) == greedy
    # A head that is simply rounded puts GPT-2 at a KL divergence of 0.015 or more.
    exact = expected.logits[0].log_softmax(-1)
    for settings in ({"dtype": "bfloat16"}, {"quantize": "int8"}):
        log_p = InferenceSettings("cpu", **settings).prepare(ours)[0](ids)[0].log_softmax(-1)
        assert not torch.allclose(log_p, exact, atol=1e-3)  # the layers didn't fall back
        divergence = (exact.exp() * (exact - log_p)).sum(-1)
        assert divergence.mean() < 0.003 if "gpt2" in name else divergence.median() < 0.01


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {}), ("llama", {"tie_word_embeddings": True, "rope_theta": 99.0}), ("qwen3", {"shard": "20KB"})],
)
def test_a_local_folder_of_each_kind(kind, options):
    theirs, ids = stock_folder(kind, **options), torch.randint(257, (2, 48))
    assert Path("stock/model.safetensors.index.json").exists() == (kind == "qwen3")
    assert_close(load_saved("stock").build(GPT)(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act=relu"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        ({"is_causal": False}, "is_causal=False"),
        ({"model_type": "mistral", "sliding_window": 47}, "sliding_window"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "sliding_window"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"layer_types": ["sliding_attention"]}, "sliding_window"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"intermediate_size": 99}, "don't fit"),
    ],
)
def test_what_the_model_cant_express_is_refused_by_name(change, said):
    stock_folder("llama")
    Path("stock/config.json").write_text(json.dumps(json.loads(Path("stock/config.json").read_text()) | change))
    assert said in refused("sample", "--init_from=stock")


def test_a_nanogpt_checkpoint():
    theirs, ids = stock_folder("gpt2", activation_function="gelu"), torch.randint(257, (2, 48))
    weights = {}
    for name, weight in theirs.state_dict().items():
        if name.endswith(".bias"):
            weight.zero_()
        else:
            weights[f"_orig_mod.{name}"] = weight.T if ".c_" in name else weight
    args = {"n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 48, "vocab_size": 257, "bias": False, "dropout": 0}
    Path("data/poems").mkdir(parents=True)
    Path("old").mkdir()
    torch.save({"model": weights, "model_args": args, "config": {"dataset": "poems"}}, "old/ckpt.pt")
    assert "meta.pkl" in refused("sample", "--init_from=old/ckpt.pt")
    Path("data/poems/meta.pkl").write_bytes(pickle.dumps({"itos": {i: chr(i) for i in range(257)}}))
    assert_close(load_saved("old/ckpt.pt").build(GPT)(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    assert ok("sample", "--init_from=old", "--start=abc", "--max_new_tokens=3").out.startswith("abc")
    Path("data/poems").rename("moved")
    (np.arange(2000, dtype="<u2") % 257).tofile("moved/train.bin")
    Path("data/poems").mkdir()
    Path("data/poems/meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a"}}))  # made anew, from other text
    assert "257 ids, and" in refused("sample", "--init_from=old")
    passed = ["--init_from=old/ckpt.pt", "--dataset=moved"]
    assert ok("eval", *passed).json["loss"] == pytest.approx(
        ok("train", *passed, "--block_size=48", "--eval_only", "--dtype=float32").json["val_loss"]
    )
    assert "--init_from=old/ckpt.pt" in refused("train", "--init_from=resume", "--out_dir=old").replace("\\", "/")
    Path("old/ckpt.pt").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    assert "plain tensors" in refused("sample", "--init_from=old") and not Path("ran").exists()


@pytest.mark.hub
def test_a_nanogpt_checkpoint_with_a_padded_vocabulary():
    from transformers import GPT2Config, GPT2LMHeadModel

    args = {"n_layer": 1, "n_head": 2, "n_embd": 16, "vocab_size": 50304}
    theirs, ids = GPT2LMHeadModel(GPT2Config(**args, activation_function="gelu")).eval(), torch.tensor([[5, 50256]])
    weights = {name: w.T if ".c_" in name and w.ndim == 2 else w for name, w in theirs.state_dict().items()}
    torch.save({"model": weights, "model_args": args | {"block_size": 1024, "bias": True}}, "ckpt.pt")
    assert_close(load_saved("ckpt.pt").build(GPT)(ids), theirs(ids).logits[..., :50257])


def test_fine_tuning_takes_gentle_defaults_the_models_tokenizer_and_a_shorter_block(text):
    stock_folder("gpt2")
    flags = ["--init_from=stock", "--block_size=16", "--batch_size=8", "--max_iters=20"]
    ok("train", text, *flags)
    losses = [row["val_loss"] for row in rows("out/my", "val_loss")]
    assert losses[-1] < losses[0] and max(row["lr"] for row in rows("out/my")) <= 5e-5
    assert load_saved("out/my").tokenizer.vocab_size == 257
    assert "already finished" in ok("train", text, *flags).out
    by_character = ok("prepare", text).json["folder"]
    assert "another tokenizer" in refused("train", f"--dataset={by_character}", "--init_from=stock", "--out_dir=new")
    assert "only 48 positions" in refused("train", text, "--init_from=stock", "--block_size=64", "--out_dir=new")


def test_lora_trains_adapters_alone_resumes_exactly_and_is_merged(text):
    stock_folder("llama")
    flags = [text, "--init_from=stock", "--lora_rank=4", "--max_iters=12", "--batch_size=4", "--learning_rate=0.01"]
    flags += ["--dtype=float32", "--dropout=0.1"]
    ok("train", *flags, "--out_dir=whole")
    ok("train", *flags, "--stop_at=5")
    ok("train", *flags)
    assert state("out/my") == state("whole")
    tuned, base = load_file("out/my/checkpoints/step_12/frozen.safetensors"), load_saved("stock").weights
    assert all(torch.equal(tuned[name], base[name]) for name in base)
    first, *_, last = (row["val_loss"] for row in rows("out/my", "val_loss"))
    ok("export", "--checkpoint=last", "--to=merged")
    assert first - 0.1 > last == pytest.approx(ok("eval", "--init_from=merged", text).json["loss"], abs=1e-5)


LORA = ["--init_from=stock", "--lora_rank=2", "--max_iters=6", "--checkpoint_interval=1", "--batch_size=2"]


def test_a_lora_run_stores_its_frozen_weights_once_and_each_checkpoint_stands_alone(text):
    stock_folder("llama")
    ok("train", text, *LORA, "--stop_at=4")
    ok("train", text, *LORA)
    frozen = list(Path("out").rglob("frozen.safetensors"))
    assert len(frozen) == 3 and len({path.stat().st_ino for path in frozen}) == 1
    assert all("lora_" in name for name in load_file("out/my/checkpoints/step_6/model.safetensors"))
    expected = ok("sample", "--checkpoint=6", "--max_new_tokens=9").out
    shutil.copytree("out/my/checkpoints/step_6", "alone")
    with frozen[0].open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"x")
    assert "frozen.safetensors doesn't match" in refused("sample", "--checkpoint=6")
    assert ok("sample", "--out_dir=alone", "--max_new_tokens=9").out == expected


def test_frozen_weights_are_copied_where_they_cant_be_linked_or_are_damaged(text):
    stock_folder("llama")
    with mock.patch.object(Path, "hardlink_to", side_effect=PermissionError):
        ok("train", text, *LORA, "--out_dir=copies")
    with mock.patch("steadygpt.run.saver.prune", lambda run, *_: harm(run / "checkpoints/step_4")):
        ok("train", text, *LORA)
    assert state("copies") == state("out/my") and saved_steps("out/my")[-1] == 6


def harm(folder):
    if folder.exists():
        (folder / "frozen.safetensors").write_bytes(b"")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_shorter_rows_leave_the_context_as_it_came(text, kind):
    stock_folder(kind)
    ok("train", text, "--init_from=stock", "--block_size=16", "--max_iters=4", "--dtype=float32", "--stop_at=2")
    ok("train", "--init_from=resume")
    ok("train", text, "--init_from=out/my", "--block_size=8", "--max_iters=1", "--out_dir=again")
    ok("export", "--out_dir=again", "--to=hf")
    assert load_saved("hf").config["block_size"] == 48 and recorded("out/my")["block_size"] == 16
    assert ok("eval", "--out_dir=out/my").json["loss"] == pytest.approx(rows("out/my", "val_loss")[-1]["val_loss"])


def test_building_leaves_the_saved_model_whole(trained):
    saved, tokens = load_saved(str(trained)), torch.tensor([[1, 2, 3]])
    first = saved.build(GPT)
    expected = first(tokens)
    assert not first.training and all(p.requires_grad for p in first.parameters())
    nn.init.zeros_(first.head.weight)
    assert torch.equal(saved.build(GPT)(tokens), expected)


def test_a_buffer_that_isnt_loaded_is_initialised(trained):
    class WithBuffers(GPT):
        def __init__(self, config):
            super().__init__(config)
            self.register_buffer("constant", nn.init.constant_(torch.zeros(4), 3.0), persistent=False)
            self.register_buffer("noise", nn.init.uniform_(torch.zeros(4), 1, 2), persistent=False)

    model = load_saved(str(trained)).build(WithBuffers)
    assert (model.constant == 3).all() and (model.noise >= 1).all()
