"""Turning a request to stop into a flag that the loop reads between steps."""

import contextlib
import os
import signal
import threading
from typing import Any, Self

# Ctrl-C, kill, a closed terminal, what schedulers send before a time limit, and Windows' Ctrl-Break.
NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")


def stop_signals() -> list[int]:
    numbers = {name: getattr(signal, name) for name in NAMES if hasattr(signal, name)}
    if "SIGHUP" in numbers and signal.getsignal(numbers["SIGHUP"]) == signal.SIG_IGN:  # under nohup
        del numbers["SIGHUP"]
    return list(numbers.values())


class StopRequest:
    def __init__(self) -> None:
        self.received = 0  # the number of the first signal
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self.previous = {number: signal.signal(number, self.handle) for number in stop_signals()}
        return self

    def handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.received:
            os._exit(128 + number)  # saves are atomic, so this can't damage a checkpoint
        if self.received:
            return
        self.received = int(number)
        with contextlib.suppress(OSError):  # os.write, because print isn't safe in a handler
            os.write(2, b"\nfinishing this step and saving; another Ctrl-C exits at once\n")

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
