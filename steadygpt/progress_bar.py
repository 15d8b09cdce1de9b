"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import os
import sys
import time
from typing import Self

from tqdm import tqdm

from steadygpt.errors import notice


class Bar:
    def __init__(self, label: str, total: int | None, unit: str, done: int = 0) -> None:
        self.label, self.total, self.done, self.shown = label, total, done, time.monotonic()
        self.bar = None
        if sys.stderr.isatty() and os.environ.get("RANK", "0") == "0":
            scale = unit != "step"
            self.bar = tqdm(desc=label, total=total, initial=done, unit=unit, unit_scale=scale, leave=False)

    def advance(self, count: int, quiet: bool = False) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.update(count)
        elif not quiet and time.monotonic() - self.shown > 10:
            self.shown = time.monotonic()
            notice(f"{self.label}: {self.done:,}" + (f" of {self.total:,}" if self.total else ""))

    def set_total(self, total: int) -> None:
        self.total = total
        if self.bar is not None:
            self.bar.total = total

    def show(self, status: str, seconds_per_unit: float) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(status, refresh=False)
        else:
            seconds_left = seconds_per_unit * ((self.total or 0) - self.done)
            notice(f"step {self.done}/{self.total}: {status}, {tqdm.format_interval(seconds_left)} left")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()
