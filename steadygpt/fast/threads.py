"""How torch's CPU threads wait for each other: by spinning on a quiet machine, and asleep on a busy one.

A thread that spins for a partner who has lost its core to another program makes small steps three times as slow. One
that sleeps is slow to wake, which doubles them on a quiet machine. Neither changes how work is split, or any result.
GNU OpenMP reads its policy once, but cuts its spinning short for as long as it has more threads than there are cores.
So while other programs need our cores, a second team of threads is kept alive, with nothing to do.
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
SHORTAGE = 0.4  # of a core, which is more than the kernel's clock ticks can be off by


def others_seconds() -> float:
    """The CPU time that other processes have had, on the cores that this one may use."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counts = line.split()
        if name in ours:
            ticks += sum(map(int, counts[:3]))  # user, nice and system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


class Watch:
    def __init__(self, spare_cores: int) -> None:
        self.spare_cores, self.ended = spare_cores, threading.Event()

    def next_moment_is_busy(self) -> bool:
        start, before = time.perf_counter(), others_seconds()
        if self.ended.wait(LOOK_EVERY):
            return False
        return (others_seconds() - before) / (time.perf_counter() - start) > self.spare_cores + SHORTAGE

    def keep_a_team_while_busy(self) -> None:
        torch.zeros(1 << 18)  # parallel work gives this thread a team, which ends with it
        while self.next_moment_is_busy():
            pass

    def run(self) -> None:
        while not self.ended.is_set():
            if self.next_moment_is_busy():
                keeper = threading.Thread(target=self.keep_a_team_while_busy)
                keeper.start()
                keeper.join()


@contextlib.contextmanager
def sharing_cores() -> Iterator[None]:
    if sys.platform != "linux" or torch.get_num_threads() == 1:
        yield
        return
    watch = Watch(spare_cores=max(0, len(os.sched_getaffinity(0)) - torch.get_num_threads()))
    watcher = threading.Thread(target=watch.run)
    watcher.start()
    try:
        yield
    finally:
        watch.ended.set()
        watcher.join()
