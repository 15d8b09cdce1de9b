"""What a dry run says, against what a run does."""

import gzip
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY, fork, ok, on_two_processes, prose, refused
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from bench.training import resolve_without_data
from model import GPT
from steadygpt.device import Device
from steadygpt.fast.chunked_loss import chunk_tokens, use_chunked_loss
from steadygpt.plan.estimates import memory_per_device


@pytest.mark.parametrize("chunked", [False, True], ids=["plain", "chunked in fp16"])
def test_the_memory_estimate_counts_the_logits_that_exist_at_once(chunked):
    """Against torch's own count, over a pass of gpt2_124m's batch on fake tensors."""
    values = {"size": "gpt2", "n_layer": 1, "vocab_size": 50257, "batch_size": 32, "optimizer": "muon"}
    values |= {"device": "cuda", "dtype": "bfloat16", "batching": "stream"}
    values |= {"dtype": "float16"} if chunked else {"plain_path": True}
    device = Device("cuda", values["dtype"])
    cfg, tracker = resolve_without_data(values, device), MemTracker()
    with FakeTensorMode():
        model, tokens = GPT(cfg.model), torch.zeros(32, 1024, dtype=torch.int64)
        if chunked:
            use_chunked_loss(model, chunk_tokens(device.torch_device), device.dtype)
        tracker.track_external(model)
        with tracker:
            with torch.autocast("cpu", device.torch_dtype):
                loss = model(tokens, tokens)
            loss.backward()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert (peak < 8e9) if chunked else (peak > 20e9)
    assert peak < memory_per_device(model, cfg, processes=1) < 1.15 * peak


@pytest.mark.parametrize("name", ["my.txt", "my.txt.gz"])
def test_a_dry_run_doesnt_tokenize_a_large_text(name, monkeypatch):
    monkeypatch.setattr("steadygpt.run.dry_run.QUICK_BYTES", 1000)
    Path("my.txt").write_text(prose(), encoding="utf-8")
    Path("my.txt.gz").write_bytes(gzip.compress(prose().encode()))
    flags = [f"--dataset={name}", "--tokenizer=byte"]
    with mock.patch("steadygpt.data.dataset.prepare", side_effect=AssertionError):
        guessed = ok("train", *TINY, *flags, "--dry_run").json
    tokens = ok("prepare", *flags).json["train_tokens"]
    exact = ok("train", *TINY, *flags, "--dry_run").json
    assert "estimated_tokens" not in exact and guessed["parameters"] == exact["parameters"]
    assert guessed["estimated_tokens"] == pytest.approx(tokens, rel=0.01 if name == "my.txt" else 0.7)


def test_it_estimates_the_seconds_of_any_run_and_writes_nothing(text):
    short, long = (ok("train", *TINY, text, "--dry_run", f"--max_iters={n}").json for n in (10, 10**7))
    assert 0 < 100 * short["estimated_seconds"] < long["estimated_seconds"]
    assert ok("train", text, "--device=cpu", "--size=gpt2-xl", "--dry_run").json["estimated_seconds"] > 20
    assert os.listdir() == ["my.txt"]


def test_a_model_that_cant_fit_is_refused_before_it_is_built(text, monkeypatch):
    def on_meta_only(self, config, build=GPT.__init__):
        assert torch.empty(1).is_meta
        build(self, config)

    monkeypatch.setattr(GPT, "__init__", on_meta_only)
    huge = [*TINY, text, "--n_embd=131072", "--n_layer=8"]
    assert "need 19,79" in refused("train", *huge) and not Path("out").exists()  # 1.65e12 weights, at 12 bytes each
    result = ok("train", *huge, "--dry_run")
    assert "would be refused" in result.err and result.json["estimated_gb_per_device"] > 19_790


def test_a_containers_limit_counts_and_lora_needs_less(trained, text, monkeypatch):
    command = [*TINY, text, f"--init_from={trained}", "--max_iters=1"]
    parameters = ok("train", *command, "--dry_run").json["parameters"]
    Path("limit").write_text(f"{8 * parameters}\n")
    Path("none").write_text("max\n")
    monkeypatch.setattr("steadygpt.plan.estimates.CONTAINER_LIMITS", ["missing", "none", "limit"])
    assert "--lora_rank" in refused("train", *command)
    ok("train", *command, "--lora_rank=1")


COUNT_MEMORY = """
        if i == 0 and world.rank == 0:  # FSDP keeps whole gradients apart from the parameters, so count every tensor
            import gc
            from steadygpt.plan.estimates import state_bytes

            held = {}
            for owner in gc.get_objects():
                if type(owner).__name__ == "FSDPParam":
                    whole = [owner.unsharded_accumulated_grad, owner.unsharded_param.grad]
                    owner = [owner.sharded_param, owner.sharded_param.grad, *whole]
                    for tensor in [getattr(t, "_local_tensor", t) for t in owner if t is not None]:
                        held[tensor.data_ptr()] = tensor.nbytes
            moments = [getattr(t, "_local_tensor", t).nbytes for t in optimizer.state_dict().values()]
            estimate = state_bytes(model, cfg, world.size)
            Path("held.json").write_text(json.dumps([sum(held.values()) + sum(moments), estimate]))
        step_loss += loss.detach()
"""


@pytest.mark.slow
def test_under_fsdp_with_accumulation_a_process_holds_what_the_estimate_says(text):
    folder = fork(train=[("\n        step_loss += loss.detach()\n", COUNT_MEMORY)])
    flags = ["--parallel=fsdp", "--gradient_accumulation_steps=4", "--n_layer=12", "--n_embd=64", "--max_iters=1"]
    on_two_processes(folder / "train.py", *TINY, text, *flags)
    held, estimate = json.loads(Path("held.json").read_text())
    assert 0.8 * estimate < held <= estimate


def test_tokens_beside_their_larger_text_are_counted_as_tokens(monkeypatch):
    monkeypatch.setattr("steadygpt.run.dry_run.needs_no_download", lambda _: False)
    Path("mine").mkdir()
    Path("mine/input.txt").write_text(prose(), encoding="utf-8")
    for name, count in (("train", 900), ("val", 100)):
        Path(f"mine/{name}.bin").write_bytes(b"\1\0" * count)
    result = ok("train", "--dataset=mine", "--device=cpu", "--minutes=1", "--dry_run")
    assert result.json["estimated_tokens"] == 900 and "vocabulary of 50,257" in result.err and "bpe" not in result.err


def test_a_large_validation_text_isnt_tokenized_either(text, monkeypatch):
    monkeypatch.setattr("steadygpt.run.dry_run.QUICK_BYTES", 20_000)
    Path("val.txt").write_text(prose(4000), encoding="utf-8")
    assert "estimated_tokens" not in ok("train", *TINY, text, "--dry_run").json
    assert "estimated_tokens" in ok("train", *TINY, text, "--val_dataset=val.txt", "--dry_run").json
