"""The log-probability of each token, given those before it."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import torch

from steadygpt.bars import Bar
from steadygpt.device import Device

if TYPE_CHECKING:
    from model import GPT

BUDGET = 2048  # positions in a batch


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
