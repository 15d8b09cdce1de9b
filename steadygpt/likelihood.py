"""The log-probabilities of completions' tokens, in batches, with gradients if those are enabled."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from steadygpt.data.loader import IGNORE
from steadygpt.device import Device
from steadygpt.fast.inference import can_skip_logits

if TYPE_CHECKING:
    from model import GPT

Pair = tuple[list[int], list[int]]  # the ids of a prompt, and of its completion


class Likelihood(NamedTuple):
    log_probs: Tensor  # of each of a completion's tokens
    is_argmax: Tensor  # for each, whether greedy decoding would choose it


def cut_into_windows(prompt: list[int], completion: list[int], block_size: int) -> list[Pair]:
    """Split a long completion into (context, scored tokens) windows. Each token gets the same context as in sampling,
    which cuts a full context to its second half."""
    windows, context = [], prompt[-block_size:]
    while completion:
        room = block_size + 1 - len(context)
        windows.append((context, completion[:room]))
        context, completion = (context + completion[:room])[-max(1, block_size // 2) :], completion[room:]
    return windows


def likelihoods(model: GPT, pairs: list[Pair], batch_tokens: int, device: Device) -> list[Likelihood]:
    """Windows of similar length are scored together, in batches of about `batch_tokens`."""
    cut = [cut_into_windows(prompt, completion, model.config.block_size) for prompt, completion in pairs]
    windows = list(itertools.chain(*cut))
    lengths = [len(context) + len(scored) for context, scored in windows]
    order = sorted(range(len(windows)), key=lambda i: -lengths[i])
    found: dict[int, Likelihood] = {}
    while order:
        count = max(1, batch_tokens // lengths[order[0]])
        batch, order = order[:count], order[count:]
        found.update(zip(batch, score_batch(model, [windows[i] for i in batch], device), strict=True))

    in_order = (found[i] for i in range(len(windows)))
    nothing = torch.zeros(0, device=device.torch_device)  # for an empty completion
    results = []
    for own_windows in cut:
        parts = [Likelihood(nothing, nothing.bool()), *itertools.islice(in_order, len(own_windows))]
        log_probs, is_argmax = zip(*parts, strict=True)
        results.append(Likelihood(torch.cat(log_probs), torch.cat(is_argmax)))
    return results


def score_batch(model: GPT, windows: list[Pair], device: Device) -> list[Likelihood]:
    inputs = [torch.tensor((context + scored)[:-1]) for context, scored in windows]
    targets = [torch.tensor([IGNORE] * (len(context) - 1) + scored) for context, scored in windows]
    x, y = device.move([pad_sequence(inputs, True), pad_sequence(targets, True, padding_value=IGNORE)])
    is_scored = y != IGNORE
    logits = model.logits(model.features(x)[is_scored]) if can_skip_logits(model) else model(x)[is_scored]
    log_probs = -F.cross_entropy(logits.float(), y[is_scored], reduction="none")
    is_argmax = logits.argmax(-1) == y[is_scored]
    counts = [len(scored) for _, scored in windows]
    return list(map(Likelihood, log_probs.split(counts), is_argmax.split(counts)))
