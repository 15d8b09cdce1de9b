"""Files of text or of records, as a stream of documents."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TextIO

from steadygpt.data.chat_records import Chat, RecordReader, normalise_name
from steadygpt.data.chat_template import END_OF_TEXT, MARKERS_READ
from steadygpt.data.opening import (
    CHUNK,
    MAX_RECORD,
    check_first_megabyte,
    extension,
    is_binary,
    open_text,
    refuse_pointer,
)
from steadygpt.data.record_files import RECORD_EXTENSIONS, read_records
from steadygpt.errors import BadInput

SEPARATORS = {"line": r"\n", "paragraph": r"\n(?:[^\S\n]*\n)+"}
LEADING_LINES, TRAILING_LINES = re.compile(r"\A\s*\n"), re.compile(r"\n\s*\Z")  # blank ones
SAMPLE = 1000  # how many of a file's records are used to find the text field, if its layout is unknown


class Span(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    continues: bool = False  # the next span is of the same document
    chat: Chat | None = None
    place: str = ""  # a chat's file and line, for error messages


@dataclass
class Reader:
    documents: str = ""
    encoding: str = ""
    text_key: str = ""
    prompt_key: str = ""
    response_key: str = ""
    special_tokens: bool = False
    tally: Counter[str] = field(default_factory=Counter)  # counts of what was read, skipped or replaced

    def readable(self, files: list[Path]) -> list[Path]:
        """A binary file is skipped if it is one of several, and refused if it is alone."""
        texts = [path for path in files if extension(path) == ".parquet" or not is_binary(path, self.encoding)]
        if len(files) == 1 and not texts:
            raise BadInput(
                f"{files[0]} is not text. Save it as plain text, CSV, JSONL or Parquet; or name its encoding, "
                "such as --encoding=utf-16-le."
            )
        self.tally["binary files skipped"] += len(files) - len(texts)
        for path in texts:
            refuse_pointer(path)
            check_first_megabyte(path)
        return texts

    def spans(self, path: Path) -> Iterator[Span]:
        if extension(path) in RECORD_EXTENSIONS:
            yield from self.record_spans(path)
        else:
            with open_text(path, self.encoding) as file:
                yield from self.text_spans(path, file)

    def text_spans(self, path: Path, file: TextIO) -> Iterator[Span]:
        """Documents of any length, in constant memory."""
        patterns = [SEPARATORS[self.documents]] if self.documents in SEPARATORS else []
        if self.special_tokens:
            patterns.append(re.escape(END_OF_TEXT))
        # Whether to trim the blank lines around a document.
        trims = self.documents == "paragraph" or self.special_tokens
        has_begun = False
        for chunk, is_last in read_chunks(path, file):
            if self.special_tokens:
                self.tally[MARKERS_READ] += chunk.count(END_OF_TEXT)
            parts = re.split("|".join(patterns), chunk) if patterns else [chunk]
            for number, part in enumerate(parts, start=1):
                if trims:
                    part = TRAILING_LINES.sub("", part if has_begun else LEADING_LINES.sub("", part))
                if has_begun or part.strip():
                    has_begun = number == len(parts) and not is_last
                    yield Span(part, continues=has_begun)
                elif number < len(parts):
                    self.tally["blank documents skipped"] += 1

    def record_spans(self, path: Path) -> Iterator[Span]:
        keys = tuple(normalise_name(key) for key in (self.text_key, self.prompt_key, self.response_key) if key)
        sample = itertools.islice(read_records(path, self.encoding, set(keys), Counter()), SAMPLE)
        reader = RecordReader(keys, (record for _, record in sample), self.tally)
        unit = "row" if extension(path) == ".parquet" else "line"
        for line, record in read_records(path, self.encoding, set(keys), self.tally):
            try:
                content = reader.read(record)
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{path}, {unit} {line}: {error}") from None
            if isinstance(content, Chat):
                yield Span(content.plain_text(), chat=content, place=f"{path}, {unit} {line}")
            elif content and self.special_tokens:
                self.tally[MARKERS_READ] += content.count(END_OF_TEXT)
                yield from (Span(part) for part in content.split(END_OF_TEXT) if part.strip())
            elif content:
                yield Span(content)


def read_chunks(path: Path, file: TextIO) -> Iterator[tuple[str, bool]]:
    """Each chunk, and whether it is the last. No chunk ends in white space, or inside an end-of-text marker."""
    held = ""
    while len(more := file.read(CHUNK)) == CHUNK:
        text = held + more
        chunk = text.rstrip()
        if (marker := chunk.rfind("<", -len(END_OF_TEXT) + 1)) >= 0:
            chunk = chunk[:marker].rstrip()
        held = text[len(chunk) :]
        if len(held) > MAX_RECORD:
            raise BadInput(f"{path} has over {MAX_RECORD:,} blank characters in a row. Remove them.")
        yield chunk, False
    yield held + more, True
