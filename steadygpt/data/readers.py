"""Reading files as people save them: bytes to text, text to records, and both to a stream of documents."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import mimetypes
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TextIO

from steadygpt.data.chat_records import LAYOUTS, Chat, Layout, plain, unwrap
from steadygpt.data.chat_template import END_OF_TEXT, MARKERS_READ
from steadygpt.errors import BadInput, require

CHUNK = 1 << 18  # characters read at a time
MAX_RECORD = 1 << 26  # characters in one JSON record or CSV cell
UNPRINTABLE = re.compile("[\x00-\x08\x0e-\x19\ufffd]")
Records = Iterator[tuple[int, Any]]
JSONL, TABLES = (".jsonl", ".ndjson", ".jsonlines"), (".csv", ".tsv")
ENDINGS = (*JSONL, *TABLES, ".json", ".parquet")
TOO_LARGE = f"a record may hold {MAX_RECORD:,} characters. Split it, or save the text as .txt"
BLANK = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks
SEPARATORS = {"line": r"\n", "paragraph": r"\n(?:[^\S\n]*\n)+"}
LEADING_LINES, TRAILING_LINES = re.compile(r"\A\s*\n"), re.compile(r"\n\s*\Z")  # blank ones
SAMPLE = 1000  # records of each file by which its fields are judged


def ending(path: Path) -> str:
    return Path(re.sub(r"\.(gz|zst|xz|bz2)$", "", path.name.lower())).suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    from xopen import xopen

    try:
        # Given no name, xopen goes by the content: a download's name may be wrong either way.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            yield xopen(file, "rb", threads=0)
    except (BadInput, UnicodeError):
        raise
    except Exception as error:  # the decompressors' errors share no base class
        raise BadInput(f"Can't read {path} ({error}). Restore the file, or leave it out.") from None


def is_media(path: Path) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith(("image/", "audio/", "video/", "application/pdf")) or ending(path) == ".arrow"


def is_pointer(path: Path) -> bool:
    return path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs.github.com/spec/")


def refuse_pointer(path: Path) -> None:
    if is_pointer(path):
        raise BadInput(f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")


def detect_encoding(path: Path, stated: str = "") -> str | None:
    """A byte-order mark wins, then what the user stated, then the first four bytes. None for a binary file."""
    with open_bytes(path) as file:
        head = file.read(8192)
    encoding: str = json.detect_encoding(head)
    if encoding in ("utf-8-sig", "utf-16", "utf-32"):  # a byte-order mark
        return encoding
    if stated or head[:4].count(0) < 2:  # one zero may be a stray
        encoding = stated or "utf-8"
    text = head.decode(encoding, "replace")
    is_binary = b"\0" in head and len(UNPRINTABLE.findall(text)) > max(1, len(text) / 100)
    return None if is_binary or head.startswith(b"%PDF-") else encoding


@contextlib.contextmanager
def open_text(path: Path, stated: str = "") -> Iterator[TextIO]:
    encoding = detect_encoding(path, stated)
    if encoding is None:
        raise BadInput(
            f"{path} is not text. Save it as plain text, CSV, JSONL or Parquet; or name its encoding, "
            "such as --encoding=utf-16-le."
        )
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


def read_records(path: Path, encoding: str, headings: set[str], tally: Counter[str]) -> Records:
    """`headings`: plain field names by which a table's header row can be told."""
    if ending(path) == ".parquet":
        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        if ending(path) in TABLES:
            yield from table_records(path, file, headings, tally)
        else:
            yield from json_records(path, file)


