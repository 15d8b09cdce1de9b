"""How a script talks to stderr, and how it ends."""

import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from steadygpt import process


class BadInput(Exception):
    """Something the user can fix. The message names the cause and the fix. Exit status 2."""


class RunFailed(Exception):
    """A run that can't go on, for a known reason. Exit status 1."""


class Diverged(RunFailed):
    """The weights are no longer worth saving."""


def notice(message: str) -> None:
    """Print to stderr, once per job."""
    if os.environ.get("RANK", "0") == "0":
        tell(message)


notice_once = functools.cache(notice)


def tell(message: str) -> None:
    """Print to stderr, if that can be done. A full log, a broken pipe or a closed terminal stops nothing."""
    with contextlib.suppress(OSError):
        erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_bar + message, file=sys.stderr, flush=True)


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise BadInput(f"{purpose} needs the {package} package. Run: pip install {package}") from None


def exit_status(main: Callable[[], int | None]) -> int:
    """Run a script's main(), and turn known failures into a short message and a status."""
    try:
        status = main() or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `python sample.py | head`
        return 141
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        tell("\n".join([f"error: {message}", *getattr(error, "__notes__", [])]))
        return 2 if isinstance(error, BadInput | PermissionError) else 1


def explain(error: Exception) -> str | None:
    """Nothing for a bug, which needs its traceback."""
    if isinstance(error, BadInput | RunFailed):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free disk space."
    too_large = isinstance(error, RuntimeError) and any(words in str(error) for words in TOO_LARGE)
    return OUT_OF_MEMORY if too_large or isinstance(error, MemoryError) else None


def run_script(main: Callable[[], int | None]) -> NoReturn:
    process.open_closed_streams()
    for stream in (sys.stdout, sys.stderr):  # a sample may hold characters that the locale lacks
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.freeze()  # what the imports made stays for good, so no collection need look at it
    gc.enable()
    process.on_ctrl_c(signal.default_int_handler)
    status = exit_status(main)
    process.on_ctrl_c(process.exit_at_once)
    for stream in (sys.stdout, sys.stderr):  # or Python complains of what it can't write, and changes the status
        with process.unless_broken(stream):
            stream.flush()
    gc.freeze()  # spares the interpreter a last sweep
    sys.exit(status)


TOO_LARGE = ("out of memory", "not enough memory", "can't allocate", "size calculation overflowed")  # torch's words
OUT_OF_MEMORY = (
    "Out of memory. In training, lower batch_size and raise gradient_accumulation_steps to match, or try "
    "--activation_checkpointing=true, --parallel=fsdp, --lora_rank=8, or a smaller block_size or size; "
    "--dry_run=true estimates the need. In sampling, lower num_samples or max_new_tokens."
)
