import contextlib
import os
import signal
import sys

# Before torch and wandb load. One thread each, since the tests run side by side.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_DOCKER="none")
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_META="true", WANDB_X_DISABLE_MACHINE_INFO="true")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")
if sys.platform != "win32":
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # a hundred processes would each compile the package again

import pytest
from helpers import TINY, ok, prose

from steadygpt.errors import notice_once

if sys.platform == "win32":  # these need signals, fork or torchrun
    collect_ignore = ["run/test_endings.py", "run/test_any_commands.py", "test_distributed.py"]

# `nohup make test &` ignores these, and so would the processes that tests signal. They don't inherit a handler.
for number in () if sys.platform == "win32" else (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

with contextlib.suppress(ImportError):  # `make gpu-check` runs without it
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=[*HealthCheck]
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_notice_given_yet():
    notice_once.cache_clear()


@pytest.fixture(autouse=True)
def no_sample_or_leak_check_where_runs_are_the_subject(request, monkeypatch):
    """They take a third of a tiny run's time. Other folders' tests, and runs in their own process, still have them."""
    if request.path.parent.name in ("run", "plan", "studies"):
        monkeypatch.setattr("train.preview", lambda *_: None)
        monkeypatch.setattr("steadygpt.fast.self_check.FirstBatch.find_leak", lambda *_, **__: "")
        monkeypatch.setattr("steadygpt.fast.self_check.FirstBatch.loss_is_a_mean", lambda _: False)


@pytest.fixture
def text(tmp_path):
    (tmp_path / "my.txt").write_text(prose(), encoding="utf-8")
    return "--dataset=my.txt"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, for tests that only read it."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "my.txt").write_text(prose(), encoding="utf-8")
    data = [f"--dataset={folder}/my.txt", f"--data_dir={folder}"]
    ok("train", *TINY, *data, f"--out_dir={folder}/run", "--max_iters=80")
    return folder / "run"
