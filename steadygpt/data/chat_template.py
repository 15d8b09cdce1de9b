"""Rendering a chat with the model's template, and masking the loss on everything except its responses.

Rendered text is called "marked": in it, a special token's name, or marker, means that token. To keep a name in a user's
message as plain text, we insert BREAK, a Unicode noncharacter, between its letters. It is removed again after the real
special tokens have been found.

Only a model's default template is used, and variables such as enable_thinking can't be set. A template that writes
today's date gets the date on which the tokens are prepared.
"""

from __future__ import annotations

import bisect
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from steadygpt.data.template_process import render_here, render_within_limits
from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from steadygpt.data.chat_records import Chat
    from steadygpt.data.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
BREAK, KEEP = "\ufdd0", "\ufdd1"  # a BREAK that was already in the text is escaped as BREAK + KEEP
RESTORING = {f"{BREAK}(?!{KEEP})": "", BREAK + KEEP: BREAK}  # replacements, in order
MAX_DEPTH = 64  # levels of lists and objects in a field that is read
FEW_TURNS = 8  # with up to this many responses, rendering the chat again for each one is cheap
MARKERS_READ = "special tokens read from their names"  # a key of the counts that are printed after preparing data
Message = dict[str, Any]  # its role, its content, and whatever else a template may read
Format = str | dict[str, str]  # a model's own Jinja template, or steadygpt's heading for each role
HEADINGS = {"system": "### System\n{}\n\n", "user": "### User\n{}\n\n", "assistant": "### Assistant\n"}
NO_LOSS_MASK = (
    "so its responses can't be told apart from its prompts for the loss mask. "
    "To use steadygpt's template instead, remove the chat template from a copy of the model's folder."
)


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of these names. With no names, it never matches."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")


def as_marked(text: str) -> str:
    """Convert text to marked text without escaping its special tokens' names, so that they encode as those tokens."""
    return text.replace(BREAK, BREAK + KEEP)


def escape_special_tokens(value: Any, markers: re.Pattern[str]) -> Any:
    def broken_up(text: str) -> str:
        return markers.sub(lambda name: BREAK.join(name[0]), as_marked(text))

    return map_strings(value, broken_up, levels=math.inf)


def restore(text: str) -> str:
    for pattern, replacement in RESTORING.items() if BREAK in text else ():
        text = re.sub(pattern, replacement, text)
    return text


