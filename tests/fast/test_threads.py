import itertools
import sys
import threading
import time

import pytest
from helpers import TINY, ok, state

from steadygpt.fast import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the watch reads /proc")


@pytest.fixture
def two_threads(monkeypatch):
    before = threads.torch.get_num_threads()
    threads.torch.set_num_threads(2)
    monkeypatch.setattr(threads, "LOOK_EVERY", 0.005)
    yield
    threads.torch.set_num_threads(before)


def comes_to(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def test_a_second_team_lives_only_while_others_need_the_cores(two_threads, monkeypatch):
    alone = threading.active_count()
    monkeypatch.setattr(threads, "others_seconds", lambda: 1e6 * time.perf_counter())
    with threads.sharing_cores():
        assert comes_to(lambda: threading.active_count() == alone + 2)
        monkeypatch.setattr(threads, "others_seconds", lambda: 0.0)
        assert comes_to(lambda: threading.active_count() == alone + 1)
    assert threading.active_count() == alone


@pytest.mark.slow
def test_the_waiting_changes_no_result(two_threads, monkeypatch, text):
    shape = ["--n_embd=64", "--batch_size=32"]  # large enough to be split between the threads
    monkeypatch.setattr(threads, "others_seconds", lambda: 0.0)
    ok("train", *TINY, *shape, text, "--out_dir=quiet")
    monkeypatch.setattr(threads, "others_seconds", itertools.cycle([0.0, 1e6, 0.0, 1e6, 0.0, 0.0]).__next__)
    ok("train", *TINY, *shape, text, "--out_dir=fitful")
    assert state("quiet") == state("fitful")
