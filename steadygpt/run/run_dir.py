"""A run's folder: its name, its lock, its config.yaml and run.json, and the runs that --overwrite has replaced."""

import contextlib
import itertools
import json
import math
import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from steadygpt import old_formats
from steadygpt.atomic import MARKER, REPLACED, claim_folder, write_text
from steadygpt.data import sources
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings
from steadygpt.run.checkpoint import Checkpoint, Damaged, checkpoint_folders, latest_run
from steadygpt.run.metrics import keep_rows_until
from steadygpt.run.saver import SAVED, clear_leftovers, delete_checkpoint, leftovers, move_checkpoint, set_aside
from steadygpt.urls import redact

RECORDS = ("metrics.jsonl", "config.yaml", "run.json")


def choose_folder(asked: Mapping[str, Any]) -> Path:
    """The run's folder. For my.txt the default is out/my, or out/my.txt if out/my holds a run on, say, my.csv."""
    resumes = asked.get("init_from") == "resume"
    if asked.get("out_dir"):
        return Path(asked["out_dir"]).expanduser()
    if resumes and "dataset" not in asked:
        return latest_run()
    if not resumes and asked.get("checkpoint", "").isdecimal():
        raise BadInput("A branch needs a folder of its own. Add --out_dir=NEW.")
    dataset = redact(sources.absolute_source(asked.get("dataset", ""), asked.get("data_dir", DataSettings.data_dir)))
    folder, by_whole_name = Path("out", sources.short_name(dataset)), Path("out", sources.file_name(dataset)[:100])
    if (by_whole_name / MARKER).exists():
        folder = by_whole_name
    other = read_run_json(folder).get("settings", {}).get("dataset", dataset)
    if other == dataset or resumes or not dataset:
        return folder
    if folder != by_whole_name and sources.file_name(other) != sources.file_name(dataset):
        notice(f"{folder} holds a run on {other}, so this one is {by_whole_name}")
        return by_whole_name
    if asked.get("overwrite") and not asked.get("dry_run") and sources.expand_glob(other):
        raise BadInput(
            f"{folder} holds a run on other data, {other}. To replace it all the same, add --out_dir={folder}; "
            "or choose a new --out_dir."
        )
    return folder


