"""A script's process, before its imports and after its work: Ctrl-C, and streams that are closed or have broken."""

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

STARTS: list[float] = []  # the moment at which the script began, until its command has taken it


def before_imports() -> None:
    """A script calls this first. run_script undoes it, once torch has loaded."""
    STARTS.append(time.perf_counter())
    gc.disable()  # a third of torch's import time is garbage collection
    on_ctrl_c(exit_at_once)
    open_closed_streams()


def command_start() -> float:
    """On time.perf_counter's clock. A script's imports count, and a command that is called from Python starts now."""
    return STARTS.pop() if STARTS else time.perf_counter()


def on_ctrl_c(handler: Callable[[int, Any], object]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a shell script's background jobs
        signal.signal(signal.SIGINT, handler)


def exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


def open_closed_streams() -> None:
    """Otherwise the next file to be opened takes a closed stream's number, and gets what is meant for the stream."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115 (it stays open)


@contextlib.contextmanager
def unless_broken(stream: TextIO) -> Iterator[None]:
    """For output that the work doesn't depend on. If nobody can read it any more, the rest is discarded."""
    try:
        yield
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
