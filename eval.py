"""Measure a model on a dataset or on a task file, and print one JSON object.

python eval.py [--out_dir=RUN | --init_from=gpt2] [--dataset=...] [--task=lambada|choices --task_file=F --limit=N]
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from model import GPT
from steadygpt import tasks
from steadygpt.atomic import json_line
from steadygpt.cli import build, parse, warn_unused
from steadygpt.convert.load import LoadSettings
from steadygpt.data.loader import Rows
from steadygpt.data.packing import check_fit
from steadygpt.data.sources import dataset_folder
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import keep_freed_memory
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.evaluation import perplexity, score_rows
from steadygpt.fast.inference import InferenceSettings
from steadygpt.keys import AUTO, Count, DataSettings
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.run.run_data import open_eval_data


@dataclass
class EvalSettings:
    """Evaluation"""

    split: Literal["val", "all"] = "val"  # the part of the dataset that training holds out, or all of it
    block_size: Count = AUTO  # tokens in a window. Default: as in training, or the model's context, up to 2,048
    stride: Count = AUTO  # tokens that the window slides by; block_size, so that windows don't overlap
    batch_size: Count = AUTO  # windows in one forward pass; about 2,048 tokens' worth
    task: Literal["lambada", "choices"] = AUTO  # in place of a dataset: the last word, or multiple choice
    task_file: str = ""  # its records, as JSONL or any other format of records
    limit: Count = AUTO  # only the first so many examples, or windows of a dataset; all


GROUPS = [LoadSettings, EvalSettings, DataSettings, InferenceSettings]
LONGEST_WINDOW = 16384  # tokens, unless the model's own context is longer


def size_windows(s: EvalSettings, model: GPT, usual: int) -> EvalSettings:
    block_size, context = s.block_size or min(usual, 2048), model.config.block_size
    stride, batch_size = s.stride or block_size, s.batch_size or max(1, 2048 // block_size)
    if stride > block_size:
        raise BadInput(f"stride={stride} would skip tokens. Keep stride <= block_size, which is {block_size}.")
    if block_size > context and model.position is not None:
        raise BadInput(f"This model has a table of {context} positions. Keep block_size <= {context}.")
    if block_size > max(context, LONGEST_WINDOW):
        raise BadInput(f"Keep block_size <= {max(context, LONGEST_WINDOW)}: the attention mask grows with its square.")
    if block_size > context:
        notice(f"note: block_size={block_size} is beyond the {context} tokens that this model was trained on.")
    return replace(s, block_size=block_size, stride=stride, batch_size=batch_size)


def score_dataset(
    model: GPT,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint | None,
    s: EvalSettings,
    asked: dict[str, Any],
    device: InferenceSettings,
) -> dict[str, float]:
    data, is_the_runs = open_eval_data(asked, tokenizer, checkpoint, whole=s.split == "all")
    settings = data.settings
    trained = checkpoint.manifest["settings"] if checkpoint and is_the_runs else {}
    if data.val.length < 2:
        raise BadInput(
            f"The {s.split} split of {settings.dataset} has nothing to predict. Add text, or try --split=all."
        )
    s = size_windows(s, model, trained.get("block_size", model.config.block_size))
    slides = s.stride < s.block_size
    if not slides:
        check_fit({"scored": data.val}, s.block_size, " Or set a --stride below block_size.")
    if data.val.ends is None or trained.get("batching") == "stream":
        batching = "stream"
    else:
        batching = "bucketed" if slides else "packed"
    rows = Rows(data.val, batching, s.block_size, model.config.vocab_size)
    windows = itertools.islice(rows.sliding(s.stride) if slides else rows.spread(rows.count), s.limit)
    part = "all" if s.split == "all" else "the validation split (--split=all for everything)"
    has_own_split = settings.val_dataset and s.split == "val"
    notice(f"scoring {settings.val_dataset}" if has_own_split else f"scoring {part} of {settings.dataset}")
    score = score_rows(model, rows, windows, s.batch_size, data.tokenizer, device.as_prepared(), World())
    return {"loss": score.loss, "perplexity": perplexity(score.loss), "bpb": score.bpb, "tokens": score.tokens}


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    s, device = build(EvalSettings, asked), build(InferenceSettings, asked)
    if bool(s.task) != bool(s.task_file):
        raise BadInput("task and task_file go together, as in --task=lambada --task_file=lambada_test.jsonl.")
    data_keys = " ".join(field.name for field in fields(DataSettings) if field.name != "encoding")
    rules = [(s.task, f"split stride {data_keys}", "on a task"), (True, "tokenizer", "here: the model has its own")]
    warn_unused(asked, GROUPS, rules)
    examples = tasks.read_examples(s.task, Path(s.task_file), asked.get("encoding", ""), s.limit) if s.task else []
    saved = build(LoadSettings, asked).load(dataset_folder(asked))
    model, tokenizer, checkpoint = saved.build(GPT), saved.tokenizer, saved.checkpoint
    del saved  # the model has its own copy of the weights
    if not (device.dtype or device.quantize):
        device = replace(device, dtype="float32")
    model, device = device.prepare(model)
    keep_freed_memory()
    if s.task:
        s = size_windows(s, model, model.config.block_size)
        result = tasks.score(model, tokenizer, examples, s.block_size, s.batch_size * s.block_size, device)
    else:
        result = score_dataset(model, tokenizer, checkpoint, s, asked, device)
    if lost := [name for name, value in result.items() if not math.isfinite(value)]:
        notice(
            f"warning: {lost[0]} isn't finite, and is printed as null. The model has diverged, or its dtype overflows."
        )
    print(json_line(result))


if __name__ == "__main__":
    run_script(main)
