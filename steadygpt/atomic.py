"""Writing files atomically, so that a crash leaves either the old contents or the new. Also hashes and JSON helpers."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from steadygpt.errors import BadInput

MARKER = ".steadygpt"  # marks a folder as steadygpt's own, so that it is never read as text to train on
REPLACED = "replaced"  # in a run's folder: the runs that --overwrite has moved out of the way
WINDOWS = sys.platform == "win32"
PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.5, 3.0, 4.0)  # seconds between retries while a file is in use
T = TypeVar("T")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_code(path: Path) -> bytes:
    """Read a source file with its line endings normalised, so that it hashes the same on Windows."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def code_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def fingerprint(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def retry_on_windows(action: Callable[..., T], *arguments: Any) -> T:
    """Windows refuses to rename a file or its folder while another program, such as a virus scanner, has it open."""
    for pause in PAUSES if WINDOWS else ():
        with contextlib.suppress(PermissionError):
            return action(*arguments)
        time.sleep(pause)
    return action(*arguments)


def sync(path: Path, whole_drive: bool = False) -> None:
    """fsync a file or a folder. On macOS that only reaches the drive's cache, so `whole_drive` also flushes the cache,
    which is slow."""
    if WINDOWS and path.is_dir():  # Windows can't open a folder
        return
    # Windows can only sync a file that is open for writing. In text mode, opening it would remove a final 0x1A byte.
    flags = os.O_RDWR | os.O_BINARY if WINDOWS else os.O_RDONLY  # type: ignore[attr-defined]
    descriptor = retry_on_windows(os.open, path, flags)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and whole_drive:
            import fcntl

            with contextlib.suppress(OSError):  # network shares don't support it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def sync_all(path: Path) -> None:
    """fsync a file, or a folder and everything in it."""
    for part in path.rglob("*"):
        sync(part)
    sync(path, whole_drive=True)


def commit(temporary: Path, final: Path) -> None:
    """Sync a finished file or folder, and rename it to its final name."""
    sync_all(temporary)
    retry_on_windows(temporary.replace, final)
    sync(final.parent, whole_drive=True)


@contextlib.contextmanager
def atomic_path(final: Path) -> Iterator[Path | None]:
    """Yield a temporary path, and rename it to `final` if the block succeeds. Other processes wait on a lock, and get
    None if `final` exists by then."""
    from filelock import FileLock

    temporary = final.with_name(f".{final.name}.tmp")
    with FileLock(temporary.with_suffix(".lock")):
        if final.exists():
            yield None
            return
        remove(temporary)
        try:
            yield temporary
            commit(temporary, final)
        finally:
            remove(temporary)


def clear_abandoned(folder: Path) -> None:
    """Remove the temporary paths of killed processes. A live process still holds its lock, so its path is kept."""
    for temporary in folder.glob(".*.tmp"):
        from filelock import FileLock

        with contextlib.suppress(OSError), FileLock(temporary.with_suffix(".lock"), timeout=0):
            remove(temporary)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.tmp")
    temporary.write_text(text, encoding="utf-8")
    commit(temporary, path)


def json_line(row: Mapping[str, Any]) -> str:
    """JSON has no NaN, so a number that isn't finite is written as null."""
    not_finite = [key for key, value in row.items() if isinstance(value, float) and not math.isfinite(value)]
    return json.dumps({**row, **dict.fromkeys(not_finite)})


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"Can't read {path} ({error}). Restore it, or create its folder again.") from None


def folders_under(root: Path) -> list[Path]:
    """List `root` and all folders below it, except replaced runs. Unlike a glob, os.walk doesn't fail if a running
    trainer deletes a folder meanwhile."""
    found = []
    for folder, children, files in os.walk(root):
        found.append(Path(folder))
        if MARKER in files and REPLACED in children:
            children.remove(REPLACED)
    return found


def is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder):
        return True
    return False


def claim_folder(path: Path, key: str) -> Path:
    """Create a folder, and mark it as steadygpt's. `key` is the setting to name in an error."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not (path / MARKER).exists():
            (path / MARKER).touch()
        tempfile.TemporaryFile(dir=path).close()  # an existing folder may be read-only
    except OSError as error:
        raise BadInput(f"Can't write to {path} ({error.strerror}). Choose another --{key}.") from None
    return path
