"""Tokens to batches. The n-th row of a run is a function of the seed and n alone, so a run resumes exactly, without
replaying earlier batches, and on any number of processes."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steadygpt import old_formats
from steadygpt.data.dataset import NO_DATA, open_dataset
from steadygpt.data.packing import Plan, check_fit, document_windows, fitting_block_size
from steadygpt.data.token_files import Dataset, Split, check_ids
from steadygpt.errors import BadInput
from steadygpt.keys import DataSettings, Settings

IGNORE = -1  # a target that the loss ignores, as in model.py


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
    targets: Tensor  # (B, T), int64, IGNORE where there is no loss
    positions: Tensor | None  # (B, T) in packed rows: 0 at each document's start


def row_lengths(targets: Tensor) -> Tensor:
    """Each row's length, up to its last target. Nothing is learnt from the rest, so it counts as padding."""
    columns = torch.arange(1, targets.size(1) + 1, device=targets.device)
    return (columns * (targets != IGNORE)).amax(1)


def derive_seed(*numbers: int) -> int:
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


Row = Sequence[Sequence[int]]  # pieces of a split: (start, length), or (start, length, leading targets to ignore)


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
        group = step_rows if self.batching == "bucketed" else 1  # rows of similar length stay in one step
        row = shuffled(index // group, count // group, derive_seed(seed, epoch)) * group + index % group
        if self.plan is not None:
            return self.plan[row] if row < self.count else []
        # Each epoch treats the text as a ring, and cuts it into windows from a new offset. The last window
        # overlaps the one before, and ignores the targets that they share.
        overlap = max(0, (row + 1) * size - length)
        return [((derive_seed(seed, epoch, 1) + row * size - overlap) % length, size, overlap)]

    def spread(self, limit: int) -> Iterator[Row]:
        """At most `limit` evenly spaced rows, always the same. All `count` rows cover each target exactly once."""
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

    def assemble(self, rows: list[Row]) -> Batch:
        split, lengths = self.split, [sum(piece[1] for piece in row) for row in rows]
        shape = len(rows), self.block_size if self.batching in ("packed", "padded") or not rows else max(1, *lengths)
        inputs, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        targets = np.full(shape, IGNORE, np.int64)
        for i, row in enumerate(rows):
            at = 0
            for start, length, *ignored in row:
                spans = [(start, min(start + length + 1, split.length))]
                if start + length + 1 > split.length:  # wrap around to the start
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
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), restarts)


class Data:
    """A dataset cut into rows of block_size tokens. This is `data` in train.py."""

    def __init__(self, dataset: Dataset, cfg: Settings) -> None:
        self.dataset, self.cfg, self.tokenizer = dataset, cfg, dataset.tokenizer
        self.others: dict[DataSettings, Data] = {}

    @property
    def has_text(self) -> bool:
        """False if no dataset was named, which suits a train.py that makes its own batches."""
        return bool(self.dataset.settings.dataset)

    def cut(self, split: Split, batching: str) -> Rows:
        if not self.has_text:
            raise BadInput(NO_DATA)
        return Rows(split, batching, self.cfg.model.block_size, self.tokenizer.vocab_size)

    @cached_property
    def train(self) -> Rows:
        return self.cut(self.dataset.train, self.cfg.batching)

    @cached_property
    def val(self) -> Rows:
        """Documents score the same however they are batched, so validation packs them."""
        return self.cut(self.dataset.val, "stream" if self.cfg.batching == "stream" else "packed")

    def batch(self, rows: Iterable[int]) -> Batch:
        """The training rows with these numbers. Each epoch has every row once, in a new order."""
        return self.train.assemble([self.train.training_row(n, self.cfg.seed, self.cfg.rows_per_step) for n in rows])

    def open(self, name: str, **keys: Any) -> "Data":
        """Open another dataset, with the same tokenizer and batching. `keys` are Data keys, such as text_key. A resume
        doesn't check that this dataset is unchanged."""
        settings = DataSettings(dataset=name, data_dir=self.cfg.data_dir, **keys)
        if settings not in self.others:
            dataset = open_dataset(settings, self.tokenizer)
            if self.cfg.batching == "stream" and fitting_block_size(dataset):
                raise BadInput(f"{name} holds chats, which batching=stream would split. Make it the main dataset.")
            check_data_fits(dataset, self.cfg.batching, self.cfg.model.block_size)
            self.others[settings] = Data(dataset, self.cfg)
        return self.others[settings]
