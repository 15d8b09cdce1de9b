"""Files to a stream of spans: the text of each document, and which parts of it the loss counts."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from steadygpt.errors import BadInput
from steadygpt.text.encodings import CHUNK, MAX_RECORD, detect_encoding, ending, open_text
from steadygpt.text.records import ENDINGS, plain, read_records
from steadygpt.text.tokenizer import TEMPLATE

SEPARATORS = {"line": re.compile(r"\n"), "paragraph": re.compile(r"\n(?:[^\S\n]*\n)+")}
USUAL_FIELDS = [  # in order of preference: a chat, a text, or a prompt and its response
    *[(name,) for name in ("messages", "conversations", "text")],
    *[
        (p, r)
        for p in ("prompt", "instruction", "question", "input")
        for r in ("response", "completion", "output", "answer")
    ],
    *[(name,) for name in ("content", "body", "document", "story", "sentence")],
]
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
SURROGATE = re.compile("[\ud800-\udfff]")


class Span(NamedTuple):
    text: str
    # What follows: more of the same text, a separately tokenized part, an end-of-text token
    # inside a chat, or the document's end.
    end: Literal["more", "part", "turn", "document"] = "document"
    scored: bool = True


@dataclass
class Reader:
    documents: str = ""
    encoding: str = ""
    text_key: str = ""
    prompt_key: str = ""
    response_key: str = ""
    tally: Counter[str] = field(default_factory=Counter)  # all that was skipped or replaced

    def spans(self, files: list[Path]) -> Iterator[Span]:
        for path in files:
            if len(files) > 1 and ending(path) != ".parquet" and detect_encoding(path, self.encoding) is None:
                self.tally["binary files skipped"] += 1
            elif ending(path) in ENDINGS:
                yield from self.record_spans(path)
            else:
                with open_text(path, self.encoding) as file:
                    yield from self.text_spans(path, file)

    def text_spans(self, path: Path, file: TextIO) -> Iterator[Span]:
        """Documents of any length, in constant memory."""
        separator = SEPARATORS.get(self.documents)
        held, inside = "", False  # text not yet passed on, and whether its document has begun
        while True:
            chunk = file.read(CHUNK)
            text = held + chunk
            body = text.rstrip() if chunk else text  # a separator may go on in the next chunk
            parts = separator.split(body) if separator else [body]
            held = parts.pop() + text[len(body) :] if chunk else ""
            if separator and not chunk and not parts[-1] and len(parts) > 1:
                parts.pop()  # the last line's newline opens no document
            for part in parts:
                if self.documents == "paragraph":
                    part = re.sub(r"\n\s*\Z" if inside else r"\A\s*\n|\n\s*\Z", "", part)
                if inside or part.strip():
                    yield Span(part)
                else:
                    self.tally["blank documents skipped"] += 1
                inside = False
            if not chunk:
                return
            if len(begun := held.rstrip()) >= CHUNK:
                held = held[len(begun) :]
                yield Span(re.sub(r"\A\s*\n", "", begun) if separator and not inside else begun, "more")
                inside = True
            elif len(held) > MAX_RECORD:
                raise BadInput(f"{path} has over {MAX_RECORD:,} blank characters in a row. Remove them.")

    def record_spans(self, path: Path) -> Iterator[Span]:
        stated = [plain(key) for key in (self.text_key, self.prompt_key, self.response_key) if key]
        headings = set(stated) or {name for names in USUAL_FIELDS for name in names}
        keys: tuple[str, ...] = ()
        for line, top in read_records(path, self.encoding, headings, self.tally):
            try:
                for record in unwrap(top, headings):
                    if isinstance(record, dict):
                        record = {plain(name): value for name, value in record.items()}
                        keys = keys or tuple(stated) or choose_fields(record)
                        if not stated and usual_fields(tuple(record)) not in (None, keys):  # the first was a bad guide
                            raise ValueError(f"earlier records were read from {keys[0]}. {field_advice(record)}")
                    if spans := self.spans_of(record, keys):
                        self.tally[f"records read from {' and '.join(keys) or 'bare values'}"] += 1
                        yield from spans
                    else:
                        self.tally["records without text skipped"] += 1
            except ValueError as error:
                raise BadInput(f"{path}, {'row' if ending(path) == '.parquet' else 'line'} {line}: {error}") from None

    def spans_of(self, record: Any, keys: tuple[str, ...]) -> list[Span]:
        if isinstance(record, dict) and (missing := [key for key in keys if key not in record]):
            raise ValueError(f"no field {missing[0]}. {field_advice(record)}")
        values = [record[key] for key in keys] if isinstance(record, dict) else [record]
        if len(values) == 2:
            # Alpaca and Dolly keep the material of an instruction in a field of its own.
            extra = [record.get("input"), record.get("context")] if keys[0] == "instruction" else []
            prompt = "\n\n".join(text for text in map(self.text_of, [values[0], *extra]) if text)
            return chat_spans([("user", prompt), ("assistant", self.text_of(values[1]))])
        if isinstance(values[0], list):
            return chat_spans([self.turn_of(message) for message in values[0]])
        text = self.text_of(values[0])
        return [Span(text)] if text.strip() else []

    def turn_of(self, message: Any) -> tuple[str, str]:
        fields = {plain(name): value for name, value in message.items()} if isinstance(message, dict) else {}
        role = str(fields.get("role", fields.get("from"))).lower()
        if ROLES.get(role, role) not in TEMPLATE or not fields.keys() & {"content", "value"}:
            raise ValueError(f"a message needs content and a role of {', '.join(TEMPLATE)}. Mend {str(message)[:80]}.")
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(str(part["text"]) for part in content)
        return ROLES.get(role, role), self.text_of(content)

    def text_of(self, value: Any) -> str:
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"expected text, found {str(value)[:80]}. Mend it, or pick another field: --text_key.")
        text = "" if value is None else str(value)
        if not text.isascii():
            text, count = SURROGATE.subn("\ufffd", text)
            self.tally["halves of broken characters replaced by U+FFFD"] += count
        return text


def unwrap(record: Any, headings: set[str]) -> Iterable[Any]:
    """The records inside {"data": [...]} or a bare list; else the record itself."""
    if isinstance(record, dict) and not headings & set(map(plain, record)):
        lists = [value for value in record.values() if isinstance(value, list) and value]
        if len(lists) == 1 and (len(record) == 1 or (isinstance(lists[0][0], dict) and headings & {*lists[0][0]})):
            record = lists[0]
    is_chat = isinstance(record, list) and any(isinstance(m, dict) and {"role", "from"} & m.keys() for m in record[:1])
    return record if isinstance(record, list) and not is_chat else [record]


@functools.lru_cache
def usual_fields(present: tuple[str, ...]) -> tuple[str, ...] | None:
    return next((names for names in USUAL_FIELDS if set(names) <= set(present)), None)


def choose_fields(record: dict[str, Any]) -> tuple[str, ...]:
    if names := usual_fields(tuple(record)):
        return names
    texts = [name for name, value in record.items() if isinstance(value, str) and re.search(r"[^\W\d]", value)]
    if len(record) == 1 or len(texts) == 1:
        return tuple(texts or record)
    raise ValueError(f"can't tell which field holds the text. {field_advice(record)}")


def field_advice(record: dict[str, Any]) -> str:
    return f"Its fields are: {', '.join(record)}. Pick with --text_key, or --prompt_key and --response_key."


def chat_spans(turns: list[tuple[str, str]]) -> list[Span]:
    """The loss counts each response and the end-of-text token after it. Empty if there is no response."""
    spans, prompt = [], ""
    for role, text in turns:
        if role != "assistant":
            prompt += TEMPLATE[role].replace("{}", text)
        elif text.strip():
            spans += [Span(prompt + TEMPLATE[role], "part", scored=False), Span(text, "turn")]
            prompt = ""
    if not spans:
        return []
    return [*spans, Span(prompt, scored=False)] if prompt else [*spans[:-1], Span(spans[-1].text)]
