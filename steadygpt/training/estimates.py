"""Compute and memory on paper, for MFU, for deciding whether to compile, and for --dry_run."""

from typing import Any


def flops_per_token(model: Any, block_size: int) -> int:
    """Forward and backward: 6 for each weight in a matmul, and attention's two products over the whole block."""
    matrices = sum(p.numel() for p in model.blocks.parameters() if p.ndim == 2) + model.head.weight.numel()
    return int(6 * matrices + 12 * len(model.blocks) * model.head.weight.size(1) * block_size)


def memory_per_device(model: Any, settings: dict[str, Any], ranks: int) -> int:
    """Bytes: weights, gradients and optimizer state in fp32, and one batch's activations. A rough guide."""
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    muon = settings["optimizer"] == "muon"
    state = sum(p.numel() * (1 if muon and p.ndim == 2 and n.startswith("blocks.") else 2) for n, p in learning.items())
    lasting = 4 * (sum(p.numel() for p in model.parameters()) + sum(p.numel() for p in learning.values()) + state)
    vocab, width = model.head.weight.shape
    half = 4 if settings["dtype"] == "float32" else 2
    share = settings["batch_size"] * settings["gradient_accumulation_steps"] // ranks
    tokens = min(settings["batch_size"], share) * settings["block_size"]
    # A block keeps each matmul's input and output, and a few fp32 copies of the residual stream.
    block = half * sum(sum(p.shape) for p in model.blocks[0].parameters() if p.ndim == 2) + 24 * width
    depth = len(model.blocks)
    activations = tokens * (block + 4 * width * depth if settings["activation_checkpointing"] else block * depth)
    logits = min(tokens, 512 if settings["device"] == "cpu" else 8192) * vocab * (4 + 2 * half)
    casts = 2 * sum(p.numel() for p in model.parameters()) if half == 2 else 0
    return int(lasting // (ranks if settings["parallel"] == "fsdp" else 1) + casts + activations + logits)


def plan(model: Any, settings: dict[str, Any], rows_per_pass: int, ranks: int) -> dict[str, Any]:
    rows, steps = settings["batch_size"] * settings["gradient_accumulation_steps"], settings["max_iters"]
    tokens = rows * settings["block_size"]
    return {
        "parameters": sum(p.numel() for p in model.parameters()),
        "trained_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "steps": steps,
        "tokens_per_step": tokens,
        "total_flops": float(flops_per_token(model, settings["block_size"]) * tokens * steps),
        "passes": steps * rows / rows_per_pass,
        "estimated_gb_per_device": round(memory_per_device(model, settings, ranks) / 1e9, 3),
    }
