import copy
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import CPU, apply_gradients, optimizer_for, random_model, step_on
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from bench.training import resolve_without_data
from steadygpt.distributed import World
from steadygpt.errors import BadInput
from steadygpt.optim.muon import Muon
from steadygpt.run.state import flatten_state, unflatten_state
from train import get_lr


def test_the_cosine_schedule_is_torchs():
    asked = {"max_iters": 110, "schedule": "cosine", "warmup_iters": 10, "learning_rate": 1.0, "vocab_size": 9}
    cfg = resolve_without_data(asked, CPU)
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 100, 0.1)
    for step in range(10, 111):
        assert get_lr(step, cfg) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()
    assert [get_lr(step, cfg) for step in (0, 9)] == [1 / 11, 10 / 11]


@pytest.mark.parametrize(("name", "fused"), [("adamw", True), ("adamw", False), ("muon", True)])
def test_the_optimizer_moves_weights_as_torchs_do(name, fused):
    ours = random_model()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = optimizer_for(
        ours, plain_path=not fused, optimizer=name, beta1=0.8, embedding_lr_scale=3, head_lr_scale=0.5
    )
    oracles = []
    for key, p in theirs.named_parameters():
        matrix = key.startswith("blocks.") and p.ndim == 2
        if matrix and name == "muon":
            oracles.append(torch.optim.Muon([p], 0.01, 0.1, momentum=0.9))
        else:
            lr = 0.01 * (1 if matrix else 3 if key == "embed.weight" else 0.5)
            decay = 0.1 * (p.ndim == 2 and name == "adamw")
            oracles.append(torch.optim.AdamW([p], lr, (0.8, 0.95), weight_decay=decay))
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            b.grad = torch.randn_like(a)
            a.grad = b.grad.clone()
        assert_close(apply_gradients(optimizer), nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
        for oracle in oracles:
            oracle.step()
    for a, b, c in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() < (0.05 if name == "muon" else 1e-3) * (b - c).norm()  # torch's Muon works in bf16


@pytest.mark.parametrize("size", [1e-7, 1.0, 1e6])
@pytest.mark.parametrize("shape", [(256, 96), (96, 384)])
def test_muon_in_fp16_is_closer_to_fp32_than_in_bf16_whatever_the_gradients_size(shape, size):
    """As on a T4, whose tensor cores take nothing else."""
    torch.manual_seed(0)
    grad, moves = size * torch.randn(shape) * torch.logspace(0, -2, shape[1]), {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        moves[dtype] = p = torch.zeros(shape)
        p.grad, muon = grad.clone(), Muon([{"params": [p], "lr": 1.0, "weight_decay": 0.0}], World(), dtype)
        with mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as product:
            muon.step(torch.tensor(True))
        assert {call.args[1].dtype for call in product.call_args_list} == {dtype}
    exact, in_bf16, in_fp16 = moves.values()
    assert (in_fp16 - exact).norm() < min(0.01 * exact.norm(), 0.5 * (in_bf16 - exact).norm())


def test_muon_moves_each_expert_of_a_stack_as_it_would_alone():
    stack, grads = nn.Parameter(torch.randn(3, 12, 8)), torch.randn(3, 12, 8)
    alone = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    for p, grad in [(stack, grads), *zip(alone, grads, strict=True)]:
        p.grad = grad.clone()
    with torch.no_grad():
        Muon([{"params": [stack, *alone], "lr": 0.1, "weight_decay": 0.1}], World(), torch.float32).step(
            torch.tensor(True)
        )
    assert_close(stack, torch.stack(alone))


class Unusual(torch.optim.Optimizer):
    """Keeps state in its groups, in Python numbers, in lists, and in tensors of other types."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "steps": 0, "unsaved": math.sqrt})

    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["past"] = [*state.get("past", [])[-1:], p.grad.clone()]
                state["count"] = state.get("count", 0) + 1
                state["rough"] = state.get("rough", 0) + p.grad.bfloat16()
                p -= group["lr"] * (sum(state["past"]) / state["count"] + state["rough"] / group["steps"])


NAMES = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize(
    "kind", [*(getattr(torch.optim, name) for name in NAMES), Unusual], ids=lambda kind: kind.__name__
)
def test_any_torch_optimizer_is_scheduled_clipped_and_resumed_exactly(kind):
    def guarded(model):
        return optimizer_for(model, optimizers=kind(model.parameters(), lr=0.004), learning_rate=0.02)

    ours, theirs, tokens = random_model(), random_model(), torch.randint(70, (2, 8))
    optimizer, plain = guarded(ours), kind(theirs.parameters(), lr=0.004)
    resumed = random_model()
    for rate in (0.02, 0.01, 0.005):
        tensors, metadata = flatten_state(optimizer.state_dict())
        save_file(tensors, "state.safetensors", metadata)
        resumed.load_state_dict(ours.state_dict())
        with safe_open(Path("state.safetensors"), "pt", backend="pread") as file:
            (again := guarded(resumed)).load_state_dict(unflatten_state(file, file.get_tensor))
        step_on(ours, optimizer, tokens, tokens, lr=rate, grad_clip=0.5)()
        step_on(resumed, again, tokens, tokens, lr=rate, grad_clip=0.5)()
        assert_close(resumed.state_dict(), ours.state_dict(), atol=0, rtol=0)

        (theirs(tokens, tokens) / 16).backward()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        plain.param_groups[0]["lr"] = rate / 5
        with torch.no_grad():
            plain.step()
        plain.zero_grad()
    found, expected, start = (nn.utils.parameters_to_vector(m.parameters()) for m in (ours, theirs, random_model()))
    assert (found - expected).norm() < 0.01 * (expected - start).norm()


def test_every_trainable_parameter_is_in_exactly_one_group():
    model = random_model()
    for params, said in [
        ([model.blocks.parameters()], "embed.weight is in 0"),
        ([model.parameters(), model.head.parameters()], "head.weight is in 2"),
        ([model.parameters(), nn.Linear(2, 2).parameters()], "the model lacks"),
    ]:
        with pytest.raises(BadInput, match=said):
            optimizer_for(model, optimizers=[torch.optim.SGD(some) for some in params])


def test_a_parameter_that_thaws_outside_the_groups_is_refused():
    model, tokens = random_model(), torch.randint(70, (2, 8))
    model.head.requires_grad_(False)
    optimizer = optimizer_for(model)
    model.head.requires_grad_(True)
    with pytest.raises(BadInput, match="head.weight was frozen"):
        step_on(model, optimizer, tokens, tokens)()


@pytest.mark.parametrize("name", ["muon", "adamw", "RMSprop"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_nothing_but_the_counts(name, poison):
    model, tokens = random_model(), torch.randint(70, (2, 8))
    optimizers = [torch.optim.RMSprop(model.parameters())] if name == "RMSprop" else None
    optimizer = optimizer_for(model, optimizers=optimizers, optimizer=None if optimizers else name)
    for step in range(2):
        before = copy.deepcopy(flatten_state(model.state_dict() | optimizer.state_dict())[0])
        model(tokens, tokens).backward()
        model.blocks[0].mlp.up.weight.grad[0, 0] += poison if step else 0
        apply_gradients(optimizer)
    after, _ = flatten_state(model.state_dict() | optimizer.state_dict())
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"skipped", "streak"}


def test_fp16_overflows_lower_the_scale_and_are_no_divergence():
    model = random_model()
    optimizer = optimizer_for(model, "float16")
    for step in range(8):
        model.norm.weight.grad = torch.full((32,), math.inf)
        apply_gradients(optimizer)
        optimizer.check(step)
    assert (optimizer.counts["loss_scale"], optimizer.counts["skipped"]) == (2**8, 0)
