"""Measure a model on a dataset or on a task file, and print one JSON object.

python eval.py --out_dir=out/quickstart
python eval.py --init_from=gpt2 --dataset=my.txt --limit=4
python eval.py --out_dir=out/chat --task=exact --task_file=chats.jsonl --limit=4
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from model import GPT
from steadygpt import tasks
from steadygpt.api import PreparedModel
from steadygpt.atomic import json_line
from steadygpt.cli import build, keys_of, parse, warn_unused
from steadygpt.convert.load import LoadSettings
from steadygpt.data.loader import Rows
from steadygpt.data.packing import check_fit
from steadygpt.data.readers import Reader
from steadygpt.data.sources import dataset_folder
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import keep_freed_memory
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.evaluation import perplexity, score_rows
from steadygpt.fast.inference import InferenceSettings
from steadygpt.keys import AUTO, Count, DataSettings
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.run.eval_data import open_eval_data


@dataclass
class EvalSettings:
    """Evaluation"""

    split: Literal["val", "all"] = "val"  # score the validation split, or the whole dataset
    block_size: Count = AUTO  # tokens in a window. Default: as in training, or the model's context, up to 2,048
    stride: Count = AUTO  # tokens that the window slides by. Default: block_size, so that windows don't overlap
    batch_size: Count = AUTO  # windows in one forward pass. Default: enough for about 2,048 tokens
    task: Literal["lambada", "choices", "exact"] = AUTO  # score the examples in task_file, not a dataset
    task_file: str = ""  # the task's examples, as JSONL, JSON, CSV or Parquet
    chat: bool = AUTO  # use the chat template. Default: true for choices and exact, if the model has one
    limit: Count = AUTO  # score only this many examples or windows, from the start. Default: all


GROUPS = [LoadSettings, EvalSettings, DataSettings, InferenceSettings]
MAX_WINDOW = 16384  # tokens, unless the model's own context is longer


def size_windows(s: EvalSettings, model: GPT, default_size: int) -> EvalSettings:
    block_size, context = s.block_size or min(default_size, 2048), model.config.block_size
    stride, batch_size = s.stride or block_size, s.batch_size or max(1, 2048 // block_size)
    if stride > block_size:
        raise BadInput(f"stride={stride} would skip tokens. Keep stride <= block_size, which is {block_size}.")
    if block_size > context and model.position is not None:
        raise BadInput(f"This model has a table of {context} positions. Keep block_size <= {context}.")
    if block_size > max(context, MAX_WINDOW):
        raise BadInput(f"Keep block_size <= {max(context, MAX_WINDOW)}: the attention mask grows with its square.")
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
    data, is_own_data = open_eval_data(asked, tokenizer, checkpoint, whole=s.split == "all")
    settings = data.settings
    trained = checkpoint.manifest["settings"] if checkpoint and is_own_data else {}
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


def score_task(
    model: GPT, tokenizer: Tokenizer, examples: list[tasks.Example], s: EvalSettings, device: InferenceSettings
) -> dict[str, float]:
    s = size_windows(s, model, model.config.block_size)
    model.config.block_size = s.block_size
    if s.chat is AUTO and tokenizer.chat and s.task != "lambada":
        s = replace(s, chat=True)
        notice("prompting with the model's chat template (--chat=false for plain text)")
    lm = PreparedModel(model, tokenizer, device, batch_tokens=s.batch_size * s.block_size)
    return tasks.score(lm, s.task, examples, as_chat=bool(s.chat))


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    s, device = build(EvalSettings, asked), build(InferenceSettings, asked)
    if bool(s.task) != bool(s.task_file):
        raise BadInput("task and task_file go together, as in --task=lambada --task_file=lambada_test.jsonl.")
    reader_keys = {"encoding", "text_key", "prompt_key", "response_key"} if s.task == "exact" else {"encoding"}
    rules = [  # each is (a condition, the keys that then have no effect, the reason to give)
        (s.task, " ".join(["split", "stride", *sorted(keys_of(DataSettings).keys() - reader_keys)]), "on this task"),
        (not s.task, "chat", "without a task"),
        (True, "tokenizer", "here: the model has its own"),
    ]
    warn_unused(asked, GROUPS, rules)
    reader = Reader(**{key: getattr(build(DataSettings, asked), key) for key in reader_keys})
    examples = tasks.read_examples(s.task, Path(s.task_file), reader, s.limit) if s.task else []
    saved = build(LoadSettings, asked).load(dataset_folder(asked))
    model, tokenizer, checkpoint = saved.build(GPT), saved.tokenizer, saved.checkpoint
    del saved  # the model has its own copy of the weights
    if not (device.dtype or device.quantize):
        device = replace(device, dtype="float32")
    keep_freed_memory()
    if s.task:
        result = score_task(model, tokenizer, examples, s, device)
    else:
        model, device = device.prepare(model)
        result = score_dataset(model, tokenizer, checkpoint, s, asked, device)
    if not_finite := [name for name, value in result.items() if not math.isfinite(value)]:
        notice(f"warning: {not_finite[0]} isn't finite, so it is null. The model has diverged, or its dtype overflows.")
    print(json_line(result))


if __name__ == "__main__":
    run_script(main)
