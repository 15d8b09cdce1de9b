"""The cases that time whole training runs. Each run is a cold process, on a seed that wasn't used for tuning."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Options, Row, Timing, shakespeare_file, train_once
from steadygpt.device import cpu_has_bf16

SEEDS = (21, 22, 23, 24, 25)
BUDGETS = ["", "--minutes=0.25", "--minutes=1", "--minutes=1 --arch=speedrun"]


def describe(losses: list[float]) -> str:
    return f"losses {', '.join(f'{loss:.4f}' for loss in losses)} (mean {statistics.fmean(losses):.4f})"


def shakespeare(o: Options, folder: Path) -> Iterator[Row]:
    """shakespeare_char_fast in each precision that this CPU has, taking turns with nanoGPT's recipe."""
    dtypes = ["bfloat16", "float32"] if cpu_has_bf16() else ["float32"]
    commands = {"baseline": ["shakespeare_char_baseline"]}
    commands |= {dtype: ["shakespeare_char_fast", f"--dtype={dtype}"] for dtype in dtypes}
    timings = {name: Timing() for name in commands}
    losses: dict[str, list[float]] = {name: [] for name in commands}
    for seed in SEEDS[:3]:
        for name, command in commands.items():
            rows = train_once(timings[name], folder, *command, f"--dataset={shakespeare_file(o)}", f"--seed={seed}")
            losses[name].append(rows[-1]["val_loss"])
    yield Row("shakespeare_char_baseline", timings["baseline"], note=describe(losses["baseline"]))
    for dtype in dtypes:
        work = f"shakespeare_char_fast, {dtype}"
        yield Row(work, timings[dtype], "baseline", timings["baseline"], note=describe(losses[dtype]))


def shakespeare_long(o: Options, folder: Path) -> Iterator[Row]:
    timing, losses = Timing(), []
    for seed in SEEDS:
        rows = train_once(timing, folder, "shakespeare_char", f"--dataset={shakespeare_file(o)}", f"--seed={seed}")
        losses.append(rows[-1]["val_loss"])
    yield Row("shakespeare_char", timing, note=describe(losses))


def minutes(o: Options, folder: Path) -> Iterator[Row]:
    """What --minutes reaches and how long it really takes, next to a run with no flags."""
    if o.text:
        datasets = {o.text: str(Path(o.text).absolute())}
    else:
        datasets = {"Tiny Shakespeare": str(shakespeare_file(o)), "python_stdlib": "python_stdlib"}
    for name, dataset in datasets.items():
        for flags in BUDGETS:
            timing = Timing()
            rows = train_once(timing, folder, f"--dataset={dataset}", "--seed=31", *flags.split())
            yield Row(f"{name} {flags}", timing, note=f"{rows[-1]['val_bpb']:.3f} bits per byte")
