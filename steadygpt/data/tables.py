"""Reading CSV and TSV. The delimiter and the header are found from the shape of the first rows."""

import csv
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from steadygpt.data.chat_records import KNOWN_FIELDS, normalise_name
from steadygpt.data.opening import MAX_RECORD
from steadygpt.errors import BadInput, brief_list

TOO_LARGE = f"a record may hold {MAX_RECORD:,} characters. Split it, or save the text as .txt"
QUOTING = 'put cells that hold a delimiter or a " in quotes, with " doubled'
NO_DELIMITER = "\x1f"  # for a table of one column
Row = list[str]


def table_records(
    path: Path, file: TextIO, keys: set[str], tally: Counter[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD)
    lines = iter(lambda: file.readline(MAX_RECORD + 2), "")
    head, line = list(itertools.islice(lines, 200)), 1
    if head and head[0].startswith("sep="):  # a hint for Excel
        head[0] = "\n"
    try:
        if not any(text.strip(" \t\n,;|") for text in head):
            return
        delimiter, start = find_layout(path, head, keys)
        header = next(itertools.islice(csv.reader(head, delimiter=delimiter), start, None))
        refuse_duplicate_columns(path, header, keys)
        spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # as in "a, b, c"
        reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        for index, row in enumerate(reader):
            cells = width(row)
            if not cells:
                tally["empty rows skipped"] += 1
            elif index < start:
                tally["title rows skipped"] += 1
            elif index == start:
                header = row
            elif cells > len(header):
                raise csv.Error(f"{cells} cells under a header of {len(header)}")
            elif row == header and len(row) > 1:
                tally["repeated headers skipped"] += 1
            elif delimiter == "\t" and has_unclosed_quote(row, len(header)):
                raise csv.Error("a quote opens here, and closes in what looks like a later row")
            else:
                tally["rows that span several lines"] += reader.line_num > line
                yield line, dict(itertools.zip_longest(header, row[: len(header)], fillvalue=""))
            line = reader.line_num + 1
    except csv.Error as error:
        fix = TOO_LARGE if "limit" in str(error) else QUOTING
        raise BadInput(f"{path}, line {line}: broken row ({error}). Fix it: {fix}.") from None


def width(row: Row) -> int:
    """A row's length, without the trailing empty cells that a spreadsheet adds to a title."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count


def find_layout(path: Path, head: list[str], keys: set[str]) -> tuple[str, int]:
    """The delimiter, and which row is the header."""
    delimiter = find_delimiter(head)
    rows = list(csv.reader(head, delimiter=delimiter, skipinitialspace=True))
    if (start := find_header(rows, keys)) is not None:
        return delimiter if len(rows[start]) > 1 else NO_DELIMITER, start
    # If the whole first line is a field's name, there is a single column, and the delimiters are part of its text.
    if normalise_name(head[0]) in (keys or KNOWN_FIELDS):
        return NO_DELIMITER, 0
    first_row = next((row for row in rows if width(row)), [])
    raise BadInput(
        f"{path}: can't tell which row is the header. It starts: {brief_list(first_row)}. Name the "
        "text's column with --text_key. If there is no header, add one, or save a single column as .txt and pass "
        "--documents=line."
    )


def find_delimiter(head: list[str]) -> str:
    """The delimiter that gives the most rows the same length. It must be in the first row, or in most others."""
    even_rows = {NO_DELIMITER: 0}
    for delimiter in "\t;,|":
        lengths = [len(row) for row in csv.reader(head, delimiter=delimiter, skipinitialspace=True) if width(row)]
        count = max(Counter(length for length in lengths if length > 1).values(), default=0)
        if count and (lengths[0] > 1 or count > len(lengths) / 2):
            even_rows[delimiter] = count
    return max(even_rows, key=lambda delimiter: even_rows[delimiter])


def find_header(rows: list[Row], keys: set[str]) -> int | None:
    """The first row that is as wide as the table, unless that is a title above a row that is more like a header."""
    widths = [width(row) for row in rows if width(row)] or [1]
    usual = max(statistics.median_low(widths), min(max(widths), 2))
    wide = [i for i, row in enumerate(rows) if width(row) >= usual][:5]
    named = [i for i, row in enumerate(rows[:20]) if keys.intersection(map(normalise_name, row))]
    votes = {i: count_votes(rows[i], rows[i + 1 : i + 100]) for i in wide + named}
    if named := [i for i in named if votes[i] >= 0 or i in wide[:1]]:
        return max(named, key=lambda i: width(rows[i]))

    scores = {}
    for place, i in enumerate(wide):
        is_known = not KNOWN_FIELDS.isdisjoint(map(normalise_name, rows[i]))  # a known name adds half a vote
        may_follow_title = not width(rows[i - 1]) or votes[i] > 1 or (is_known and place == usual == 1)
        if place == 0 or (may_follow_title and rows[i] != rows[wide[0]]):
            scores[i] = votes[i] + is_known / 2
    best = [i for i, score in scores.items() if 0 < score == max(scores.values())]
    return best[0] if len(best) == 1 else None


def count_votes(row: Row, below: list[Row]) -> int:
    """How much a row looks like a header. Each column adds 1 for a short name above sentences, and 2 for one above
    numbers. It subtracts for a cell that looks like those below it."""
    votes = 0
    for i, top in enumerate(row):
        column = [cells[i] for cells in below if i < len(cells) and cells[i].strip() and cells != row]
        if top.strip() and sum(map(is_name, column)) < len(column) / 2:
            weight = 1 if any(map(str.isalpha, "".join(column))) else 2
            votes += weight if is_name(top) else -weight
        elif column.count(top) > 1:
            votes -= 1
    return votes


def is_name(cell: str) -> bool:
    """Whether a cell looks like a column name: up to three words that start with a letter and don't end a sentence."""
    cell = cell.strip()
    is_short = len(cell.split()) <= 3 and len(cell.encode()) <= 32
    return is_short and bool(re.match(r"[^\W\d]|#$", cell)) and cell[-1] not in ".!?。"


def refuse_duplicate_columns(path: Path, header: Row, keys: set[str]) -> None:
    names = [normalise_name(name) for name in header if name.strip()]
    for name in keys or KNOWN_FIELDS.intersection(names) or names:
        if names.count(name) > 1:
            raise BadInput(f"{path} has two columns called {name}. Rename one.")


def has_unclosed_quote(row: Row, columns: int) -> bool:
    """Many TSV files quote nothing. Then a text that starts with a quotation mark seems to run on over whole rows."""
    lines = "\t".join(row).split("\n")
    return min(len(lines), columns) > 1 and all(line.count("\t") == columns - 1 and line[0] != "\t" for line in lines)
