"""Which fast paths a training run gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from steadygpt.device import Device, current_gpu, keep_freed_memory
from steadygpt.fast import chunked_loss, self_check
from steadygpt.fast.compile import checkpoint_activations, compile_model
from steadygpt.fast.linear import use_lean_layers

if TYPE_CHECKING:
    from model import GPT


def speed_up(
    model: GPT, device: Device, *, compiled: bool, recomputed: bool, pretrained: bool, block_size: int = 0
) -> None:
    """`compiled` and `recomputed` have keys of their own. plain_path switches off the rest.
    `block_size` is the rows' length, which may be less than the model's context."""
    block_size = block_size or model.config.block_size
    fast = not model.config.plain_path
    chunks = chunked_loss.chunks_apply(model, device)  # checked before anything is wrapped, so it compiles nothing
    kernels = self_check.candidates(device, block_size, training=True, compiled=compiled)
    if fast:
        # A GPU's causal kernels would ignore a window, which shows only in a row that is longer.
        length = block_size if device.where.type == "cuda" else 16
        self_check.use_kernels(model, kernels, self_check.lazy_trial(model, 1, length, device, training=True), device)
    if fast and device.where.type == "cuda" and current_gpu().has_tf32:
        torch.set_float32_matmul_precision("high")
    if fast and device.device == "cpu":
        keep_freed_memory()
    if fast and device.device == "cpu" and not compiled:
        use_lean_layers(model)
    if pretrained and device.dtype != "float32":
        chunked_loss.centre_head(model)
    if compiled:
        compile_model(model, device.where)
    if chunks:
        chunked_loss.in_chunks(model, chunked_loss.chunk_tokens(device.where))
    if recomputed:
        checkpoint_activations(model)
