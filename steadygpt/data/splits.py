"""Which files are trained on, which are validated on, and which are left out. Their names decide."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from steadygpt.data.opening import MEDIA, extension
from steadygpt.data.record_files import RECORD_EXTENSIONS
from steadygpt.errors import brief_list, notice

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SIDE_FILE = re.compile(  # files that aren't data: READMEs, licences, dataset cards and metadata
    r"(readme|licen[cs]e|citation|changelog|notice|(data(set)?_?)?card)(\.(md|txt|rst|cff))?"
    r"|(.*[/_])?(infos?|dict|state|stats|results|report|config|meta(data)?)\.json"
)


class Splits(NamedTuple):
    train: list[Path]
    val: list[Path]

    def announce(self, found: list[Path]) -> None:
        """Print which files are trained on, validated on and left out. `found` is all of the dataset's files."""
        used = {*self.train, *self.val}
        left_out = [path for path in dict.fromkeys(found) if path not in used and path.name != "meta.pkl"]
        names = relative_names(found)
        for label, files in {"training on": self.train, "validating on": self.val, "left out": left_out}.items():
            if files and len(names) > 1:
                notice(f"{label}: {brief_list(names[path] for path in files)}")


def find_splits(files: list[Path], val_files: list[Path]) -> Splits:
    """`val_files` are those of val_dataset, which takes the place of a validation split."""
    train, val, _ = group_by_name(files)
    if not val_files:
        return Splits(train, val)
    their_train, their_val, their_test = group_by_name(val_files)
    val = their_val or their_test or their_train
    validating = set(val)
    return Splits([path for path in train if path not in validating] or train, val)


def group_by_name(files: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the training, validation and test files. A file belongs to the split that a word in its path names.

    Files that name no split are trained on, unless they are at most half of all and others name both a training split
    and a held-out one. If most files are plain text that names no split, as in a folder of notes, names are ignored.
    If nothing is left to train on, the validation files are used for that, or else the test files.
    """
    names = relative_names(files)
    data = [path for path in files if not SIDE_FILE.fullmatch(names[path].lower()) and extension(path) not in MEDIA]
    splits = {path: split_of(name) for path, name in relative_names(data or files).items()}
    train, val, test, unnamed = ([path for path in splits if splits[path] == s] for s in ("train", "val", "test", None))
    is_notes_or_code = sum(extension(path) not in RECORD_EXTENSIONS for path in unnamed) > len(splits) / 2
    if not train or len(unnamed) > len(splits) / 2:
        train = sorted(train + unnamed)
    if not train:
        train, val = val, []
    return (train, val, test) if train and (val or test) and not is_notes_or_code else (list(splits), [], [])


def split_of(name: str) -> str | None:
    """The split that the outermost folder names, or else the file's own name. train.py and train.md don't count."""
    *folders, file = name.split("/")
    for part in folders if extension(Path(file)) in (".py", ".md") else [*folders, file]:
        words = [re.sub("(set|data)$", "", word.lower()) for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", part)]
        if found := [SPLITS[word] for word in words if word in SPLITS]:
            return found[-1]
    return None


def relative_names(files: list[Path]) -> dict[Path, str]:
    """Each file's path below the folder that they all share."""
    try:
        root = os.path.commonpath([path.absolute().parent for path in files])
    except ValueError:  # they are on several drives
        return {path: path.name for path in files}
    return {path: path.absolute().relative_to(root).as_posix() for path in files}
