"""Whatever ends the loop, it tries to save first."""

import os
import pty
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from helpers import ROOT, TINY, call, finish, merged, ok, rows, run, saved_steps, start, state, wait_for

import model
import train

RUN = Path("out/my")
ENDLESS = ["--max_iters=1000000", "--compile=false", "--eval_interval=1000000"]


def is_saved():
    return saved_steps(RUN) == [rows(RUN)[-1]["step"]]


def has_trained():
    return (RUN / "metrics.jsonl").exists() and b'"loss"' in (RUN / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_finishes_the_step_and_saves(text, name):
    trainer = start(ROOT / "train.py", *TINY, text, *ENDLESS)
    wait_for(has_trained, trainer)
    trainer.send_signal(getattr(signal, name))
    assert finish(trainer).status == 128 + getattr(signal, name) and is_saved()


@pytest.mark.slow
def test_under_nohup_a_hangup_stops_nothing(text):
    trainer = start(
        ROOT / "train.py", *TINY, text, *ENDLESS, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    wait_for(has_trained, trainer)
    trainer.send_signal(signal.SIGHUP)
    trainer.send_signal(signal.SIGTERM)
    assert finish(trainer).status == 128 + signal.SIGTERM and is_saved()


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_closing_it_saves(text):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 150))
    trainer = start(ROOT / "train.py", *TINY, text, *ENDLESS, preexec_fn=lambda: os.login_tty(theirs))
    os.close(theirs)
    shown = b""
    while b"tokens/s" not in shown and select.select([ours], [], [], 120)[0]:
        shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert finish(trainer).status == 128 + signal.SIGHUP and is_saved()
    assert b"training:" in shown and b"/1000000: loss" not in shown


@pytest.mark.slow
def test_a_reader_that_leaves_stops_nothing(text):
    command = [sys.executable, ROOT / "train.py", *merged([*TINY, text, "--max_iters=30"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as trainer:
        trainer.stdout.readline()  # as `2>&1 | head -1` does
        trainer.stdout.close()
    assert trainer.returncode == 0 and saved_steps(RUN)[-1] == 30


@pytest.mark.slow
@pytest.mark.parametrize("stream", [1, 2], ids=["stdout", "stderr"])
def test_a_closed_stream_stops_nothing(text, stream):
    result = run(ROOT / "train.py", *TINY, text, preexec_fn=lambda: os.close(stream))
    assert result.status == 0 and "Traceback" not in result.err
    assert len(rows(RUN)) == 12 and "parameters" not in result.out


@pytest.mark.parametrize("script", ["train", "sample", "eval", "export", "compare", "sweep", "data/prepare"])
def test_ctrl_c_during_the_imports_is_quiet(script):
    Path("early").mkdir()
    for heavy in ("torch", "numpy"):  # stand-ins that press it at once
        Path(f"early/{heavy}.py").write_text("import os, time\nos.kill(os.getpid(), 2)\ntime.sleep(60)")
    result = run(ROOT / f"{script}.py", env={"PYTHONPATH": f"early{os.pathsep}{ROOT}"}, cold=True)
    assert result == (130, "", "")


def fail_once(monkeypatch, when):
    """In the first pass through the model for which when(training, passes made in training) holds."""
    forward, passes = model.GPT.forward, []

    def failing(self, *arguments):
        if len(arguments[0]) <= 2:  # the check of the first batch
            return forward(self, *arguments)
        if when(self.training, sum(passes)):
            monkeypatch.setattr(model.GPT, "forward", forward)
            raise MemoryError
        passes.append(self.training)
        return forward(self, *arguments)

    monkeypatch.setattr(model.GPT, "forward", failing)


@pytest.mark.parametrize(
    ("training", "step"), [(True, 6), (False, 8), (False, 12)], ids=["a step", "validation", "the last"]
)
def test_an_error_saves_first_and_the_run_goes_on_exactly(text, monkeypatch, training, step):
    flags = [*TINY, text, "--dropout=0.1"]
    ok("train", *flags, "--out_dir=whole")
    fail_once(monkeypatch, lambda *now: now == (training, step))
    result = call("train", *flags)
    assert result.status == 1 and saved_steps(RUN)[-1] == step
    assert f"saved up to step {step}. To resume: --init_from=resume --out_dir=out/my" in result.err
    if step == 12:
        assert "no step is left" in call("train", "--init_from=resume", "--learning_rate=1").err
    ok("train", *flags)
    assert state(RUN) == state("whole") and rows(RUN, "step") == rows("whole", "step")
    assert {path.name for path in RUN.glob("checkpoints/*")} == {f"step_{n}" for n in saved_steps(RUN)}


def test_half_an_update_is_never_saved(text, monkeypatch):
    step, calls = train.AdamW.step, iter(range(99))

    def failing(self, *arguments):  # Muon has moved the matrices by now
        if next(calls) == 6:
            raise MemoryError
        step(self, *arguments)

    monkeypatch.setattr(train.AdamW, "step", failing)
    assert call("train", *TINY, text).status == 1 and saved_steps(RUN) == [4]
