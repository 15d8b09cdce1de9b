import json
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from helpers import TINY, needs_posix, ok, refused, rows

import train
from steadygpt.studies.cells import Cell, make_cells, split_values
from steadygpt.studies.jobs import run_cells, share_of


def test_a_sweep_grows_picks_up_runs_side_by_side_and_compares(text):
    flags = [*TINY, text, "--max_iters=4", "--seed=1"]
    ok("train", *flags, "--tokenizer=char", "--stop_at=2", "--out_dir=grid/seed=1")  # as a sweep of one value left it
    ok("train", *flags, "--tokenizer=byte", "--out_dir=alone")
    flags += ["--out_dir=grid", "--tokenizer=char,byte"]
    listed = ok("sweep", *flags, "--dry_run").out.splitlines()
    assert [line.split()[:7] for line in listed[1:3]] == [
        ["tokenizer=byte", "seed=1", "0", "of", "4", "53,472", "512"],
        ["tokenizer=char", "seed=1", "2", "of", "4", "37,088", "512"],
    ]
    assert "n_layer must be" in refused("sweep", *flags, "--n_layer=1,x") and os.listdir("grid") == ["seed=1"]

    result = ok("sweep", *flags, "--jobs=2")
    assert sorted(os.listdir("grid")) == ["seed=1", "tokenizer=byte,seed=1"] and len(rows("grid/seed=1")) == 4
    assert rows("grid/tokenizer=byte,seed=1") == rows("alone") and "[tokenizer=char seed=1] continuing" in result.err
    assert result.out == ok("compare", "grid").out and "bits per byte" in result.out
    assert [line.split()[0] for line in result.out.splitlines()[2:]] == ["tokenizer=byte", "tokenizer=char"]


def test_a_run_is_known_by_its_settings(text):
    def folders(*flags):
        grid = {flag[2:].partition("=")[0]: split_values(flag.partition("=")[2]) for flag in [*TINY, text, *flags]}
        return [cell.folder.name for cell in make_cells([], grid, Path("grid"), train.GROUPS)]

    ok("train", *TINY, text, "--dropout=0.1", "--stop_at=1", "--out_dir=grid/run")
    assert folders("--dropout=0.2,1e-1,0.10") == ["run", "dropout=0.2"]
    assert folders("--dropout=0.1", "--seed=1337,1", "--log_interval=7") == ["seed=1", "run"]  # a default, now named
    assert folders("--dropout=0.1", "--batch_size=2,4") == ["batch_size=2", "run"]
    assert folders("--dropout=0.1", "--learning_rate=auto,0.03") == ["run", "learning_rate=auto"]
    assert folders("--seed=1337,1") == ["seed=1", "seed=1337"]  # without dropout
    longer = ["--dropout=0.1,0.2", "--max_iters=20"]
    assert folders(*longer, "--init_from=resume") == ["run", "dropout=0.2"]
    ok("train", "--init_from=resume", "--max_iters=20", "--stop_at=2", "--out_dir=grid/run")
    assert folders(*longer) == ["dropout=0.1", "dropout=0.2"]  # it began with another schedule


def test_cores_and_gpus_are_shared_out(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    shares = [share_of(slot, 3, "") for slot in range(3)]
    assert [(share["OMP_NUM_THREADS"], share["CUDA_VISIBLE_DEVICES"]) for share in shares] == [("5", g) for g in "575"]
    assert "CUDA_VISIBLE_DEVICES" not in share_of(0, 2, "cuda:1") and share_of(0, 1, "") == {}


STAND_IN = """import json, pathlib, signal, sys, time
name, seconds, status = sys.argv[1:4]
signal.signal(signal.SIGTERM, lambda *_: pathlib.Path(name + ".saved").touch() or sys.exit(143))
pathlib.Path(name + ".began").touch()
start = time.time()
time.sleep(float(seconds))
pathlib.Path(name + ".ran").write_text(json.dumps([start, time.time()]))
sys.exit(int(status))
"""


def run_stand_ins(jobs, *runs):
    Path("stand_in.py").write_text(STAND_IN)
    cells = [Cell({"n": n}, {}, [str(n), *map(str, run)], Path(str(n))) for n, run in enumerate(runs)]
    failed, stopped = run_cells(Path("stand_in.py"), cells, jobs)
    return [cell.name for cell in failed], stopped


def test_no_more_than_so_many_run_at_once_and_a_failed_one_stops_no_other():
    assert run_stand_ins(2, (0.5, 0), (0, 1), (0.1, 0), (0.1, 0)) == (["n=1"], 0)
    spans = [json.loads(Path(f"{n}.ran").read_text()) for n in range(4)]
    assert max(sum(start <= moment <= end for start, end in spans) for moment, _ in spans) <= 2


def test_bad_input_starts_no_more():
    assert run_stand_ins(1, (0, 2), (0, 0)) == ([], 2) and not Path("1.began").exists()


@needs_posix
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_signal_reaches_all_that_run_and_starts_no_more(jobs):
    def send_once_all_run():
        while len(list(Path().glob("*.began"))) < jobs:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send_once_all_run, daemon=True).start()
    assert run_stand_ins(jobs, *[(60, 0)] * 3) == ([], 143)
    assert len(list(Path().glob("*.saved"))) == len(list(Path().glob("*.began"))) == jobs
