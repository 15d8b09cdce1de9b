"""A run's folder on the disk: its lock, and making it agree with the step that training starts from."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from steadygpt.atomic import MARKER, own_folder
from steadygpt.data.dataset import DataSettings, is_read_as_data
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.run import replacing
from steadygpt.run.checkpoint import Checkpoint, checkpoint_folders
from steadygpt.run.metrics import keep_rows_until
from steadygpt.run.naming import recorded_settings
from steadygpt.run.origin import Mode, Origin
from steadygpt.run.resume import changed_settings, refuse
from steadygpt.run.saver import SAVED, clear_leftovers, leftovers, set_aside


class RunFolder:
    """Nothing in it changes until rewind()."""

    def __init__(self, path: Path, world: World, read_only: bool) -> None:
        self.path, self.world = path, world
        self.writes = world.rank == 0 and not read_only
        self.lock = FileLock(path / ".lock")
        if not read_only and replacing.is_replaced(path):
            raise BadInput(f"{path} is a replaced run, which is deleted in time. Move it elsewhere to train it.")
        if (path / MARKER).exists():
            self.take_lock()
        elif not checkpoint_folders(path):  # else a copy of a run that left the hidden files behind
            for name in ("config.yaml", "metrics.jsonl", "run.json"):
                if (path / name).exists():
                    raise BadInput(f"{path} holds a {name} that isn't steadygpt's. Choose another --out_dir.")
        self.held_a_run = bool(checkpoint_folders(path)) or (path / SAVED).exists()

    def close(self) -> None:
        self.lock.release(force=True)

    def take_lock(self) -> None:
        """The operating system holds it, so it ends with the process, however that ends."""
        if self.writes and not self.lock.is_locked:
            try:
                self.lock.acquire(timeout=0)
            except Timeout:
                raise BadInput(f"Another trainer is using {self.path}. Stop it, or choose another --out_dir.") from None

    def guard_data(self, settings: DataSettings) -> None:
        """A run's folder is never read as data, so it must not be one that holds some."""
        holds_the_users_files = self.path.is_dir() and any(self.path.iterdir()) and not (self.path / MARKER).exists()
        if self.writes and holds_the_users_files and is_read_as_data(self.path, settings):
            raise BadInput(f"{self.path} is part of the dataset, and a run would hide it. Choose a new --out_dir.")

    def guard_unsaved_run(self, origin: Origin, settings: dict[str, Any]) -> None:
        """A run that stopped before its first checkpoint starts again, but only as the same run."""
        metrics = self.path / "metrics.jsonl"
        if self.held_a_run or origin.asked.read_only or not metrics.exists():
            return
        if not (origin.checkpoint or origin.asked.overwrite) and b'"loss"' in metrics.read_bytes():
            before = {key: value for key, value in recorded_settings(self.path).items() if value is not None}
            if origin.asked.minutes:  # its plan is made anew, so only what is set can be the same
                before = settings | {key: before.get(key) for key in origin.given}
            changes = changed_settings(before, settings, origin.given, origin.rules)
            refuse(self.path, changes, can_resume=False)
        notice(f"{self.path} stopped before its first checkpoint, so it starts again, with new metrics.")

    def rewind(self, mode: Mode, start: Checkpoint | None) -> None:
        """Drop what lies beyond the starting step. Every rank calls this, once it has read what it needs."""
        step = start.progress.step if start else 0
        latest, earliest = self.world.max(step, -step)
        if latest != -earliest:
            raise BadInput(f"The processes found different checkpoints in {self.path}. Put it on a shared disk.")
        if not self.writes:
            return
        own_folder(self.path, "out_dir")
        self.take_lock()
        if checkpoint_folders(self.path) and not self.held_a_run:
            raise BadInput(f"Another trainer has just written to {self.path}. Choose another --out_dir.")
        for leftover in leftovers(self.path):
            notice(f"removing {leftover}, which an interrupted save left")
        clear_leftovers(self.path)
        metrics = self.path / "metrics.jsonl"
        if start and mode.goes_on:
            replacing.take_back(self.path, start.manifest["id"])
            for saved_step, folder in checkpoint_folders(self.path).items():
                if saved_step > step:
                    notice(f"the damaged {folder} is now {set_aside(folder).name}")
        else:
            if self.held_a_run:
                replacing.move_aside(self.path)
            metrics.unlink(missing_ok=True)
            if start and (history := start.folder.parent.parent / metrics.name).exists():
                shutil.copyfile(history, metrics)
        keep_rows_until(metrics, step)