def read_run_json(run: Path) -> dict[str, Any]:
    """Return an empty dict if it is missing or damaged. A resume writes it again from the checkpoint."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return old_formats.upgrade_run_json(run, json.loads((run / "run.json").read_bytes()))
    return {}


def config_text(manifest: Mapping[str, Any]) -> str:
    """The keys that repeat the run, and then all the others as comments."""
    needed = manifest["asked"].keys() | manifest["pinned"].keys()
    own = {key: value for key, value in manifest["settings"].items() if key in needed}
    others = {key: value for key, value in manifest["settings"].items() if key not in needed}

    def dump(values: dict[str, Any]) -> str:
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=math.inf)

    comments = "".join(f"# {line}\n" for line in dump(others).splitlines())
    return f"# train.py repeats this run from this file.\n{dump(own)}\n# These were left to their defaults:\n{comments}"


class RunDir:
    """A run's folder. Nothing in it changes until prepare_for_training() is called."""

    def __init__(self, path: Path, world: World, read_only: bool) -> None:
        self.path, self.world = path, world
        self.writes = world.rank == 0 and not read_only
        self.lock = FileLock(path / ".lock")
        parent = path.resolve().parent
        if not read_only and parent.name == REPLACED and (parent.parent / MARKER).exists():
            raise BadInput(f"{path} is a replaced run, which will be deleted. Move it elsewhere to train it.")
        if (path / MARKER).exists():
            self.take_lock()
        elif not checkpoint_folders(path):  # with checkpoints, it is a run that was copied without its hidden files
            for name in RECORDS:
                if (path / name).exists():
                    raise BadInput(f"{path} holds a {name} that isn't steadygpt's. Choose another --out_dir.")
        self.had_checkpoints = bool(checkpoint_folders(path)) or (path / SAVED).exists()

    def take_lock(self) -> None:
        """The operating system releases the lock when the process ends, even if it is killed."""
        if self.writes and not self.lock.is_locked:
            try:
                self.lock.acquire(timeout=0)
            except Timeout:
                raise BadInput(f"Another trainer is using {self.path}. Stop it, or choose another --out_dir.") from None

    def close(self) -> None:
        self.lock.release(force=True)

    def contains(self, path: Path) -> bool:
        """Whether the path is this run, or one of its checkpoints."""
        is_a_checkpoint = path.resolve().is_relative_to((self.path / "checkpoints").resolve())
        return path.exists() and (path.resolve() == self.path.resolve() or is_a_checkpoint)

    def refuse_if_part_of_dataset(self, settings: DataSettings) -> None:
        """A run's folder is never read as data, so making a dataset's folder into one would hide its files."""
        holds_the_users_files = self.path.is_dir() and any(self.path.iterdir()) and not (self.path / MARKER).exists()
        if self.writes and holds_the_users_files and sources.is_read_as_data(self.path, settings):
            raise BadInput(f"{self.path} is part of the dataset, so it can't also hold a run. Choose a new --out_dir.")

    def prepare_for_training(self, start: Checkpoint | None, is_same_run: bool) -> None:
        """Make the folder agree with the step that training starts from. Every rank calls this, after restoring."""
        step = start.progress.step if start else 0
        if self.world.min(step) != self.world.max(step):
            raise BadInput(f"The processes found different checkpoints in {self.path}. Put it on a shared disk.")
        if not self.writes:
            return
        claim_folder(self.path, "out_dir")
        self.take_lock()
        if checkpoint_folders(self.path) and not self.had_checkpoints:
            raise BadInput(f"Another trainer has just written to {self.path}. Choose another --out_dir.")
        for leftover in leftovers(self.path):
            notice(f"removing {leftover}, which an interrupted save left")
        clear_leftovers(self.path)
        metrics = self.path / "metrics.jsonl"
        if start and is_same_run:
            self.undo_partial_move(start.manifest["id"])
            for saved_step, folder in checkpoint_folders(self.path).items():
                if saved_step > step:
                    notice(f"the damaged {folder} is now {set_aside(folder).name}")
        else:
            if self.had_checkpoints:
                self.move_to_replaced()
            metrics.unlink(missing_ok=True)
            if start and (earlier_rows := start.folder.parent.parent / metrics.name).exists():
                shutil.copyfile(earlier_rows, metrics)
        keep_rows_until(metrics, step)

    def write_records(self, manifest: Mapping[str, Any], machine: Mapping[str, Any]) -> None:
        """Make config.yaml and run.json describe this checkpoint, unless they already do."""
        record = {key: manifest[key] for key in ("id", "asked", "settings", "data", "code")}
        record["changes"] = manifest["history"].get("changes", [])
        record["leak"] = manifest["history"].get("leak", "")
        record["flops_per_token"] = manifest.get("flops_per_token")
        before = read_run_json(self.path)
        if all(before.get(key) == value for key, value in record.items()):
            return
        copied = ("plan", "free", "commits", "parameters", "text")
        record |= {key: manifest[key] for key in copied if key in manifest}
        record["version"] = old_formats.CHECKPOINT_VERSION
        record["started"] = before["started"] if before.get("id") == record["id"] else datetime.now(UTC).isoformat()
        write_text(self.path / "config.yaml", config_text(manifest))
        write_text(self.path / "run.json", json.dumps(record | dict(machine), indent=1))

    def replaced_runs(self) -> list[Path]:
        return sorted(marker.parent for marker in (self.path / REPLACED).glob(f"*/{MARKER}"))

    def move_to_replaced(self) -> None:
        places = (self.path / REPLACED / str(number) for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        notice(
            f"moving the run that was in {self.path} to {place}. It is deleted when a run here finishes successfully."
        )
        (claim_folder(place, "out_dir") / "checkpoints").mkdir()
        if (self.path / "code").exists():  # copied, since this very process may be running from it
            shutil.copytree(self.path / "code", place / "code")
        for folder in reversed(checkpoint_folders(self.path).values()):  # the newest goes last, so a kill is harmless
            move_checkpoint(folder, place / "checkpoints" / folder.name)
        for name in (SAVED, *RECORDS):
            with contextlib.suppress(FileNotFoundError):
                shutil.move(self.path / name, place)

    def undo_partial_move(self, run_id: str) -> None:
        """If move_to_replaced was interrupted and the old run is being resumed, move its checkpoints back."""
        for place in self.replaced_runs():
            for folder in checkpoint_folders(place).values():
                home = self.path / "checkpoints" / folder.name
                with contextlib.suppress(Damaged):
                    if Checkpoint(folder).manifest["id"] == run_id and not home.exists():
                        notice(f"moving {folder} back to {home}")
                        move_checkpoint(folder, home)

    def delete_replaced_runs(self) -> None:
        for place in self.replaced_runs():
            notice(f"deleting {place}, which this run has replaced")
            for folder in checkpoint_folders(place).values():
                delete_checkpoint(folder)
            clear_leftovers(place)
            if checkpoint_folders(place) or leftovers(place):  # it is in use, so the next run here deletes it
                continue
            shutil.rmtree(place / "code", ignore_errors=True)
            for name in (SAVED, *RECORDS, MARKER):
                (place / name).unlink(missing_ok=True)
            for folder in (place / "checkpoints", place, place.parent):
                with contextlib.suppress(OSError):  # it holds something of the user's
                    folder.rmdir()
