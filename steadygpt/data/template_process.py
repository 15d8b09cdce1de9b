"""Running a Jinja chat template, as transformers does.

A model's template is someone else's program. Jinja's sandbox keeps it from files, but not from endless loops or huge
strings. So it runs in a process of its own, which is this file as a script, with limits on time and memory.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
from datetime import datetime
from typing import Any, NoReturn

MAX_SECONDS = 5  # for one chat
MAX_MEMORY = 1 << 30  # bytes, on systems that can limit it
MAX_GROWTH = 10  # the result may be this many times as long as the chat and the template together
LOCK = threading.Lock()


def render_here(source: str, variables: dict[str, Any]) -> str:
    return str(compiled(source).render(variables))


@functools.cache
def compiled(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals.update(raise_exception=fail, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    # A `generation` block only marks the responses for transformers. `with` is a block that does nothing.
    return sandbox.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source))


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def fail(message: str) -> NoReturn:
    raise ValueError(message)


def render_within_limits(source: str, variables: dict[str, Any]) -> str:
    request = json.dumps([source, variables, MAX_SECONDS], default=str)
    with LOCK:
        process = start_process(os.getpid())
        try:
            print(request, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline() or fail(f"it passed its limit of {MAX_SECONDS} seconds"))
        except BaseException:  # even on Ctrl-C, restart the worker, or the next chat would get this one's result
            stop_process(process)
            start_process.cache_clear()
            raise
    return answer["text"] if "text" in answer else fail(answer["error"])


@functools.cache
def start_process(parent: int) -> Any:
    """Start the worker. It is cached by the parent's pid, so that a forked process gets its own."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(stop_process, process)
    return process


def stop_process(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


def serve() -> None:
    """Answer each line of JSON on stdin with one on stdout."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse it
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    compiled("")  # imports Jinja before the time limit starts
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for request in sys.stdin:
        source, variables, seconds = json.loads(request)
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)  # works even inside a long C call
        try:
            answer = {"text": render_here(source, variables)}
            if len(answer["text"]) > MAX_GROWTH * len(request):
                fail(f"its result is over {MAX_GROWTH} times as long as the chat and the template")
        except MemoryError:
            answer = {"error": f"it passed its limit of {MAX_MEMORY >> 30} GB of memory"}
        except Exception as error:  # a template can fail in any way
            answer = {"error": str(error)[:300]}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
