"""eval.py's tasks, which score the records of a local file through the Python API."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from steadygpt.data.chat_records import fields_of
from steadygpt.data.readers import Reader
from steadygpt.data.record_files import read_records
from steadygpt.errors import BadInput, notice
from steadygpt.evaluation import perplexity
from steadygpt.likelihood import Pair
from steadygpt.progress_bar import Bar
from steadygpt.prompts import encode_response

if TYPE_CHECKING:
    from steadygpt.api import LanguageModel
    from steadygpt.data.chat_template import Message
    from steadygpt.data.tokenizer import Tokenizer

LAYOUTS = {
    "lambada": '{"text": "a passage of two words or more"}',
    "choices": '{"ctx": "a context", "endings": ["one", "another"], "label": 0}',
    "exact": '{"prompt": "a question", "response": "its answer"}',
}
EXAMPLES_AT_ONCE = {"lambada": 256, "choices": 256, "exact": 16}  # exact needs a KV cache for each example


class Example(NamedTuple):
    prompt: list[Message]
    endings: list[str]
    label: int = 0  # which of them is right


def read_examples(task: str, path: Path, reader: Reader, limit: int | None) -> list[Example]:
    examples = read_answers(path, reader) if task == "exact" else read_endings(task, path, reader)
    found = list(itertools.islice(examples, limit))
    if not found:
        raise BadInput(f"{path} has no examples. Write each as {LAYOUTS[task]}.")
    for what, count in (+reader.tally).items():
        notice(f"{what}: {count:,}")
    return found


def read_endings(task: str, path: Path, reader: Reader) -> Iterator[Example]:
    for line, record in read_records(path, reader.encoding, {"text", "ctx"}, Counter()):
        fields = fields_of(record)
        try:
            if task == "lambada":
                context, *endings = fields["text"].rstrip().rsplit(" ", 1)
                label: float = 0
            else:
                context, endings, label = fields["ctx"].rstrip(), fields["endings"], float(fields["label"])
            if not isinstance(endings, list) or label not in range(len(endings)):
                raise ValueError
            yield Example([{"role": "user", "content": context}], [ending.strip() for ending in endings], int(label))
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BadInput(f"{path}, line {line}: not a {task} example. Write each as {LAYOUTS[task]}.") from None


def read_answers(path: Path, reader: Reader) -> Iterator[Example]:
    """The records are read as in training, and a chat's last response is its answer."""
    for span in reader.record_spans(path):
        if not span.chat or len(span.chat.messages) < 2 or span.chat.tools:
            raise BadInput(f"{path}: each record needs a prompt and a response, and no tools: {LAYOUTS['exact']}.")
        *prompt, response = span.chat.messages
        yield Example(prompt, [response["content"]])


def encode(lm: LanguageModel, prompt: list[Message], ending: str, as_chat: bool) -> Pair:
    """The ending gets no end token, as in lm-evaluation-harness. A long prompt is truncated so that both fit."""
    tokenizer, block_size = lm.tokenizer, lm.model.config.block_size
    if as_chat:
        context, ids = encode_answer(prompt, ending, tokenizer)
    else:
        text = "\n\n".join(message["content"] for message in prompt)
        context = [*tokenizer.opening, *tokenizer.encode(text).tolist()] or [tokenizer.eot or 0]
        ids = tokenizer.encode(" " + ending, continued=True).tolist()
    if len(ids) > block_size:
        raise BadInput(f"The ending {ending[:40]!r} is longer than block_size={block_size}. Use a longer context.")
    room = block_size + 1 - len(ids)
    return context[-room:], ids


def encode_answer(prompt: list[Message], answer: str, tokenizer: Tokenizer) -> Pair:
    """Tokens that the template puts before every answer, such as Qwen3's empty reasoning, count as prompt."""
    context, ids = encode_response(prompt, [{"role": "assistant", "content": answer}], tokenizer)
    *lead, _end = encode_response(prompt, [{"role": "assistant", "content": ""}], tokenizer)[1]
    if not set(lead).isdisjoint(tokenizer.added_ids) and ids[: len(lead)] == lead:
        return context + lead, ids[len(lead) : -1]
    return context, ids[:-1]


def score_lambada(lm: LanguageModel, examples: list[Example], as_chat: bool) -> Iterator[dict[str, float]]:
    """An example is correct if greedy decoding gives the whole last word."""
    pairs = [encode(lm, example.prompt, example.endings[0], as_chat) for example in examples]
    for found in lm.likelihoods(pairs):
        yield {"accuracy": bool(found.is_argmax.all()), "nats": -found.log_probs.sum().item()}


def score_choices(lm: LanguageModel, examples: list[Example], as_chat: bool) -> Iterator[dict[str, float]]:
    pairs = [encode(lm, example.prompt, ending, as_chat) for example in examples for ending in example.endings]
    log_probs = lm.log_probs(*zip(*pairs, strict=True)).cpu().split([len(example.endings) for example in examples])
    for example, own in zip(examples, log_probs, strict=True):
        characters = torch.tensor([max(1, len(ending)) for ending in example.endings])
        yield {
            "accuracy": own.argmax().item() == example.label,
            "accuracy_norm": (own / characters).argmax().item() == example.label,
            "nats": -own[example.label].item(),
        }


def score_exact(lm: LanguageModel, examples: list[Example], as_chat: bool) -> Iterator[dict[str, float]]:
    """An example is correct if the greedy answer equals the response, ignoring white space at the ends."""
    pairs = [encode(lm, example.prompt, example.endings[0], as_chat) for example in examples]
    prompts, responses = zip(*pairs, strict=True)
    longest = 2 * max(map(len, responses)) + 8  # a correct answer may be tokenized differently
    answers = lm.sample(prompts, temperature=0, max_new_tokens=longest)
    for answer, response, log_prob in zip(answers, responses, lm.log_probs(prompts, responses).tolist(), strict=True):
        expected, found = (text.strip().split("\n") for text in (lm.tokenizer.decode(response), answer.text))
        if not as_chat:  # plain text has no end token, so only the lines that the response has are compared
            found = "\n".join(found[: len(expected)]).strip().split("\n")
        yield {"accuracy": found == expected, "nats": -log_prob}


@torch.inference_mode()
def score(lm: LanguageModel, task: str, examples: list[Example], as_chat: bool) -> dict[str, float]:
    """Here perplexity is per example, not per token: the geometric mean of 1 / the correct ending's probability."""
    score_some = {"lambada": score_lambada, "choices": score_choices, "exact": score_exact}[task]
    rows: list[dict[str, Any]] = []
    with Bar("scoring", len(examples), "example") as bar:
        while some := examples[len(rows) : len(rows) + EXAMPLES_AT_ONCE[task]]:
            rows += score_some(lm, some, as_chat)
            bar.advance(len(some))
    means = {key: sum(row[key] for row in rows) / len(rows) for key in rows[0]}
    nats = means.pop("nats")
    return means | {"perplexity": perplexity(nats), "examples": len(rows)}
