"""The check of the first batch: leaks, FLOPs, and what it may cost. Each fast path's own tests show it falling back."""

import gc
import json
import random
from pathlib import Path

import pytest
import torch
from helpers import CPU, TINY, fork, ok, random_model, scripts_of, settings_for
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from model import GPT, IGNORE, GPTConfig
from steadygpt.errors import notice_once
from steadygpt.fast import self_check
from steadygpt.fast.chunked_loss import SummedCrossEntropy
from steadygpt.fast.training import speed_up
from steadygpt.optim.lora import add_adapters

LATER, PREVIOUS = "depend on later tokens", "depend on the previous document"
BLOCK = "        return x + self.drop(self.mlp("


def findings_of(model, x, y=None, positions=None, **values):
    findings = speed_up(model, settings_for(model, **values), CPU, pretrained=False)
    model.train()(x, x if y is None else y, positions)
    return findings


def with_mixing(mix, **config):
    """A new model, whose head is zero, with mix(x, positions) added to a block's output through a gate of zero."""
    model = GPT(GPTConfig(n_layer=1, n_embd=16, n_head=2, vocab_size=70, **config))
    model.blocks[0].gate = nn.Parameter(torch.zeros(()))
    model.blocks[0].register_forward_hook(lambda block, inputs, x: x + block.gate * mix(x, inputs[1].positions))
    return model


def shifted(x, by):
    return F.pad(x, (0, 0, by, -by))


def mean_in_blocks_of_8(x, _):
    same_block = torch.arange(x.size(1))[:, None] // 8 == torch.arange(x.size(1)) // 8
    return same_block.float() @ x


@pytest.mark.parametrize(
    ("mix", "plain", "packed"),
    [
        (lambda x, _: x.tanh(), "", ""),
        (lambda x, _: F.dropout(x, 0.5) * random.random(), "", ""),
        (lambda x, positions: shifted(x, 1) * (positions > 0)[..., None], "", ""),
        (lambda x, _: shifted(x, 1), "", PREVIOUS),
        (lambda x, _: x.cumsum(1), "", PREVIOUS),
        (lambda x, _: shifted(x, -1), LATER, LATER),
        (lambda x, _: shifted(x, -1).detach().round(), LATER, LATER),
        (lambda x, _: x.mean(1, keepdim=True), LATER, LATER),
        (mean_in_blocks_of_8, LATER, LATER),
    ],
)
@settings(max_examples=4)
@given(length=st.integers(4, 100), prompt=st.floats(0, 0.4), rows=st.integers(1, 3))
def test_a_leak_is_named_and_a_sound_model_has_none(mix, plain, packed, length, prompt, rows):
    x = torch.randint(70, (rows, length), generator=torch.Generator().manual_seed(length))
    y = x.masked_fill(torch.arange(length) < int(prompt * length), IGNORE)
    for positions, expected in ((None, plain), (torch.arange(length).repeat(rows, 1), packed)):
        leak = findings_of(with_mixing(mix, block_size=100), x, y, positions).leak
        assert expected in leak and bool(leak) == bool(expected)


def test_a_leak_is_found_in_a_first_batch_that_is_all_prompt():
    x = torch.arange(16).view(2, 8)
    assert LATER in findings_of(with_mixing(lambda x, _: shifted(x, -1)), x, torch.full_like(x, IGNORE)).leak


def test_a_prompt_that_sees_itself_whole_is_no_leak():
    model, x = random_model(), torch.arange(32).view(2, 16)
    model.__class__ = type("Prefix", (GPT,), {"visible": lambda self, layer, q, k, start: (k <= q) | (k < 8)})
    assert findings_of(model, x, x.masked_fill(torch.arange(16) < 7, IGNORE)).leak == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shift", "flags", "said"),
    [
        (-1, [], LATER),
        (1, ["--documents=line"], PREVIOUS),
        (1, ["--documents=line", "--batching=bucketed"], PREVIOUS),  # validation packs its rows all the same
    ],
)
def test_a_leak_is_warned_of_at_the_start_at_the_end_and_in_a_comparison(text, shift, flags, said):
    with scripts_of(fork(model=[(BLOCK, f"        x = x + F.pad(x, (0, 0, {shift}, {-shift}))\n{BLOCK}")])):
        stopped = ok("train", *TINY, text, *flags, "--stop_at=2").err
        notice_once.cache_clear()  # as in a new process
        finished, again = (ok("train", *TINY, text, *flags).err for _ in range(2))
    for messages in (stopped, finished):
        assert said in messages.partition("tokens/s")[0] and said in messages.splitlines()[-1]
    assert said in again and said in ok("compare").err and "right" not in finished


