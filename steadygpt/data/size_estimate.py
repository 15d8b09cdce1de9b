"""For a dry run: a stand-in for data that would have to be downloaded or tokenized, from its files' sizes alone."""

import math
from pathlib import Path

import numpy as np

from steadygpt.data.readers import ending
from steadygpt.data.splits import find_splits
from steadygpt.data.token_files import Dataset, DiskArray, Split, named_for_validation
from steadygpt.data.tokenizer import SizedTokenizer
from steadygpt.errors import notice

QUICK_BYTES = 1 << 25  # of text. A dry run tokenizes no more.
EXPANSION = {".parquet": 1.6, ".gz": 2.7, ".zst": 3.0, ".xz": 3.5, ".bz2": 3.5}  # bytes of text in a byte of a file
IDS = {"char": 100, "byte": 257, "gpt2": 50257, "r50k": 50257, "p50k": 50281, "cl100k": 100258, "o200k": 200000}
Sizes = dict[Path, int]  # of files, which needn't be on this disk


class Zeros(DiskArray):
    def __init__(self) -> None:
        super().__init__([], "<u2")

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.zeros(stop - start, self.dtype)


def are_tokens(sizes: Sizes) -> bool:
    return 2 * sum(size for path, size in sizes.items() if ending(path) == ".bin") > sum(sizes.values())


def text_bytes(sizes: Sizes) -> float:
    return sum(size * EXPANSION.get(path.suffix.lower(), 1) for path, size in sizes.items())


def vocabulary_size(tokenizer: str) -> int:
    if tokenizer.startswith("bpe:"):
        return int(tokenizer.removeprefix("bpe:"))
    return IDS.get(tokenizer.partition("_")[0], IDS["o200k"])


def bytes_a_token(vocab_size: int) -> float:
    """Of English: 2 at 512 ids, 3.1 at 4,096, and 4.4 at GPT-2's 50,257."""
    return 1.0 if vocab_size <= IDS["byte"] else 0.36 * math.log2(vocab_size) - 1.2


def divide(sizes: Sizes, published: bool) -> tuple[Sizes, Sizes]:
    """The training files and the validation files, by their names."""
    if are_tokens(sizes):
        files = [path for path in sizes if ending(path) == ".bin"]
        val = named_for_validation(files)
        train = [path for path in files if path not in val]
    else:
        train, val, _, _ = find_splits(list(sizes), published, sizes)
    if not train:
        train, val = val, []
    return {path: sizes[path] for path in train}, {path: sizes[path] for path in val}


def tokens_in(sizes: Sizes, vocab_size: int) -> float:
    if are_tokens(sizes):
        return sum(sizes.values()) / (2 if vocab_size <= 1 << 16 else 4)
    return text_bytes(sizes) / bytes_a_token(vocab_size)


def stand_in(sizes: Sizes, val_sizes: Sizes, val_fraction: float, vocab_size: int, documents: bool) -> Dataset:
    tokens = tokens_in(sizes, vocab_size)
    if val_sizes:
        train, val = round(tokens), round(tokens_in(val_sizes, vocab_size))
    else:
        train, val = round(tokens * (1 - val_fraction)), round(tokens * val_fraction)
    notice(
        f"note: a dry run downloads nothing and tokenizes little, so the data is estimated from its "
        f"{sum(sizes.values()):,} bytes: {train:,} tokens to train on, in full rows, with {vocab_size:,} ids."
    )
    tokenizer = SizedTokenizer(vocab_size)
    tokenizer.documents = documents
    return Dataset(Split(Zeros(), 0, train), Split(Zeros(), 0, max(2, val)), tokenizer, "", Path(), is_guess=True)
