"""Scoring local task files by the likelihood of continuations, as lm-evaluation-harness does."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from steadygpt.data.chat_records import fields_of
from steadygpt.data.record_files import read_records
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import Device
from steadygpt.errors import BadInput
from steadygpt.evaluation import Window, likelihoods, perplexity
from steadygpt.fast.chunked_loss import head_stands_alone

if TYPE_CHECKING:
    from model import GPT

LAYOUTS = {
    "lambada": '{"text": "a passage of two words or more"}',
    "choices": '{"ctx": "a context", "endings": ["one", "another"], "label": 0}',
}


class Example(NamedTuple):
    context: str
    endings: list[str]
    label: int | None  # None: the one ending must be the greedy continuation


def read_examples(task: str, path: Path, encoding: str, limit: int | None) -> list[Example]:
    examples = []
    for line, record in itertools.islice(read_records(path, encoding, {"text", "ctx"}, Counter()), limit):
        fields = fields_of(record)
        try:
            if task == "lambada":
                context, word = fields["text"].rstrip().rsplit(" ", 1)
                example = Example(context, [word], None)
            else:
                example = Example(fields["ctx"].rstrip(), [e.strip() for e in fields["endings"]], int(fields["label"]))
                if not isinstance(fields["endings"], list) or example.label not in range(len(example.endings)):
                    raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError):
            raise BadInput(f"{path}, line {line}: not a {task} example. Write each as {LAYOUTS[task]}.") from None
        examples.append(example)
    if not examples:
        raise BadInput(f"{path} has no examples. Write each as {LAYOUTS[task]}.")
    return examples


def windows_of(example: Example, tokenizer: Tokenizer, block_size: int) -> Iterator[Window]:
    """One for each ending."""
    context = tokenizer.opening + tokenizer.encode(example.context).tolist()
    if not example.context and tokenizer.opening == tokenizer.bos:
        context.insert(0, tokenizer.eot or 0)
    for ending in example.endings:
        ids = tokenizer.encode(" " + ending, continued=True).tolist()
        if len(ids) > block_size:
            raise BadInput(f"The ending {ending[:40]!r} is longer than block_size={block_size}. Use a longer context.")
        yield Window((context + ids)[-block_size - 1 :], len(ids))


def score(
    model: GPT, tokenizer: Tokenizer, examples: list[Example], block_size: int, budget: int, device: Device
) -> dict[str, float]:
    windows = [window for example in examples for window in windows_of(example, tokenizer, block_size)]
    results = iter(likelihoods(model, windows, budget, device, head_stands_alone(model, device)))
    right = right_by_length = 0
    nats = 0.0
    for example in examples:
        endings = list(itertools.islice(results, len(example.endings)))
        log_p = [sum(ending.log_probabilities) for ending in endings]
        per_character = [p / max(1, len(ending)) for p, ending in zip(log_p, example.endings, strict=True)]
        right += endings[0].greedy if example.label is None else log_p.index(max(log_p)) == example.label
        right_by_length += per_character.index(max(per_character)) == example.label
        nats -= log_p[example.label or 0]
    count = len(examples)
    normalised = {} if examples[0].label is None else {"accuracy_norm": right_by_length / count}
    return {"accuracy": right / count, **normalised, "perplexity": perplexity(nats / count), "examples": count}
