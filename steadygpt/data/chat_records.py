"""What a record's fields mean: a text, or a chat in the form that templates expect. Unused fields are counted."""

import functools
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadygpt.data.chat_template import HEADINGS, Message, map_strings

MESSAGE_FIELDS = {"from": "role", "value": "content", "reasoning": "reasoning_content", "thinking": "reasoning_content"}
ROLES = {name: name for name in (*HEADINGS, "tool")}
ROLES |= {"human": "user", "developer": "system", "ipython": "tool"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant")


class Chat(NamedTuple):
    messages: list[Message]  # up to the last response
    responses: list[int]  # which of them the loss counts
    tools: Any

    def words(self) -> str:
        """As plain text, the same for every model."""
        headings = HEADINGS | {"assistant": HEADINGS["assistant"] + "{}"}
        return "".join(headings.get(m["role"], "{}").replace("{}", m["content"]) for m in self.messages)


@functools.lru_cache
def plain(name: str) -> str:
    """A field's name as it is compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool({"role", "from"} & set(map(plain, first)))


def is_pairs(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value)


def is_json_list(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"\s*\[\s*[{\]]", value))


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, int) for item in value)


def text_of(value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"expected text, found {str(value)[:80]}. Write it as one string.")
    return "" if value is None else str(value)


def turns_of(value: Any, role: str) -> list[Message]:
    """A list of messages, or one text in this role."""
    if is_token_ids(value):
        raise ValueError("these are token ids. Pass the text that they were made from, or .bin files of tokens.")
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [message_of(item) for item in value]
    return [{"role": role, "content": text_of(value)}]


def history_of(turns: list[Any]) -> list[Message]:
    """Messages, or pairs of a prompt and its response."""
    if is_pairs(turns):
        return [message for asked, told in turns for message in turns_of(asked, "user") + turns_of(told, "assistant")]
    return turns_of(turns, "user")


def message_of(item: Any) -> Message:
    """In the form that templates expect."""
    pairs = item.items() if isinstance(item, dict) else ()
    fields = {MESSAGE_FIELDS.get(plain(name), plain(name)): value for name, value in pairs}
    role, content = ROLES.get(str(fields.get("role")).strip().lower()), fields.get("content")
    if not role or not fields.keys() & {"content", "tool_calls"}:
        roles = ", ".join(dict.fromkeys(ROLES.values()))
        raise ValueError(f"a message needs content and a role of {roles}. Fix {str(item)[:80]}.")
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
        return json.loads(value) if isinstance(value, str) and value else value
    except ValueError:
        raise ValueError(f"a chat, its tools and their arguments must be JSON. Fix {value[:80]}.") from None


Keys = tuple[str, ...]  # one field, of a text or a chat; or two, of a prompt and its response
CHATS = ("messages", "conversations")
RESPONSES = ("response", "completion", "output", "answer")
LAYOUTS: list[Keys] = [  # in order of preference
    *[(name,) for name in CHATS],
    *itertools.product(("prompt", "instruction"), RESPONSES),
    ("text",),  # which in Alpaca only repeats those two
    *itertools.product(("question", "input"), RESPONSES),
    ("query", "response"),
    ("problem", "solution"),
    *[(name,) for name in ("content", "body", "document", "story", "sentence")],
]
# A chat's other parts: their fields, and the values that suit. Material follows the prompt, in the same turn.
COMPANIONS: dict[str, tuple[Keys, Callable[[Any], bool]]] = {
    "system": (("system", "system_prompt"), lambda value: isinstance(value, str)),
    "history": (("history",), lambda value: is_chat(value) or is_pairs(value)),
    "tools": (("tools",), lambda value: isinstance(value, list) or is_json_list(value)),
    "material": (("input", "context", "passage"), lambda value: isinstance(value, str | int | float)),
}
TOKEN_FIELDS = ("input_ids", "token_ids", "tokens", "ids")
SURROGATE = re.compile("[\ud800-\udfff]")


class Sample:
    """What a file's first records say of its fields."""

    def __init__(self, records: Iterable[Any]) -> None:
        self.longest: dict[str, Any] = {}  # each field's longest value
        self.phrases: Counter[str] = Counter()  # in how many records it has several words
        self.count = 0
        for record in (record for record in records if isinstance(record, dict)):
            self.count += 1
            for name, value in ((plain(name), value) for name, value in record.items()):
                self.longest[name] = max(self.longest.get(name), value, key=length_of)
                self.phrases[name] += isinstance(value, str) and len(value.split(maxsplit=1)) > 1
        self.filled = frozenset(name for name, value in self.longest.items() if is_filled(value))

    @functools.cached_property
    def keys(self) -> Keys:
        found = first_layout(self.filled, self.filled)
        if not found and len(found := tuple(self.candidates())) != 1:
            raise ValueError(f"can't tell which field holds the text. {advice(self.longest)}")
        return found

    def candidates(self) -> list[str]:
        """Among unknown fields, those that have the first of these signs that any has."""
        longest = self.longest
        words = [name for name, value in longest.items() if isinstance(value, str) and re.search(r"[^\W\d]", value)]
        mostly_phrases = [name for name in words if 2 * self.phrases[name] > self.count]
        has_the_longest = max(words, key=lambda name: len(longest[name]), default="") in mostly_phrases
        return (
            [name for name, value in longest.items() if is_chat(value)]
            or (mostly_phrases if has_the_longest else [])
            or [name for name in TOKEN_FIELDS if is_token_ids(longest.get(name))][:1]  # to be refused for what it is
            or words
            or list(longest)
        )


class Layout:
    """Reads one file's records. Each goes by the first layout that it has, and else by what a sample suggests."""

    def __init__(self, stated: Keys, sample: Iterable[Any], tally: Counter[str]) -> None:
        self.stated, self.tally = stated, tally
        self.sample = Sample(sample)

    def read(self, record: Any) -> str | Chat | None:
        """Nothing, if it has no text or no response."""
        if not isinstance(record, dict):
            return self.counted(self.content({"": record}, ("",)), "bare values")
        fields = {plain(name): value for name, value in record.items()}
        present = frozenset(name for name, value in fields.items() if value is not None)
        filled = frozenset(name for name, value in fields.items() if is_filled(value))
        keys = self.stated or first_layout(present, filled) or self.sample.keys
        if missing := [key for key in keys if key not in fields]:
            raise ValueError(f"no field {missing[0]}. {advice(fields)}")
        content = self.content(fields, keys)
        for name, value in fields.items():  # all that it didn't take
            if is_filled(value):
                self.tally[f"records whose field {name} is not used"] += 1
        return self.counted(content, " and ".join(keys))

    def counted(self, content: str | Chat | None, source: str) -> str | Chat | None:
        self.tally[f"records read from {source}" if content else "records without a text or a response skipped"] += 1
        return content

    def content(self, fields: dict[str, Any], keys: Keys) -> str | Chat | None:
        """Takes what it uses out of `fields`."""
        values = map_strings([fields[key] for key in keys], self.replace_surrogates)
        for key in keys:
            fields.pop(key, None)
        if len(values) == 2:
            return self.chat(fields, self.prompt(fields, values[0]), turns_of(values[1], "assistant"))
        if keys[0] in CHATS and is_json_list(values[0]):  # as JSON in a table's cell
            values[0] = from_json(values[0])
        if isinstance(values[0], list):
            return self.chat(fields, [], turns_of(values[0], "assistant"))
        return text_of(values[0]) if is_filled(values[0]) else None

    def take(self, fields: dict[str, Any], part: str) -> list[Any]:
        """The companions that play this part, and are of a kind that can."""
        names, suits = COMPANIONS[part]
        values = [fields.pop(name) for name in names if suits(fields.get(name))]
        return map_strings([value for value in values if is_filled(value)], self.replace_surrogates)

    def prompt(self, fields: dict[str, Any], value: Any) -> list[Message]:
        if isinstance(value, list):
            return turns_of(value, "user")
        parts = [text_of(part) for part in (value, *self.take(fields, "material"))]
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
            self.tally["halves of broken characters replaced by U+FFFD"] += count
        return text


@functools.lru_cache
def first_layout(present: frozenset[str], filled: frozenset[str]) -> Keys:
    return next((keys for keys in LAYOUTS if present.issuperset(keys) and not filled.isdisjoint(keys)), ())


def length_of(value: Any) -> int:
    return len(str(value)) if is_filled(value) else 0


def advice(fields: Iterable[str]) -> str:
    return (
        f"Its fields are: {', '.join(fields)}. Name a prompt and its response with --prompt_key and --response_key, "
        "or one text or chat with --text_key."
    )


def unwrap(record: Any, headings: set[str], tally: Counter[str]) -> list[Any]:
    """The records inside {"data": [...]} or a bare list; else the record itself."""

    def holds_records(value: Any) -> bool:
        return isinstance(value, list) and not is_chat(value) and not is_token_ids(value)

    if isinstance(record, dict) and not headings & set(map(plain, record)):
        lists = [name for name, value in record.items() if holds_records(value) and value]
        first = record[lists[0]][0] if len(lists) == 1 else None
        if lists and (len(record) == 1 or (isinstance(first, dict) and headings & set(map(plain, first)))):
            tally.update(f"records whose field {name} is not used" for name in record if name != lists[0])
            record = record[lists[0]]
    return record if holds_records(record) else [record]
