"""A sweep's grid: a cell for each combination of values, and running train.py on each cell."""

import itertools
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from steadygpt.atomic import fingerprint
from steadygpt.cli import build, drop_auto, keys_marked
from steadygpt.data.vocabularies import check_name
from steadygpt.errors import STOP_WITH_STDIN, notice
from steadygpt.run.resume import with_absolute_paths
from steadygpt.run.run_dir import read_run_json
from steadygpt.run.signals import StopRequest
from steadygpt.settings import read_command
from steadygpt.studies.results import FREE_KEYS_THAT_MATTER, asked_values, name_of, sort_key, sorted_keys
from steadygpt.urls import redact

BAD_INPUT = 2  # train.py's exit status for a BadInput error


@dataclass
class Cell:
    values: dict[str, Any]  # of the keys that vary, and the seed
    asked: dict[str, Any]  # all the keys that its configs and flags set
    arguments: list[str]  # train.py's arguments, without --out_dir
    folder: Path
    status: int | None = None  # once its process has ended. It is negative if a signal killed it.

    @property
    def name(self) -> str:
        return name_of(self.values) or "run"

    @property
    def command(self) -> list[str]:
        return [*self.arguments, f"--out_dir={self.folder}"]

    def describe_ending(self) -> str:
        if self.status and self.status < 0:
            return f"killed by signal {-self.status}" + (", as when memory runs out" if self.status == -9 else "")
        return f"with exit status {self.status}"


def split_values(text: str) -> list[str]:
    return [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", text)]


def folder_name(texts: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={redact(texts[key])}" for key in sorted_keys(texts)) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", name)
    return name if safe == name and len(name) < 120 else f"{safe[:100]}-{fingerprint(name)[:8]}"


def make_cells(configs: list[str], grid: Mapping[str, list[str]], root: Path, groups: Sequence[type]) -> list[Cell]:
    """Return the cells, sorted by their values. A mistake in any cell's settings is refused here, before the first has
    run."""
    varied = [key for key, texts in grid.items() if len(texts) > 1 or key == "seed"]
    by_name: dict[str, Cell] = {}  # 0.01 and 1e-2 are one cell
    for combination in itertools.product(*grid.values()):
        texts = dict(zip(grid, combination, strict=True))
        arguments = [*configs, *(f"--{key}={text}" for key, text in texts.items())]
        asked = with_absolute_paths(drop_auto(read_command(arguments, groups, None), groups))
        for group in groups:
            build(group, asked)
        check_name(asked.get("tokenizer", "char"))
        values = {key: asked.get(key, "auto") for key in varied}
        cell = Cell(values, asked, arguments, root / folder_name({key: texts[key] for key in varied}))
        by_name.setdefault(cell.name, cell)
    cells = sorted(by_name.values(), key=lambda cell: sort_key(cell.values))
    find_earlier_runs(cells, root, ignored=keys_marked("free", groups) - FREE_KEYS_THAT_MATTER - set(varied))
    return cells


def find_earlier_runs(cells: list[Cell], root: Path, ignored: set[str]) -> None:
    """Give each cell the folder of its run, if it has one. An earlier grid may have named it differently."""
    records = {folder: record for folder in sorted(root.glob("*")) if (record := read_run_json(folder))}
    for cell in sorted(cells, key=lambda cell: cell.folder not in records):
        found = [folder for folder, record in records.items() if is_run_of(cell, record, ignored)]
        if cell.folder not in found and found and (len(found) == 1 or cell.asked.get("init_from") != "resume"):
            cell.folder = found[0]
        if cell.folder in found:
            del records[cell.folder]


def is_run_of(cell: Cell, record: Mapping[str, Any], ignored: set[str]) -> bool:
    """Whether the run has the settings that the cell asks for, whether it set them or had them by default."""
    if cell.asked.get("init_from") == "resume":  # the cell means to change its run, so only the varied keys count
        keys = cell.values.keys() & cell.asked.keys()
    elif record["changes"]:
        return False
    else:
        keys = (cell.asked.keys() | record["asked"].keys()) - ignored
    values = asked_values(record)
    return all(key in cell.asked and values.get(key) == redact(cell.asked[key]) for key in keys)


def threads_each(jobs: int) -> int:
    return max(1, torch.get_num_threads() // jobs)


def share_of(slot: int, jobs: int, device: str) -> dict[str, str]:
    """A job's cores and GPU, as environment variables. If there are more jobs than GPUs, they share them.
    A different number of threads can round differently, so only the same --jobs repeats a sweep bit for bit."""
    if jobs == 1:
        return {}
    share = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads_each(jobs)))
    if (gpus := torch.cuda.device_count()) and ":" not in device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        share["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % gpus] if visible else str(slot % gpus)
    return share


def run_cell(script: Path, cell: Cell, share: dict[str, str], stdin: int) -> int:
    """A cell that shares the machine shows no progress bar, and its lines start with its name."""
    with subprocess.Popen(
        [sys.executable, script, *cell.command],
        env=os.environ | share | {STOP_WITH_STDIN: "1"},
        stdin=stdin,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE if share else None,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stderr or []:
            notice(f"[{cell.name}] {line.rstrip()}")
    return process.returncode


def run_cells(script: Path, cells: list[Cell], jobs: int) -> int:
    """Set each cell's status, and return the number of the signal that stopped the sweep, or 0.

    If the first cell is refused, no more are started, since the mistake is probably in all of them. All the trainers
    share one pipe as stdin, and they save and stop when it closes. The sweep closes it on a signal, and the operating
    system closes it if the sweep is killed.
    """
    waiting = deque(enumerate(cells, start=1))
    read_end, write_end = os.pipe()

    def work(slot: int, signals: StopRequest) -> None:
        while not (signals.received or cells[0].status == BAD_INPUT):
            try:
                number, cell = waiting.popleft()
            except IndexError:
                return
            notice(f"\nrun {number} of {len(cells)}: {cell.name}, in {cell.folder}")
            cell.status = run_cell(script, cell, share_of(slot, jobs, cell.asked.get("device", "")), read_end)
            if cell.status and not signals.received:
                notice(f"run {number} of {len(cells)} failed, {cell.describe_ending()}")

    with open(read_end, "rb"), StopRequest() as signals, ThreadPoolExecutor(jobs) as pool:
        with open(write_end, "wb"):
            workers = [pool.submit(work, slot, signals) for slot in range(jobs)]
            while wait(workers, timeout=0.05).not_done and not signals.received:
                pass
        for worker in workers:
            worker.result()
    return signals.received
