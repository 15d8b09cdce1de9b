"""What the user types, as a model's prompt: one --start, or the turns of a conversation in the terminal."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from pathlib import Path

from steadygpt.data.chat_template import Message
from steadygpt.data.readers import open_text
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice

Answer = Callable[[str, list[int]], str]  # shows and returns the reply to a line, given the prompt's ids


def read_argument(text: str) -> str:
    if not text.startswith("FILE:"):
        return checked(text)
    with open_text(Path(text[5:]).expanduser()) as file:
        return file.read()


def checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise BadInput("The prompt is not valid UTF-8. Save it in a file, and pass FILE:path.") from None
    return text


def first_messages(system: str) -> list[Message]:
    return [{"role": "system", "content": read_argument(system)}] if system else []


def converse(tokenizer: Tokenizer, system: str, room: int, answer: Answer) -> None:
    """Until the input ends. A model that knows no chats gets each line by itself. `room`: tokens for the prompt."""
    opening = first_messages(system)
    turns: list[Message] = []
    if is_typed := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):  # Windows has none
            importlib.import_module("readline")  # which gives input() its editing keys and history
        notice("Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if is_typed else "")
        except EOFError:
            print(end="\n" if is_typed else "")
            return
        if not line.strip():
            continue
        try:
            if not tokenizer.chat:
                answer(line, tokenizer.encode_opening(checked(line)))
                continue
            asked = {"role": "user", "content": checked(line)}
            while len(prompt := tokenizer.encode_chat([*opening, *turns, asked])) > room and turns:
                notice("note: the context is full, so the oldest exchange is forgotten.")
                del turns[:2]
            turns += [asked, {"role": "assistant", "content": answer(line, prompt)}]
        except BadInput as error:  # this line can't be used, and the next may be
            notice(f"error: {error}")