def json_records(path: Path, file: TextIO) -> Records:
    """The items of one JSON array, or values one after another: a line each or spread over several."""
    decoder, text, at, line = json.JSONDecoder(strict=False), "", 0, 1

    def refill() -> bool:
        nonlocal text, at
        if len(text) - at > MAX_RECORD:
            raise BadInput(f"{path}, line {line}: {TOO_LARGE}.")
        more = file.read(min(max(CHUNK, len(text) - at), MAX_RECORD + 1 - len(text) + at))
        if more:
            text, at = text[at:] + more, 0
        return bool(more)

    def advance(end: int) -> str:
        """Move to the first visible character from `end` on, and return it."""
        nonlocal at, line
        while True:
            end = BLANK.match(text, end).end()  # type: ignore[union-attr]
            at, line = end, line + text.count("\n", at, end)
            if at < len(text) or not refill():
                return text[at : at + 1]
            end = at

    def broken(reason: str, lines_on: int = 0) -> BadInput:
        return BadInput(f"{path}, line {line + lines_on}: broken JSON ({reason}). Fix or delete that record.")

    char = advance(0)
    if in_array := char == "[" and ending(path) not in JSONL:
        char = advance(at + 1)
    while char and not (in_array and char == "]"):
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            may_be_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if may_be_cut and refill():
                continue
            raise broken(error.msg, 0 if ending(path) in JSONL else text.count("\n", at, error.pos)) from None
        except (RecursionError, ValueError):
            raise broken("nested more than about 900 deep, or a number of over 4,300 digits") from None
        yield line, record
        if (char := advance(end)) == ",":
            char = advance(at + 1)
    if in_array and (char != "]" or advance(at + 1)):
        raise broken("text follows the array" if char else "the array is never closed")


def table_records(path: Path, file: TextIO, headings: set[str], tally: Counter[str]) -> Records:
    csv.field_size_limit(MAX_RECORD)
    lines = iter(lambda: file.readline(MAX_RECORD + 2), "")
    head = list(itertools.islice(lines, 200))
    stated = re.fullmatch(r"sep=(.)\s*", head[0]) if head else None  # Excel's way to name the delimiter
    head[:1] = ["\n"] if stated else head[:1]
    delimiters = stated[1] if stated else "\t,;|" if ending(path) == ".tsv" else ",;\t|"
    line = 1
    try:
        delimiter = max(delimiters, key=lambda d: find_header(head, d, headings)[0])
        header_row = find_header(head, delimiter, headings)[1]
        names = next(itertools.islice(csv.reader(head, delimiter=delimiter), header_row, None), [])
        spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # else a cell's space is its own
        reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        for index, row in enumerate(reader):
            if not "".join(row).strip():
                tally["empty rows skipped"] += 1
            elif index < header_row:
                tally["title rows skipped"] += 1
            elif not header:
                header = row
                if repeated := [name for name, n in Counter(map(plain, row)).items() if n > 1 and name in headings]:
                    raise csv.Error(f"two columns are called {repeated[0]}")
            elif "".join(row[len(header) :]).strip():
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            elif row == header and len(row) > 1:
                tally["repeated headers skipped"] += 1
            elif delimiter == "\t" and swallows_rows(row, len(header)):
                raise csv.Error("a quote opens here, and closes in what looks like a later row")
            else:
                tally["rows that span several lines"] += reader.line_num > line
                yield line, dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
            line = reader.line_num + 1
    except csv.Error as error:
        fix = TOO_LARGE if "limit" in str(error) else 'put cells that hold a delimiter or a " in quotes, with " doubled'
        raise BadInput(f"{path}, line {line}: broken row ({error}). Fix it: {fix}.") from None


def swallows_rows(row: list[str], width: int) -> bool:
    """Many TSV files quote nothing. Then a text that starts with a quotation mark seems to run on over whole rows."""
    lines = "\t".join(row).split("\n")
    return min(len(lines), width) > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)


def find_header(head: list[str], delimiter: str, headings: set[str]) -> tuple[tuple[bool, int, int], int]:
    """How well a delimiter fits a table's first lines, and which row is then its header."""
    rows = list(csv.reader(head, delimiter=delimiter))
    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = Counter(width for width in widths if width).most_common(1)
    full = [i for i, width in enumerate(widths) if usual and width >= usual[0][0]]
    keyed = [i for i, row in enumerate(rows[:20]) if headings & set(map(plain, row))]
    # Among one-cell rows a heading further down may be mere data, unless a blank row sets it off from a title.
    keyed = [i for i in keyed if widths[i] > 1 or sum(widths[:i]) <= 1 or not widths[i - 1]]
    index = ([i for i in keyed if i in full] or keyed or full or [0])[0]
    width = len(rows[index]) if rows else 0
    fitting = sum(len(row) == width for row in rows[index:])
    return (bool(keyed), fitting if width > 1 or keyed else 0, width), index


def parquet_records(path: Path) -> Records:
    parquet, arrow = require("pyarrow.parquet", "Reading Parquet"), require("pyarrow", "Reading Parquet")
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=256)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), start=1)
    except (arrow.ArrowException, OSError) as error:
        raise BadInput(f"{path} is not a whole Parquet file ({error}). Download or write it again.") from None


