"""Opening text as people save it: gzip, byte-order marks, UTF-16 and any line ending, under any locale."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from steadygpt.errors import BadInput

CHUNK = 1 << 18  # characters read at a time
MAX_RECORD = 1 << 26  # characters in one JSON record or CSV cell
MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
]
BINARY_STARTS = (b"%PDF-", b"PK\x03\x04", b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"\x28\xb5\x2f\xfd")


def ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Can't read {path} ({error}). Restore the file, or leave it out.") from None


def detect_encoding(path: Path, stated: str = "") -> str | None:
    """A byte-order mark wins, then what the user stated, then UTF-8. None for a binary file."""
    with open_bytes(path) as file:
        head = file.read(8192)
    for mark, encoding in MARKS:
        if head.startswith(mark):  # type: ignore[arg-type]
            return encoding
    if head.startswith(BINARY_STARTS):
        return None
    if b"\0" not in head or (stated and codecs.lookup(stated).name.startswith(("utf-16", "utf-32"))):
        return stated or "utf-8"
    if head.count(0) * 100 < len(head) and not re.search(rb"[\x01-\x08\x0e-\x19]", head):  # a few stray zeros
        return stated or "utf-8"
    # UTF-16 without a mark: the zeros of its spaces and Latin letters stand on one side of each pair.
    even, odd = head[::2].count(0), head[1::2].count(0)
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    text = head.decode(encoding, "ignore")
    one_sided = min(even, odd) * 8 < max(even, odd) and max(even, odd) * 40 > len(head)
    return encoding if one_sided and not any(char < "\t" or "\r" < char < "\x1a" for char in text) else None


@contextlib.contextmanager
def open_text(path: Path, stated: str = "") -> Iterator[TextIO]:
    encoding = detect_encoding(path, stated)
    if encoding is None:
        raise BadInput(f"{path} is not text. Save it as plain text, CSV, JSONL or Parquet; or name its --encoding.")
    try:
        with open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        raise BadInput(
            f"{path}, line {undecodable_line(path, encoding)}: this is not {encoding.removesuffix('-sig')} text. "
            "Save it as UTF-8, or name its encoding, such as --encoding=cp1252 for Western Windows."
        ) from None


def undecodable_line(path: Path, encoding: str) -> int:
    line, decoder = 1, codecs.getincrementaldecoder(encoding)()
    with open_bytes(path) as file, contextlib.suppress(UnicodeError):
        while data := file.readline(CHUNK):
            line += decoder.decode(data).count("\n")
    return line
