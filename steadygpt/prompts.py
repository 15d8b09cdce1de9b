"""Encoding the Python API's prompts and completions. Each is a string, a list of messages or a list of ids."""

from numbers import Integral
from typing import Any

from steadygpt.chat import check_utf8, encode_start
from steadygpt.data.chat_records import is_chat, message_of
from steadygpt.data.chat_template import Message, as_marked, encode_example, render_last_response
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput
from steadygpt.likelihood import Pair


def as_list(value: Any) -> Any:
    """An array, a tensor, a tuple, a generator or a single message becomes a list. Anything else stays as it is."""
    if isinstance(value, dict):
        return [value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str | bytes) else value


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Integral) for item in value)


def is_batch(prompts: Any) -> bool:
    return isinstance(prompts, list) and not (prompts and (is_chat(prompts) or is_ids(prompts)))


def read_ids(value: Any, tokenizer: Tokenizer) -> list[int]:
    if not is_ids(value):
        raise BadInput(f"A prompt or a completion is a string, a list of messages or a list of ids: {str(value)[:80]}")
    if wrong := [i for i in value if not 0 <= i < tokenizer.vocab_size]:
        raise BadInput(f"{wrong[0]} is not a token id of this model. Its ids are from 0 to {tokenizer.vocab_size - 1}.")
    return [int(i) for i in value]


def read_messages(messages: list[Any]) -> list[Message]:
    try:
        return [message_of(message) for message in messages]
    except ValueError as error:
        raise BadInput(str(error)) from None


def encode_prompt(prompt: Any, tokenizer: Tokenizer) -> list[int]:
    prompt = as_list(prompt)
    if isinstance(prompt, str):
        return encode_start(prompt, tokenizer)[1]
    if is_chat(prompt):
        return tokenizer.encode_chat(read_messages(prompt))
    if prompt == []:
        raise BadInput("A prompt needs at least one id. To start with no text, pass an empty string.")
    return read_ids(prompt, tokenizer)


def encode_pair(prompt: Any, completion: Any, tokenizer: Tokenizer) -> Pair:
    prompt, completion = as_list(prompt), as_list(completion)
    if is_chat(completion):
        return encode_response(prompt, read_messages(completion), tokenizer)
    prompt_ids = encode_prompt(prompt, tokenizer)
    if isinstance(completion, str):
        follows_text = any(tokenizer.pieces[i] for i in prompt_ids)
        return prompt_ids, tokenizer.encode_marked(as_marked(check_utf8(completion)), continued=follows_text)
    return prompt_ids, read_ids(completion, tokenizer)


def encode_response(prompt: Any, response: list[Message], tokenizer: Tokenizer) -> Pair:
    """The completion is the part of the assistant's turn that training scores, which includes its end token."""
    if isinstance(prompt, str) and tokenizer.template:
        prompt = [{"role": "user", "content": prompt}]
    if not is_chat(prompt) or [message["role"] for message in response] != ["assistant"]:
        raise BadInput("A chat completion must be one assistant message, and its prompt must be a list of messages.")
    tokenizer.find_turn_end()
    ids, scored = encode_example(render_last_response(read_messages(prompt) + response, None, tokenizer), tokenizer)
    first, last = scored.index(1), scored.rindex(1)
    return ids[:first], ids[first : last + 1]
