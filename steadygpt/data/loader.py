"""Tokens to batches. The n-th row of a run is a function of the seed and n alone, so a run resumes at once,
exactly, and on any number of processes."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadygpt import old_formats
from steadygpt.data.packing import Plan, check_fit, document_windows
from steadygpt.data.token_files import Dataset, Split, check_ids
from steadygpt.distributed import World
from steadygpt.errors import BadInput
from steadygpt.keys import BatchSettings

IGNORE = -1  # a target that the loss leaves out, as in model.py


def check_data_fits(data: Dataset, batching: str, block_size: int) -> None:
    check_fit({"training": data.train, "validation": data.val}, block_size)
    old_formats.warn_if_chats_are_split(data, block_size)
    needed = block_size + 1 if batching == "stream" else 2
    if data.train.length < needed or data.val.length < 2:
        raise BadInput(
            f"The text is too short: {data.train.length} training and {data.val.length} validation tokens, where "
            f"{needed} and 2 are needed. Add text, lower block_size={block_size}, or change val_fraction."
        )


class Batch(NamedTuple):
    inputs: Tensor  # (B, T)
    targets: Tensor  # (B, T), int64, IGNORE where the loss doesn't look
    positions: Tensor | None  # (B, T) in packed rows: 0 at each document's start
    tokens: int  # inputs that aren't padding
    counted: int  # targets that aren't IGNORE

    def on(self, device: torch.device, index_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
        """The model's arguments. On CUDA the copies come from pinned memory, and don't make the host wait."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        positions = None if self.positions is None else move(self.positions)
        return move(self.inputs.to(index_dtype)), move(self.targets), positions


class Step(NamedTuple):
    """What one update learns from. The batches are this rank's, and the counts are of all ranks."""

    batches: list[Batch]
    tokens: int  # inputs that aren't padding
    targets: int  # that the loss counts
    positions: int  # inputs, padding and all
    seed: int  # of its dropout

    @classmethod
    def of(cls, batches: list[Batch], seed: int, world: World) -> "Step":
        tokens, targets, positions = world.sum(
            sum(batch.tokens for batch in batches),
            sum(batch.counted for batch in batches),
            sum(batch.inputs.numel() for batch in batches),
        )
        return cls(batches, tokens, targets, positions, seed)


def mix(*numbers: int) -> int:
    """A 63-bit seed from integers of any size."""
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:8]) >> 1


def shuffled(index: int, count: int, key: int) -> int:
    """Where a random permutation of range(count) sends index, without building the permutation:
    a Feistel network on the next power of four, repeated until it lands in range."""
    half = max(1, math.ceil((count - 1).bit_length() / 2))
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for salt in range(4):
            noise = (right + key + salt * 0xD1B54A32D192ED03) * 0x9E3779B97F4A7C15 % 2**64
            left, right = right, left ^ ((noise ^ noise >> 29) * 0xBF58476D1CE4E5B9 >> 40 & mask)
        if (index := left << half | right) < count:
            return index


Row = Sequence[Sequence[int]]  # pieces (start, length), or (start, length, how many first targets to ignore)


