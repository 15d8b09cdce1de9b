"""The cases. Each takes the options and a scratch folder, and yields rows of the table."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import train
from bench import decoding, runs, training
from bench.fast_paths import fast_paths
from bench.gpu import gpu
from bench.harness import Options, Row, Timing, Work, alternate, fastest, run_command, shakespeare_file, train_once
from steadygpt.cli import build, parse
from steadygpt.data import loader
from steadygpt.data.dataset import open_dataset
from steadygpt.data.prepare import cores
from steadygpt.data.vocabularies import named_tokenizer
from steadygpt.device import cpu_has_bf16
from steadygpt.keys import BatchSettings, DataSettings

Rows = Iterator[Row]
KEYS = ("n_layer", "n_head", "n_embd", "batch_size", "block_size", "vocab_size")
SHAPES = {  # the shape, steps in one repetition, and rounds
    "small": (dict(zip(KEYS, (4, 4, 128, 12, 64, 65), strict=True)), 4, 35),
    "gpt2": (dict(zip(KEYS, (12, 12, 768, 2, 1024, 50304), strict=True)), 1, 3),
}
CLASSIC = {"arch": "gpt2", "optimizer": "adamw", "device": "cpu"}


def step(o: Options, folder: Path) -> Rows:
    yield from baseline_step()
    for name in SHAPES:
        yield from step_at(name)


def step_at(name: str) -> Rows:
    shape, steps, rounds = SHAPES[name]
    peers = {
        f"transformers {label} {attention}": partial(training.transformers_steps, shape, dtype, attention, steps)
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
        for attention in ("sdpa", "eager")
        if dtype == torch.float32 or cpu_has_bf16()  # emulated, its matmuls are several times slower
    }
    if name == "gpt2":  # memory is short, so find the fastest peer first, and keep only that one
        del peers["transformers fp32 eager"]
        if len(peers) > 1:
            winner, _ = fastest({label: alternate({label: make}, 1)[label] for label, make in peers.items()}, "")
            peers = {winner: peers[winner]}
    modes = {"compiled": shape | CLASSIC | {"compile": True}, "eager": shape | CLASSIC}
    t = alternate({mode: partial(training.our_steps, values, steps) for mode, values in modes.items()} | peers, rounds)
    label, peer = fastest(t, "transformers")
    for mode in modes:
        yield Row(f"Step, {name}, {mode}", t[mode], label, peer)


def baseline_step() -> Rows:
    """A check that the baseline config isn't unfairly slow: its step against transformers' in fp32."""
    shape = SHAPES["small"][0]
    plain = shape | CLASSIC | {"bias": False, "exact_gelu": True, "dtype": "float32", "plain_path": True}
    peer = partial(training.transformers_steps, shape, torch.float32, "sdpa", 4)
    timings = alternate({"ours": partial(training.our_steps, plain, 4), "peer": peer}, 35)
    yield Row("Step, baseline config", timings["ours"], "transformers fp32 sdpa", timings["peer"])


def int32(o: Options, folder: Path) -> Rows:
    """Whether int32 indices make a step or decoding any faster."""
    shape = {"size": "tiny", "batch_size": 32, "vocab_size": 65, "device": "cpu"}
    kinds = ("int32", "int64")
    t = alternate({kind: partial(training.our_steps, shape | {"index_dtype": kind}, 10) for kind in kinds}, 15)
    yield Row("Step, tiny, int32 indices", t["int32"], "int64 indices", t["int64"])
    t = alternate({kind: partial(decoding.ours, 1, {"index_dtype": kind, "device": "cpu"}) for kind in kinds}, 5)
    yield Row("GPT-2 decoding, int32 indices", t["int32"], "int64 indices", t["int64"], tokens=decoding.NEW)


def decode(o: Options, folder: Path) -> Rows:
    """GPT-2 124M, 16 + 128 tokens."""
    for rows in (1, 8):
        rivals = {"ours": partial(decoding.ours, rows, {"device": "cpu"})}
        rivals["transformers fp32"] = partial(decoding.transformers, rows, torch.float32)
        if cpu_has_bf16() or rows == 1:  # on one row even emulated bf16 can win, since it reads less memory
            rivals["transformers bf16"] = partial(decoding.transformers, rows, torch.bfloat16)
        t = alternate(rivals, 3)
        yield Row(f"GPT-2 decoding, batch {rows}", t["ours"], *fastest(t, "transformers"), tokens=rows * decoding.NEW)


def int8(o: Options, folder: Path) -> Rows:
    """The same with int8 weights, and what precision does to perplexity."""
    rivals: dict[str, Any] = {"ours": partial(decoding.ours, 1, {"device": "cpu", "quantize": "int8"})}
    if shutil.which("llama-bench"):
        rivals["peer"] = partial(decoding.llama_cpp, folder)
    t = alternate(rivals, 7)
    if "peer" in t:
        t["peer"].peak_gb = 0  # that is the memory of the Python process that starts llama.cpp
    command = ["eval.py", "--init_from=gpt2", f"--dataset={shakespeare_file(o)}", f"--data_dir={folder}", "--limit=4"]
    flags = {"fp32": ["--dtype=float32"], "int8": ["--quantize=int8"]}
    flags |= {"bf16": ["--dtype=bfloat16"]} if cpu_has_bf16() else {}
    found = {kind: json.loads(run_command(Timing(), *command, "--device=cpu", *flags[kind])) for kind in flags}
    note = "perplexity " + ", ".join(f"{score['perplexity']:.2f} in {kind}" for kind, score in found.items())
    peer = "llama.cpp Q8_0" if "peer" in t else "llama.cpp is not on PATH"
    yield Row("GPT-2 decoding, int8", t["ours"], peer, t.get("peer"), decoding.NEW, note)


def top_k(o: Options, folder: Path) -> Rows:
    """Top-50 draws from 32 × 50,257 logits."""
    t = alternate(
        {
            "ours": partial(decoding.draws, "top k", "cpu", 100),
            "peer": partial(decoding.draws, "whole row", "cpu", 10),
        },
        9,
    )
    yield Row("Top-50 draw", t["ours"], "masking the whole row", t["peer"])


def padding_share(folder: Path, mode: str, flags: list[str]) -> float:
    """Over one epoch of the training split."""
    given = parse([*flags, f"--batching={mode}", f"--data_dir={folder}"], train.GROUPS, None)
    data, s = open_dataset(build(DataSettings, given)), build(BatchSettings, given)
    rows = loader.Rows(data.train, mode, given["block_size"], data.tokenizer.vocab_size)
    size, tokens, positions = s.rows_per_step, 0, 0
    for first in range(0, rows.per_epoch(size) - size + 1, size):
        targets = rows.assemble([rows.training_row(n, 1, size) for n in range(first, first + size)]).targets
        tokens += int(loader.row_lengths(targets).sum())
        positions += targets.numel()
    return 1 - tokens / positions


def padding(o: Options, folder: Path) -> Rows:
    """Real tokens per second in each way of batching documents. Each of Shakespeare's speeches is a document."""
    flags = [f"--dataset={shakespeare_file(o)}", "--documents=paragraph", "--block_size=512", "--batch_size=8"]
    flags += ["--max_iters=25", "--compile=false", "--eval_iters=1", "--final_eval_tokens=1", "--log_interval=1"]
    timings = {mode: Timing() for mode in ("padded", "bucketed", "packed")}
    for mode in [*timings] * 3:
        steps = [row for row in train_once(Timing(), folder, *flags, f"--batching={mode}") if "loss" in row]
        seconds = sum((b["tokens"] - a["tokens"]) / b["tokens_per_s"] for a, b in itertools.pairwise(steps))
        timings[mode].seconds.append(1000 * seconds / (steps[-1]["tokens"] - steps[0]["tokens"]))
    for mode, timing in timings.items():
        note = f"{padding_share(folder, mode, flags):.1%} padding"
        yield Row(f"1,000 tokens, {mode}", timing, "padded", timings["padded"], tokens=1000, note=note)


