"""What routine saves may cost, and saving where files can't always be renamed or flushed."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import TINY, call, ok, recorded, rows, saved_steps, state
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

import train
from steadygpt import atomic
from steadygpt.keys import Settings
from steadygpt.run import saver as saving
from steadygpt.run.checkpoint import FILES, MODEL, find_checkpoint
from steadygpt.run.progress import Metric, Progress
from steadygpt.run.saver import Saver

RUN = Path("out/my")
ROUTINE = [*TINY, "--always_save_checkpoint=auto", "--keep_checkpoints=99"]


def saver_of(weight, run=RUN, **options):
    about = {"settings": {"keep_every": 0, "keep_checkpoints": 3, "max_iters": 10**9}}
    holders = {"model": {"weight": weight}, "optimizer": {}}
    return Saver(
        run, Settings(checkpoint_interval=0, **options), holders, "{}", lambda _: about, lambda _: None, writes=True
    )


def loop(saver, weight, losses, between=lambda: None):
    """train.py's, with a validation at each step, whose number the weight holds."""
    progress = Progress()
    with contextlib.closing(saver), mock.patch("os.fsync"):
        for loss in losses:
            progress.step += 1
            weight.fill_(progress.step)
            between()
            progress.record_eval(loss, Metric(), can_be_best=True)
            if saver.is_due(progress):
                saver.save(progress)
            elif progress.is_best:
                saver.hold(progress)
    return progress


@pytest.mark.parametrize(("write", "between", "saves"), [(0.1, 10, 100), (1, 10, 25), (60, 10, 1)])
def test_routine_saves_take_3_percent_of_the_time(write, between, saves, monkeypatch):
    """In seconds, on a clock of the test's own. The last is one that checkpoint_minutes asks for."""
    clock, written, weight, write_snapshot = SimpleNamespace(now=0.0), [], torch.zeros(1000), saving.write_snapshot

    def slowly(snapshot, path):
        if path.name == MODEL:
            clock.now += write
            written.append(path)
        write_snapshot(snapshot, path)

    def train_a_while():
        saver.wait()
        clock.now += between

    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.now, time_ns=time.time_ns))
    monkeypatch.setattr(saving, "write_snapshot", slowly)
    monkeypatch.setattr(saving, "SLOW_DISK", weight.nbytes / write)
    saver = saver_of(weight)
    progress = loop(saver, weight, range(100, 0, -1), train_a_while)
    assert saves <= len(written) <= saves + 1  # and the last best, which was held
    assert write * saves <= 0.03 * clock.now or saves == 1
    assert saved_steps(RUN)[-1] == progress.best_step == 100


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=8))
def test_whichever_saves_are_left_out_no_best_is_lost(steps):
    shutil.rmtree(RUN, ignore_errors=True)
    weight, (losses, affordable) = torch.zeros(()), zip(*steps, strict=True)
    saver = saver_of(weight, keep_checkpoints=1)

    def every_checkpoint_has_its_best(manifest):
        assert manifest["progress"]["best_step"] in saved_steps(RUN)

    saver.is_affordable, saver.after_writing = mock.Mock(side_effect=affordable), every_checkpoint_has_its_best
    loop(saver, weight, losses)
    best = find_checkpoint(RUN, "best", FILES)
    with best.open(MODEL) as file:
        assert file.get_tensor("weight") == best.progress.step == len(losses) - losses[::-1].index(min(losses))


def best_at_step_8():
    """Whatever the model has learnt."""
    real = train.Run.score

    def score(run, *args, **options):
        return real(run, *args, **options)._replace(loss={8: 0.95}.get(run.progress.step, 1.0))

    return mock.patch.object(train.Run, "score", score)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--always_save_checkpoint=auto", [8, 16]),
        ("--always_save_checkpoint=true", [4, 8, 12, 16]),
        ("--always_save_checkpoint=false", [4, 8, 16]),
        ("--always_save_checkpoint=auto --checkpoint_interval=10", [8, 10, 16]),
    ],
)
def test_on_a_slow_disk_a_run_saves_its_best_its_end_and_what_was_asked_for(text, flags, steps, monkeypatch):
    monkeypatch.setattr(saving, "MAX_SAVE_TIME_SHARE", 0)
    command = [flag for flag in TINY if "always" not in flag] + [text, "--max_iters=16", "--keep_checkpoints=99"]
    with best_at_step_8():
        ok("train", *command, "--checkpoint_interval=4", "--out_dir=every")
        ok("train", *command, *flags.split())
    assert saved_steps(RUN) == steps and state(RUN) == state("every")
    best, expected = (find_checkpoint(Path(run), "best", FILES) for run in (RUN, "every"))
    assert best.progress.step == 8 and best.manifest["files"] == expected.manifest["files"]


