"""Activation checkpointing: keep only each block's input, and compute the rest again in the backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from steadygpt.fast.wrapping import Method, in_training

if TYPE_CHECKING:
    from model import GPT


@contextlib.contextmanager
def as_it_was(buffers: dict[nn.Module, dict[str, Tensor]]) -> Iterator[None]:
    """The second pass sees the buffers that the first saw, and whatever it stores on a module is dropped."""
    attributes = {module: dict(vars(module)) for module in buffers}
    for module, earlier in buffers.items():
        module._buffers = module._buffers | earlier
    try:
        yield
    finally:
        for module, kept in attributes.items():
            vars(module).clear()
            vars(module).update(kept)


def recomputed(forward: Method, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    buffers = {
        module: {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
        for module in block.modules()
    }
    contexts = contextlib.nullcontext(), as_it_was(buffers)
    return checkpoint(forward, block, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


def checkpoint_activations(model: GPT) -> None:
    for block in dict.fromkeys(model.blocks):  # a block may stand in the list more than once
        in_training(block, "forward", lambda forward: functools.partial(recomputed, forward))
