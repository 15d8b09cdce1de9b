"""Which fast paths a training run gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from steadygpt import cards
from steadygpt.device import Device, keep_freed_memory
from steadygpt.fast import loss, trials
from steadygpt.fast.compiling import compile_model
from steadygpt.fast.lean_layers import use_lean_layers
from steadygpt.fast.recomputing import checkpoint_activations

if TYPE_CHECKING:
    from model import GPT


def speed_up(
    model: GPT, device: Device, *, compiled: bool, recomputed: bool, pretrained: bool, block_size: int = 0
) -> None:
    """`compiled` and `recomputed` have keys of their own. plain_path switches off the rest.
    `block_size` is the rows' length, which may be less than the model's context."""
    block_size = block_size or model.config.block_size
    fast = not model.config.plain_path
    chunks = loss.chunks_apply(model, device)  # checked before anything is wrapped, so it compiles nothing
    kernels = trials.candidates(device, block_size, training=True, compiled=compiled)
    if fast:
        # A GPU's causal kernels would ignore a window, which shows only in a row that is longer.
        length = block_size if device.where.type == "cuda" else 16
        trials.use_kernels(model, kernels, trials.lazy_trial(model, 1, length, device, training=True), device)
    if fast and device.where.type == "cuda" and cards.current().has_tf32:
        torch.set_float32_matmul_precision("high")
    if fast and device.device == "cpu":
        keep_freed_memory()
    if fast and device.device == "cpu" and not compiled:
        use_lean_layers(model)
    if pretrained and device.dtype != "float32":
        loss.centre_head(model)
    if compiled:
        compile_model(model, device.where)
    if chunks:
        loss.in_chunks(model, loss.chunk_tokens(device.where))
    if recomputed:
        checkpoint_activations(model)