def test_a_run_that_dies_in_an_update_writes_the_best_that_it_held_and_goes_on_from_there(text, monkeypatch):
    monkeypatch.setattr(saving, "MAX_SAVE_TIME_SHARE", 0)
    count = train.GuardedOptimizer.count

    def failing(update, *args):
        if update.steps_started == 10:
            raise MemoryError
        count(update, *args)

    with mock.patch.object(train.GuardedOptimizer, "count", failing):
        result = call("train", *ROUTINE, text)
    assert result.status == 1 and "saved up to step 8" in result.err and saved_steps(RUN) == [8]
    ok("train", *ROUTINE, text)
    ok("train", *TINY, text, "--out_dir=whole")
    assert state(RUN) == state("whole") and rows(RUN, "step") == rows("whole", "step")


@pytest.mark.parametrize("flag", ["--always_save_checkpoint=auto", "--always_save_checkpoint=false"])
def test_after_one_failed_write_the_best_is_still_written_first(text, flag, monkeypatch):
    monkeypatch.setattr(saving, "MAX_SAVE_TIME_SHARE", 0)
    failures, write_snapshot = [OSError(5, "Input/output error")], saving.write_snapshot

    def once_failing(snapshot, path):
        if failures and path.match(".step_8.*/*"):
            raise failures.pop()
        write_snapshot(snapshot, path)

    monkeypatch.setattr(saving, "write_snapshot", once_failing)
    with best_at_step_8():
        assert call("train", *TINY, text, flag).status == 1
    assert find_checkpoint(RUN, "last", FILES).progress.best_step == 8 and 8 in saved_steps(RUN)


def test_a_gpus_state_takes_its_own_size_in_host_memory():
    with FakeTensorMode():
        on_the_card = [torch.empty(1025, 3, device="cuda:0", dtype=dtype) for dtype in (torch.float32, torch.int64)]
    for tensor in on_the_card:
        buffer = saving.host_buffer(tensor, None)
        assert buffer.is_cpu and not buffer.is_pinned() and buffer.untyped_storage().nbytes() == tensor.nbytes
        assert saving.host_buffer(tensor, buffer) is buffer


@contextlib.contextmanager
def in_use(name, times=10**9):
    """As on Windows, while another program has a file open in a checkpoint whose folder's name matches."""
    refusals = []

    def guarded(real):
        def operation(path, *args, **options):
            if Path(path).match(name) and len(refusals) < times:
                refusals.append(path)
                raise PermissionError(13, "Access is denied")
            return real(path, *args, **options)

        return operation

    def rmtree(path, ignore_errors=False):
        with contextlib.suppress(PermissionError) if ignore_errors else contextlib.nullcontext():
            delete(path, ignore_errors)

    delete = guarded(shutil.rmtree)
    with (
        mock.patch.multiple(os, rename=guarded(os.rename), replace=guarded(os.replace)),
        mock.patch.multiple(atomic, WINDOWS=True, PAUSES=(0, 0, 0)),
        mock.patch.object(os, "O_BINARY", getattr(os, "O_BINARY", 0), create=True),
        mock.patch.object(shutil, "rmtree", rmtree),
    ):
        yield refusals


@pytest.mark.parametrize(("times", "left_over"), [(3, 0), (10**9, 3)], ids=["a scanner", "for good"])
def test_a_finished_checkpoint_that_is_in_use_gets_its_name(text, times, left_over):
    ok("train", *TINY, text, "--out_dir=whole")
    with in_use(".step_*.tmp", times) as refusals:
        ok("train", *TINY, text)
    assert len(refusals) >= 3 and saved_steps(RUN) == [4, 8, 12] and state(RUN) == state("whole")
    assert len(list(RUN.glob("checkpoints/.*"))) == left_over
    with in_use(".step_*.tmp", times):
        ok("train", "--init_from=resume", "--max_iters=13")
    ok("train", "--init_from=resume", "--max_iters=14")
    assert saved_steps(RUN)[-1] == 14 and not list(RUN.glob("checkpoints/.*"))