def looped(model):
    model.blocks = nn.ModuleList([*model.blocks] * 3)


def with_extra_layers(model):
    model.conv, model.second_head = nn.Conv1d(32, 32, 3), nn.Linear(32, 50)
    own = type(model)

    def loss(self, x, targets):
        return own.loss(self, x, targets) + self.second_head(self.conv(F.pad(x.mT, (2, 0))).mT).sum()

    model.__class__ = type("Extra", (own,), {"loss": loss})


@pytest.mark.parametrize("shape", [{}, {"head_dim": 8, "n_kv_head": 1}, {"arch": "gpt2", "dropout": 0.1}], ids=str)
@pytest.mark.parametrize("edit", [lambda model: None, looped, with_extra_layers, lambda model: add_adapters(model, 2)])
def test_flops_are_those_that_torch_counts_in_a_forward_and_a_backward_pass(shape, edit):
    model = random_model(**shape)
    edit(model)
    expected = {}
    for length in (8, 32):
        x = torch.zeros(2, length, dtype=torch.int64)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(x, x).backward()
        expected[length] = counter.get_total_flops() / x.numel()
    flops = findings_of(model, x[:, :8]).flops
    assert {length: flops.per_token(length) for length in expected} == expected


def test_a_looped_model_reports_the_flops_that_ran(text):
    ok("train", *TINY, text, "--n_layer=6", "--max_iters=1", "--out_dir=deep")
    with scripts_of(fork(model=[("enumerate(self.blocks)", "enumerate([*self.blocks] * 3)")])):
        planned = ok("train", *TINY, text, "--dry_run").json
        ok("train", *TINY, text, "--max_iters=1")
    found, expected = (json.loads(Path(run, "run.json").read_bytes())["flops_per_token"] for run in ("out/my", "deep"))
    assert found == expected == planned["total_flops"] / planned["steps"] / planned["tokens_per_step"]


def test_a_fast_path_with_the_right_loss_and_a_wrong_gradient_falls_back(capsys, monkeypatch):
    backward = SummedCrossEntropy.backward
    monkeypatch.setattr(SummedCrossEntropy, "backward", lambda ctx, grad: backward(ctx, 1.01 * grad))
    model = GPT(GPTConfig(n_embd=32, vocab_size=4200))  # a new one, whose blocks get no gradient yet
    findings_of(model, torch.arange(64).view(2, 32))
    assert "the chunked loss falls back" in capsys.readouterr().err and "loss" not in vars(model)


def test_a_model_that_takes_only_whole_batches_runs_plainly_with_a_warning(capsys):
    model = with_mixing(lambda x, _: x.view(3, 16, 16), block_size=256)
    assert findings_of(model, torch.arange(48).view(3, 16)).flops is None
    assert "can't be checked" in capsys.readouterr().err and model.blocks[0].attn.attend.kernels == []


def test_the_check_changes_nothing_and_takes_no_more_than_a_row_at_once():
    model, sizes = random_model(4200, block_size=600), []
    model.norm.calls, model.norm.history = torch.zeros(()), []

    def count(module, inputs, logits):
        sizes.append(logits.shape[:-1].numel())

    def remember(module, inputs):
        module.calls += 1
        module.history.append(random.random())

    model.head.register_forward_hook(count)
    model.norm.register_forward_pre_hook(remember)
    speed_up(model, settings_for(model), CPU, pretrained=False)
    x = torch.randint(4200, (8, 300))
    random.seed(1)
    before = torch.get_rng_state()
    model.train()(x, x)
    assert max(sizes) == 300 and torch.equal(before, torch.get_rng_state())
    assert (model.norm.calls, model.norm.history) == (1, [random.Random(1).random()])
    assert all(p.grad is None for p in model.parameters())


def test_the_stand_in_is_freed_after_the_check(monkeypatch):
    noise, random_copy = [], self_check.random_copy

    def watched(*arguments):
        clone = random_copy(*arguments)
        noise.append(StorageWeakRef(clone.head.weight.untyped_storage()))
        return clone

    monkeypatch.setattr(self_check, "random_copy", watched)
    model = random_model(4200, block_size=256)
    gc.disable()
    try:
        findings_of(model, torch.arange(64).view(2, 32))
        assert noise[0].expired()
    finally:
        gc.enable()
