"""Turning what the user types into prompts: a single --start, or a conversation in the terminal."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from steadygpt.completion import Completion, show
from steadygpt.data.chat_template import Message
from steadygpt.data.opening import open_text
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice, notice_once

if TYPE_CHECKING:
    from sample import Sampling

Complete = Callable[[list[int], "Sampling"], Iterator[list[Completion]]]  # sample.py's complete(), bound to a model


class Prompt(NamedTuple):
    text: str
    ids: list[int]
    echo: str  # what is printed before each sample


def read_argument(text: str) -> str:
    if not text.startswith("FILE:"):
        return check_utf8(text)
    with open_text(Path(text[5:]).expanduser()) as file:
        return file.read()


def check_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise BadInput("The prompt is not valid UTF-8. Save it in a file, and pass FILE:path.") from None
    return text


def first_messages(system: str) -> list[Message]:
    return [{"role": "system", "content": read_argument(system)}] if system else []


def encode_start(start: str | None, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """Return the prompt and its ids. An empty prompt gets a default, since a model needs at least one token."""
    if start is None and (tokenizer.documents or tokenizer.template):
        start = ""
    elif start is None or not (start or tokenizer.encode_prompt("")):
        start = "\n" if b"\n" in tokenizer.pieces else tokenizer.decode([0])
    return start, tokenizer.encode_prompt(check_utf8(start))


def read_prompt(options: Sampling, tokenizer: Tokenizer) -> Prompt:
    if tokenizer.chat and (options.chat or options.system):
        text = read_argument(options.start or "")
        messages = [*first_messages(options.system), {"role": "user", "content": text}]
        return Prompt(text, tokenizer.encode_chat(messages), echo="")
    text, ids = encode_start(options.start and read_argument(options.start), tokenizer)
    return Prompt(text, ids, echo=text + "\n" if text and tokenizer.template else text)


def warn_if_too_long(prompt: list[int], new_tokens: int, block_size: int) -> None:
    """Decoding cuts a full context to its second half, which can drop much of a long prompt."""
    half, room = max(1, block_size // 2), block_size + 1 - len(prompt)
    cut = f"the full context is cut to its last {half} tokens"
    if room < 1:
        seen = f"the first new token sees only the last {block_size} of the prompt's {len(prompt)} tokens"
        notice_once(f"warning: {seen}. After it, {cut}.")
    elif len(prompt) > half and new_tokens > room:
        notice_once(f"warning: the prompt and its sample may not fit in {block_size} tokens. If they don't, {cut}.")


def typed_lines() -> Iterator[str]:
    """Yield the non-blank lines of stdin."""
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Windows has no readline
            importlib.import_module("readline")  # which gives input() its editing keys and history
        notice("Ctrl-C stops a reply, and Ctrl-D exits.")
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_terminal else "")).strip():
                yield line
    print(end="\n" if is_terminal else "")


def until_ctrl_c(growing: Iterator[list[Completion]], tokenizer: Tokenizer) -> Iterator[list[Completion]]:
    """Ctrl-C ends the reply, and not the conversation."""
    samples = [Completion(tokenizer, [])]
    with contextlib.suppress(KeyboardInterrupt):
        for samples in growing:
            yield samples
    samples[0].end("stop")
    yield samples


def converse(complete: Complete, tokenizer: Tokenizer, options: Sampling, block_size: int) -> None:
    """Answer each line that is typed. A model with no chat template continues each line separately."""
    opening, replies = first_messages(options.system), itertools.count()
    turns: list[Message] = []
    room = block_size - min(options.max_new_tokens, block_size // 4)  # tokens for the prompt

    def answer(line: str, prompt: list[int]) -> str:
        warn_if_too_long(prompt, block_size - room, block_size)
        seed = None if options.seed is None else options.seed + next(replies)
        growing = complete(prompt, replace(options, num_samples=1, seed=seed))
        return show(until_ctrl_c(growing, tokenizer), line, "" if tokenizer.chat else line, options.json)

    for line in typed_lines():
        try:
            if not tokenizer.chat:
                answer(line, tokenizer.encode_opening(check_utf8(line)))
                continue
            asked = {"role": "user", "content": check_utf8(line)}
            while len(prompt := tokenizer.encode_chat([*opening, *turns, asked])) > room and turns:
                notice("note: the context is full, so the oldest exchange is forgotten.")
                del turns[:2]
            turns += [asked, {"role": "assistant", "content": answer(line, prompt)}]
        except BadInput as error:  # report a bad line, and keep the conversation going
            notice(f"error: {error}")