class Span(NamedTuple):
    text: str
    # What follows: more of the same document, another document of the same record, or neither.
    end: Literal["more", "part", "document"] = "document"
    chat: Chat | None = None
    place: str = ""  # of a chat, for messages


@dataclass
class Reader:
    documents: str = ""
    encoding: str = ""
    text_key: str = ""
    prompt_key: str = ""
    response_key: str = ""
    special_tokens: bool = False
    tally: Counter[str] = field(default_factory=Counter)  # all that was skipped or replaced

    def readable(self, files: list[Path]) -> list[Path]:
        """A binary file is skipped if it is one of several, and else refused when it is read."""
        texts = files
        if len(files) > 1:
            texts = [path for path in files if ending(path) == ".parquet" or detect_encoding(path, self.encoding)]
            texts = [path for path in texts if not (is_media(path) and is_pointer(path))]
            self.tally["binary files skipped"] += len(files) - len(texts)
        for path in texts:
            refuse_pointer(path)
        return texts

    def spans(self, path: Path) -> Iterator[Span]:
        if ending(path) in ENDINGS:
            yield from self.record_spans(path)
        else:
            with open_text(path, self.encoding) as file:
                yield from self.text_spans(path, file)

    def text_spans(self, path: Path, file: TextIO) -> Iterator[Span]:
        """Documents of any length, in constant memory."""
        patterns = [SEPARATORS[self.documents]] if self.documents in SEPARATORS else []
        if self.special_tokens:
            patterns.append(re.escape(END_OF_TEXT))
        separator = re.compile("|".join(patterns)) if patterns else None
        trims = self.documents == "paragraph" or self.special_tokens  # the blank lines round a document
        held, inside = "", False  # text not yet passed on, and whether its document has begun
        while True:
            chunk = file.read(CHUNK)
            text = held + chunk
            body = settled(text) if chunk else text
            if self.special_tokens:
                self.tally[MARKERS_READ] += body.count(END_OF_TEXT)
            parts = separator.split(body) if separator else [body]
            begun = parts.pop() if chunk else ""
            held = begun + text[len(body) :]
            if separator and not chunk and len(parts) > 1 and not parts[-1].strip("\n"):
                parts.pop()  # the last separator opens no document
            for part in parts:
                if trims:
                    part = TRAILING_LINES.sub("", part if inside else LEADING_LINES.sub("", part))
                if inside or part.strip():
                    yield Span(part)
                else:
                    self.tally["blank documents skipped"] += 1
                inside = False
            if not chunk:
                return
            if len(begun) >= CHUNK:
                yield Span(LEADING_LINES.sub("", begun) if trims and not inside else begun, "more")
                held, inside = held[len(begun) :], True
            elif len(held) > MAX_RECORD:
                raise BadInput(f"{path} has over {MAX_RECORD:,} blank characters in a row. Remove them.")

    def record_spans(self, path: Path) -> Iterator[Span]:
        stated = tuple(plain(key) for key in (self.text_key, self.prompt_key, self.response_key) if key)
        headings = set(stated) or {name for keys in LAYOUTS for name in keys}

        def records(tally: Counter[str]) -> Iterator[tuple[int, Any]]:
            for line, top in read_records(path, self.encoding, headings, tally):
                yield from ((line, record) for record in unwrap(top, headings, tally))

        sample = [] if stated else (record for _, record in itertools.islice(records(Counter()), SAMPLE))
        layout, unit = Layout(stated, sample, self.tally), "row" if ending(path) == ".parquet" else "line"
        for line, record in records(self.tally):
            try:
                content = layout.read(record)
            except ValueError as error:
                raise BadInput(f"{path}, {unit} {line}: {error}") from None
            if isinstance(content, Chat):
                yield Span(content.words(), "document", content, f"{path}, {unit} {line}")
            elif content:
                parts = content.split(END_OF_TEXT) if self.special_tokens else [content]
                self.tally[MARKERS_READ] += len(parts) - 1
                *earlier, last = [part for part in parts if part.strip()] or [""]
                yield from (Span(part, "part") for part in earlier)
                if last:
                    yield Span(last)


def settled(text: str) -> str:
    """Without its end, where a separator or a marker may go on in the next chunk."""
    text = text.rstrip()
    marker = text.rfind("<", -len(END_OF_TEXT) + 1)
    return text if marker < 0 else text[:marker].rstrip()
