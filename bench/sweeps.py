"""The sweep of docs/studies.md, with one job and with two."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bench.harness import Options, Row, Timing, run_command
from steadygpt.metric import Metric
from steadygpt.studies.results import read_results

GRID = "quickstart --max_iters=200 --learning_rate=0.02,0.06,0.18 --n_embd=48,96 --seed=1,2 --device=cpu"


def jobs(o: Options, folder: Path) -> Iterator[Row]:
    timings = {1: Timing(), 2: Timing()}
    losses: dict[int, dict[str, float]] = {}
    for count in (1, 2, 2, 1):
        runs = folder / "runs"
        flags = [f"--jobs={count}", f"--out_dir={runs}", f"--data_dir={runs}/data"]
        run_command(timings[count], "sweep.py", *GRID.split(), *flags)
        losses[count] = {run.folder.name: run.final(Metric()) for run in read_results([str(runs)])}
        shutil.rmtree(runs)
    for timing in timings.values():
        timing.peak_gb = 0  # it is the sweep's own, without its runs
    gap = max(abs(loss - losses[2][name]) for name, loss in losses[1].items())
    yield Row("A sweep, jobs=2", timings[2], "jobs=1", timings[1], 4 / 3, note=f"losses differ by at most {gap:.2g}")
