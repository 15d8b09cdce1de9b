"""Compute and memory on paper, for MFU, for deciding whether to compile, and for --dry_run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from steadygpt.fast.chunked_loss import chunk_tokens, wants_chunks
from steadygpt.optim.muon import block_matrices

if TYPE_CHECKING:
    from model import GPT

LOGIT_BYTES = 12  # uncompiled, in any dtype: a log-probability and two gradients, all in fp32


def flops_per_token(model: GPT, block_size: int) -> int:
    """Every expert counts, whether or not a token is routed to it."""
    weights = sum(p.numel() for p in block_matrices(model.blocks)) + model.head.weight.numel()
    return training_flops(weights, len(model.blocks) * model.config.n_head * model.config.head_dim, block_size)


def training_flops(weights: int, head_widths: int, block_size: int) -> int:
    """For one token, forward and backward: 6 for each weight in a matmul, and attention's two products over the whole
    block. `head_widths` is the sum over all heads of all layers."""
    return 6 * weights + 12 * head_widths * block_size


def memory_per_device(model: GPT, settings: Mapping[str, Any], ranks: int) -> int:
    """Bytes: weights, gradients and optimizer state in fp32, and one batch's activations. A rough guide."""
    weights = sum(p.numel() for p in model.parameters())
    learning = [p for p in model.parameters() if p.requires_grad]
    one_average = block_matrices(model.blocks) if settings["optimizer"] == "muon" else set()
    gradients_and_state = sum(p.numel() * (2 if p in one_average else 3) for p in learning)
    lasting = 4 * (weights + gradients_and_state) // (ranks if settings["parallel"] == "fsdp" else 1)

    vocab, width = model.head.weight.shape
    size = 4 if settings["dtype"] == "float32" else 2  # of an activation
    share = settings["batch_size"] * settings["gradient_accumulation_steps"] // ranks
    tokens = min(settings["batch_size"], share) * settings["block_size"]
    # A block keeps each matmul's input and output, and a few fp32 copies of the residual stream.
    block = size * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in block_matrices(model.blocks[0])) + 24 * width
    if settings["batching"] == "packed":  # and each row's mask
        block += size * settings["block_size"]
    depth = len(model.blocks)
    activations = tokens * (block + 4 * width * depth if settings["activation_checkpointing"] else block * depth)
    at_once = tokens
    if wants_chunks(model, settings["dtype"]):
        at_once = min(tokens, max(settings["block_size"], chunk_tokens(torch.device(settings["device"]))))
    logits = at_once * vocab * LOGIT_BYTES
    casts = 2 * weights if size == 2 else 0
    return lasting + casts + activations + logits


def plan(model: GPT, settings: Mapping[str, Any], rows_per_epoch: int, ranks: int) -> dict[str, Any]:
    rows, steps = settings["batch_size"] * settings["gradient_accumulation_steps"], settings["max_iters"]
    tokens = rows * settings["block_size"]
    return {
        "parameters": sum(p.numel() for p in model.parameters()),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "steps": steps,
        "tokens_per_step": tokens,
        "total_flops": float(flops_per_token(model, settings["block_size"]) * tokens * steps),
        "passes": steps * rows / rows_per_epoch,
        "estimated_gb_per_device": round(memory_per_device(model, settings, ranks) / 1e9, 3),
    }
