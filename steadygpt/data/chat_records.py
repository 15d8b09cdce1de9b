"""Turning a record into a text or a chat, by the names of its fields. Fields that aren't used are counted."""

import functools
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadygpt.data.chat_template import HEADINGS, Message, map_strings
from steadygpt.errors import brief_list

MESSAGE_FIELDS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
TEXT_TYPES = (str, int, float, type(None))
ROLES = {name: name for name in (*HEADINGS, "tool")}
ROLES |= {"human": "user", "developer": "system", "ipython": "tool"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")


class Chat(NamedTuple):
    messages: list[Message]  # up to the last response
    responses: list[int]  # the indices of the messages that the loss covers
    tools: Any

    def plain_text(self) -> str:
        """The chat as plain text. It doesn't depend on the model's template, so neither does the validation split."""
        headings = HEADINGS | {"assistant": HEADINGS["assistant"] + "{}"}
        return "".join(headings.get(m["role"], "{}").replace("{}", m["content"]) for m in self.messages)


@functools.lru_cache
def normalise_name(name: str) -> str:
    """Field names are compared without regard to case, spaces or hyphens."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool({"role", "from"} & set(map(normalise_name, first)))


def is_pairs(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)


def is_json_list(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*\[\s*[{\]]", value))


def text_of(value: Any) -> str:
    """Convert a field's value to text. A list of strings is joined with newlines."""
    if isinstance(value, TEXT_TYPES):
        return "" if value is None else str(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        raise ValueError("these are token ids. Pass the text that they were made from, or .bin files of tokens.")
    raise ValueError(f"expected text, found {str(value)[:80]}. Write it as one string.")


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def turns_of(value: Any, role: str) -> list[Message]:
    """Convert a value to messages. Plain text becomes one message with this role."""
    if is_messages(value):
        return [message_of(item) for item in value]
    return [{"role": role, "content": text_of(value)}]


def history_of(turns: list[Any]) -> list[Message]:
    """Convert a history to messages. It holds either messages or [prompt, response] pairs."""
    if is_pairs(turns):
        return [message for asked, told in turns for message in turns_of(asked, "user") + turns_of(told, "assistant")]
    return turns_of(turns, "user")


def message_of(item: Any) -> Message:
    """Normalise a message to the role and content that templates expect."""
    pairs = item.items() if isinstance(item, dict) else ()
    fields = {MESSAGE_FIELDS.get(normalise_name(name), normalise_name(name)): value for name, value in pairs}
    role, content = ROLES.get(str(fields.get("role")).strip().lower()), fields.get("content")
    if not role or not fields.keys() & {"content", "tool_calls"}:
        roles = ", ".join(dict.fromkeys(ROLES.values()))
        raise ValueError(f"a message needs content and a role of {roles}. Fix {str(item)[:80]}, or set --text_key.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") is not None for part in content):
        content = "".join(str(part["text"]) for part in content)
    message = {name: value for name, value in fields.items() if is_filled(value)}
    if "tool_calls" in message:
        message["tool_calls"] = with_parsed_arguments(from_json(message["tool_calls"]))
    return message | {"role": role, "content": text_of(content)}


def with_parsed_arguments(calls: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON in a string, which a template would quote a second time."""
    if isinstance(calls, list):
        return [with_parsed_arguments(call) for call in calls]
    if not isinstance(calls, dict):
        return calls
    return {key: from_json(v) if key == "arguments" else with_parsed_arguments(v) for key, v in calls.items()}


def from_json(value: Any) -> Any:
    try:
        parsed = json.loads(value) if isinstance(value, str) and value else value
    except (ValueError, RecursionError):
        raise ValueError(f"a chat, its tools and their arguments must be JSON. Fix {value[:80]}.") from None
    return map_strings(parsed, str)  # raises if it is nested too deeply


Keys = tuple[str, ...]  # the fields to read: one for a text or a chat, or two for a prompt and its response
CHATS = ("messages", "conversations")
RESPONSES = ("response", "completion", "output", "answer")
LAYOUTS: list[Keys] = [  # in order of preference
    *[(name,) for name in CHATS],
    *itertools.product(("prompt", "instruction"), RESPONSES),
    ("text",),  # it comes after those, because Alpaca's `text` only repeats the prompt and the response
    *itertools.product(("question", "input"), RESPONSES),
    ("query", "response"),
    ("problem", "solution"),
    *[(name,) for name in ("content", "body", "document", "story", "sentence")],
    ("input_ids",),  # listed so that token ids get their own error message
]
KNOWN_FIELDS = {name for keys in LAYOUTS for name in keys}
PROMPT_FIELDS = {keys[0] for keys in LAYOUTS if len(keys) == 2} | {"inputs", "choices", "options"}
RESPONSE_FIELDS = {*RESPONSES, "solution", "answers", "reply", "summary", "target", "targets"}
PAIRED_FIELDS = PROMPT_FIELDS | RESPONSE_FIELDS
# A chat's optional parts: their field names, and a test for a valid value. Context is appended to the prompt.
OPTIONAL_PARTS: dict[str, tuple[Keys, Callable[[Any], bool]]] = {
    "system": (("system", "system_prompt"), lambda value: isinstance(value, str)),
    "history": (("history",), lambda value: is_chat(value) or is_pairs(value)),
    "tools": (("tools",), lambda value: isinstance(value, list) or is_json_list(value)),
    "context": (("input", "context", "passage"), lambda value: isinstance(value, str | int | float)),
}
SURROGATE = re.compile("[\ud800-\udfff]")
NUMBER = re.compile(r"[\d.,:/+-]+([ T]\d+:[\d:.]+Z?)?")  # also matches dates and times
SEVERAL_WORDS = re.compile(r"[^\W\d],? +[^\W\d]")


def fields_of(record: Any) -> dict[str, Any]:
    """A record's fields, with normalised names. Anything but a dict becomes one field, called `value`."""
    return (
        {normalise_name(name): value for name, value in record.items()}
        if isinstance(record, dict)
        else {"value": record}
    )


@functools.lru_cache
def first_layout(present: tuple[str, ...], filled: tuple[str, ...]) -> Keys:
    return next((keys for keys in LAYOUTS if set(keys) <= set(present) and set(keys) & set(filled)), ())


def find_keys(sample: Iterable[Any]) -> Keys:
    """A known layout, or else the one field that holds chats, or else the one field that holds text."""
    columns = defaultdict(list)
    for record in sample:
        for name, value in fields_of(record).items():
            columns[name].append(value)
    filled = tuple(name for name in columns if any(map(is_filled, columns[name])))
    if known := first_layout(filled, filled):
        return known
    found = [name for name in columns if any(map(is_chat, columns[name]))] or text_fields(columns) or list(columns)
    if len(found) != 1:
        raise ValueError(f"can't tell which field holds the text. {fields_advice(columns)}")
    return tuple(found)


def text_fields(columns: dict[str, list[Any]]) -> list[str]:
    """The fields that may hold the text: those with several words in most records, plus the one with the longest value.
    If no field has several words, return all the non-numeric fields."""
    texts = {name: [str(value) for value in values if is_filled(value)] for name, values in columns.items()}
    records = max(map(len, columns.values()), default=0)
    names = [name for name in texts if not all(map(NUMBER.fullmatch, texts[name]))]
    wordy = [name for name in names if sum(bool(SEVERAL_WORDS.search(text)) for text in texts[name]) > records / 2]
    if not wordy:
        return names
    return list({*wordy, max(names, key=lambda name: max(map(len, texts[name])))})


def fields_advice(fields: Iterable[str]) -> str:
    return (
        f"Its fields are: {brief_list(fields)}. Name a prompt and its response with --prompt_key and --response_key, "
        "or one text or chat with --text_key."
    )


class RecordReader:
    """Reads one file's records. It uses the fields that the user named, or else a known layout, or else the field that
    it infers from the first records."""

    def __init__(self, named: Keys, sample: Iterable[Any], tally: Counter[str]) -> None:
        self.named, self.sample, self.tally = named, sample, tally

    @functools.cached_property
    def keys_of_sample(self) -> Keys:
        return find_keys(self.sample)

    def read(self, record: Any) -> str | Chat | None:
        """Returns None if the record has no text or no response."""
        fields = fields_of(record)
        filled = tuple([name for name, value in fields.items() if is_filled(value)])
        if not isinstance(record, dict):
            keys: Keys = ("value",)
        elif self.named:
            keys = self.named
        else:
            present = tuple([name for name, value in fields.items() if value is not None])
            keys = first_layout(present, filled) or self.keys_of_sample
        if missing := [key for key in keys if key not in fields]:
            raise ValueError(f"no field {missing[0]}. {fields_advice(fields)}")
        left = dict(fields)
        content = self.content(left, keys)
        if not content:
            self.tally["records without a text or a response skipped"] += 1
            return None
        unused = [name for name in left if name in filled]
        if unused and not self.named and not PAIRED_FIELDS.isdisjoint(fields):
            refuse_half_example(fields, keys, unused, content)
        self.tally[f"records read from {' and '.join(keys)}"] += 1
        for name in unused:
            self.tally[f"records whose field {name or 'with no name'} is not used"] += 1
        return content

    def content(self, fields: dict[str, Any], keys: Keys) -> str | Chat | None:
        """Build the text or chat, and remove the fields that it uses from `fields`."""
        values = [map_strings(fields[key], self.replace_surrogates) for key in keys]
        for key in keys:
            fields.pop(key, None)
        if len(values) == 2:
            return self.chat(fields, self.prompt(fields, values[0]), turns_of(values[1], "assistant"))
        if keys[0] in CHATS and is_json_list(values[0]):  # as JSON in a table's cell
            values[0] = from_json(values[0])
        if is_messages(values[0]):
            return self.chat(fields, [], turns_of(values[0], "assistant"))
        text = text_of(values[0])
        return text if text.strip() else None

    def take(self, fields: dict[str, Any], part: str) -> list[Any]:
        """Remove and return the valid values of one of OPTIONAL_PARTS."""
        names, suits = OPTIONAL_PARTS[part]
        values = [fields.pop(name) for name in names if suits(fields.get(name))]
        return map_strings([value for value in values if is_filled(value)], self.replace_surrogates)

    def prompt(self, fields: dict[str, Any], value: Any) -> list[Message]:
        if is_messages(value):
            return turns_of(value, "user")
        parts = [text_of(part) for part in (value, *self.take(fields, "context"))]
        return turns_of("\n\n".join(part for part in parts if part), "user")

    def chat(self, fields: dict[str, Any], prompt: list[Message], rest: list[Message]) -> Chat | None:
        if prompt and (repeats := [i + 1 for i, message in enumerate(rest) if message == prompt[-1]]):
            # Preference data has the prompt a second time, in the chat that answers it.
            prompt = [message for message in prompt if message not in rest] + rest[: repeats[-1]]
            rest = rest[repeats[-1] :]
        messages: list[Message] = []
        for text in self.take(fields, "system"):
            messages += [message for message in turns_of(text, "system") if message not in prompt + rest]
        for turns in self.take(fields, "history"):
            messages += history_of(turns)
        unscored = range(len(messages), len(messages) + len(prompt))
        messages += prompt + rest
        tools = self.take(fields, "tools")
        responses = self.responses(messages, unscored)
        if not responses:
            return None
        self.tally["user's turns that are empty"] += sum(m["role"] == "user" and not m["content"] for m in messages)
        self.tally["messages after a chat's last response left out"] += len(messages) - 1 - responses[-1]
        return Chat(messages[: responses[-1] + 1], responses, from_json(tools[0]) if tools else None)

    def responses(self, messages: list[Message], unscored: range) -> list[int]:
        responses = []
        for i, message in enumerate(messages):
            weight = message.pop("weight") if message.get("weight") in (0, 1) else 1
            if message["role"] != "assistant" or i in unscored:
                continue
            if weight and (message["content"].strip() or message.get("tool_calls")):
                responses.append(i)
            else:
                self.tally["responses not scored, being empty or of weight 0"] += 1
        return responses

    def replace_surrogates(self, text: str) -> str:
        if not text.isascii():
            text, count = SURROGATE.subn("\ufffd", text)
            self.tally["unpaired surrogates replaced by U+FFFD"] += count
        return text


def refuse_half_example(fields: dict[str, Any], keys: Keys, unused: list[str], content: str | Chat) -> None:
    """A field that is named like a prompt or a response may be ignored only if it repeats text that is used."""
    if isinstance(content, str):
        text, halves = content, set(unused) if keys[0] in PROMPT_FIELDS else PAIRED_FIELDS
    else:  # a chat already has its response, and one that was read from a single field has its prompt too
        text, halves = content.plain_text(), PROMPT_FIELDS if len(keys) == 2 else set()
    for name in unused:
        if name in halves and str(fields[name]).strip() not in text:
            raise ValueError(
                f"reading {' and '.join(keys)} would drop {name}, which looks like a part of the same example. "
                f"{fields_advice(fields)}"
            )
