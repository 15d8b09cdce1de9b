"""Plain cross-entropy, bits per byte and log-probabilities of a model.

They are taken from its logits, and never from its loss, so nothing else that is optimised can leak in.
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
from steadygpt.progress_bar import Bar

if TYPE_CHECKING:
    from model import GPT

MOST_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 30}  # in one forward pass, unless a single row has more
SLICE = 512  # positions whose fp32 log-probabilities exist at once
BUDGET = 2048  # positions in a batch


class Score(NamedTuple):
    loss: float  # nats a token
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
    most = MOST_LOGITS.get(device.where.type, MOST_LOGITS["cpu"])
    batch_size = min(batch_size, max(1, most // (split.block_size * split.vocab_size)))
    losses, tokens, size = [torch.zeros((), device=device.where)], 0, 0
    # Every rank makes the same number of passes, if need be on an empty row, because FSDP gathers weights in each.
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
            "The rows to be scored hold nothing to predict, as when they are all prompt. Raise val_fraction, or pass "
            "a val_dataset with responses; if the split has some, score more of it (eval_iters, final_eval_tokens, "
            "limit)."
        )
    return Score(nats / tokens, nats / math.log(2) / size, tokens)


class Window(NamedTuple):
    ids: list[int]
    scored: int  # how many of the last ids


class Likelihood(NamedTuple):
    log_probabilities: list[float]
    greedy: bool  # greedy decoding gives these very ids


@torch.inference_mode()
def likelihoods(
    model: GPT, windows: list[Window], budget: int, device: Device, spare_the_head: bool = False
) -> list[Likelihood]:
    """Windows of like length go together, in batches of about `budget` positions. To `spare_the_head` is to
    run it on the scored positions alone."""
    found: dict[int, Likelihood] = {}
    order = sorted(range(len(windows)), key=lambda i: -len(windows[i].ids))
    with Bar("scoring", len(windows), "row") as bar:
        while order:
            width = len(windows[order[0]].ids)
            count = max(1, budget // width)
            batch, order = order[:count], order[count:]
            ids = torch.zeros(len(batch), width, dtype=torch.int64)
            scored = torch.zeros(len(batch), width - 1, dtype=torch.bool)
            for row, window in enumerate(windows[i] for i in batch):
                ids[row, : len(window.ids)] = torch.tensor(window.ids)
                scored[row, len(window.ids) - 1 - window.scored : len(window.ids) - 1] = True
            inputs, wanted = ids[:, :-1].to(device.where, device.indices), ids[:, 1:][scored].to(device.where)
            logits = model.logits(model.features(inputs)[scored]) if spare_the_head else model(inputs)[scored]
            counts = [windows[i].scored for i in batch]
            log_p = logits.float().log_softmax(-1).gather(1, wanted[:, None])[:, 0].split(counts)
            hits = (logits.argmax(-1) == wanted).split(counts)
            for i, own_log_p, own_hits in zip(batch, log_p, hits, strict=True):
                found[i] = Likelihood(own_log_p.tolist(), bool(own_hits.all()))
            bar.advance(len(batch))
    return [found[i] for i in range(len(windows))]


def sliding_windows(ids: list[int], block_size: int) -> list[Window]:
    """They score each id but the first, once. Past the first window, each sees at least half a context."""
    windows: list[Window] = []
    done = 1
    while done < len(ids):
        end = min(len(ids), done + (max(1, block_size // 2) if windows else block_size))
        windows.append(Window(ids[max(0, end - 1 - block_size) : end], end - done))
        done = end
    return windows


def text_log_probabilities(model: GPT, texts: list[list[int]], device: Device) -> list[list[float]]:
    windows = [sliding_windows(ids, model.config.block_size) for ids in texts]
    found = iter(likelihoods(model, list(itertools.chain(*windows)), BUDGET, device))
    return [[p for part in itertools.islice(found, len(own)) for p in part.log_probabilities] for own in windows]
