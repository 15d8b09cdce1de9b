"""metrics.jsonl and its optional copy in wandb, the training speed, and profiler traces."""

import contextlib
import json
import mmap
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from steadygpt.atomic import json_line
from steadygpt.device import Device
from steadygpt.errors import notice
from steadygpt.settings import AUTO, Count, Follows, Free


@dataclass
class ReportSettings:
    """Reporting"""

    eval_interval: Free[Follows[Count]] = AUTO  # steps between evaluations; a twentieth of max_iters, from 10 to 250
    eval_iters: Count = 10  # batches in an evaluation
    final_eval_tokens: Free[Count] = 1 << 20  # the last evaluation covers the whole split, up to this many positions
    final_eval_from: Free[Literal["spread", "start"]] = "spread"  # in a longer split: evenly spaced, or its first
    log_interval: Free[Count] = 10  # steps between training rows
    wandb_log: Free[bool] = False  # also log to Weights & Biases
    wandb_project: Free[str] = "steadygpt"  # its project
    wandb_run_name: Free[str] = ""  # its name for the run; the name of out_dir


def parse_row(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        row = json.loads(line)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) and line.endswith(b"\n") else None
    return None


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open("rb") as file:
        return [row for line in file if (row := parse_row(line))]


def keep_rows_until(path: Path, step: int) -> None:
    """Drop the rows of later steps, and a torn last line. Reads from the end, so a long run is no slower."""
    if not path.exists() or not (end := path.stat().st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            if (row := parse_row(data[start:end])) and row["step"] <= step:
                break
            end = start
    os.truncate(path, end)


class Metrics:
    def __init__(self, run: Path, settings: ReportSettings, about: dict[str, Any], writes: bool) -> None:
        self.path = run / "metrics.jsonl" if writes else None
        self.wandb: Any = None
        if writes and settings.wandb_log:
            with self.guard():
                import wandb

                self.wandb = wandb.init(
                    project=settings.wandb_project,
                    name=settings.wandb_run_name or run.name,
                    id=about["id"],
                    resume="allow",
                    dir=run,
                    config=about["settings"],
                    allow_val_change=True,
                    settings=wandb.Settings(init_timeout=30, login_timeout=30, console="off"),
                )
                # As a plain key: wandb drops a `step=` lower than its last, which would lose rows after a resume.
                self.wandb.define_metric("*", step_metric="step")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever is wrong with wandb, the run matters more
            self.wandb = None
            notice(f"warning: wandb failed ({error}). Training goes on, and metrics.jsonl has every row.")

    def log(self, **row: float) -> None:
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json_line(row) + "\n")
        if self.wandb:
            with self.guard():
                self.wandb.log(row)

    def close(self) -> None:
        if self.wandb:
            with self.guard():
                self.wandb.finish()


class Speedometer:
    def __init__(self, elapsed: float, flops_per_token: int, device: Device, ranks: int) -> None:
        self.since = time.perf_counter()
        self.origin, self.device = self.since - elapsed, device
        peak = device.peak_flops()
        self.peak_rate = peak * ranks / flops_per_token if peak else None  # tokens a second at an MFU of 1
        self.steps = self.tokens = self.positions = 0
        self.rate = self.step_seconds = 0.0

    def elapsed(self) -> float:
        return time.perf_counter() - self.origin

    def count(self, tokens: int, positions: int) -> None:
        self.steps, self.tokens, self.positions = self.steps + 1, self.tokens + tokens, self.positions + positions

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave evaluation out of the training speed."""
        if self.device.device != "cpu":
            torch.accelerator.synchronize()  # the steps still queued are training's
        start = time.perf_counter()
        yield
        self.since += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """The figures since the last reading. Call it once the device has caught up."""
        seconds, self.since = time.perf_counter() - self.since, time.perf_counter()
        self.rate, self.step_seconds = self.tokens / seconds, seconds / self.steps
        row = {"tokens_per_s": self.rate, "pad_fraction": 1 - self.tokens / self.positions, "elapsed": self.elapsed()}
        self.steps = self.tokens = self.positions = 0
        return row | ({"mfu": self.rate / self.peak_rate} if self.peak_rate else {})

    def __str__(self) -> str:
        return f"{self.rate:,.0f} tokens/s" + (f", MFU {self.rate / self.peak_rate:.1%}" if self.peak_rate else "")


@contextlib.contextmanager
def profiler(path: Path | None) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. With a path, the third to fifth steps are traced into it."""
    if path is None:
        yield lambda: None
        return

    def write(trace: torch.profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        notice(f"wrote {path}: open it in Perfetto or chrome://tracing")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True) as trace:
        yield trace.step
