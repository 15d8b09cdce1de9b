"""Loss and bits per byte over fixed rows, shared between ranks. Draws no random numbers."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from steadygpt.datasets.batching import IGNORE, Row, Rows
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.text.tokenizer import Tokenizer


class Score(NamedTuple):
    loss: float  # nats a token
    bpb: float
    tokens: int


@torch.no_grad()
def evaluate(
    model: nn.Module,
    split: Rows,
    rows: Iterable[Row],
    batch_size: int,
    tokenizer: Tokenizer,
    device: Device,
    world: World,
) -> Score:
    was_training, rows = model.training, iter(rows)
    model.eval()
    losses, tokens, size = [torch.zeros((), device=device.where)], 0, 0
    # Every rank makes the same number of passes, if need be on an empty row, because FSDP gathers weights in each.
    with device.autocast():
        while group := list(itertools.islice(rows, batch_size * world.size)):
            batch = split.assemble(group[world.rank :: world.size] or [[]])
            losses.append(model(*batch.on(device.where, device.indices)))
            tokens += batch.counted
            size += int(tokenizer.byte_lengths[batch.targets[batch.targets != IGNORE].numpy()].sum())
    model.train(was_training)
    nats = math.fsum(world.sum_on_device(torch.stack(losses)).tolist())
    tokens, size = world.sum(tokens, size)
    return Score(nats / tokens, nats / math.log(2) / size, tokens) if tokens else Score(math.nan, math.nan, 0)
