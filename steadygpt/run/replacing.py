"""What --overwrite does with the run that was there: it is kept whole until its successor has finished well."""

import contextlib
import itertools
import shutil
from pathlib import Path

from steadygpt.atomic import MARKER, REPLACED, own_folder
from steadygpt.errors import notice
from steadygpt.run.checkpoint import Checkpoint, Damaged, checkpoint_folders
from steadygpt.run.saver import SAVED, clear_leftovers, delete_checkpoint, leftovers, move_checkpoint

RECORDS = (SAVED, "metrics.jsonl", "config.yaml", "run.json")


def move_aside(run: Path) -> None:
    places = (run / REPLACED / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    notice(f"moving the run that was in {run} to {place}. It is deleted once a run here has finished well.")
    (own_folder(place, "out_dir") / "checkpoints").mkdir()
    if (run / "code").exists():  # copied, since this very process may be running from it
        shutil.copytree(run / "code", place / "code")
    for folder in reversed(checkpoint_folders(run).values()):  # the newest last: until then the run can go on
        move_checkpoint(folder, place / "checkpoints" / folder.name)
    for name in RECORDS:
        with contextlib.suppress(FileNotFoundError):
            shutil.move(run / name, place)


def take_back(run: Path, identity: str) -> None:
    """If moving a run aside was cut short, and it goes on after all, its checkpoints belong together again."""
    for place in replaced_runs(run):
        for folder in checkpoint_folders(place).values():
            home = run / "checkpoints" / folder.name
            with contextlib.suppress(Damaged):
                if Checkpoint(folder).manifest["id"] == identity and not home.exists():
                    notice(f"moving {folder} back to {home}")
                    move_checkpoint(folder, home)


def replaced_runs(run: Path) -> list[Path]:
    return sorted(marker.parent for marker in (run / REPLACED).glob(f"*/{MARKER}"))


def is_replaced(folder: Path) -> bool:
    holder = folder.resolve().parent
    return holder.name == REPLACED and (holder.parent / MARKER).exists()


def delete_replaced(run: Path) -> None:
    for place in replaced_runs(run):
        notice(f"deleting {place}, which this run has replaced")
        for folder in checkpoint_folders(place).values():
            delete_checkpoint(folder)
        clear_leftovers(place)
        if checkpoint_folders(place) or leftovers(place):  # in use, so it waits for the next run here
            continue
        shutil.rmtree(place / "code", ignore_errors=True)
        for name in (*RECORDS, MARKER):
            (place / name).unlink(missing_ok=True)
        for folder in (place / "checkpoints", place, place.parent):
            with contextlib.suppress(OSError):  # it holds something of the user's
                folder.rmdir()
