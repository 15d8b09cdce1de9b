"""Plain cross-entropy and bits per byte of a model.

They are computed from its logits and never from its loss, so auxiliary loss terms can't affect them.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from steadygpt.data.loader import IGNORE, Row, Rows
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from model import GPT

MAX_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 30}  # logits in one forward pass, unless a single row has more
SLICE = 512  # positions whose fp32 log-probabilities exist at once


class Score(NamedTuple):
    loss: float  # nats per token
    bpb: float
    tokens: int


def perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    total = torch.zeros((), device=logits.device)
    for some, wanted in zip(logits.flatten(0, 1).split(SLICE), targets.flatten().split(SLICE), strict=True):
        total += F.cross_entropy(some.float(), wanted, ignore_index=IGNORE, reduction="sum")
    return total


@torch.no_grad()
def score_rows(
    model: GPT,
    split: Rows,
    rows: Iterable[Row],
    batch_size: int,
    tokenizer: Tokenizer,
    device: Device,
    world: World,
) -> Score:
    was_training, rows = model.training, iter(rows)
    model.train(False)
    most = MAX_LOGITS.get(device.torch_device.type, MAX_LOGITS["cpu"])
    batch_size = min(batch_size, max(1, most // (split.block_size * split.vocab_size)))
    losses, tokens, size = [torch.zeros((), device=device.torch_device)], 0, 0
    # FSDP gathers weights in each forward pass, so a rank with no rows left still runs one, on an empty row.
    with device.autocast():
        while group := list(itertools.islice(rows, batch_size * world.size)):
            batch = split.assemble(group[world.rank :: world.size] or [[]])
            inputs, targets, positions = device.move(batch)
            losses.append(cross_entropy(model(inputs, None, positions), targets))
            scored = batch.targets[batch.targets != IGNORE].numpy()
            tokens += len(scored)
            size += int(tokenizer.byte_lengths[scored].sum())
    model.train(was_training)
    world.reshard(model)
    nats = math.fsum(world.sum_on_device(torch.stack(losses)).tolist())
    tokens, size = world.sum(tokens, size)
    if not tokens:
        raise BadInput(
            "The rows to be scored have nothing to predict. They may all be prompts. Raise val_fraction, or pass "
            "a val_dataset with responses; if the split has some, score more of it (eval_iters, final_eval_tokens, "
            "limit)."
        )
    return Score(nats / tokens, nats / math.log(2) / size, tokens)
