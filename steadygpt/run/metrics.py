"""What a run reports: metrics.jsonl and its copy in wandb, the progress bar, the speed and a profiler's trace."""

import contextlib
import json
import math
import mmap
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadygpt.atomic import json_line
from steadygpt.device import Device
from steadygpt.distributed import World, gather_full
from steadygpt.errors import BadInput, notice
from steadygpt.keys import Settings
from steadygpt.progress_bar import Bar
from steadygpt.run.progress import Progress
from steadygpt.urls import redact

WANDB_SECONDS = 30  # the longest that a run waits for wandb, as it starts and as it ends


def parse_row(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        row = json.loads(line)
        return row if isinstance(row, dict) and isinstance(row.get("step"), int) and line.endswith(b"\n") else None
    return None


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open("rb") as file:
        return [row for line in file if (row := parse_row(line))]


def keep_rows_until(path: Path, step: int) -> None:
    """Drop the rows of later steps, and a partly written last line. Reads from the end, so a long run is no slower."""
    if not path.exists() or not (end := path.stat().st_size):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while end:
            start = data.rfind(b"\n", 0, end - 1) + 1
            if (row := parse_row(data[start:end])) and row["step"] <= step:
                break
            end = start
    os.truncate(path, end)


class WandbLog:
    """A failure in wandb must never stop training, so after the first one this warns and does nothing more."""

    def __init__(self, folder: Path, cfg: Settings, record: Mapping[str, Any]) -> None:
        self.run: Any = None
        self.failed = False
        with self.ignoring_errors():
            import wandb

            sys.argv[:] = redact(sys.argv)  # wandb saves and uploads the command line
            timeouts = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), WANDB_SECONDS)
            self.run = wandb.init(
                project=cfg.wandb_project,
                name=cfg.wandb_run_name or folder.name,
                id=record["id"],
                resume="allow",
                dir=folder,
                config=record["settings"],
                allow_val_change=True,
                settings=wandb.Settings(**timeouts, console="off"),
            )
            # Log the step as a plain key, because wandb drops a `step=` lower than its last, which can follow a resume.
            self.run.define_metric("*", step_metric="step")

    @contextlib.contextmanager
    def ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failed:
                notice(f"warning: wandb failed ({error}). Training continues, and metrics.jsonl has every row.")
            self.failed = True

    def log(self, row: dict[str, Any]) -> None:
        if not self.failed:
            with self.ignoring_errors():
                self.run.log(row)

    def update_config(self, settings: Mapping[str, Any]) -> None:
        with self.ignoring_errors():
            self.run.config.update(settings, allow_val_change=True)

    def close(self, exit_code: int) -> None:
        if self.run:
            with self.ignoring_errors():
                self.run.finish(exit_code=exit_code)


class Counts(NamedTuple):
    """The totals of one step, over all processes."""

    tokens: int  # without padding
    padding: int
    flops: int


def is_evaluation(row: Mapping[str, Any]) -> bool:
    return "tokens_per_s" not in row


def to_plain(row: Mapping[str, Any], reserved: Collection[str]) -> dict[str, float | str]:
    """Convert the values that train.py logs to floats and strings."""
    values: dict[str, float | str] = {}
    for name, value in row.items():
        if name in reserved:
            raise BadInput(f"metrics.jsonl has a field called {name} already. Give yours another name.")
        try:
            value = gather_full(value) if isinstance(value, torch.Tensor) else value
            values[name] = value if isinstance(value, str) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise BadInput(f"{name} can't be logged. Make it text, a number or a tensor of one number.") from None
    return values


class Monitor:
    def __init__(
        self, folder: Path, cfg: Settings, record: Mapping[str, Any], progress: Progress, device: Device, world: World
    ) -> None:
        self.progress, self.device = progress, device
        writes = world.rank == 0
        self.path = folder / "metrics.jsonl" if writes else None
        self.wandb = WandbLog(folder, cfg, record) if writes and cfg.wandb_log else None
        self.stack = contextlib.ExitStack()
        self.bar = self.stack.enter_context(Bar("training", cfg.max_iters, "step", progress.step))
        self.trace_step = self.stack.enter_context(profiler(folder / "trace.json" if writes and cfg.profile else None))
        self.peak_flops = (device.peak_flops() or 0) * world.size
        self.started = time.perf_counter() - progress.elapsed
        self.last_logged = time.perf_counter()
        self.counts: list[Counts] = []  # of each step since the last training row

    def close(self, exit_code: int) -> None:
        self.stack.close()
        if self.wandb:
            self.wandb.close(exit_code)

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        if self.wandb:
            self.wandb.update_config(settings)

    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave evaluation and sampling out of the training speed."""
        if self.device.device != "cpu":
            torch.accelerator.synchronize()  # steps still queued on the GPU count as training time
        start = time.perf_counter()
        yield
        self.last_logged += time.perf_counter() - start

    def count(self, counts: Counts) -> None:
        self.counts.append(counts)
        self.bar.advance(1, quiet=True)
        self.trace_step()

    def log_step(self, row: Mapping[str, Any]) -> None:
        values = to_plain(row, {"step", "tokens", "elapsed", "tokens_per_s", "pad_fraction", "mfu", "val_loss"})
        if not self.counts[-1].tokens:  # the step had nothing to predict
            values["loss"] = math.nan
        seconds = time.perf_counter() - self.last_logged  # the device has caught up by now
        tokens, padding, flops = map(sum, zip(*self.counts, strict=True))
        values |= {"tokens_per_s": tokens / seconds, "pad_fraction": padding / (tokens + padding)}
        status = f"loss {values['loss']:.4f}, {values['tokens_per_s']:,.0f} tokens/s"
        if self.peak_flops and flops:
            values["mfu"] = flops / seconds / self.peak_flops
            status += f", MFU {values['mfu']:.1%}"
        self.write(values)
        self.bar.show(status, seconds / len(self.counts))
        self.last_logged += seconds
        self.counts.clear()

    def log_eval(self, values: dict[str, float | str]) -> None:
        self.write(values)
        shown = [
            f"{key} {value!r}" if isinstance(value, str) else f"{key} {value:.4f}" for key, value in values.items()
        ]
        notice(f"step {self.progress.step}: {', '.join(shown) or 'evaluate() returned nothing'}")

    def write(self, values: dict[str, float | str]) -> None:
        row = {"step": self.progress.step, "tokens": self.progress.tokens, **values, "elapsed": self.elapsed()}
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json_line(row) + "\n")
        if self.wandb:
            self.wandb.log(row)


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
