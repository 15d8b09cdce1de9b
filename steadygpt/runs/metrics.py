"""metrics.jsonl, and its optional copy in wandb."""

import contextlib
import json
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from steadygpt.errors import notice
from steadygpt.files import json_line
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