class Rows:
    """A split, cut into rows."""

    def __init__(self, split: Split, batching: str, block_size: int, vocab_size: int) -> None:
        self.split, self.batching, self.block_size, self.vocab_size = split, batching, block_size, vocab_size
        self.plan = None
        if batching != "stream" and split.ends is not None:
            self.plan = Plan(split.ends, split.whole, block_size, packed=batching == "packed")
        self.count = math.ceil((split.length - 1) / block_size) if self.plan is None else len(self.plan)

    def per_epoch(self, step_rows: int) -> int:
        if self.batching == "stream":
            return math.ceil(self.split.length / self.block_size)
        return math.ceil(self.count / step_rows) * step_rows if self.batching == "bucketed" else self.count

    def training_row(self, n: int, seed: int, step_rows: int) -> Row:
        count, size, length = self.per_epoch(step_rows), self.block_size, self.split.length
        epoch, index = divmod(n, count)
        group = step_rows if self.batching == "bucketed" else 1  # neighbours in length stay together
        row = shuffled(index // group, count // group, mix(seed, epoch)) * group + index % group
        if self.plan is not None:
            return self.plan[row] if row < self.count else []
        # Each pass lays its windows round the text as a ring, from a fresh start. The last one
        # reaches back over the one before, and ignores the targets that they share.
        overlap = max(0, (row + 1) * size - length)
        return [((mix(seed, epoch, 1) + row * size - overlap) % length, size, overlap)]

    def training_steps(self, done: int, seed: int, settings: BatchSettings, world: World) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step, after `done` rows."""
        share = settings.rows_per_step // world.size
        for first in itertools.count(done + world.rank * share, settings.rows_per_step):
            rows = (self.training_row(n, seed, settings.rows_per_step) for n in range(first, first + share))
            yield list(self.batches(rows, settings.batch_size))

    def spread(self, limit: int) -> Iterator[Row]:
        """At most `limit` rows, evenly spaced and always the same. All of them cover each target once."""
        limit = min(limit, self.count)
        for row in (i * self.count // limit for i in range(limit)):
            if self.plan is not None:
                yield self.plan[row]
            else:
                start = row * self.block_size
                yield [(start, min(self.block_size, self.split.length - 1 - start))]

    def sliding(self, stride: int) -> Iterator[Row]:
        """Overlapping windows within each document, or over the whole text, that score each target once."""
        ends = None if self.plan is None else self.split.ends
        everything = [np.array([0, self.split.length - 1])]
        for bounds in everything if ends is None else (bounds for bounds, _ in document_windows(ends, None)):
            for first, last in itertools.pairwise(bounds.tolist()):
                for start in range(first, max(last - self.block_size + stride, first + 1), stride):
                    scored_before = self.block_size - stride if start > first else 0
                    yield [(start, min(self.block_size, last - start), scored_before)]

    def batches(self, rows: Iterable[Row], batch_size: int) -> Iterator[Batch]:
        rows = iter(rows)
        while group := list(itertools.islice(rows, batch_size)):
            yield self.assemble(group)

    def assemble(self, rows: list[Row]) -> Batch:
        split, lengths = self.split, [sum(piece[1] for piece in row) for row in rows]
        shape = len(rows), self.block_size if self.batching in ("packed", "padded") else max(1, *lengths)
        inputs, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        targets = np.full(shape, IGNORE, np.int64)
        for i, row in enumerate(rows):
            at = 0
            for start, length, *ignored in row:
                spans = [(start, min(start + length + 1, split.length))]
                if start + length + 1 > split.length:  # round the ring
                    spans.append((0, start + length + 1 - split.length))
                ids = np.concatenate([split.read(*span) for span in spans])
                place = i, slice(at, at + length)
                inputs[place], targets[place], positions[place] = ids[:-1], ids[1:], np.arange(length)
                if split.scored is not None:
                    targets[place][np.concatenate([split.scored.read(*span) for span in spans])[1:] == 0] = IGNORE
                targets[i, at : at + sum(ignored)] = IGNORE
                at += length
        check_ids(np.maximum(inputs, targets), self.vocab_size)
        restarts = torch.from_numpy(positions) if self.batching == "packed" else None
        counted = int((targets != IGNORE).sum())
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), restarts, sum(lengths), counted)


def validation_rows(data: Dataset, batching: str, block_size: int) -> Rows:
    """Documents score the same however they are batched, so validation packs them."""
    return Rows(data.val, "stream" if batching == "stream" else "packed", block_size, data.tokenizer.vocab_size)


def prefetched(steps: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
    """Build the next step's batches on a thread while the device works on this one's."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(steps.__next__)
        while True:
            ready, coming = coming.result(), pool.submit(steps.__next__)
            yield ready
