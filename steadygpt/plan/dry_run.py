"""Compute and memory on paper, for --dry_run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from steadygpt.data.token_files import Dataset
from steadygpt.errors import notice
from steadygpt.fast.chunked_loss import chunk_tokens, wants_chunks
from steadygpt.fast.flops import count_flops
from steadygpt.keys import Settings
from steadygpt.optim.muon import block_matrices
from steadygpt.settings import Facts, estimate_flops

if TYPE_CHECKING:
    from model import GPT

LOGIT_BYTES = 12  # uncompiled, in any dtype: a log-probability and two gradients, all in fp32


def total_flops(model: GPT, cfg: Settings) -> int:
    """If every row is full. A dry run's model has shapes but no values, so one that routes tokens by their values
    can't be counted, and gets the stock model's figure."""
    block_size = cfg.model.block_size
    tokens = torch.zeros(1, block_size, dtype=torch.int64, device="meta")
    try:
        flops = count_flops(model, (tokens, tokens))
    except Exception:
        notice("note: this model can't run without weights, so total_flops is that of the stock model.")
        return estimate_flops(cfg)
    return flops.per_token(block_size) * block_size * cfg.rows_per_step * cfg.max_iters


def memory_per_device(model: GPT, cfg: Settings, ranks: int) -> int:
    """Bytes: weights, gradients and optimizer state in fp32, and one batch's activations. A rough guide."""
    weights = sum(p.numel() for p in model.parameters())
    learning = [p for p in model.parameters() if p.requires_grad]
    one_average = block_matrices(model.blocks) if cfg.optimizer == "muon" else set()
    gradients_and_state = sum(p.numel() * (2 if p in one_average else 3) for p in learning)
    lasting = 4 * (weights + gradients_and_state) // (ranks if cfg.parallel == "fsdp" else 1)

    vocab, width = model.head.weight.shape
    size = 4 if cfg.dtype == "float32" else 2  # of an activation
    share = cfg.rows_per_step // ranks
    tokens = min(cfg.batch_size, share) * cfg.model.block_size
    # A block keeps each matmul's input and output, and a few fp32 copies of the residual stream.
    block = size * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in block_matrices(model.blocks[0])) + 24 * width
    if cfg.batching == "packed":  # and each row's mask
        block += size * cfg.model.block_size
    depth = len(model.blocks)
    activations = tokens * (block + 4 * width * depth if cfg.activation_checkpointing else block * depth)
    at_once = tokens
    if wants_chunks(model, cfg.dtype):
        at_once = min(tokens, max(cfg.model.block_size, chunk_tokens(torch.device(cfg.device))))
    logits = at_once * vocab * LOGIT_BYTES
    casts = 2 * weights if size == 2 else 0
    return lasting + casts + activations + logits


def measure_size(model: GPT, cfg: Settings, data: Dataset, facts: Facts) -> dict[str, Any]:
    """What --dry_run prints."""
    rows, block_size = cfg.rows_per_step, cfg.model.block_size
    size = {
        "parameters": sum(p.numel() for p in model.parameters()),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "steps": cfg.max_iters,
        "tokens_per_step": rows * block_size,
        "total_flops": float(total_flops(model, cfg) if cfg.dry_run else estimate_flops(cfg)),
        "passes": cfg.max_iters * rows / facts.rows_per_epoch(cfg.batching, block_size, rows) if cfg.dataset else 0,
        "estimated_gb_per_device": round(memory_per_device(model, cfg, facts.processes) / 1e9, 3),
    }
    return size | ({"estimated_tokens": data.train.length} if data.is_guess else {})
