"""Which checkpoints stay, and how the others go. Only steadygpt's own files are ever moved or deleted."""

import contextlib
import shutil
import time
from pathlib import Path

from steadygpt.errors import notice, notice_once
from steadygpt.files import patiently
from steadygpt.weights import checkpoints
from steadygpt.weights.checkpoints import FILES, Checkpoint, Damaged


def prune(run: Path, keep_checkpoints: int, keep_every: int) -> None:
    clear_leftovers(run)
    found = checkpoints.folders(run)
    newest = list(found)[:keep_checkpoints]
    bests: set[int | None] = set()
    for step, folder in found.items():
        with contextlib.suppress(Damaged):  # what can't be read isn't known to be ours
            saved = Checkpoint(folder)
            then = saved.manifest["settings"]
            milestone = any(every and step % every == 0 for every in (keep_every, then["keep_every"]))
            if step in newest or saved.finished:  # each one's best too, in case the run must fall back on it
                bests |= {saved.progress.best_step, *saved.progress.history.former_bests}
            elif step not in bests and not milestone:
                if then["keep_checkpoints"] > keep_checkpoints:
                    notice(f"deleting {folder}, since keep_checkpoints is now {keep_checkpoints}")
                remove(folder)


def holds_only_ours(folder: Path) -> bool:
    return {path.name for path in folder.iterdir()} <= set(FILES)


def temporary_name(folder: Path) -> Path:
    """A new one each time, since the last may still be in use."""
    return folder.with_name(f".{folder.name}.{time.time_ns()}.tmp")


def leftovers(run: Path) -> list[Path]:
    return list((run / "checkpoints").glob(".step_*.tmp"))


def clear_leftovers(run: Path) -> None:
    """Those that are in use stay until the next time."""
    for leftover in leftovers(run):
        shutil.rmtree(leftover, ignore_errors=True)


def remove(folder: Path) -> None:
    """It loses its name first, so that a crash leaves no half of a checkpoint. A failure only costs disk space."""
    try:
        if holds_only_ours(folder):
            shutil.rmtree(folder.rename(temporary_name(folder)), ignore_errors=True)
        else:
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        notice_once(f"warning: {folder} can't be deleted yet ({error.strerror}). Is another program reading it?")


def move(folder: Path, to: Path) -> None:
    if not holds_only_ours(folder):
        to.mkdir()
        for path in [path for path in folder.iterdir() if path.name in FILES]:
            shutil.move(path, to)
    elif folder.stat().st_dev == to.parent.stat().st_dev:
        patiently(folder.rename, to)  # if that is refused, shutil.move would copy it and then delete half of it
    else:
        shutil.move(folder, to)


def set_aside(folder: Path) -> Path:
    return patiently(folder.rename, folder.with_name(f"{folder.name}.set_aside.{time.time_ns()}"))
