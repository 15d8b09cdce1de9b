"""Train every combination of some settings, then compare them. Running the same command again resumes it.

python sweep.py [CONFIG ...] --out_dir=FOLDER --seed=1,2,3 --key=a,b [--jobs=N] [--dry_run]

It takes train.py's keys. Commas separate the values to try; write \\, for a literal comma.
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import compare
import train
from steadygpt.cli import build, convert_all, split_arguments
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.keys import Count
from steadygpt.run.checkpoint import checkpoint_folders
from steadygpt.run.dry_run import dry_run
from steadygpt.settings import read_command
from steadygpt.studies.grid import BAD_INPUT, Cell, make_cells, run_cells, split_values, threads_each
from steadygpt.studies.results import aligned, name_of


@dataclass
class SweepSettings:
    """Sweep"""

    jobs: Count = 1  # runs to train in parallel. They divide the CPU cores and the GPUs between them


GROUPS = [SweepSettings]
TRAINER = Path(train.__file__)


def steps_done(cell: Cell) -> int:
    return 0 if cell.asked.get("overwrite") else max(checkpoint_folders(cell.folder), default=0)


def list_costs(cells: list[Cell], jobs: int) -> str:
    torch.set_num_threads(threads_each(jobs))
    sizes: dict[tuple[str, int], dict[str, Any]] = {}
    rows = [["run", "steps done", "parameters", "tokens", "flops", "GB", "seconds left"]]
    flops_left, seconds_left = 0.0, []
    for cell in cells:
        done = steps_done(cell)
        kind = name_of(cell.values | {"seed": None}), done  # every seed costs the same
        if kind not in sizes:
            sizes[kind] = dry_run(read_command(cell.command, train.GROUPS, None), train.SCRIPT)
        size = sizes[kind]
        steps, flops = size["steps"], size["total_flops"]
        flops_left += flops * max(0, 1 - done / steps)
        seconds_left.append(size["estimated_seconds"] if done < steps else 0)
        counts = [f"{done:,} of {steps:,}", f"{size['parameters']:,}", f"{steps * size['tokens_per_step']:,}"]
        rows.append(
            [cell.name, *counts, f"{flops:.3g}", str(size["estimated_gb_per_device"]), f"{seconds_left[-1]:,.0f}"]
        )
    seconds = max(sum(seconds_left) / jobs, *seconds_left)
    return f"{aligned(rows)}\n\nLeft to do: {flops_left:.3g} FLOPs, in about {seconds:,.0f} s with jobs={jobs}."


def main(argv: Sequence[str] | None = None) -> int:
    configs, flags = split_arguments(argv, [*GROUPS, *train.GROUPS], __doc__)
    if len(dict(flags)) < len(flags):
        raise BadInput("A key is set twice. Give its values once, with commas: --key=a,b.")
    s = build(SweepSettings, convert_all([flag for flag in flags if flag[0] == "jobs"], GROUPS))
    grid = {key: split_values(text) for key, text in flags if key != "jobs"}
    if "out_dir" not in grid:
        raise BadInput("A sweep needs a folder for its runs. Add --out_dir=FOLDER.")
    folder = Path(",".join(grid.pop("out_dir"))).expanduser()
    cells = make_cells(configs, grid, folder, train.GROUPS)
    jobs = min(s.jobs, len(cells))
    if all(cell.asked.get("dry_run") for cell in cells):
        print(list_costs(cells, jobs))
        return 0

    if stop_signal := run_cells(TRAINER, cells, jobs):
        return 128 + stop_signal
    if cells[0].status == BAD_INPUT:
        if steps_done(cells[0]):
            notice("To try a new value and keep the earlier runs, give the sweep both values: --key=old,new.")
        return BAD_INPUT
    failed = [cell for cell in cells if cell.status]
    if len(failed) < len(cells):
        notice("")
        compare.main([str(folder)])
    for cell in failed:
        notice(f"failed: {cell.folder}, {cell.describe_ending()}")
    return 1 if failed else 0


if __name__ == "__main__":
    run_script(main)
