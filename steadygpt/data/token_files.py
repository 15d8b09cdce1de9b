"""Token files on disk, and their checksums: steadygpt's prepared folders, nanoGPT's folders and llm.c's shards."""

import bisect
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from steadygpt import old_formats
from steadygpt.atomic import fingerprint, sha256
from steadygpt.data.opening import refuse_pointer
from steadygpt.data.splits import SPLITS
from steadygpt.data.tokenizer import Tokenizer, load_tokenizer
from steadygpt.errors import BadInput
from steadygpt.keys import DataSettings

BLOCK = 1 << 14  # bytes that each checksum covers
SAMPLES = 64  # how many evenly spaced places in a file are checked when it is opened
HASHED_BYTES = 1 << 28  # files of up to this total size are quick enough to hash at each start
SHARD_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic number that starts an llm.c shard's header


class DamagedData(BadInput):
    def __init__(self, path: Path) -> None:
        """`path` is a prepared folder, or a file in one."""
        folder = path if path.is_dir() else path.parent
        super().__init__(
            f"{path} is damaged. Restore it from a copy, or delete {folder} and pass the text again, "
            "which prepares it again."
        )


def checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def write_checksums(path: Path) -> None:
    """The file's size in 8 bytes, then each block's CRC-32 in 4."""
    with path.open("rb") as file, checksum_path(path).open("wb") as sums:
        sums.write(path.stat().st_size.to_bytes(8, "little"))
        while block := file.read(BLOCK):
            sums.write(zlib.crc32(block).to_bytes(4, "little"))


