"""Token files on disk: steadygpt's prepared folders, nanoGPT's folders and llm.c's shards."""

import bisect
import hashlib
import itertools
import pickle
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.errors import BadInput
from steadygpt.files import fingerprint, read_json
from steadygpt.text.tokenizer import Tokenizer, char_tokenizer, load_tokenizer

FORMAT_VERSION = 1
SHARD_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the 256 int32s that head an llm.c shard


class DiskArray:
    """Numbers in one or more files, read a slice at a time. Unlike a memory map, it adds nothing to a
    process's resident memory however much of it is read."""

    def __init__(self, paths: Sequence[Path], dtype: str, header: int = 0) -> None:
        self.paths, self.dtype, self.header = list(paths), np.dtype(dtype), header
        sizes = [(path.stat().st_size - header) // self.dtype.itemsize for path in paths]
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.opened: tuple[int, Any] = (-1, None)
        self.lock = threading.Lock()  # the prefetching thread reads too

    def __len__(self) -> int:
        return self.bounds[-1]

    def __del__(self) -> None:
        if getattr(self, "opened", (-1,))[0] >= 0:
            self.opened[1].close()

    def read(self, start: int, stop: int) -> np.ndarray:
        data = b""
        with self.lock:
            while start < stop:
                i = bisect.bisect_right(self.bounds, start) - 1
                if self.opened[0] != i:
                    self.__del__()
                    self.opened = i, self.paths[i].open("rb")
                count, file = min(stop, self.bounds[i + 1]) - start, self.opened[1]
                file.seek(self.header + (start - self.bounds[i]) * self.dtype.itemsize)
                data += file.read(count * self.dtype.itemsize)
                start += count
        return np.frombuffer(data, self.dtype)


@dataclass
class Split:
    tokens: DiskArray
    start: int  # the split is tokens[start : start + length]
    length: int
    ends: DiskArray | None = None  # where each document's closing end-of-text token stands; one also opens the file
    scored: DiskArray | None = None  # 1 for each token that the loss counts, if it doesn't count all

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.tokens.read(self.start + start, self.start + stop)


@dataclass
class Dataset:
    train: Split
    val: Split
    tokenizer: Tokenizer
    fingerprint: str  # of the tokens, wherever they lie
    folder: Path
    unused: Sequence[tuple[Any, str, str]] = ()  # rules for warn_unused: the settings that this data has no use for


def is_prepared(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("meta.json", "tokenizer.json", "train.bin"))


def open_prepared(folder: Path) -> Dataset:
    meta = read_json(folder / "meta.json")
    if meta.get("version") != FORMAT_VERSION:
        raise BadInput(f"{folder} has data format {meta.get('version')}, not {FORMAT_VERSION}. Upgrade steadygpt.")
    for name, size in meta["sizes"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise BadInput(f"{folder / name} is damaged. Delete {folder}, and the tokens will be prepared again.")

    def split(side: str) -> Split:
        tokens, ends, scored = (
            DiskArray([folder / f"{side}.{kind}"], dtype) if f"{side}.{kind}" in meta["sizes"] else None
            for kind, dtype in (("bin", meta["dtype"]), ("ends", "<i8"), ("scored", "u1"))
        )
        assert tokens is not None
        return Split(tokens, 0, len(tokens), ends, scored)

    return Dataset(split("train"), split("val"), load_tokenizer(folder / "tokenizer.json"), meta["fingerprint"], folder)


class DataOnly(pickle.Unpickler):
    """Reads numbers, strings, lists and dicts. A pickle can run code only by naming a class or function."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def nanogpt_tokenizer(meta: Path) -> Tokenizer:
    try:
        with meta.open("rb") as file:
            chars = DataOnly(file).load()["itos"]
        text = "".join(chars[i] for i in range(len(chars)))
        if len(text) != len(chars):
            raise ValueError("its tokens aren't single characters")
    except Exception as error:  # a damaged pickle can raise anything
        raise BadInput(f"{meta} is not a nanoGPT character vocabulary ({error}). Prepare from the text.") from None
    return char_tokenizer(text, eot=False)


def among(files: list[Path]) -> list[Path]:
    """The files that hold ready-made tokens, if this is such a dataset."""
    bins = [path for path in files if path.suffix.lower() == ".bin"]
    return [path for path in bins if path.name in ("train.bin", "val.bin") or shard_type(path)]


def shard_type(path: Path) -> str | None:
    header = np.fromfile(path, "<i4", count=3)
    dtype = SHARD_TYPES.get(int(header[0])) if len(header) == 3 else None
    if dtype and path.stat().st_size != 1024 + int(header[2]) * np.dtype(dtype).itemsize:
        raise BadInput(f"{path} doesn't hold the {header[2]:,} tokens that its header states. Download it again.")
    return dtype


def open_in_place(files: list[Path], val_files: list[Path], val_fraction: float, tokenizer: Tokenizer) -> Dataset:
    """Validation is `val_files`, else the files named so, else the tail of the tokens."""
    named = [path for path in files if re.search(r"(?<![a-z])val(id|idation)?(?![a-z])", path.name.lower())]
    groups = [[path for path in files if path not in named] or files, val_files or named]
    types = {shard_type(path) for path in files + val_files}
    if len(types) > 1:
        raise BadInput(f"The token files in {files[0].parent} are of different formats. Pass those of one kind.")
    dtype = types.pop()
    train, val = (DiskArray(group, dtype or "<u2", 1024 if dtype else 0) for group in groups)
    if val_fraction < 1 and groups[1] and groups[0] != groups[1]:
        splits = Split(train, 0, len(train)), Split(val, 0, len(val))
    else:
        cut = int(len(train) * (1 - val_fraction))
        splits = Split(train, 0, cut), Split(train, cut, len(train) - cut)
    digest = hashlib.sha256()
    for split in splits:  # a spread of samples: hashing whole shards would take minutes
        for start in range(0, split.length, max(1 << 16, split.length // 64)):
            sample = split.read(start, min(start + (1 << 16), split.length))
            check_ids(sample, tokenizer.vocab_size)
            digest.update(sample.tobytes())
    identity = fingerprint([digest.hexdigest(), [split.length for split in splits]])
    return Dataset(*splits, tokenizer, identity, files[0].parent)


def check_ids(ids: np.ndarray, vocab_size: int) -> None:
    if ids.max(initial=0) >= vocab_size:
        raise BadInput(
            f"The data holds token id {ids.max()}, and the tokenizer has {vocab_size} ids. "
            "Name the --tokenizer that made it, or prepare from the text."
        )