def map_strings(value: Any, change: Callable[[str], str], levels: float = MAX_DEPTH) -> Any:
    """Apply `change` to every string in nested dicts and lists, which may be `levels` deep."""
    if isinstance(value, str):
        return change(value)
    if not isinstance(value, dict | list | tuple):
        return value
    if levels < 1:
        raise ValueError(f"a field is nested over {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change, levels - 1) for key, item in value.items()}
    return [map_strings(item, change, levels - 1) for item in value]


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


def render_template(source: str, is_ours: bool, messages: Sequence[Message], variables: dict[str, Any]) -> str:
    """This refuses a chat with tools if the template doesn't support them, since they would silently vanish."""
    calls = any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
    if (calls and "tool_calls" not in source) or (variables.get("tools") and "tools" not in source):
        raise BadInput(
            "This chat uses tools, and the model's template doesn't support them. "
            "Use a model whose template does, or write the calls and their results into the messages' text."
        )
    render = render_here if is_ours else render_within_limits
    try:
        return render(source, variables | {"documents": None, "messages": messages})
    except ValueError as error:
        raise BadInput(
            f"The model's chat template fails on this chat ({error}). Fix the chat or the template."
        ) from None


class Example(NamedTuple):
    text: str  # marked text: see the module's docstring
    responses: list[tuple[int, int]]  # the character offsets at which each response starts and stops


def examples_of(chat: Chat, tokenizer: Tokenizer, tally: Counter[str]) -> list[Example]:
    """Each response is trained after exactly the prompt that it would get in sampling. Usually the whole chat is one
    example. It becomes several if the template rewrites earlier turns, as Qwen3's does by dropping their reasoning."""
    turns = chat.responses
    if turns[0] == 0 and isinstance(tokenizer.chat, str):
        tally["responses with no prompt, not scored"] += 1
        turns = turns[1:]
    examples = render_at_once(chat, turns, tokenizer) if len(turns) > FEW_TURNS else []
    for turn in [] if examples else turns:
        text, responses = render_last_response(chat.messages[: turn + 1], chat.tools, tokenizer)
        if examples and text.startswith(examples[-1].text[: examples[-1].responses[-1][1]]):
            responses = examples.pop().responses + responses
        examples.append(Example(text, responses))
    if len(examples) > 1:
        tally["chats made into several examples, since the template rewrites earlier turns"] += 1
    count_dropped_content(chat, restore("".join(example.text for example in examples)), tally)
    return examples


def render_last_response(messages: list[Message], tools: Any, tokenizer: Tokenizer) -> Example:
    prompt = tokenizer.render(messages[:-1], tools, asks=True)
    text = tokenizer.render(messages, tools, asks=False)
    if not text.startswith(prompt):
        raise BadInput(f"The model's template changes the prompt once a response follows it, {NO_LOSS_MASK}")
    for marker in tokenizer.markers.finditer(text, len(prompt)):
        if tokenizer.specials[marker[0]] in tokenizer.ends:
            return Example(text, [(len(prompt), marker.end())])
    raise BadInput(f"The model's template puts no end token after a response, {NO_LOSS_MASK}")


def render_at_once(chat: Chat, turns: list[int], tokenizer: Tokenizer) -> list[Example]:
    """Find a long chat's responses in linear time. Each exchange is rendered right after the first one, and must look
    the same as it does in the whole chat. If one doesn't, the result is empty."""
    first = next(i for i, message in enumerate(chat.messages) if i and message["role"] == "assistant")
    opening = chat.messages[: first + 1]
    whole = tokenizer.render(chat.messages, chat.tools, asks=False)
    text, [(start, opening_end)] = render_last_response(opening, chat.tools, tokenizer)
    opening_text = text[:opening_end]
    responses = [(start, opening_end)] if first == turns[0] else []
    previous, end = first, opening_end
    for turn in turns[len(responses) :]:
        exchange = chat.messages[previous + 1 : turn + 1]
        text, [(start, stop)] = render_last_response(opening + exchange, chat.tools, tokenizer)
        if not (text.startswith(opening_text) and whole.startswith(text[opening_end:stop], end)):
            return []
        responses.append((end + start - opening_end, end + stop - opening_end))
        previous, end = turn, responses[-1][1]
    return [Example(whole, responses)] if whole.startswith(opening_text) else []


def count_dropped_content(chat: Chat, rendered: str, tally: Counter[str]) -> None:
    at = 0  # where the last text was found. The next one is usually just after it.
    for message in chat.messages:
        for key in message.keys() - {"role", "tool_calls"}:
            text = message[key].strip() if isinstance(message[key], str) else None
            if text is not None and (found := rendered.find(text, at)) >= 0:
                at = found
            elif text is None or text not in rendered:
                tally[f"{message['role']} messages whose {key} the template leaves out or rewrites"] += 1
    calls = [call for message in chat.messages for call in message.get("tool_calls", []) if isinstance(call, dict)]
    for name, count in Counter(str((call.get("function") or call).get("name", "")) for call in calls).items():
        tally["tool calls that the template leaves out"] += max(0, count - rendered.count(name))


def encode_example(example: Example, tokenizer: Tokenizer) -> tuple[list[int], bytes]:
    """Return the ids and the loss mask. A token that is part prompt and part response is scored."""
    text, ids = example.text, tokenizer.encode_marked(example.text)
    places = {0: 0}  # maps the character offset on each side of a special token to its token offset
    edges, token = [0], 0
    for marker in tokenizer.markers.finditer(text):
        token = ids.index(tokenizer.specials[marker[0]], token) + 1
        places |= {marker.start(): token - 1, marker.end(): token}
        edges.append(marker.start())

    scored = bytearray(len(ids))
    for start, stop in example.responses:
        edge = edges[bisect.bisect_right(edges, start) - 1]
        first = places[edge] + shared_length(
            tokenizer.encode_marked(text[edge:start]), ids[places[edge] : places[stop]]
        )
        scored[first : places[stop]] = b"\1" * (places[stop] - first)
    return ids, bytes(scored)


def shared_length(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
