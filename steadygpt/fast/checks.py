"""Tools for checking a fast path: copying the model with random weights, comparing results, and falling back."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from steadygpt.device import Device
from steadygpt.errors import notice_once

if TYPE_CHECKING:
    from model import GPT

PERIOD = 100_003  # the random weights repeat after this many. It is a prime, so no two rows of a matrix are equal.


def copy_with(model: GPT, weight: Callable[[nn.Parameter], Tensor], device: torch.device) -> GPT:
    """A frozen copy in eval mode, with `weight(p)` in place of each parameter p."""
    replaced: dict[int, Any] = {id(p): nn.Parameter(weight(p), requires_grad=False) for p in model.parameters()}
    for module in model.modules():
        for value in tree_leaves(vars(module)):
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses non-leaf tensors
                replaced[id(value)] = value.detach()
    return copy.deepcopy(model, replaced).to(device).train(False)


def random_copy(model: GPT, device: torch.device) -> GPT:
    """The model's own code with random weights, since a fresh model's zeros would hide a difference.
    Its matrices are all views of one random vector, so it takes no more memory than the largest."""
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


def random_tokens(model: GPT, rows: int, length: int, device: Device) -> Tensor:
    shape = rows, min(length, model.config.block_size)
    tokens = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return tokens.to(device.torch_device, device.torch_index_dtype)


def close(fast: Tensor, plain: Tensor, tolerance: float) -> bool:
    fast, plain = (x.float().nan_to_num(neginf=0) for x in (fast, plain))  # a model may rule some tokens out
    return fast.shape == plain.shape and bool((fast - plain).norm() <= tolerance * plain.norm())


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """TF32's rounding errors are larger than the differences that the checks look for."""
    with contextlib.ExitStack() as stack:
        if torch.backends.cuda.matmul.fp32_precision == "tf32":  # this getter works whichever API enabled TF32
            stack.callback(torch.set_float32_matmul_precision, "high")
            torch.set_float32_matmul_precision("highest")
        yield


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:150]}"


def check_fast_path(path: str, check: Callable[[], bool], device: Device) -> bool:
    """Run a check, leaving the random state as it was. If it fails or raises, say so once and return False."""
    with device.keeping_random_state(), without_tf32():
        try:
            if check():
                return True
            reason = "its results differ"
        except Exception as error:  # an edited model can break a fast path in any way
            reason = describe_error(error)
    notice_once(f"note: {path} falls back to model.py's own code, which is slower ({reason}).")
    return False
