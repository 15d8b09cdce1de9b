"""A run's folder on the disk: its lock, its records, and making it agree with the step that training starts from."""

import hashlib
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.files import MARKER, own_folder, read_json, write_text
from steadygpt.runs import provenance, resuming
from steadygpt.runs.metrics import keep_rows_until
from steadygpt.runs.origin import Mode, Origin
from steadygpt.text.tokenizer import Tokenizer
from steadygpt.weights import checkpoints, saving
from steadygpt.weights.checkpoints import FILES, Checkpoint, Damaged

HEADER = "# Every setting of this run, resolved. train.py accepts this file as a config.\n"


class RunFolder:
    """Nothing in it changes until rewind()."""

    def __init__(self, path: Path, world: World, read_only: bool) -> None:
        self.path, self.world = path, world
        self.writes = world.rank == 0 and not read_only
        self.lock = FileLock(path / ".lock")
        if (path / MARKER).exists():
            self.take_lock()
        elif not checkpoints.folders(path):  # else a copy of a run that left the hidden files behind
            for name in ("config.yaml", "metrics.jsonl", "run.json"):
                if (path / name).exists():
                    raise BadInput(f"{path} holds a {name} that isn't steadygpt's. Choose another --out_dir.")
        self.held_a_run = bool(checkpoints.folders(path)) or (path / saving.SAVED).exists()

    def close(self) -> None:
        self.lock.release(force=True)

    def take_lock(self) -> None:
        """The operating system holds it, so it ends with the process, however that ends."""
        if self.writes and not self.lock.is_locked:
            try:
                self.lock.acquire(timeout=0)
            except Timeout:
                raise BadInput(f"Another trainer is using {self.path}. Stop it, or choose another --out_dir.") from None

    def guard_unsaved_run(self, origin: Origin, settings: dict[str, Any]) -> None:
        """A run that stopped before its first checkpoint starts again, but only as the same run."""
        metrics, config = self.path / "metrics.jsonl", self.path / "config.yaml"
        if origin.checkpoint or origin.asked.overwrite or origin.asked.read_only or not metrics.exists():
            return
        if b'"loss"' in metrics.read_bytes():
            before = yaml.safe_load(config.read_bytes()) if config.exists() else {}
            resuming.refuse(self.path, resuming.changed_settings(before or {}, settings, origin.given, origin.rules))
        notice(f"{self.path} stopped before its first checkpoint, so it starts again from step 0.")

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
        if checkpoints.folders(self.path) and not self.held_a_run:
            raise BadInput(f"Another trainer has just written to {self.path}. Choose another --out_dir.")
        for leftover in (self.path / "checkpoints").glob(".step_*.tmp"):
            notice(f"removing {leftover}, which an interrupted save left")
            shutil.rmtree(leftover)
        for saved_step, folder in checkpoints.folders(self.path).items():
            if not mode.goes_on or saved_step > step:
                try:
                    saving.remove(Checkpoint(folder, FILES if mode.goes_on else ()).folder)
                except Damaged:
                    saving.set_aside(folder)
        metrics = self.path / "metrics.jsonl"
        if not mode.goes_on:
            (self.path / saving.SAVED).unlink(missing_ok=True)
            metrics.unlink(missing_ok=True)
            if start and (history := start.folder.parent.parent / metrics.name).exists():
                shutil.copyfile(history, metrics)
        keep_rows_until(metrics, step)

    def write_records(
        self, mode: Mode, record: dict[str, Any], code: provenance.Code, tokenizer: Tokenizer, device_name: str
    ) -> None:
        if not self.writes:
            return
        code.copy_into(self.path / "code")
        settings, path = record["settings"], self.path / "run.json"
        summary = {key: record[key] for key in ("id", "code", "data", "given", "free")} | {
            "vocabulary": hashlib.sha256(b"\0".join(tokenizer.pieces)).hexdigest(),
            "steps": settings["max_iters"],
            "started": read_json(path)["started"] if mode.goes_on and path.exists() else datetime.now(UTC).isoformat(),
        }
        write_text(path, json.dumps(summary | provenance.describe_machine(device_name, self.world.size), indent=1))
        if settings.get("epochs"):  # a config may set only one of the two
            settings = settings | {"max_iters": None}
        write_text(self.path / "config.yaml", HEADER + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
