"""Turning a request to stop into a flag that the loop reads between steps."""

import os
import signal
import threading
from typing import Any, Self


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self.previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
            self.previous = {number: signal.signal(number, self.handle) for number in numbers}
        return self

    def handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT and self.signal:
            os._exit(128 + number)  # saves are atomic, so this harms none
        self.signal = self.signal or int(number)
        try:  # os.write, because print isn't safe in a handler
            os.write(2, b"\nfinishing this step and saving; another Ctrl-C exits at once\n")
        except OSError:  # Ctrl-C also ends a `| tee` that stderr feeds: what can't be shown mustn't stop the save
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)
