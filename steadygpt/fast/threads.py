"""Making torch's CPU threads spin while they wait on a quiet machine, and sleep on a busy one.

Spinning makes small steps three times as slow when another program has taken a thread's core. Sleeping makes them twice
as slow on a quiet machine, because threads are slow to wake. Neither changes any result.

GNU OpenMP reads its wait policy only once, but it stops spinning whenever it has more threads than there are cores. So
while other programs are using our cores, we keep a second, idle team of OpenMP threads alive. This needs Linux.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

LOOK_EVERY = 0.2  # seconds
# The machine counts as busy when other processes use the spare cores plus this fraction of a core. That is above the
# measurement's noise.
BUSY_MARGIN = 0.4


def others_seconds() -> float:
    """The CPU time that other processes have had, on the cores that this one may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in ours:
            ticks += sum(map(int, counts[:3]))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class LoadMonitor:
    def __init__(self, spare_cores: int) -> None:
        self.spare_cores, self.ended = spare_cores, threading.Event()

    def measure_is_busy(self) -> bool:
        start, before = time.perf_counter(), others_seconds()
        if self.ended.wait(LOOK_EVERY):
            return False
        return (others_seconds() - before) / (time.perf_counter() - start) > self.spare_cores + BUSY_MARGIN

    def hold_idle_threads(self) -> None:
        torch.zeros(1 << 18)  # a parallel operation starts OpenMP workers, which live as long as this thread
        while self.measure_is_busy():
            pass

    def run(self) -> None:
        while not self.ended.is_set():
            if self.measure_is_busy():
                keeper = threading.Thread(target=self.hold_idle_threads)
                keeper.start()
                keeper.join()


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    if sys.platform != "linux" or torch.get_num_threads() == 1:
        yield
        return
    monitor = LoadMonitor(spare_cores=max(0, len(os.sched_getaffinity(0)) - torch.get_num_threads()))
    thread = threading.Thread(target=monitor.run)
    thread.start()
    try:
        yield
    finally:
        monitor.ended.set()
        thread.join()
