"""Running a sweep's cells as processes, some side by side, each with its share of the cores and GPUs."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from steadygpt.errors import notice
from steadygpt.run.signals import stop_signals
from steadygpt.studies.cells import Cell

LOOK_EVERY = 0.05  # seconds


def threads_each(jobs: int) -> int:
    return max(1, torch.get_num_threads() // jobs)


def share_of(slot: int, jobs: int, device: str) -> dict[str, str]:
    """As environment variables. Jobs beyond the number of GPUs share them, and a GPU that is named stays so."""
    if jobs == 1:
        return {}
    share = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads_each(jobs)))
    if (gpus := torch.cuda.device_count()) and ":" not in device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        share["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % gpus] if visible else str(slot % gpus)
    return share


class Job:
    """Beside others, it shows no progress bar, and its lines start with its cell's name."""

    def __init__(self, script: Path, cell: Cell, slot: int, jobs: int) -> None:
        self.cell = cell
        self.process = subprocess.Popen(
            [sys.executable, script, *cell.command],
            env=os.environ | share_of(slot, jobs, cell.asked.get("device", "")),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE if jobs > 1 else None,
            text=True,
            errors="replace",
        )
        self.relay = threading.Thread(target=self.relay_lines)
        self.relay.start()

    def relay_lines(self) -> None:
        if self.process.stderr:
            with self.process.stderr as lines:
                for line in lines:
                    notice(f"[{self.cell.name}] {line.rstrip()}")

    def status(self) -> int | None:
        """Once it has ended, as a shell gives it."""
        code = self.process.poll()
        if code is None:
            return None
        self.relay.join(timeout=5)
        return code if code >= 0 else 128 - code


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in stop_signals()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_cells(script: Path, cells: list[Cell], jobs: int) -> tuple[list[Cell], int]:
    """Returns the cells that failed, as when a rate diverges, and the status that stopped the sweep, or 0.
    After bad input or a signal no cell starts. Those that run are left to finish, or on a signal to save."""
    waiting, failed, stopped = list(cells), [], 0
    running: dict[int, Job] = {}  # by slot
    with noting_signals() as received:
        while running or (waiting and not stopped):
            while received:
                number = received.pop(0)
                stopped = 128 + number
                if number != signal.SIGINT:  # which the terminal sends to them too
                    for job in running.values():
                        job.process.send_signal(number)
            for slot in range(jobs):
                if slot in running and (status := running[slot].status()) is not None:
                    cell = running.pop(slot).cell
                    if status == 1:
                        failed.append(cell)
                    else:
                        stopped = stopped or status
                if slot not in running and waiting and not (stopped or received):
                    cell = waiting.pop(0)
                    notice(f"\nrun {len(cells) - len(waiting)} of {len(cells)}: {cell.name}, in {cell.folder}")
                    running[slot] = Job(script, cell, slot, jobs)
            time.sleep(LOOK_EVERY)
    return failed, stopped
