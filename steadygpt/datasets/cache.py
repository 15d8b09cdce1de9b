"""Prepared tokens, kept under a name that follows from their text and from all that shaped them."""

import copy
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.datasets.preparation import prepare
from steadygpt.datasets.token_files import FORMAT_VERSION, HASHED_BYTES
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

    def folder_name(self, tokenizer: Tokenizer | str) -> str:
        def identity(path: Path) -> tuple[str, Any]:
            size, time, digest = self.stamps[path]
            return ending(path), digest or (str(path), size, time)

        sources = [[identity(path) for path in group] for group in (self.files, self.val_files)]
        vocabulary = tokenizer if isinstance(tokenizer, str) else tokenizer.spec
        return f"{self.name}-{fingerprint([FORMAT_VERSION, sources, self.options, self.fraction, vocabulary])[:12]}"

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
                prepare(temporary, self.files, self.val_files, reader, self.fraction, copy.copy(tokenizer))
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
