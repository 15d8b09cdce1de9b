"""Prepared tokens, kept under a name that follows from their text and from all that shaped them."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.datasets.preparation import prepare
from steadygpt.datasets.token_files import FORMAT_VERSION, HASHED_BYTES, Dataset, open_prepared
from steadygpt.errors import BadInput
from steadygpt.files import commit, fingerprint, own_folder, sha256
from steadygpt.text.documents import Reader
from steadygpt.text.encodings import ending
from steadygpt.text.tokenizer import Tokenizer


@dataclass
class Text:
    """Source files as they are at this moment, and how they are to be read and split."""

    name: str
    files: list[Path]
    val_files: list[Path]
    options: dict[str, Any]  # the Reader's
    fraction: float

    def __post_init__(self) -> None:
        self.stamps = self.take_stamps()

    def take_stamps(self) -> dict[Path, tuple[int, int, str]]:
        """Each file's size, its time and, unless that would be slow, its hash."""
        found = {path: path.stat() for path in self.files + self.val_files}
        small = sum(found[path].st_size for path in self.files + self.val_files) <= HASHED_BYTES
        return {path: (stat.st_size, stat.st_mtime_ns, sha256(path) if small else "") for path, stat in found.items()}

    def folder_name(self, tokenizer: Tokenizer | str, version: int = FORMAT_VERSION) -> str:
        def identity(path: Path) -> tuple[str, Any]:
            size, time, digest = self.stamps[path]
            kind = Path(path.name.lower().removesuffix(".gz")).suffix if version == 1 else ending(path)
            # The hub's cache links to a file that hasn't changed from the folder of each commit.
            place = path.resolve() if path.is_symlink() and version > 1 else path
            return kind, digest or (str(place), size, time)

        sources = [[identity(path) for path in group] for group in (self.files, self.val_files)]
        vocabulary = tokenizer if isinstance(tokenizer, str) else tokenizer.spec
        shaping = [version, sources, self.options, self.fraction, vocabulary]
        if isinstance(tokenizer, Tokenizer) and isinstance(tokenizer.chat, str):
            shaping += [tokenizer.chat, tokenizer.named, tokenizer.other_ends]
        return f"{self.name}-{fingerprint(shaping)[:12]}"

    def find_in(self, cache: Path, tokenizer: Tokenizer | str, name: str | None, version: int) -> Dataset | None:
        """A run's own tokens lie under its tokenizer's `name`, and those for a pretrained model under its content."""
        if isinstance(tokenizer, Tokenizer) and name and (own := cache / self.folder_name(name, version)).exists():
            data = open_prepared(own)
            if data.tokenizer.spec == tokenizer.spec:
                return data
        folder = cache / self.folder_name(tokenizer, version)
        return open_prepared(folder) if folder.exists() else None

    def prepare_in(self, cache: Path, tokenizer: Tokenizer | str, tally: Counter[str]) -> Path:
        from filelock import FileLock

        folder = own_folder(cache, "data_dir") / self.folder_name(tokenizer)
        temporary = cache / f".{folder.name}.tmp"
        with FileLock(cache / f".{folder.name}.lock"):  # one process prepares, the rest wait
            if folder.exists():
                return folder
            try:
                shutil.rmtree(temporary, ignore_errors=True)
                temporary.mkdir()
                reader = Reader(**self.options, tally=tally)
                prepare(temporary, self.files, self.val_files, reader, self.fraction, tokenizer)
            except Exception:
                self.refuse_if_changed()  # which would be the real cause
                raise
            else:
                self.refuse_if_changed()
                commit(temporary, folder)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
        return folder

    def refuse_if_changed(self) -> None:
        for path, stamp in self.take_stamps().items():
            if stamp != self.stamps[path]:
                raise BadInput(
                    f"{path} changed while it was being read, so nothing was kept. Try again once it is complete."
                ) from None
