"""What a dry run says, against what a run does."""

import gzip
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY, ok, prose
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from bench.training import resolve_without_data
from model import GPT
from steadygpt.device import Device
from steadygpt.plan.dry_run import memory_per_device


@pytest.mark.parametrize("flag", ["dtype=float16", "plain_path=true"])
def test_the_memory_estimate_counts_all_the_logits_where_the_loss_isnt_chunked(flag):
    """Against torch's own count, over a pass of gpt2_124m's batch on fake tensors."""
    values = {"size": "gpt2", "n_layer": 1, "vocab_size": 50257, "batch_size": 32, "optimizer": "muon"}
    values |= {"device": "cuda", "dtype": "bfloat16", "batching": "stream"}
    values |= {"dtype": "float16"} if "dtype" in flag else {"plain_path": True}
    device = Device("cuda", values["dtype"])
    cfg, tracker = resolve_without_data(values, device), MemTracker()
    with FakeTensorMode():
        model, tokens = GPT(cfg.model), torch.zeros(32, 1024, dtype=torch.int64)
        tracker.track_external(model)
        with tracker:
            with torch.autocast("cpu", device.floats):
                loss = model(tokens, tokens)
            loss.backward()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert 20e9 < peak < memory_per_device(model, cfg, ranks=1) < 1.15 * peak


@pytest.mark.parametrize("name", ["my.txt", "my.txt.gz"])
def test_a_dry_run_doesnt_tokenize_a_large_text(name, monkeypatch):
    monkeypatch.setattr("steadygpt.data.size_estimate.QUICK_BYTES", 1000)
    Path("my.txt").write_text(prose(), encoding="utf-8")
    Path("my.txt.gz").write_bytes(gzip.compress(prose().encode()))
    flags = [f"--dataset={name}", "--tokenizer=byte"]
    with mock.patch("steadygpt.data.dataset.prepare", side_effect=AssertionError):
        guessed = ok("train", *TINY, *flags, "--dry_run").json
    tokens = ok("prepare", *flags).json["train_tokens"]
    exact = ok("train", *TINY, *flags, "--dry_run").json
    assert "estimated_tokens" not in exact and guessed["parameters"] == exact["parameters"]
    assert guessed["estimated_tokens"] == pytest.approx(tokens, rel=0.01 if name == "my.txt" else 0.7)
