"""How a script talks to stderr, and how it ends."""

import gc
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class BadInput(Exception):
    """Something the user can fix. The message names the cause and the fix. Exit status 2."""


class RunFailed(Exception):
    """A run that can't go on, for a known reason. Exit status 1."""


def notice(message: str) -> None:
    """Print to stderr, once per job."""
    if os.environ.get("RANK", "0") == "0":
        erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(erase_bar + message, file=sys.stderr, flush=True)


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        wanted = '"tokenizers<1"' if package == "tokenizers" else package
        raise BadInput(f"{purpose} needs the {package} package. Run: pip install {wanted}") from None


def exit_status(main: Callable[[], int | None]) -> int:
    """Run a script's main(), and turn known failures into a short message and a status."""
    try:
        status = main() or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `python sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BadInput, RunFailed, OSError) as error:
        message, status = str(error), 2 if isinstance(error, BadInput | PermissionError) else 1
        if isinstance(error, OSError):
            message += ". Check the path, its permissions and the free disk space, then run the same command again."
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "can't allocate")):
            raise
        message, status = OUT_OF_MEMORY, 1
    print(f"error: {message}", file=sys.stderr)
    return status


def run_script(main: Callable[[], int | None]) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):  # a sample may hold characters that the locale lacks
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.freeze()  # what the imports made stays for good, so no collection need look at it
    gc.enable()
    status = exit_status(main)
    gc.freeze()  # spares the interpreter a last sweep
    sys.exit(status)


OUT_OF_MEMORY = (
    "Out of memory. In training, lower batch_size and raise gradient_accumulation_steps to match, or try "
    "--activation_checkpointing=true, --parallel=fsdp, --lora_rank=8, or a smaller block_size or size; "
    "--dry_run=true estimates the need. In sampling, lower num_samples or max_new_tokens."
)
