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
FREE_BYTES = 1 << 25  # decompressed bytes that are allowed on top of that limit
MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf", ".mp3", ".wav", ".mp4", ".arrow")


def extension(path: Path) -> str:
    """`.csv` for `a.CSV.gz`."""
    return Path(re.sub(r"\.(gz|zst|xz|bz2)$", "", path.name.lower())).suffix


def check_expansion(path: Path, compressed: int, content: int) -> None:
    if content > FREE_BYTES + MAX_EXPANSION * compressed:
        raise BadInput(f"{path} expands to over {MAX_EXPANSION} times its size. If that is right, decompress it first.")


class Decompressed(io.RawIOBase):
    """A file's decompressed content. The limit is checked at each read, which stops a decompression bomb early."""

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
            raise OSError(error) from None
        self.size += count
        check_expansion(self.path, self.file.tell(), self.size)
        return count


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Decompressed]:
    # Hide the file's name from xopen, so that it detects compression from the content. A download's extension can't be
    # trusted.
    try:
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            yield Decompressed(path, file)
    except OSError as error:
        raise BadInput(f"Can't read {path} ({error}). Restore the file, or leave it out.") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "", errors: str = "strict") -> Iterator[TextIO]:
    """UTF-8, UTF-16 and UTF-32 are detected from the first four bytes. `encoding` is for a file with no byte-order
    mark."""
    with open_bytes(path) as content:
        file = io.BufferedReader(content)
        found = json.detect_encoding(file.peek(4)[:4])
        encoding = found if found in ("utf-8-sig", "utf-16", "utf-32") else encoding or found
        try:
            yield io.TextIOWrapper(file, encoding, errors)
        except UnicodeError:
            line = first_undecodable_line(path, encoding) if errors == "strict" else 1
            raise BadInput(
                f"{path}, line {line}: this is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its "
                "encoding, such as --encoding=cp1252 for Western Windows."
            ) from None


def first_undecodable_line(path: Path, encoding: str) -> int:
    with open_text(path, encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, start=1) if "\ufffd" in line), 1)


def is_binary(path: Path, encoding: str) -> bool:
    """Whether it is a media file, or its start has a NUL and over 1% of that start is NULs or undecodable bytes."""
    with open_text(path, encoding, errors="replace") as file:
        start = file.read(8000)
    return extension(path) in MEDIA or (
        "\0" in start and start.count("\0") + start.count("\ufffd") > 1 + len(start) / 100
    )


def check_first_megabyte(path: Path) -> None:
    """Refuse a file that expands beyond the limit immediately, before its records are parsed."""
    with open_bytes(path) as content:
        while content.file.tell() < 1 << 20 and content.read(CHUNK):
            pass


def refuse_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs.github.com/spec/"):
        raise BadInput(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
