"""Packing documents into rows. The plan of which pieces go in each row is made once, and cached with the tokens.

A chat is trained whole or not at all, since a response without its prompt would teach the wrong thing.
"""

import bisect
import contextlib
import functools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from steadygpt.atomic import commit, is_writable
from steadygpt.data.token_files import (
    DamagedData,
    Dataset,
    DiskArray,
    Split,
    checksum_path,
    open_array,
    write_checksums,
)
from steadygpt.errors import BadInput, notice

WINDOW = 1 << 16  # documents that are packed together: enough to pack tightly, and few enough to bound the memory
OUTLIER = 4  # a chat over this many times the 99th percentile doesn't set block_size, or every row would be slow
UNIT = 64  # a fitted block_size is a multiple of this


def pack(lengths: list[int], capacity: int) -> Iterator[list[int]]:
    """Group indices into rows. Each row starts with the longest piece left, then takes the longest that
    fits, unless two pieces fill what remains exactly."""
    waiting = defaultdict(list)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(waiting)
    while sizes:
        row: list[int] = []
        room = capacity
        while fitting := bisect.bisect_right(sizes, room):
            size = sizes[fitting - 1]
            if row and size != room:
                halves = sizes[bisect.bisect_left(sizes, room / 2) : fitting]
                pairs = (s for s in reversed(halves) if len(waiting.get(room - s, ())) > (2 * s == room))
                size = next(pairs, size)
            row.append(waiting[size].pop())
            room -= size
            if not waiting[size]:
                sizes.pop(bisect.bisect_left(sizes, size))
        yield row


