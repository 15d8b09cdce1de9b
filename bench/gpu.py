"""The gpu case: GPT-2 124M through train.py itself, decoding, and drawing on the device. Needs no network."""

import contextlib
import io
import pickle
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import train
from bench import decoding
from bench.harness import Options, Row, Timing, Work, alternate
from steadygpt.device import Device
from steadygpt.errors import RunFailed
from steadygpt.run.metrics import read_rows

LLM_C = 468_000  # tokens a second on one H100, as llm.c's authors publish it
WARM_UPS, STEPS = 2, 6
SLOW_PATHS = ("compilation failed", "falls back")  # in train.py's notices
RECIPES = {
    "modern, Muon": "",
    "gpt2, AdamW": "--arch=gpt2 --n_head=auto --optimizer=adamw --learning_rate=6e-4 --head_lr_scale=1",
}
TOY = "--size=tiny --n_head=2 --batch_size=2 --gradient_accumulation_steps=1 --eval_iters=1 --compile=false"


def write_random_tokens(folder: Path, vocab_size: int) -> None:
    """As a nanoGPT folder, which needs no vocabulary from the network."""
    folder.mkdir()
    for split, length in (("train", 1 << 22), ("val", 1 << 16)):
        np.random.default_rng(0).integers(vocab_size, size=length, dtype=np.uint16).tofile(folder / f"{split}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": {i: chr(i) for i in range(vocab_size)}}))


def batch_flags(memory: int, dtype: str) -> str:
    """The config's step, in batches that fit in this many bytes."""
    rows = 32 if memory > 30e9 and dtype == "bfloat16" else 8 if memory > 15e9 else 2
    return f"--batch_size={rows} --gradient_accumulation_steps={512 // rows}"


def first_steps(flags: list[str], run: Path) -> Work:
    def work() -> None:
        with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
            train.main(["gpt2_124m", *flags, f"--out_dir={run}", f"--stop_at={STEPS}", "--log_interval=1"])
        if any(words in said.getvalue() for words in SLOW_PATHS):
            raise RunFailed(f"A fast path didn't run:\n{said.getvalue()}")

    return work


def training(o: Options, folder: Path, shape: str) -> Iterator[Row]:
    for number, (label, recipe) in enumerate(RECIPES.items()):
        own = dict(flag.split("=") for flag in f"{recipe} {shape}".split())  # if a key is set twice, the later one wins
        flags = [f"--dataset={folder / 'tokens'}", f"--device={o.device}", *map("=".join, own.items())]
        run = folder / f"run_{number}"
        timing = alternate({"ours": partial(first_steps, flags, run)}, rounds=1, warm_ups=0)["ours"]
        steps = [row for row in read_rows(run / "metrics.jsonl") if "loss" in row]
        tokens, steps = steps[0]["tokens"], steps[WARM_UPS:]
        timing.seconds = [tokens / row["tokens_per_s"] for row in steps]
        note = f"MFU {statistics.median(row['mfu'] for row in steps):.1%}" if "mfu" in steps[0] else ""
        yield Row(f"Step, {label}", timing, "llm.c on an H100", Timing([tokens / LLM_C]), tokens=tokens, note=note)


def gpu(o: Options, folder: Path) -> Iterator[Row]:
    device = Device(o.device).resolved()
    size, vocab_size = ("tiny", 4200) if o.toy else ("gpt2", 50257)
    write_random_tokens(folder / "tokens", vocab_size)
    memory = torch.cuda.mem_get_info()[0] if device.torch_device.type == "cuda" else 0
    yield from training(o, folder, TOY if o.toy else batch_flags(memory, device.dtype))

    shape = {"size": size, "vocab_size": vocab_size, "arch": "gpt2"}
    for rows in (8,) if o.toy else (1, 8):
        timings = alternate({"ours": partial(decoding.ours, rows, {"device": o.device}, shape)}, 3)
        yield Row(f"Decoding, batch {rows}", timings["ours"], tokens=rows * decoding.NEW)
    draws = {how: partial(decoding.draws, how, o.device, 2 if o.toy else 100) for how in ("top k", "round trip")}
    timings = alternate(draws, 3)
    yield Row("Top-50 draw on the device", timings["top k"], "a round trip to the host", timings["round trip"])