def tiktoken_alone(text: str, copies: int) -> Work:
    encoding = named_tokenizer("gpt2").encoding  # type: ignore[attr-defined]
    pieces = [text[i : i + (1 << 18)] for i in range(0, len(text), 1 << 18)] * 10

    def work() -> float:
        start = time.perf_counter()
        for _ in range(copies // 10):
            encoding.encode_ordinary_batch(pieces, num_threads=cores())
        return time.perf_counter() - start

    return work


def prepare(o: Options, folder: Path) -> Rows:
    """1 GB of text to GPT-2 tokens, as a whole process."""
    text, path, copies = shakespeare_file(o).read_text(), folder / "big.txt", 900
    with path.open("w") as file:
        file.writelines([text] * copies)
    ours = Timing()
    run_command(ours, "data/prepare.py", f"--dataset={path}", "--tokenizer=gpt2", f"--data_dir={folder}")
    peer = alternate({"peer": partial(tiktoken_alone, text, copies)}, 1, warm_ups=0)["peer"]
    yield Row("Preparing 1 GB", ours, "tiktoken's threads, in memory", peer)


def save(o: Options, folder: Path) -> Rows:
    """The stall of one checkpoint at GPT-2 124M."""
    stall = partial(training.save_stall, folder, "gpt2")
    t = alternate({"ours": partial(stall, False), "peer": partial(stall, True)}, 5, warm_ups=0)
    note = f"the first, which allocates the copy, took {t['ours'].seconds[0]:.2f} s"
    yield Row("Stall of one save", t["ours"], "torch.save", t["peer"], note=note)


DEFAULT = [runs.shakespeare, step, decode, int8, top_k, int32, padding, prepare, save]
OTHERS = [runs.shakespeare_long, runs.minutes, fast_paths, gpu]
CASES = {case.__name__: case for case in [*DEFAULT, *OTHERS]}
DEFAULT_CASES = [case.__name__ for case in DEFAULT]
