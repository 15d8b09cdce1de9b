import json
import os
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import ROOT, TINY, call, finish, needs_posix, ok, prose, refused, rows, start, wait_for

import train
from steadygpt.run.checkpoint import checkpoint_folders
from steadygpt.studies.grid import make_cells, share_of, split_values


@pytest.mark.slow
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


@pytest.mark.slow
def test_seeds_with_minutes_are_one_group_and_keep_their_runs(text, monkeypatch):
    flags = [text, "--device=cpu", "--minutes=0.2"]
    for seed, speed in ((1, 1e7), (2, 1e9), (3, 1e11)):
        monkeypatch.setattr("steadygpt.run.start.measure_speed", lambda _, speed=speed: int(speed))
        ok("train", *flags, f"--seed={seed}", f"--out_dir=grid/run{seed}")
    plans = [json.loads(Path(f"grid/run{seed}/run.json").read_text())["plan"] for seed in (1, 2, 3)]
    assert plans[0] != plans[2]
    grid = {"dataset": ["my.txt"], "device": ["cpu"], "minutes": ["0.2"], "seed": ["1", "2", "3"]}
    assert [cell.folder.name for cell in make_cells([], grid, Path("grid"), train.GROUPS)] == ["run1", "run2", "run3"]
    assert ok("compare", "grid").out.splitlines()[2].split()[:2] == ["grid", "3"]
    Path("my.txt").write_text(prose(500), encoding="utf-8")
    ok("train", *flags, "--seed=1", "--out_dir=grid/more_text")
    assert "text_version=2  1" in ok("compare", "grid").out


STAND_IN = """import json, os, pathlib, sys, time
flags = dict(flag[2:].split("=", 1) for flag in sys.argv[1:])
start = time.time()
time.sleep(0.1)
pathlib.Path(flags["seed"] + ".ran").write_text(json.dumps([start, time.time()]))
if flags["seed"] == "9":
    os.kill(os.getpid(), 9)
sys.exit(int(flags["seed"]) % 10)
"""


@pytest.fixture
def random_copy(monkeypatch):
    """In place of train.py. It exits with its seed's last digit, or with seed 9 is killed."""
    Path("random_copy.py").write_text(STAND_IN)
    monkeypatch.setattr("sweep.TRAINER", Path("random_copy.py"))
    monkeypatch.setattr("compare.main", lambda _: print("compared"))


@needs_posix
def test_a_cell_that_fails_or_is_killed_is_named_and_stops_no_other(random_copy):
    result = call("sweep", "--seed=0,1,9,12,20", "--jobs=2", "--out_dir=grid")
    assert (result.status, result.out) == (1, "compared\n")
    assert result.err.splitlines()[-3:] == [
        "failed: grid/seed=1, with exit status 1",
        "failed: grid/seed=9, killed by signal 9, as when memory runs out",
        "failed: grid/seed=12, with exit status 2",
    ]
    spans = [json.loads(Path(f"{seed}.ran").read_text()) for seed in (0, 1, 9, 12, 20)]
    assert max(sum(start <= moment <= end for start, end in spans) for moment, _ in spans) <= 2


def test_if_the_first_cell_is_refused_no_more_start(random_copy):
    refused("sweep", "--seed=2,10", "--out_dir=grid")
    assert not Path("10.ran").exists()


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize(("name", "jobs", "status"), [("SIGINT", 1, 130), ("SIGKILL", 2, -9)])
def test_no_trainer_outlives_its_sweep_and_each_saves(text, name, jobs, status):
    flags = ["--max_iters=1e6", "--compile=false", "--seed=1,2,3", f"--jobs={jobs}", "--out_dir=grid"]
    sweep = start(ROOT / "sweep.py", *TINY, text, *flags)
    runs = [Path(f"grid/seed={seed + 1}") for seed in range(jobs)]
    for log in (run / "metrics.jsonl" for run in runs):
        wait_for(lambda log=log: log.exists() and b'"lr"' in log.read_bytes(), sweep)
    sweep.send_signal(getattr(signal, name))  # to the sweep alone
    assert finish(sweep).status == status
    for run in runs:
        with FileLock(run / ".lock", timeout=20):  # which its trainer holds for as long as it lives
            assert max(checkpoint_folders(run)) == rows(run)[-1]["step"]
    assert sorted(Path("grid").iterdir()) == runs
