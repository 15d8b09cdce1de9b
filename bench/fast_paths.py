"""Each fast path on and off, in whole processes that take turns."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.harness import Options, Row, Timing, run_command, shakespeare_file
from steadygpt.device import cpu_has_bf16

BF16, FP32 = "--dtype=bfloat16", "--dtype=float32"
GPT2 = "--init_from=gpt2 --start=The --temperature=0"
SMOL = "--init_from=HuggingFaceTB/SmolLM2-135M --start=The --temperature=0"


class Work(NamedTuple):
    script: str
    flags: str
    paths: list[str]  # as bench/without.py names them
    is_busy: bool = False  # another program spins on one core


WORKS = [
    Work("train.py", f"{BF16} --size=small --max_iters=40", ["written-out attention"]),
    Work("train.py", f"{FP32} --block_size=1024 --batch_size=2 --max_iters=40", ["attention in strips"]),
    Work("train.py", f"{BF16} --arch=speedrun --max_iters=80", ["the sparse gradient"]),
    Work("train.py", f"{BF16} --tokenizer=gpt2 --max_iters=8", ["the chunked loss", "keeping freed memory"]),
    Work("train.py", f"{FP32} --tokenizer=gpt2 --max_iters=12", ["the loss's lean operations"]),
    Work("train.py", f"{BF16} --max_iters=80", ["sleeping threads"], is_busy=True),
    Work("sample.py", f"{BF16} {GPT2} --num_samples=1 --max_new_tokens=500", ["the embedding bag"]),
    Work("sample.py", f"{BF16} {GPT2} --num_samples=8 --max_new_tokens=200", ["packed weights", "one-token attention"]),
    Work("sample.py", f"{BF16} {SMOL} --num_samples=8 --max_new_tokens=200", ["attention on stacked heads"]),
]


@contextlib.contextmanager
def one_core_busy() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def fast_paths(o: Options, folder: Path) -> Iterator[Row]:
    run = folder / "run"
    training = [f"--dataset={shakespeare_file(o)}", f"--data_dir={folder}", f"--out_dir={run}"]
    training += ["--eval_interval=1000", "--eval_iters=1", "--final_eval_tokens=4096"]
    for work in WORKS:
        if BF16 in work.flags and not cpu_has_bf16():
            continue
        command = [work.script, *work.flags.split(), "--device=cpu", *(training if work.script == "train.py" else [])]
        timings = {path: Timing() for path in ["nothing", *work.paths]}
        with one_core_busy() if work.is_busy else contextlib.nullcontext():
            for path in [*timings] * 3:
                run_command(timings[path], "-m", "bench.without", path, *command)
                shutil.rmtree(run, ignore_errors=True)
        name = f"{work.script} {work.flags}{', one core busy' if work.is_busy else ''}"
        for path in work.paths:
            yield Row(name, timings["nothing"], f"without {path}", timings[path])
