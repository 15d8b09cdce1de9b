"""A run's folder: whether a command starts it, continues it, branches into it, or must leave it alone."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from steadygpt.datasets.opening import DataSettings, open_dataset
from steadygpt.datasets.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.files import MARKER, own_folder, read_json, write_text
from steadygpt.runs import provenance, resuming
from steadygpt.runs.metrics import keep_rows_until
from steadygpt.settings import AUTO, Count, build
from steadygpt.text import sources
from steadygpt.weights import checkpoints, saving
from steadygpt.weights.checkpoints import MODEL, OPTIMIZER, TOKENIZER, Checkpoint, Damaged, Progress
from steadygpt.weights.loading import Source, load_source

HEADER = "# Every setting of this run, resolved. train.py accepts this file as a config.\n"


@dataclass
class RunSettings:
    """Run"""

    out_dir: str = AUTO  # the run's folder; out/ and the dataset's name
    init_from: str = "scratch"  # scratch, resume, gpt2, a hub name, a model's folder, another run or a ckpt.pt
    checkpoint: str = AUTO  # with init_from=RUN: best or last takes its weights, a step branches its whole state
    overwrite: bool = False  # replace the run that is in out_dir
    stop_at: Count = AUTO  # save and stop at this step; the schedule is unchanged
    eval_only: bool = False  # evaluate, print the result and write nothing
    dry_run: bool = False  # print the run's size, compute and memory, and write nothing
    profile: bool = False  # write a profiler trace of a few steps to out_dir/trace.json


class Run:
    """Reads out_dir without changing it, until start()."""

    def __init__(self, given: dict[str, Any], world: World, scripts: Path) -> None:
        self.given, self.world, self.scripts = given, world, scripts
        self.settings = settings = build(RunSettings, given)
        self.deliberate = settings.init_from == "resume"
        self.read_only = settings.dry_run or settings.eval_only
        if self.deliberate and (settings.overwrite or settings.checkpoint not in (AUTO, "last")):
            raise BadInput(
                "init_from=resume continues from the last checkpoint, so it takes no overwrite or checkpoint. "
                "To go back, branch: --init_from=RUN --checkpoint=STEP --out_dir=NEW."
            )
        self.folder = self.choose_folder()
        self.lock = FileLock(self.folder / ".lock")
        self.stack = contextlib.ExitStack()
        self.state: Checkpoint | None = None  # the whole state to go on from
        self.source: Source | None = None  # or just weights to start from
        self.branches = (settings.checkpoint or "").isdecimal() and settings.init_from != "scratch"

    def choose_folder(self) -> Path:
        if self.settings.out_dir:
            return Path(self.settings.out_dir).expanduser()
        if self.deliberate and "dataset" not in self.given:
            return checkpoints.latest_run()
        if (self.settings.checkpoint or "").isdecimal():
            raise BadInput("A branch needs a folder of its own. Add --out_dir=NEW.")
        return Path("out") / sources.short_name(self.given.get("dataset", ""))

    def __enter__(self) -> Self:
        if (self.folder / MARKER).exists():
            self.take_lock()
        elif not checkpoints.folders(self.folder):  # else a copy of a run that left the hidden files behind
            for name in ("config.yaml", "metrics.jsonl", "run.json"):
                if (self.folder / name).exists():
                    raise BadInput(f"{self.folder} holds a {name} that isn't steadygpt's. Choose another --out_dir.")
        try:
            self.look()
        except BaseException:
            self.lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.lock.release(force=True)
        self.stack.close()

    def take_lock(self) -> None:
        """The operating system holds it, so it ends with the process, however that ends."""
        if self.world.rank == 0 and not self.read_only and not self.lock.is_locked:
            try:
                self.lock.acquire(timeout=0)
            except Timeout:
                raise BadInput(
                    f"Another trainer is using {self.folder}. Stop it, or choose another --out_dir."
                ) from None

    def look(self) -> None:
        settings, everything = self.settings, (MODEL, OPTIMIZER, TOKENIZER)
        # A launcher repeats the command after a failure, and that must not wipe the run a second time.
        self.overwrites = settings.overwrite and not self.world.restarted
        self.existed = bool(checkpoints.folders(self.folder)) or (self.folder / saving.SAVED).exists()
        self.continues = self.deliberate or (self.existed and not self.overwrites)
        origin = Path(settings.init_from).expanduser()
        if origin.exists() and origin.resolve().is_relative_to((self.folder / "checkpoints").resolve()):
            origin = self.folder
        if origin.exists() and origin.resolve() == self.folder.resolve() and not self.read_only:
            raise BadInput("init_from names this run's own folder. Use --init_from=resume, or a new --out_dir.")
        if self.continues:
            self.state = checkpoints.find(self.folder, "last", everything)
        elif self.branches:
            self.state = checkpoints.find(origin, settings.checkpoint, everything)
        elif settings.init_from != "scratch":
            self.source = load_source(settings.init_from, settings.checkpoint or "best")
        manifest = self.state.manifest if self.state else {}
        self.pretrained = manifest.get("pretrained", self.source is not None)
        self.id = manifest["id"] if self.continues else uuid.uuid4().hex[:12]
        self.progress = dataclasses.replace(self.state.progress) if self.state else Progress()
        self.values, self.pinned = dict(self.given), set(self.given)
        if self.state:
            self.values, self.pinned = resuming.inherit(manifest, self.given, self.deliberate or self.branches)
        elif self.source:
            self.values = resuming.adopt(self.source.config, self.given, settings.init_from)
        self.values["out_dir"] = str(self.folder)

    def open_data(self, settings: DataSettings) -> Dataset:
        tokenizer = self.state.tokenizer() if self.state else self.source.tokenizer if self.source else None
        scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) if self.settings.dry_run else None
        data = open_dataset(settings, tokenizer if self.pretrained else None, scratch=scratch)
        if tokenizer and not data.tokenizer.same_vocabulary(tokenizer):  # new text, for weights that know the old ids
            with contextlib.suppress(*[] if self.deliberate or self.branches else [BadInput]):  # check() names it
                data = open_dataset(settings, tokenizer, scratch=scratch)
        return data

    def changed_by_user(self) -> dict[str, Any]:
        """The keys that were set. A run's own config.yaml sets them all, and so says nothing."""
        return {} if self.given.keys() >= resuming.FOLLOWING else self.given

    def check(self, values: dict[str, Any], model: dict[str, Any], data: Dataset) -> None:
        """Refuse to go on with what has changed unasked, and say what a deliberate change does."""
        self.vocabulary = hashlib.sha256(b"\0".join(data.tokenizer.pieces)).hexdigest()
        self.about = {
            "id": self.id,
            "settings": values | resuming.ONE_OFF,
            "given": sorted(self.pinned - resuming.ONE_OFF.keys()),
            "model": model,
            "pretrained": self.pretrained,
            "data": data.fingerprint,
            "code": provenance.describe_code(self.scripts),
        }
        if self.state:
            deliberate = self.deliberate or not self.continues or self.read_only
            if resuming.review(self.state, self.about, self.given, deliberate) or not self.continues:
                self.progress.best_step = self.progress.best_loss = None
                self.progress.eval_rows *= not resuming.VALIDATION & self.given.keys()
        elif (self.folder / "metrics.jsonl").exists() and not (self.overwrites or self.read_only):
            before = (
                yaml.safe_load((self.folder / "config.yaml").read_bytes())
                if (self.folder / "config.yaml").exists()
                else {}
            )
            if b'"loss"' in (self.folder / "metrics.jsonl").read_bytes():
                resuming.refuse(self.folder, resuming.changed_settings(before or {}, values, self.given))
            notice(f"{self.folder} stopped before its first checkpoint, so it starts again from step 0.")

    def start(self, device_name: str) -> None:
        """Make the folder agree with the step that training starts from. All ranks have read it by now."""
        step = self.progress.step
        latest, earliest = self.world.max(step, -step)
        if latest != -earliest:
            raise BadInput(f"The processes found different checkpoints in {self.folder}. Put it on a shared disk.")
        if self.world.rank:
            return
        own_folder(self.folder, "out_dir")
        self.take_lock()
        if checkpoints.folders(self.folder) and not self.existed:
            raise BadInput(f"Another trainer has just written to {self.folder}. Choose another --out_dir.")
        for leftover in (self.folder / "checkpoints").glob(".step_*.tmp"):
            notice(f"removing {leftover}, which an interrupted save left")
            shutil.rmtree(leftover)
        for saved_step, folder in checkpoints.folders(self.folder).items():
            if not self.continues or saved_step > step:
                try:
                    saving.remove(Checkpoint(folder, () if self.overwrites else checkpoints.FILES[1:]).folder)
                except Damaged:
                    saving.set_aside(folder)
        metrics = self.folder / "metrics.jsonl"
        if not self.continues:
            (self.folder / saving.SAVED).unlink(missing_ok=True)
            metrics.unlink(missing_ok=True)
            if self.state and (history := self.state.folder.parent.parent / metrics.name).exists():
                shutil.copyfile(history, metrics)
        keep_rows_until(metrics, step)
        self.write_records(device_name)

    def write_records(self, device_name: str) -> None:
        code: Mapping[str, Any] = self.about["code"]
        provenance.copy_scripts(self.scripts, self.folder / "code" / code["copy"])
        record = {"id": self.id, "code": code, "data": self.about["data"], "given": self.about["given"]}
        path = self.folder / "run.json"
        started = read_json(path)["started"] if self.continues and path.exists() else datetime.now(UTC).isoformat()
        record |= {"vocabulary": self.vocabulary, "steps": self.about["settings"]["max_iters"], "started": started}
        record |= provenance.describe_machine(device_name, self.world.size)
        write_text(path, json.dumps(record, indent=1))
        config = self.about["settings"] | ({"max_iters": None} if self.about["settings"].get("epochs") else {})
        write_text(self.folder / "config.yaml", HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True))

    def summary(self, max_iters: int, already: bool = False) -> str:
        p = self.progress
        state = "finished" if p.step >= max_iters else "stopped"
        text = f"{self.folder} {'has already ' * already}{state} at step {p.step}, after {p.tokens:,} tokens."
        text += "" if p.best_step is None else f" Its best checkpoint is step {p.best_step}."
        if state == "stopped":
            return f"{text} To go on: --init_from=resume --out_dir={self.folder}"
        return text + " To train further, add --init_from=resume and a larger --max_iters." * already
