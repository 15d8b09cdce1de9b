"""A dry run downloads nothing, and tokenizes nothing large. Code that would raises LeftUndone, and gets an estimate."""

import contextlib
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

IS_ON = ContextVar("dry run", default=False)


class LeftUndone(Exception):
    pass


@contextlib.contextmanager
def running() -> Iterator[Path]:
    """Yields a folder for what is prepared meanwhile, which is then thrown away."""
    token = IS_ON.set(True)
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps open files
            yield Path(scratch)
    finally:
        IS_ON.reset(token)


def stop_here() -> None:
    if IS_ON.get():
        raise LeftUndone
