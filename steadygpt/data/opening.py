"""Opening a file as text, whatever its compression and its Unicode encoding."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from steadygpt.errors import BadInput

CHUNK = 1 << 18  # characters read at a time
MAX_RECORD = 1 << 26  # characters in one JSON record or CSV cell
MAX_EXPANSION = 200  # bytes of content for each byte of a compressed file. Real text has 3 to 10.
FREE_BYTES = 1 << 25  # of content, before that limit applies
MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf", ".mp3", ".wav", ".mp4", ".arrow")


def ending(path: Path) -> str:
    """`.csv` for `a.CSV.gz`."""
    return Path(re.sub(r"\.(gz|zst|xz|bz2)$", "", path.name.lower())).suffix


def check_expansion(path: Path, compressed: int, content: int) -> None:
    if content > FREE_BYTES + MAX_EXPANSION * compressed:
        raise BadInput(f"{path} expands to over {MAX_EXPANSION} times its size. If that is right, decompress it first.")


class Decompressed(io.RawIOBase):
    """A file's content. The limit is checked at each read, so that a small file can't cost hours or fill the disk."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        from xopen import xopen

        self.path, self.file, self.size = path, file, 0
        self.content: Any = xopen(file, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self.content.readinto(buffer)
        except Exception as error:  # the decompressors' errors share no base class
            raise BadInput(f"Can't read {self.path} ({error}). Restore the file, or leave it out.") from None
        self.size += count
        check_expansion(self.path, self.file.tell(), self.size)
        return count


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "", errors: str = "strict") -> Iterator[TextIO]:
    """In the named encoding, or else in UTF-8, UTF-16 or UTF-32, as the first four bytes say."""
    # Given no name, xopen goes by the content: a download's name may be wrong either way.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        content = io.BufferedReader(Decompressed(path, file))
        encoding = encoding or json.detect_encoding(content.peek(4)[:4])
        try:
            yield io.TextIOWrapper(content, encoding, errors)
        except UnicodeError as error:
            raise BadInput(
                f"{path} is not {encoding.removesuffix('-sig')} text, near {bytes_near(error)!r}. "
                "Save it as UTF-8, or name its encoding, such as --encoding=cp1252 for Western Windows."
            ) from None


def bytes_near(error: Any) -> bytes:
    start = getattr(error, "start", 0)
    return bytes(getattr(error, "object", b"")[max(0, start - 30) : start + 10])


def is_binary(path: Path, encoding: str) -> bool:
    """As in git, text has no NUL character near its start."""
    with open_text(path, encoding, errors="replace") as file:
        return ending(path) in MEDIA or "\0" in file.read(8000)


def refuse_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadInput(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
