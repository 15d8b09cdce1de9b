"""How a script starts, reports errors and exits: messages on stderr, exit statuses, Ctrl-C and broken streams."""

import contextlib
import functools
import gc
import importlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, TextIO

from steadygpt.urls import redact

STARTS: list[float] = []  # when the script began. command_start() removes it.
STOP_WITH_STDIN = "STEADYGPT_STOP_WITH_STDIN"  # an environment variable that makes a trainer stop when its sweep does


class BadInput(Exception):
    """Something the user can fix. The message names the cause and the fix. Exit status 2."""


class RunFailed(Exception):
    """A run that can't go on, for a known reason. Exit status 1."""


class Diverged(RunFailed):
    """The loss, the gradients or the weights are no longer finite, so the current weights aren't saved."""


def notice(message: str) -> None:
    """Print to stderr, from rank 0 only."""
    if os.environ.get("RANK", "0") == "0":
        print_stderr(message)


notice_once = functools.cache(notice)


def print_stderr(message: str) -> None:
    """Print to stderr, with URL secrets redacted. A full disk, a broken pipe or a closed terminal is ignored."""
    with contextlib.suppress(OSError):
        erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_bar + redact(message), file=sys.stderr, flush=True)


def brief_list(names: Iterable[str]) -> str:
    most = 8
    names = [name if len(name) <= 60 else f"{name[:57]}..." for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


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
        print_stderr("\n".join([f"error: {message}", *getattr(error, "__notes__", [])]))
        return 2 if isinstance(error, BadInput | PermissionError) else 1


def explain(error: Exception) -> str | None:
    """The message for an expected error, or None for a bug, which needs its traceback."""
    if isinstance(error, BadInput | RunFailed):
        return str(error)
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free disk space."
    too_large = isinstance(error, RuntimeError) and any(words in str(error) for words in TOO_LARGE)
    return OUT_OF_MEMORY if too_large or isinstance(error, MemoryError) else None


def run_script(main: Callable[[], int | None]) -> NoReturn:
    open_closed_streams()
    for stream in (sys.stdout, sys.stderr):  # a sample may hold characters that the locale lacks
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.freeze()  # the imported modules live until exit, so the garbage collector can skip them
    gc.enable()
    on_ctrl_c(signal.default_int_handler)
    status = exit_status(main)
    on_ctrl_c(exit_at_once)
    for stream in (sys.stdout, sys.stderr):  # otherwise a failed flush at exit would change the status
        with ignore_if_broken(stream):
            stream.flush()
    gc.freeze()  # skips the garbage collection at exit
    sys.exit(status)


TOO_LARGE = ("out of memory", "not enough memory", "can't allocate", "size calculation overflowed")  # torch's errors
OUT_OF_MEMORY = (
    "Out of memory. In training, lower batch_size and raise gradient_accumulation_steps to match, or try "
    "--activation_checkpointing=true, --parallel=fsdp, --lora_rank=8, or a smaller block_size or size; "
    "--dry_run=true estimates the need. In sampling, lower num_samples or max_new_tokens."
)


def before_imports() -> None:
    """A script calls this before importing torch. run_script later re-enables garbage collection and Ctrl-C."""
    STARTS.append(time.perf_counter())
    gc.disable()  # a third of torch's import time is garbage collection
    on_ctrl_c(exit_at_once)
    open_closed_streams()
    if os.environ.pop(STOP_WITH_STDIN, ""):
        threading.Thread(target=stop_when_stdin_closes, daemon=True).start()


def stop_when_stdin_closes() -> None:
    os.read(0, 1)  # the sweep never writes to this pipe, so the read returns only when it closes
    signal.raise_signal(signal.SIGTERM)


def command_start() -> float:
    """When the command began, on time.perf_counter's clock: before a script's imports, or now if called from Python."""
    return STARTS.pop() if STARTS else time.perf_counter()


def on_ctrl_c(handler: Callable[[int, Any], object]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a shell script's background jobs must go on ignoring it
        signal.signal(signal.SIGINT, handler)


def exit_at_once(number: int, frame: object) -> None:
    os._exit(128 + number)


def open_closed_streams() -> None:
    """Point closed streams at the null device. Otherwise the next file to be opened would receive their output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115 (it stays open)


@contextlib.contextmanager
def ignore_if_broken(stream: TextIO) -> Iterator[None]:
    """For optional output. If writing to the stream fails, all further output to it is discarded."""
    try:
        yield
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