def pieces_of(bounds: np.ndarray, whole: np.ndarray, block_size: int) -> np.ndarray:
    """(start, length) of the documents between these bounds. A document longer than block_size is cut into several
    pieces, or left out if it must stay whole."""
    counts = -(-np.diff(bounds) // block_size)
    counts[whole & (counts > 1)] = 0
    document = np.repeat(np.arange(len(counts)), counts)
    starts = bounds[document] + block_size * (np.arange(len(document)) - (np.cumsum(counts) - counts)[document])
    return np.stack([starts, np.minimum(bounds[document + 1] - starts, block_size)], axis=1)


def document_windows(ends: DiskArray, whole: DiskArray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the boundaries of WINDOW documents at a time, and whether each document must stay whole."""
    for first in range(0, len(ends), WINDOW):
        before, last = ends.read(first - 1, first) if first else [0], min(first + WINDOW, len(ends))
        flags = np.zeros(last - first, bool) if whole is None else whole.read(first, last) > 0
        yield np.concatenate([before, ends.read(first, last)]), flags


def write_plan(ends: DiskArray, whole: DiskArray | None, block_size: int, packed: bool, paths: list[Path]) -> None:
    """Write two files: paths[0] lists the pieces, and paths[1] has the index of each row's first piece."""
    with tempfile.TemporaryDirectory(dir=paths[0].parent, prefix=".plan") as folder:
        temporary = [Path(folder, path.name) for path in paths]
        with temporary[0].open("wb") as pieces_file, temporary[1].open("wb") as rows_file:
            rows_file.write(bytes(8))
            written = longer = 0
            for bounds, flags in document_windows(ends, whole):
                longer += int((np.diff(bounds)[~flags] > block_size).sum())
                pieces = pieces_of(bounds, flags, block_size)
                pieces = pieces[np.argsort(pieces[:, 0] * 2654435761 % 2**32)]  # shuffle adjacent documents apart
                rows = list(pack(pieces[:, 1].tolist(), block_size)) if packed else None
                order = np.concatenate(rows) if rows else np.argsort(pieces[:, 1], kind="stable")
                sizes = [len(row) for row in rows] if rows else [1] * len(pieces)
                pieces_file.write(pieces[order].astype("<i8").tobytes())
                rows_file.write((written + np.cumsum(sizes)).astype("<i8").tobytes())
                written += len(pieces)
        for source, path in zip(temporary, paths, strict=True):
            write_checksums(source)
            commit(checksum_path(source), checksum_path(path))
            commit(source, path)
    if longer:
        notice(f"{longer:,} {ends.paths[0].stem} documents exceed block_size={block_size}, and are split.")


def open_plan(paths: list[Path]) -> tuple[DiskArray, DiskArray] | None:
    """Return None if the plan is missing or damaged."""
    if not all(path.exists() and checksum_path(path).exists() for path in paths):
        return None
    with contextlib.suppress(DamagedData):
        return open_array(paths[0], "<i8"), open_array(paths[1], "<i8")
    notice(f"warning: the plan {paths[1].with_suffix('')} is damaged, so it is made again.")
    return None


@functools.cache
def temporary_plan_folder(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """A place for the plans of a read-only folder. It lasts as long as the process."""
    notice(f"note: {folder} is read-only, so its documents are packed again at each start.")
    return tempfile.TemporaryDirectory()


class Plan:
    """Rows of (start, length) pieces: either packed, or one piece per row, sorted by length."""

    def __init__(self, ends: DiskArray, whole: DiskArray | None, block_size: int, packed: bool) -> None:
        folder, stem = ends.paths[0].parent, f"{ends.paths[0].stem}.{'packed' if packed else 'sorted'}{block_size}"
        stem += "" if whole is None else "w"
        paths = [folder / f"{stem}.{kind}" for kind in ("pieces", "rows")]
        found = open_plan(paths)
        if not found and not is_writable(folder):
            paths = [Path(temporary_plan_folder(folder.absolute()).name, path.name) for path in paths]
            found = open_plan(paths)
        if not found:
            write_plan(ends, whole, block_size, packed, paths)
        self.pieces, self.rows = found or (open_array(path, "<i8") for path in paths)
        self.block_size = block_size

    def __len__(self) -> int:
        return len(self.rows) - 1

    def __getitem__(self, row: int) -> list[list[int]]:
        first, last = self.rows.read(row, row + 2).tolist()
        pieces = self.pieces.read(2 * first, 2 * last).reshape(-1, 2).tolist()
        if not 0 < sum(length for _, length in pieces) <= self.block_size:
            raise DamagedData(self.pieces.paths[0])
        return pieces


def chat_lengths(split: Split) -> np.ndarray:
    if split.ends is None or split.whole is None:
        return np.zeros(0, np.int64)
    lengths = [np.diff(bounds)[whole] for bounds, whole in document_windows(split.ends, split.whole)]
    return np.concatenate(lengths) if lengths else np.zeros(0, np.int64)


def fitting_block_size(data: Dataset) -> int:
    """A block_size that fits all the chats except outliers, or 0 if the data has no chats."""
    lengths = np.concatenate([chat_lengths(data.train), chat_lengths(data.val)])
    if not len(lengths):
        return 0
    usual = lengths[lengths <= OUTLIER * np.quantile(lengths, 0.99, method="higher")]
    return UNIT * math.ceil(usual.max() / UNIT)


def check_fit(splits: dict[str, Split], block_size: int, other_fix: str = "") -> None:
    """Count the chats that are left out, and refuse if that is most of them or all of a split's."""
    lengths = {name: chat_lengths(split) for name, split in splits.items()}
    left_out = {name: int((found > block_size).sum()) for name, found in lengths.items()}
    if not any(left_out.values()):
        return
    everything = np.concatenate(list(lengths.values()))
    counts = " and ".join(f"{count:,} of {len(lengths[name]):,} {name}" for name, count in left_out.items() if count)
    problem = f"{counts} records are longer than block_size={block_size}"
    fix = f"All would fit with --block_size={everything.max()}.{other_fix}"
    is_emptied = any(split.ends is not None and 0 < len(split.ends) == left_out[name] for name, split in splits.items())
    if is_emptied or 2 * sum(left_out.values()) > len(everything):
        raise BadInput(f"{problem}, and a response is never cut off from its prompt. {fix}")
    notice(f"warning: {problem}, and are left out. {fix}")