def test_a_copy_that_fills_the_disk_leaves_no_half_of_a_checkpoint(text):
    with in_use(".step_8.*.tmp"), mock.patch("shutil.copyfile", side_effect=OSError(28, "No space left on device")):
        result = call("train", *TINY, text, "--max_iters=8")
    assert result.status == 1 and "saved up to step 4" in result.err and saved_steps(RUN) == [4]


def test_a_run_that_is_being_read_isnt_half_replaced(text):
    ok("train", *TINY, text)
    before = state(RUN)
    with in_use("my/checkpoints/step_12"):
        assert call("train", *TINY, text, "--overwrite=true").status == 2
    assert "already finished" in ok("train", *TINY, text).out and state(RUN) == before


def test_records_that_are_in_use_wait_for_a_later_save(text):
    ok("train", *TINY, text, "--stop_at=2")
    with in_use(".config.yaml.tmp", times=4):
        assert "can't be pruned yet" in ok("train", "--init_from=resume", "--max_iters=9").err
    assert recorded(RUN)["max_iters"] == 9


def test_a_checkpoint_that_is_being_read_is_pruned_later(text):
    flags = [*TINY, text, "--keep_checkpoints=1", "--max_iters=20"]
    with in_use("step_4"):
        said = ok("train", *flags, "--stop_at=16").err
    assert said.count("step_4 can't be deleted yet") == 1 and saved_steps(RUN) == [4, 16]
    assert find_checkpoint(RUN, "4", FILES).progress.step == 4
    ok("train", *flags)
    assert saved_steps(RUN) == [20]


def test_a_replaced_run_that_is_being_read_stays_whole(text):
    ok("train", *TINY, text, "--max_iters=3")
    with in_use("replaced/1/checkpoints/step_3"):
        assert "can't be deleted yet" in ok("train", *TINY, text, "--overwrite=true").err
    assert ok("sample", "--out_dir=out/my/replaced/1", "--max_new_tokens=1").out
    with in_use("replaced/1/checkpoints/.step_3.*.tmp"):
        ok("train", "--init_from=resume", "--out_dir=out/my", "--max_iters=13")
    ok("train", "--init_from=resume", "--out_dir=out/my", "--max_iters=14")
    assert not (RUN / "replaced").exists()


def test_nothing_is_pruned_while_a_manifest_cant_be_read(text):
    read_bytes = Path.read_bytes

    def locked(path):
        if path.match("step_12/manifest.json"):
            raise PermissionError(13, "Access is denied")
        return read_bytes(path)

    with best_at_step_8(), mock.patch.object(Path, "read_bytes", locked):
        ok("train", *TINY, text, "--keep_checkpoints=1")
    assert saved_steps(RUN) == [8, 12]


@pytest.mark.skipif(sys.platform == "win32", reason="it can't open a folder")
@pytest.mark.parametrize("error", [None, OSError(45, "Operation not supported")], ids=["a drive", "a share"])
def test_on_macos_the_drive_is_flushed_before_and_after_a_rename(error, monkeypatch):
    calls = mock.Mock(F_FULLFSYNC=51)
    calls.fcntl.side_effect, calls.replace.side_effect = error, os.replace
    Path("new").mkdir()
    for name in "ab":
        Path("new", name).touch()
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", calls)
    with mock.patch.multiple(os, fsync=calls.fsync, replace=calls.replace):
        atomic.commit(Path("new"), Path("final"))
    assert [call[0] for call in calls.mock_calls] == ["fsync"] * 3 + ["fcntl", "replace", "fsync", "fcntl"]
    assert calls.fcntl.call_args[0][1] == 51 and Path("final/a").exists()


def test_a_file_that_ends_in_ctrl_z_keeps_it(monkeypatch):
    """Windows cuts that byte off a file that is opened for writing, unless as binary."""
    binary, real_open = getattr(os, "O_BINARY", 1 << 30), os.open

    def as_windows_opens(path, flags):
        if flags & os.O_RDWR and not flags & binary:
            Path(path).write_bytes(Path(path).read_bytes().removesuffix(b"\x1a"))
        return real_open(path, flags & ~binary)

    if sys.platform != "win32":
        monkeypatch.setattr(atomic, "WINDOWS", True)
        monkeypatch.setattr(os, "O_BINARY", binary, raising=False)
        monkeypatch.setattr(os, "open", as_windows_opens)
    Path("new").write_bytes(b"weights\x1a")
    atomic.commit(Path("new"), Path("final"))
    assert Path("final").read_bytes() == b"weights\x1a"
