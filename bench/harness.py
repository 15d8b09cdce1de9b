"""Timing implementations side by side: each runs in its own process, and they take turns."""

import contextlib
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadygpt.cli import HOME
from steadygpt.data.sources import find_files
from steadygpt.errors import RunFailed
from steadygpt.keys import DataSettings
from steadygpt.run.metrics import read_rows

Work = Callable[[], Any]  # one timed repetition; if it returns a float, that is used as its time in seconds


@dataclass
class Options:
    """Benchmarks"""

    shakespeare: str = "shakespeare_char"  # Tiny Shakespeare: the named dataset, or the path of a copy
    text: str = ""  # run the minutes case on this file, instead of Tiny Shakespeare and python_stdlib
    device: str = "cpu"  # the device for the gpu case
    toy: bool = False  # shrink the gpu case, to check that it runs
    json: str = "out/bench.json"  # where the results are written


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Row:
    work: str
    ours: Timing
    peer_name: str = ""
    peer: Timing | None = None
    tokens: float = 0  # in one repetition
    note: str = ""


def peak_gb() -> float:
    """This process's peak resident memory. getrusage would count the parent's as well."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return 0.0


def serve(pipe: Any, make: Callable[[], Work], warm_ups: int) -> None:
    import torch

    work = make()
    for _ in range(warm_ups):
        work()
    pipe.send(None)
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    while True:
        try:
            pipe.recv()
        except EOFError:
            return
        wait()
        start = time.perf_counter()
        own = work()
        wait()
        seconds = own if isinstance(own, float) else time.perf_counter() - start
        pipe.send((seconds, torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else peak_gb()))


def alternate(rivals: Mapping[str, Callable[[], Work]], rounds: int, warm_ups: int = 1) -> dict[str, Timing]:
    """Each rival is a picklable function that sets up and returns its work."""
    context, pipes, timings = multiprocessing.get_context("spawn"), {}, {name: Timing() for name in rivals}
    with contextlib.ExitStack() as stack:
        for name, make in rivals.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, make, warm_ups))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(pipes[name].close)
            pipes[name].recv()
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(0.05)  # the last rival's threads spin for a moment before they sleep
                pipe.send(True)
                seconds, timings[name].peak_gb = pipe.recv()
                timings[name].seconds.append(seconds)
    return timings


def fastest(timings: Mapping[str, Timing], prefix: str) -> tuple[str, Timing]:
    return min(((name, t) for name, t in timings.items() if name.startswith(prefix)), key=lambda item: item[1].median)


def run_command(timing: Timing, *arguments: object) -> str:
    """Time a whole Python process, with a cold compiler cache. Returns what it printed."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, str(HOME / "bench/measure.py"), *map(str, arguments)]
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        done = subprocess.run(command, cwd=HOME, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RunFailed(f"{' '.join(command[2:])} failed:\n{done.stderr[-2000:]}")
    seconds, gigabytes = map(float, done.stderr.split()[-2:])
    timing.seconds.append(seconds)
    timing.peak_gb = max(timing.peak_gb, gigabytes)
    return done.stdout


def shakespeare_file(o: Options) -> Path:
    return find_files("dataset", DataSettings(dataset=o.shakespeare), [], {})[0].absolute()


def train_once(timing: Timing, folder: Path, *arguments: object) -> list[dict[str, Any]]:
    """Time a cold run, including tokenizing and any compilation. Return the rows of its metrics.jsonl."""
    run = folder / "run"
    run_command(timing, "train.py", *arguments, f"--out_dir={run}", f"--data_dir={run}/data", "--device=cpu")
    rows = read_rows(run / "metrics.jsonl")
    shutil.rmtree(run)
    return rows
