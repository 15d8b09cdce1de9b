"""The records in a JSON, JSONL, CSV, TSV or Parquet file, each with the number of its line or row."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from steadygpt.data.chat_records import KNOWN_FIELDS, is_chat, normalise_name
from steadygpt.data.chat_template import MAX_DEPTH
from steadygpt.data.opening import CHUNK, MAX_RECORD, check_expansion, extension, open_text
from steadygpt.data.tables import TOO_LARGE, table_records
from steadygpt.errors import BadInput, require

JSONL, TABLES = (".jsonl", ".ndjson", ".jsonlines"), (".csv", ".tsv")
RECORD_EXTENSIONS = (*JSONL, *TABLES, ".json", ".parquet")
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte-order marks
Records = Iterator[tuple[int, Any]]


def read_records(path: Path, encoding: str, keys: set[str], tally: Counter[str]) -> Records:
    """`keys` are the fields that the user has named, if any."""
    if extension(path) == ".parquet":
        yield from parquet_records(path)
        return
    with open_text(path, encoding) as file:
        if extension(path) in TABLES:
            yield from table_records(path, file, keys, tally)
            return
        strings_are_records = extension(path) == ".json"
        for line, value in json_records(path, file):
            if has_field(value, keys):
                yield line, value
            else:
                yield from ((line, record) for record in unwrap(value, keys, strings_are_records, tally))


def has_field(value: Any, keys: set[str]) -> bool:
    """Whether the value has a field that the user named or, if they named none, a known field."""
    return isinstance(value, dict) and not (keys or KNOWN_FIELDS).isdisjoint(map(normalise_name, value))


def unwrap(value: Any, keys: set[str], strings_are_records: bool, tally: Counter[str]) -> list[Any]:
    """The records in a list or in {"data": [...]}, or else the value itself, as one record."""

    def holds_records(items: Any) -> bool:
        first = items[0] if isinstance(items, list) and items else None
        if is_chat(items):  # a chat is one record, unless the user has named a field of its messages
            return bool(keys) and has_field(first, keys)
        return isinstance(first, dict | list) or (strings_are_records and isinstance(first, str))

    lists = [name for name in value if holds_records(value[name])] if isinstance(value, dict) else []
    if len(lists) == 1 and (len(value) == 1 or has_field(value[lists[0]][0], keys)):
        tally.update(f"records whose field {name} is not used" for name in value if name != lists[0])
        return list(value[lists[0]])
    return value if holds_records(value) else [value]


def json_records(path: Path, file: TextIO) -> Records:
    """Yield the items of a JSON array, or consecutive JSON values, each of which may span several lines."""
    decoder, text, start, line = json.JSONDecoder(strict=False), "", 0, 1
    is_jsonl, in_array = extension(path) in JSONL, False
    while True:
        at = BETWEEN_RECORDS.match(text, start).end()  # type: ignore[union-attr]
        start, line = at, line + text.count("\n", start, at)
        if not is_jsonl and text.startswith("]" if in_array else "[", start):
            in_array, start = not in_array, start + 1
            continue
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:  # unless the record is broken, the rest of it is still to be read
            if len(text) - start > MAX_RECORD:
                raise BadInput(f"{path}, line {line}: broken JSON, or else {TOO_LARGE}.") from None
            if more := file.read(max(CHUNK, len(text) - start)):
                text, start = text[start:] + more, 0
                continue
            if start == len(text) and not in_array:
                return
            line += 0 if is_jsonl else text.count("\n", start, error.pos)
            reason = error.msg if start < len(text) else "the array is never closed"
            raise BadInput(f"{path}, line {line}: broken JSON ({reason}). Fix or delete that record.") from None
        except (RecursionError, ValueError):
            raise BadInput(
                f"{path}, line {line}: nested over {MAX_DEPTH} deep, or a number of over 4,300 digits."
            ) from None
        yield line, record
        start, line = end, line + text.count("\n", start, end)


def parquet_records(path: Path) -> Records:
    parquet, arrow = require("pyarrow.parquet", "Reading Parquet"), require("pyarrow", "Reading Parquet")
    rows = content = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=256):
                content += batch.nbytes
                check_expansion(path, path.stat().st_size, content)
                yield from enumerate(batch.to_pylist(), start=rows + 1)
                rows += len(batch)
    except (arrow.ArrowException, OSError) as error:
        raise BadInput(f"{path} is not a whole Parquet file ({error}). Download or write it again.") from None
