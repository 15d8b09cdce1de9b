"""Measuring the loop: throughput between log lines, and profiler traces."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from steadygpt.device import Device
from steadygpt.errors import notice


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
