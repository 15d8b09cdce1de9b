"""Send a run SIGKILL, SIGHUP and SIGTERM at random moments, saves included. It must end as an unbroken one does.

python -m bench.soak [--kills=100]
"""

import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.cli import HOME, build, parse
from steadygpt.errors import RunFailed, run_script
from steadygpt.keys import Count, Natural
from steadygpt.run.checkpoint import FILES, checkpoint_folders, find_checkpoint
from steadygpt.run.metrics import read_rows

FLAGS = "--n_embd=64 --block_size=32 --batch_size=8 --dropout=0.1 --log_interval=1 --eval_interval=7 --eval_iters=1"
FLAGS += " --checkpoint_interval=2 --final_eval_tokens=1000 --device=cpu --compile=false"
CLOCKS = ("elapsed", "tokens_per_s")
SIGNALS = ("SIGKILL", "SIGHUP", "SIGKILL", "SIGTERM")


@dataclass
class Soak:
    """Soak"""

    kills: Count = 100  # signals sent, of which half are SIGKILL
    seed: Natural = 0  # for the signals' timing


def outcome(run: Path) -> Any:
    last = find_checkpoint(run, "last", FILES[1:])
    rows = [{key: value for key, value in row.items() if key not in CLOCKS} for row in read_rows(run / "metrics.jsonl")]
    return last.manifest["files"], last.progress.best_step, last.progress.best_value, rows


def interrupt(command: list[str], run: Path, number: signal.Signals, chance: random.Random) -> None:
    """A tenth of the signals fall in start-up; of the rest, half wait for a save to be under way."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        said, kind = "", chance.random()
        if kind < 0.1:
            time.sleep(chance.uniform(0, 1))
        else:
            while (line := process.stderr.readline()) and not line.startswith("step"):
                said += line
            time.sleep(chance.uniform(0, 0.1))
            while kind > 0.55 and process.poll() is None and not any((run / "checkpoints").glob(".step_*.tmp")):
                time.sleep(0.0005)
        process.send_signal(number)
        said += process.stderr.read()
    in_the_loop = kind >= 0.1 and number != signal.SIGKILL
    if process.returncode not in ([128 + number] if in_the_loop else [-number, 128 + number]):
        raise RunFailed(f"After {number.name} the run ended with status {process.returncode}:\n{said}")
    if in_the_loop and max(checkpoint_folders(run)) != read_rows(run / "metrics.jsonl")[-1]["step"]:
        raise RunFailed(f"After {number.name} the run's last step wasn't saved:\n{said}")


def main(argv: Sequence[str] | None = None) -> None:
    s = build(Soak, parse(argv, [Soak], __doc__))
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # the runs would inherit that from nohup, but not a handler
        signal.signal(signal.SIGHUP, lambda *_: None)
    chance, in_saves = random.Random(s.seed), 0
    sent: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        whole, broken = Path(name) / "whole", Path(name) / "broken"
        command = [sys.executable, str(HOME / "train.py"), f"--dataset={HOME / 'model.py'}", f"--data_dir={name}"]
        command += [*FLAGS.split(), f"--max_iters={20 * s.kills + 40}"]
        subprocess.run([*command, f"--out_dir={whole}"], check=True, capture_output=True)
        for name in itertools.islice(itertools.cycle(SIGNALS), s.kills):
            number = signal.Signals[name]
            interrupt([*command, f"--out_dir={broken}"], broken, number, chance)
            sent[number.name] += 1
            in_saves += number == signal.SIGKILL and any((broken / "checkpoints").glob(".step_*.tmp"))
        reached = max(checkpoint_folders(broken), default=0)
        subprocess.run([*command, f"--out_dir={broken}"], check=True, capture_output=True)
        identical = outcome(whole) == outcome(broken)
    print(json.dumps({**sent, "left_a_partial_save": in_saves, "step_at_last_kill": reached, "identical": identical}))
    if not identical:
        raise RunFailed("The killed run's weights, optimizer state or metrics differ from the unbroken run's.")


if __name__ == "__main__":
    run_script(main)
