"""Scoring local task files by the likelihood of continuations, as lm-evaluation-harness does."""

import itertools
import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadygpt.bars import Bar
from steadygpt.device import Device
from steadygpt.errors import BadInput
from steadygpt.text.documents import unwrap
from steadygpt.text.records import plain, read_records
from steadygpt.text.tokenizer import Tokenizer

LAYOUTS = {
    "lambada": '{"text": "a passage of two words or more"}',
    "choices": '{"ctx": "a context", "endings": ["one", "another"], "label": 0}',
}


class Example(NamedTuple):
    context: str
    endings: list[str]
    label: int | None  # None: the one ending must be the greedy continuation


def read_examples(task: str, path: Path, encoding: str, limit: int | None) -> list[Example]:
    examples, headings = [], {"text", "ctx"}
    records = read_records(path, encoding, headings, Counter())
    for line, record in itertools.islice(((n, r) for n, top in records for r in unwrap(top, headings)), limit):
        try:
            fields = {plain(name): value for name, value in record.items()}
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


@torch.inference_mode()
def likelihoods(model: Any, rows: list[tuple[list[int], int]], budget: int, device: Device) -> list[tuple[float, bool]]:
    """For each (ids, n): the log-probability of its last n ids, and whether greedy decoding gives them.
    Rows of like length go together, in batches of about `budget` positions."""
    results = [(0.0, False)] * len(rows)
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i][0]))
    with Bar("scoring", len(rows), "row") as bar:
        while order:
            width = len(rows[order[0]][0])
            batch, order = order[: max(1, budget // width)], order[max(1, budget // width) :]
            ids = torch.tensor([rows[i][0] + [0] * (width - len(rows[i][0])) for i in batch], device=device.where)
            ends, counts = [len(rows[i][0]) - 1 for i in batch], [rows[i][1] for i in batch]
            scored = torch.tensor(
                [[end - n <= t < end for t in range(width - 1)] for end, n in zip(ends, counts, strict=True)]
            )
            # The head sees only the scored positions.
            log_p = model.logits(model.features(ids[:, :-1].to(device.indices))[scored]).float().log_softmax(-1)
            for i, part, wanted in zip(batch, log_p.split(counts), ids[:, 1:][scored].split(counts), strict=True):
                results[i] = part.gather(1, wanted[:, None]).sum().item(), torch.equal(part.argmax(-1), wanted)
            bar.advance(len(batch))
    return results


def score(
    model: Any, tokenizer: Tokenizer, examples: list[Example], block_size: int, budget: int, device: Device
) -> Any:
    rows = []
    for example in examples:
        lead = [tokenizer.eot or 0] * (tokenizer.documents or not example.context) + tokenizer.bos
        context = lead + tokenizer.encode(example.context).tolist()
        for ending in example.endings:
            ids = tokenizer.encode(" " + ending, continued=True).tolist()
            if len(ids) > block_size:
                raise BadInput(
                    f"The ending {ending[:40]!r} is longer than block_size={block_size}. Use a longer context."
                )
            rows.append(((context + ids)[-block_size - 1 :], len(ids)))
    results = iter(likelihoods(model, rows, budget, device))
    right = right_by_length = 0
    nats = 0.0
    for example in examples:
        log_p, greedy = zip(*itertools.islice(results, len(example.endings)), strict=True)
        per_character = [p / max(1, len(ending)) for p, ending in zip(log_p, example.endings, strict=True)]
        right += greedy[0] if example.label is None else log_p.index(max(log_p)) == example.label
        right_by_length += per_character.index(max(per_character)) == example.label
        nats -= log_p[example.label or 0]
    count = len(examples)
    normalised = {} if examples[0].label is None else {"accuracy_norm": right_by_length / count}
    return {"accuracy": right / count, **normalised, "perplexity": math.exp(min(nats / count, 700)), "examples": count}
