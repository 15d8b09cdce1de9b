"""Checking a fast path against the model's own code before it is used, on a copy with random weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as plain_attention
from torch.utils._pytree import tree_leaves

from steadygpt.device import GPU, Device, current_gpu
from steadygpt.errors import notice_once
from steadygpt.fast.attention import (
    CAUSAL,
    FLASH,
    FLEX,
    LONG,
    ONE_TOKEN,
    REPEATED_HEADS,
    STACKED_HEADS,
    STRIPS,
    WRITTEN_OUT,
    Call,
    Kernel,
    QuickAttention,
)

if TYPE_CHECKING:
    from model import GPT

PERIOD = 100_003  # of the stand-in's noise: a prime, so that no two rows of a matrix are alike


def copy_with(model: GPT, weight: Callable[[nn.Parameter], Tensor], device: torch.device) -> GPT:
    """A frozen copy in eval mode, with `weight(p)` in place of each parameter p."""
    replaced: dict[int, Any] = {id(p): nn.Parameter(weight(p), requires_grad=False) for p in model.parameters()}
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # kept from a forward pass, which deepcopy refuses
                replaced[id(value)] = value.detach()
    return copy.deepcopy(model, replaced).to(device).train(False)


def stand_in(model: GPT, device: torch.device) -> GPT:
    """The model's own code with random weights, since a fresh model's zeros would hide a difference.
    Its matrices are all views of one run of noise, so it takes no more memory than the largest."""
    generator = torch.Generator().manual_seed(0)
    largest = max(p.numel() for p in model.parameters())
    noise = torch.randn(min(largest, PERIOD), generator=generator) / model.config.n_embd**0.5
    noise = noise.to(device).repeat(largest // len(noise) + 2)

    def weight(p: nn.Parameter) -> Tensor:
        if not p.is_floating_point():
            return p.data
        if p.ndim < 2:  # gains stay near 1
            return (p.data.cpu() + 0.3 * torch.randn(p.shape, generator=generator)).to(p.dtype)
        first = 16 * int(torch.randint((len(noise) - largest) // 16 + 1, (), generator=generator))
        return noise[first : first + p.numel()].view_as(p).to(p.dtype)

    return copy_with(model, weight, device)


def some_tokens(model: GPT, rows: int, length: int, device: Device) -> Tensor:
    shape = rows, min(length, model.config.block_size)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return tokens.to(device.where, device.indices)


def close(fast: Tensor, plain: Tensor, tolerance: float) -> bool:
    fast, plain = (x.float().nan_to_num(neginf=0) for x in (fast, plain))  # a model may rule some tokens out
    return fast.shape == plain.shape and bool((fast - plain).norm() <= tolerance * plain.norm())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Its rounding is greater than the differences that the checks look for."""
    with contextlib.ExitStack() as stack:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # the one reading that works however it was set
            stack.callback(torch.set_float32_matmul_precision, "high")
            torch.set_float32_matmul_precision("highest")
        yield


def passes(path: str, check: Callable[[], bool], device: torch.device) -> bool:
    """Run a check, leaving the random state as it was. A path that differs, or raises, falls back with one notice."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), without_tf32():
        try:
            if check():
                return True
            reason = "its results differ"
        except Exception as error:  # an edited model can trip a fast path in any way
            first_line = str(error).strip().partition("\n")[0]
            reason = f"{type(error).__name__}: {first_line[:150]}"
    notice_once(f"note: {path} falls back to model.py's own code ({reason}). Results are right, but slower.")
    return False


class Recorder(QuickAttention):
    """Attends plainly, and keeps the calls."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def choose(self, call: Call) -> Tensor:
        self.calls.append(call)
        return call.plain()


def agrees(kernel: Kernel, calls: list[Call]) -> bool:
    """On each layer's own mask and scale. In fp32, where a small difference shows."""
    for call in calls:
        call = call._replace(dropout=0.0)
        if kernel in (ONE_TOKEN, STACKED_HEADS):
            call = call._replace(q=call.q[:, :, -1:], mask=call.mask[:, :1, -1:])
        if kernel.assumes and not kernel.assumes(call.mask):
            return False
        with warnings.catch_warnings(action="ignore"):  # flex attention warns when it isn't compiled
            if not close(kernel.run(call), call.plain(), 1e-4):
                return False
    return True


def candidates(device: Device, block_size: int, training: bool, compiled: bool = False) -> list[Kernel]:
    """In order of preference. MPS gets none, and so always the model's own mask."""
    if device.where.type == "cuda" and training:
        return for_training_on(current_gpu(), device.dtype, compiled)
    if device.where.type == "cuda":
        return [STACKED_HEADS, REPEATED_HEADS]
    kernels = []
    if device.device == "cpu" and device.dtype == "bfloat16":
        kernels += [ONE_TOKEN, WRITTEN_OUT]
    if device.device == "cpu" and block_size >= LONG:
        kernels.append(STRIPS)
    return kernels


def for_training_on(gpu: GPU, dtype: str, compiled: bool) -> list[Kernel]:
    unpacked = FLASH if gpu.runs_flash(dtype) else CAUSAL
    if compiled and gpu.runs_flex:
        return [unpacked, FLEX, REPEATED_HEADS]
    return [unpacked, REPEATED_HEADS]


def attend_with(model: GPT, attend: QuickAttention) -> None:
    for module in model.modules():
        current = getattr(module, "attend", None)
        if current is plain_attention or isinstance(current, QuickAttention):
            vars(module)["attend"] = attend


class Trial(NamedTuple):
    """One plain pass of the model's stand-in, against which fast paths are tried."""

    model: GPT
    tokens: Tensor
    logits: Tensor
    calls: list[Call]  # of attention


def lazy_trial(model: GPT, rows: int, length: int, device: Device, training: bool = False) -> Callable[[], Trial]:
    """It is made inside the first check that needs it, so a model that can't take it only loses its fast paths."""

    @functools.cache
    @torch.no_grad()
    def trial() -> Trial:
        twin, tokens, recorder = stand_in(model, device.where), some_tokens(model, rows, length, device), Recorder()
        attend_with(twin, recorder)
        logits = twin.train(training)(tokens)
        attend_with(twin, QuickAttention([]))
        return Trial(twin, tokens, logits, recorder.calls)

    return trial


@torch.no_grad()
def use_kernels(model: GPT, kernels: list[Kernel], trial: Callable[[], Trial], device: Device) -> None:
    """Give the model those of the kernels that agree with its own attention."""

    def usable(kernel: Kernel) -> bool:
        return passes(kernel.name, lambda: agrees(kernel, trial().calls), device.where)

    if kernels:
        attend_with(model, QuickAttention(list(filter(usable, kernels))))
