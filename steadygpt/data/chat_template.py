"""Rendering a chat in the model's template, and masking all but its responses.

Rendered text is "marked": in it, a special token's name means that token. A user's words are escaped before they join
it, with a character that Unicode leaves unassigned. That is taken out again after the real tokens have been found.
"""

from __future__ import annotations

import bisect
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from steadygpt.data.chat_records import Chat
    from steadygpt.data.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
BREAK, KEEP = "\ufdd0", "\ufdd1"  # a BREAK that is the text's own is followed by KEEP
RESTORING = {f"{BREAK}(?!{KEEP})": "", BREAK + KEEP: BREAK}  # replacements, in order
MARKERS_READ = "special tokens read from their names"  # one of preparation's counts
Message = dict[str, Any]  # its role, its content, and whatever else a template may read
Format = str | dict[str, str]  # a model's own Jinja template, or steadygpt's heading for each role
HEADINGS = {"system": "### System\n{}\n\n", "user": "### User\n{}\n\n", "assistant": "### Assistant\n"}
NO_MASK = "so its responses can't be told apart. Take the template out of a copy of the model, to use steadygpt's."


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches, as its one group. With no names, it never matches."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


def as_marked(text: str) -> str:
    """For text whose markers are meant."""
    return text.replace(BREAK, BREAK + KEEP)


def escape_special_tokens(value: Any, markers: re.Pattern[str]) -> Any:
    def broken_up(text: str) -> str:
        return markers.sub(lambda name: BREAK.join(name[0]), as_marked(text))

    return map_strings(value, broken_up)


def restore(text: str) -> str:
    for pattern, replacement in RESTORING.items() if BREAK in text else ():
        text = re.sub(pattern, replacement, text)
    return text


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Throughout a nest of dicts and lists."""
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@functools.cache
def from_headings(opening: str, end: str, **headings: str) -> str:
    """The Jinja template in which a chat starts with `opening`, and each response is followed by `end`."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    source = "{{ " + quoted(opening) + " }}{% for m in messages %}"
    for role, heading in headings.items():
        before, _, after = heading.partition("{}")
        turn = f"{quoted(before)} + m.content + {quoted(end if role == 'assistant' else after)}"
        source += "{% if m.role == " + quoted(role) + " %}{{ " + turn + " }}{% endif %}"
    return source + "{% endfor %}{% if add_generation_prompt %}{{ " + quoted(headings["assistant"]) + " }}{% endif %}"


def render_template(source: str, messages: Sequence[Message], **variables: Any) -> str:
    """Refuses tools that the template has no place for, since they would vanish."""
    calls = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    if (calls and "tool_calls" not in source) or (variables.get("tools") and "tools" not in source):
        raise BadInput(
            "This chat uses tools, and the model's template has no place for them. "
            "Use a model whose template has, or write the calls and their results into the messages' text."
        )
    try:
        return str(compiled(source).render({"tools": None, "documents": None} | variables, messages=messages))
    except Exception as error:  # a template is a program, and can fail in any way
        raise BadInput(f"The model's chat template fails on this chat ({error}). Change the chat to suit it.") from None


@functools.cache
def compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=fail, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # A `generation` block only marks the responses for transformers. `with` is a block that does nothing.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def fail(message: str) -> NoReturn:
    raise ValueError(message)


class Example(NamedTuple):
    text: str  # marked
    responses: list[tuple[int, int]]  # where each starts and stops in it


def examples_of(chat: Chat, tokenizer: Tokenizer, tally: Counter[str]) -> list[Example]:
    """Each response comes after the very prompt that it would get in sampling. That takes one example, unless the
    template rewrites earlier turns as the chat grows, as Qwen3's drops their reasoning."""
    end_token = any_of(name for name, i in tokenizer.specials.items() if i in tokenizer.ends)
    examples: list[Example] = []
    for turn in chat.responses:
        if turn == 0 and isinstance(tokenizer.chat, str):
            tally["responses with no prompt, not scored"] += 1
            continue
        prompt = tokenizer.render(chat.messages[:turn], chat.tools, asks=True)
        text = tokenizer.render(chat.messages[: turn + 1], chat.tools, asks=False)
        if not text.startswith(prompt):
            raise BadInput(f"The model's template changes the prompt once a response follows it, {NO_MASK}")
        if not (end := end_token.search(text, len(prompt))):
            raise BadInput(f"The model's template puts no end token after a response, {NO_MASK}")
        responses = [(len(prompt), end.end())]
        if examples and text.startswith(examples[-1].text[: examples[-1].responses[-1][1]]):
            responses = examples.pop().responses + responses
        examples.append(Example(text, responses))
    if len(examples) > 1:
        tally["chats made into several examples, since the template rewrites earlier turns"] += 1
    count_what_is_missing(chat, restore("".join(example.text for example in examples)), tally)
    return examples


def count_what_is_missing(chat: Chat, rendered: str, tally: Counter[str]) -> None:
    for message in chat.messages:
        for key, value in message.items():
            is_shown = key in ("role", "tool_calls") or (isinstance(value, str) and value.strip() in rendered)
            if not is_shown:
                tally[f"{message['role']} messages whose {key} the template leaves out or rewrites"] += 1
    calls = [call for message in chat.messages for call in message.get("tool_calls", []) if isinstance(call, dict)]
    for name, count in Counter(str((call.get("function") or call).get("name", "")) for call in calls).items():
        tally["tool calls that the template leaves out"] += max(0, count - rendered.count(name))


def encode_example(example: Example, tokenizer: Tokenizer) -> tuple[list[int], bytes]:
    """The ids of the text as a whole, and a mask. A token that is part prompt and part response is counted."""
    text, ids = example.text, tokenizer.encode_marked(example.text)
    places = {0: 0}  # how many tokens come before some of the characters: those on either side of a special token
    edges, token = [0], 0
    for marker in tokenizer.markers.finditer(text):
        token = ids.index(tokenizer.specials[marker[0]], token) + 1
        places |= {marker.start(): token - 1, marker.end(): token}
        edges.append(marker.start())

    scored = bytearray(len(ids))
    for start, stop in example.responses:
        edge = edges[bisect.bisect_right(edges, start) - 1]
        first = places[edge] + shared_length(tokenizer.encode_marked(text[edge:start]), ids[places[edge] :])
        scored[first : places[stop]] = b"\1" * (places[stop] - first)
    return ids, bytes(scored)


def shared_length(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
