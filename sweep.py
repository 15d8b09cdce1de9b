"""Train every combination of some settings, then compare them. Running it again picks up where it stopped.

python sweep.py [CONFIG.yaml ...] --out_dir=FOLDER --seed=1,2,3 --key=a,b

Takes train.py's keys. Commas in a flag part its values; write \\, for a comma itself.
"""

if __name__ == "__main__":
    from steadygpt.process import before_imports

    before_imports()

import itertools
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import compare
import train
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.files import fingerprint
from steadygpt.runs.configs import read_command
from steadygpt.runs.signals import stop_signals
from steadygpt.settings import build, split_arguments


def folder_name(point: dict[str, str], varied: list[str]) -> str:
    """From a run's own values alone, so that a grid can grow without losing its finished runs."""
    name = ",".join(f"{key}={point[key]}" for key in sorted(varied, key=lambda key: (key == "seed", key))) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", name)
    return name if safe == name and len(name) < 120 else f"{safe[:100]}-{fingerprint(name)[:8]}"


def run_training(arguments: list[str]) -> int:
    """train.py in a process of its own, which is left to save if the sweep is told to stop."""
    with subprocess.Popen([sys.executable, train.__file__, *arguments], stdout=subprocess.DEVNULL) as child:
        passed_on = [number for number in stop_signals() if number != signal.SIGINT]
        before: dict[int, Any] = {
            number: signal.signal(number, lambda number, _: child.send_signal(number)) for number in passed_on
        }
        before[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)  # the terminal tells the child too
        try:
            return child.wait()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def main(argv: Sequence[str] | None = None) -> int:
    configs, flags = split_arguments(argv, train.GROUPS, __doc__)
    if len(dict(flags)) < len(flags):
        raise BadInput("A key is set twice. Give its values once, with commas: --key=a,b.")
    grid = {key: [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", text)] for key, text in flags}
    if "out_dir" not in grid:
        raise BadInput("A sweep needs a folder for its runs. Add --out_dir=FOLDER.")
    folder = Path(",".join(grid.pop("out_dir"))).expanduser()
    varied = [key for key, values in grid.items() if len(values) > 1 or key == "seed"]
    commands = {}
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        run = folder / folder_name(point, varied)
        commands[run] = [*configs, *(f"--{key}={value}" for key, value in point.items()), f"--out_dir={run}"]
        given = read_command(commands[run], train.GROUPS, None)  # a fault in any run is found before the first
        for group in train.GROUPS:
            build(group, given)
    failed = []
    for number, (run, arguments) in enumerate(commands.items(), start=1):
        notice(f"\nrun {number} of {len(commands)}: {run}")
        status = run_training(arguments)
        if status == 1:  # as when one rate of the grid diverges: the rest still count
            failed.append(run)
        elif status:
            return status if status > 0 else 128 - status
    if done := [str(run) for run in commands if run not in failed and run.exists()]:
        compare.main(done)
    for run in failed:
        notice(f"failed: {run}")
    return 1 if failed else 0


if __name__ == "__main__":
    run_script(main)
