"""Which of a folder's files are for training, validation and testing, and which are no data at all."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from steadygpt.data.readers import ENDINGS, ending, is_media
from steadygpt.errors import notice, notice_once

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
TEXT_ENDINGS = (".txt", ".raw", ".tokens", *(f".{word}" for word in SPLITS), "")
IDLE_WORDS = {"of", "data", "set", "split", *(end[1:] for end in (*ENDINGS, ".txt", ".gz", ".zst", ".xz", ".bz"))}
SIDE_FILE = re.compile(
    r"(readme|licen[cs]e|citation|changelog|notice|(data(set)?_?)?card)(\.\w+)?"
    r"|(\w+_)?(infos?|dict|state|stats|results|report|config|meta(data)?)\.json"
)


class Splits(NamedTuple):
    train: list[Path]
    val: list[Path]
    test: list[Path]
    skipped: list[Path]

    def announce(self) -> None:
        if self.test:
            notice(f"left out, as held-out data: {listed(self.test)}")
        if self.skipped:
            notice(f"skipped, as no part of the data: {listed(self.skipped)}")
        if self.val or self.test or self.skipped:
            validation = f"; for validation, {listed(self.val)}" if self.val else ""
            notice(f"reading {listed(self.train)}{validation}")


class Label(NamedTuple):
    split: str
    other_words: tuple[str, ...]  # of that name: ("wiki",) in wiki.train.txt
    is_first: bool  # the name starts with the split


def find_splits(files: list[Path], published: bool, sizes: Mapping[Path, int] | None = None) -> Splits:
    """Where the names don't settle it, all of the files are text to train on. A `published` one has a card.
    With their `sizes`, the files needn't be here."""
    sizes = sizes or {path: path.stat().st_size for path in files}
    data = [path for path in files if not SIDE_FILE.fullmatch(path.name.lower())]
    if len(files) < 2 or not data:
        return Splits(files, [], [], [])
    root = os.path.commonpath([path.absolute().parent for path in files])
    labels = {path: label for path in data if (label := label_of(path.absolute().relative_to(root)))}
    texts = [path for path in data if not is_media(path)]
    train, val, test = by_their_names(texts, trusted(labels), sizes)
    if not train:
        tables = [path for path in texts if ending(path) in ENDINGS]
        has_a_card = published or 2 * size(tables, sizes) >= size(texts, sizes)
        train = data if has_a_card else files
    doubtful = [path for path in train if path in labels and labels[path].split != "train"]
    if doubtful and (doubtful != train or len({labels[path].split for path in train}) > 1):  # else it was asked for
        notice_once(
            f"note: not held out, whatever the name suggests: {listed(doubtful)}. To leave it out, pass a glob."
        )
    used = {*train, *val, *test}
    return Splits(train, val, test, [path for path in files if path not in used])


def label_of(relative: Path) -> Label | None:
    """By the outermost folder that is named for a split, or else by the last such word in a data file's name."""
    if ending(relative) not in (*ENDINGS, *TEXT_ENDINGS, ".md"):
        return None
    for name in relative.parent.parts if ending(relative) == ".md" else relative.parts:  # train.md is a note
        words = [re.sub("(?<=.)(set|data)$", "", word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
        words = [word for word in words if word not in IDLE_WORDS]
        if places := [i for i, word in enumerate(words) if word in SPLITS]:
            split = SPLITS[words.pop(places[-1])]
            return Label(split, tuple(words), is_first=places[-1] == 0)
    return None


def trusted(labels: dict[Path, Label]) -> dict[Path, str]:
    """dog_training.jsonl and train_trip.txt are no splits, unless another split has the same name."""
    families = defaultdict(set)
    for label in labels.values():
        families[label.other_words].add(label.split)
    return {
        path: label.split
        for path, label in labels.items()
        if not label.other_words or len(families[label.other_words]) > 1 or (label.is_first and ending(path) in ENDINGS)
    }


def by_their_names(
    files: list[Path], splits: dict[Path, str], sizes: Mapping[Path, int]
) -> tuple[list[Path], list[Path], list[Path]]:
    """The training, validation and test files; or none, if the rest of the folder speaks against it."""
    are_records = 2 * size([path for path in splits if ending(path) in ENDINGS], sizes) > size(splits, sizes)
    alike = [path for path in files if ending(path) in (ENDINGS if are_records else (*TEXT_ENDINGS, ".md"))]
    train, val, test = ([path for path in alike if splits.get(path) == split] for split in ("train", "val", "test"))
    endings = {ending(path) for path in train + val + test}
    unnamed = [path for path in alike if path not in splits and (ending(path) in endings or not are_records)]
    if are_records and not train:  # data.jsonl beside test.jsonl
        train, unnamed = unnamed, []
    # A note may well be called train.txt or test.txt, and a table train.csv.
    is_clear = not unnamed or val or (test and are_records)
    is_the_bulk = 3 * size(train + val + test, sizes) > size(files, sizes)  # and no fixtures among code
    return (train, val, test) if train and is_clear and is_the_bulk else ([], [], [])


def size(files: Iterable[Path], sizes: Mapping[Path, int]) -> int:
    return sum(sizes[path] for path in files)


def listed(files: list[Path]) -> str:
    """A file in a split's folder is named with it."""
    names = [f"{path.parent.name}/{path.name}" if path.parent.name in SPLITS else path.name for path in files[:6]]
    return ", ".join(names) + (f" and {len(files) - 6:,} more" if len(files) > 6 else "")
