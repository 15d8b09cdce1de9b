"""Choosing attention kernels for a model, by trying them on a pass of its stand-in."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as plain_attention

from steadygpt import cards
from steadygpt.device import Device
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
from steadygpt.fast.checking import close, passes, some_tokens, stand_in

if TYPE_CHECKING:
    from model import GPT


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
        return for_training_on(cards.current(), device.dtype, compiled)
    if device.where.type == "cuda":
        return [STACKED_HEADS, REPEATED_HEADS]
    kernels = []
    if device.device == "cpu" and device.dtype == "bfloat16":
        kernels += [ONE_TOKEN, WRITTEN_OUT]
    if device.device == "cpu" and block_size >= LONG:
        kernels.append(STRIPS)
    return kernels


def for_training_on(card: cards.Card, dtype: str, compiled: bool) -> list[Kernel]:
    unpacked = FLASH if card.runs_flash(dtype) else CAUSAL
    if compiled and card.runs_flex:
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
