"""A run's parameters and FLOPs: as it recorded them, or else from the shapes in its checkpoint."""

import math
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from steadygpt.atomic import read_json
from steadygpt.errors import BadInput, notice
from steadygpt.plan.dry_run import training_flops
from steadygpt.run.checkpoint import MODEL, Checkpoint, find_checkpoint


class Size(NamedTuple):
    parameters: int
    flops_per_token: int


def size_of(run: Path) -> Size | None:
    record = read_json(run / "run.json")
    if "parameters" in record:
        return Size(record["parameters"], record["flops_per_token"])
    try:
        return worked_out(find_checkpoint(run, "last", ()))
    except (BadInput, OSError, SafetensorError):
        notice(f"warning: {run} didn't record its parameters and FLOPs, and has no checkpoint to work them out from.")
        return None


def worked_out(saved: Checkpoint) -> Size:
    """Release 0.1 recorded neither. This reads no weights, and needs no model.py."""
    with saved.open(MODEL) as tensors:
        shapes = {name: file.get_slice(name).get_shape() for name, file in tensors.homes.items()}
    matrices = [shape for name, shape in shapes.items() if name.startswith("blocks.") and len(shape) >= 2]
    head = shapes.get("head.weight") or shapes["embed.weight"]  # a tied weight is stored once
    model = saved.manifest["model"]
    head_widths = model["n_layer"] * model["n_head"] * model["head_dim"]
    flops = training_flops(
        sum(map(math.prod, [*matrices, head])), head_widths, saved.manifest["settings"]["block_size"]
    )
    return Size(sum(map(math.prod, shapes.values())), flops)