class DiskArray:
    """One or more files as one array. Unlike a memory map, it adds nothing to a process's resident memory however
    much of it is read."""

    def __init__(self, paths: Sequence[Path], dtype: DTypeLike, header: int = 0) -> None:
        self.paths, self.dtype, self.header = list(paths), np.dtype(dtype), header
        sizes = [(path.stat().st_size - header) // self.dtype.itemsize for path in paths]
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.opened: tuple[int, Any] = (-1, None)

    def __len__(self) -> int:
        return self.bounds[-1]

    def __del__(self) -> None:
        if getattr(self, "opened", (-1,))[0] >= 0:
            self.opened[1].close()

    def read(self, start: int, stop: int) -> np.ndarray:
        data = b""
        while start < stop:
            i = bisect.bisect_right(self.bounds, start) - 1
            if self.opened[0] != i:
                self.__del__()
                self.opened = i, self.paths[i].open("rb")
            count, file = min(stop, self.bounds[i + 1]) - start, self.opened[1]
            file.seek(self.header + (start - self.bounds[i]) * self.dtype.itemsize)
            part = file.read(count * self.dtype.itemsize)
            if len(part) < count * self.dtype.itemsize:
                raise BadInput(f"{self.paths[i]} has shrunk since it was opened. Restore it.")
            data += part
            start += count
        return np.frombuffer(data, self.dtype)


class CheckedArray(DiskArray):
    """Each block is checked when it is first read. So nothing unchecked is used, and opening takes the same short
    time at any size."""

    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        super().__init__([path], dtype)
        self.sums = DiskArray([checksum_path(path)], "<u4", header=8)
        self.per_block = BLOCK // self.dtype.itemsize
        size = path.stat().st_size
        blocks = (size + BLOCK - 1) // BLOCK
        with checksum_path(path).open("rb") as file:
            if file.read(8) != size.to_bytes(8, "little") or checksum_path(path).stat().st_size != 8 + 4 * blocks:
                raise DamagedData(path)
        self.checked = bytearray(blocks)
        for block in range(blocks - 1, -1, -max(1, blocks // SAMPLES)):  # spot-check before the run starts
            self.check(block)

    def check(self, block: int) -> None:
        first = block * self.per_block
        content = super().read(first, min(first + self.per_block, len(self)))
        if zlib.crc32(content.data) != self.sums.read(block, block + 1)[0]:
            raise DamagedData(self.paths[0])
        self.checked[block] = True

    def read(self, start: int, stop: int) -> np.ndarray:
        for block in range(start // self.per_block, (stop - 1) // self.per_block + 1):
            if not self.checked[block]:
                self.check(block)
        return super().read(start, stop)


def open_array(path: Path, dtype: DTypeLike) -> DiskArray:
    return CheckedArray(path, dtype) if checksum_path(path).exists() else DiskArray([path], dtype)


@dataclass
class Split:
    tokens: DiskArray
    start: int  # the split is tokens[start : start + length]
    length: int
    ends: DiskArray | None = None  # the index of each document's last target, which is the next one's first input
    scored: DiskArray | None = None  # the loss mask, with 1 for each scored token. None if all are scored.
    whole: DiskArray | None = None  # 1 for each document that is a chat, and may not be split

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens.read(self.start + start, self.start + stop)


@dataclass
class Dataset:
    train: Split
    val: Split
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens, so it is the same if they move
    folder: Path
    version: int = old_formats.DATA_VERSION
    counts: dict[str, int] = field(default_factory=dict)  # what was read, skipped and replaced in preparing it
    unused: Sequence[tuple[Any, str, str]] = ()  # rules for warn_unused: the settings that this data has no use for
    commits: dict[str, str] = field(default_factory=dict)  # the commit of each hub repository that it came from
    settings: DataSettings = field(default_factory=DataSettings)  # as it was opened, with every key filled in

    def estimate_text_bytes(self) -> int:
        """Estimate the size of the decoded training text, from evenly spaced samples of its tokens."""
        split = self.train
        starts = range(0, split.length, max(1024, split.length // SAMPLES))
        ids = np.concatenate([split.read(start, min(start + 1024, split.length)) for start in starts])
        return round(split.length * self.tokenizer.byte_lengths[ids].mean())


def is_prepared(folder: Path) -> bool:
    """This is true even if a file is missing, so that the rest isn't mistaken for nanoGPT's tokens."""
    whole = all((folder / name).is_file() for name in ("meta.json", "tokenizer.json", "train.bin"))
    listed = (folder / "meta.json").is_file() and b'"train.bin": ' in (folder / "meta.json").read_bytes()
    return whole or listed or checksum_path(folder / "train.bin").is_file()


def read_meta(folder: Path) -> dict[str, Any]:
    """Read meta.json, and check that each file that it lists exists and has the right size."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        old_formats.refuse_newer(folder, "data", meta["version"], old_formats.DATA_VERSION)
        if not {"train.bin", "val.bin", "tokenizer.json"} <= meta["sizes"].keys() or not meta["fingerprint"]:
            raise DamagedData(folder / "meta.json")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise DamagedData(folder / "meta.json") from None
    for name, size in meta["sizes"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise DamagedData(folder / name)
    try:
        return old_formats.upgrade_data_meta(folder, meta, HASHED_BYTES)
    except ValueError:
        raise DamagedData(folder) from None


def open_prepared(folder: Path) -> Dataset:
    meta = read_meta(folder)
    sizes = meta["sizes"]
    open_array(folder / "tokenizer.json", "u1").read(0, sizes["tokenizer.json"])  # reading verifies its checksums
    tokenizer = load_tokenizer(folder / "tokenizer.json")

    def open_split(name: str) -> Split:
        tokens = open_array(folder / f"{name}.bin", tokenizer.id_type)
        ends = open_array(folder / f"{name}.ends", "<i8") if tokenizer.documents else None
        has_masks = tokenizer.template or f"{name}.scored" in sizes
        scored = open_array(folder / f"{name}.scored", "u1") if has_masks else None
        whole = open_array(folder / f"{name}.whole", "u1") if f"{name}.whole" in sizes else None
        return Split(tokens, 0, len(tokens), ends, scored, whole)

    train, val = open_split("train"), open_split("val")
    if not meta["checked"]:
        check_samples([train, val], tokenizer)
    return Dataset(train, val, tokenizer, str(meta["fingerprint"]), folder, meta["version"], meta["counts"])


def fingerprint_of(folder: Path, names: Iterable[str]) -> str:
    """The tokens' fingerprint. It leaves out the .whole files, which only affect packing."""
    return fingerprint([sha256(folder / name) for name in sorted(names) if not name.endswith(".whole")])


def find_token_files(files: list[Path]) -> list[Path]:
    """The .bin files that are named after a split, such as train.bin, or are llm.c's shards. If there are none, other
    .bin files count if they are the only files, or come with a meta.pkl."""
    bins = [path for path in files if path.suffix.lower() == ".bin"]
    for path in bins:
        refuse_pointer(path)
    known = [path for path in bins if path.stem.lower() in SPLITS or shard_type(path)]
    return known or (bins if bins == files or any(path.name == "meta.pkl" for path in files) else [])


def shard_type(path: Path) -> str | None:
    header = np.fromfile(path, "<i4", count=3)
    dtype = SHARD_TYPES.get(int(header[0])) if len(header) == 3 else None
    if dtype and path.stat().st_size != 1024 + int(header[2]) * np.dtype(dtype).itemsize:
        raise BadInput(f"{path} doesn't hold the {header[2]:,} tokens that its header states. Download it again.")
    return dtype


def open_in_place(files: list[Path], val_files: list[Path], val_fraction: float, tokenizer: Tokenizer) -> Dataset:
    """Validation is `val_files`, or else the tail of the tokens."""
    types = {shard_type(path) for path in files + val_files}
    if len(types) > 1:
        raise BadInput(f"The token files in {files[0].parent} are of different formats. Pass those of one kind.")
    dtype = types.pop()
    train, val = (DiskArray(group, dtype or tokenizer.id_type, 1024 if dtype else 0) for group in (files, val_files))
    if val_files and val_files != files:
        splits = Split(train, 0, len(train)), Split(val, 0, len(val))
    else:
        cut = int(len(train) * (1 - val_fraction))
        splits = Split(train, 0, cut), Split(train, cut, len(train) - cut)
    identity = fingerprint([check_samples(splits, tokenizer), [split.length for split in splits]])
    return Dataset(*splits, tokenizer, identity, files[0].parent)


def check_samples(splits: Sequence[Split], tokenizer: Tokenizer) -> str:
    """Spot-check tokens that have no checksums, since reading them all would take minutes. Return the samples' hash."""
    digest = hashlib.sha256()
    for split in splits:
        for start in range(0, split.length, max(1 << 16, split.length // SAMPLES)):
            sample = split.read(start, min(start + (1 << 16), split.length))
            check_ids(sample, tokenizer.vocab_size)
            if len(sample) >= 256 and not (sample[::2].any() and sample[1::2].any()):
                raise BadInput(
                    f"At least every other id in a part of {split.tokens.paths[0]} is zero. Either the file is "
                    f"damaged, or its ids aren't {sample.dtype}. Download or write it again."
                )
            digest.update(sample.tobytes())
    return digest.hexdigest()


def check_ids(ids: np.ndarray, vocab_size: int) -> None:
    if ids.max(initial=0) >= vocab_size:
        raise BadInput(
            f"The data holds token id {ids.max()}, and the tokenizer has {vocab_size} ids. "
            "Name the --tokenizer that made it or its --vocab_size, or prepare from the text."
        )
