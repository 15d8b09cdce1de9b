"""What a command means for its folder: a new run, a fine-tuning, a continuation, a resume or a branch."""

import contextlib
import copy
import enum
import functools
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from steadygpt.convert.load import SavedModel, load_saved
from steadygpt.data.dataset import DataSettings, dataset_folder, open_dataset
from steadygpt.data.token_files import Dataset
from steadygpt.errors import BadInput, notice
from steadygpt.run.checkpoint import FILES, Checkpoint, find_checkpoint, latest_run
from steadygpt.run.naming import default_folder, recorded_settings
from steadygpt.run.progress import Progress
from steadygpt.run.resume import (
    DATA,
    VALIDATION,
    Changes,
    Rules,
    adopt,
    announce,
    changed_keys,
    differences,
    inherit,
    listed,
    refuse,
    refuse_fixed,
    refuse_if_tokens_are_gone,
)
from steadygpt.run.run_data import warn_if_seen
from steadygpt.settings import AUTO, Count, Fixed, Free, OneOff, build


@dataclass
class RunSettings:
    """Run"""

    out_dir: Free[str] = AUTO  # the run's folder; out/ and the dataset's name
    init_from: str = "scratch"  # scratch, resume, gpt2, a hub name, a model's folder, another run or a ckpt.pt
    checkpoint: str = AUTO  # with init_from=RUN: best or last takes its weights, a step branches its whole state
    minutes: Fixed[Annotated[float, "> 0", "<= 1000000"]] = AUTO  # time for the whole process; plans the unset keys
    overwrite: OneOff[bool] = False  # replace the run in out_dir, which is kept until this one has finished well
    stop_at: OneOff[Count] = AUTO  # save and stop at this step; the schedule is unchanged
    eval_only: OneOff[bool] = False  # evaluate, print the result and write nothing
    dry_run: OneOff[bool] = False  # print the run's size, compute, memory and seconds, and write nothing
    profile: OneOff[bool] = False  # write a profiler trace of a few steps to out_dir/trace.json

    @property
    def read_only(self) -> bool:
        return self.dry_run or self.eval_only

    @property
    def names_a_step(self) -> bool:
        return (self.checkpoint or "").isdecimal()


class Mode(enum.Enum):
    NEW = "from random weights"
    FINE_TUNE = "from another model's weights, at step 0"
    BRANCH = "from another run's whole state"
    CONTINUE = "the same command again, so nothing may differ"
    RESUME = "on purpose, with whatever changes"

    @property
    def goes_on(self) -> bool:
        """With the run that is in the folder."""
        return self in (Mode.CONTINUE, Mode.RESUME)


def choose_folder(given: dict[str, Any]) -> Path:
    asked = build(RunSettings, given)
    if asked.init_from == "resume" and (asked.overwrite or asked.checkpoint not in (AUTO, "last")):
        raise BadInput(
            "init_from=resume continues from the last checkpoint, so it takes no overwrite or checkpoint. "
            "To go back, branch: --init_from=RUN --checkpoint=STEP --out_dir=NEW."
        )
    if asked.out_dir:
        return Path(asked.out_dir).expanduser()
    if asked.init_from == "resume" and "dataset" not in given:
        return latest_run()
    if asked.names_a_step:
        raise BadInput("A branch needs a folder of its own. Add --out_dir=NEW.")
    dataset, data_dir = given.get("dataset", ""), given.get("data_dir", DataSettings.data_dir)
    return default_folder(dataset, data_dir, asked.init_from == "resume", asked.overwrite and not asked.read_only)


def choose_mode(asked: RunSettings, holds_a_run: bool) -> Mode:
    if asked.init_from == "resume":
        return Mode.RESUME
    if holds_a_run and not asked.overwrite:
        return Mode.CONTINUE
    if asked.init_from == "scratch":
        return Mode.NEW
    return Mode.BRANCH if asked.names_a_step else Mode.FINE_TUNE


def choose_what_to_score(asked: RunSettings, folder: Path, holds_a_run: bool) -> Mode:
    """Under eval_only: the folder's run, unless init_from names a model that the run didn't come from."""
    began = recorded_settings(folder)
    is_its_origin = (asked.init_from, asked.checkpoint) == (began.get("init_from"), began.get("checkpoint"))
    mode = choose_mode(asked, holds_a_run and (asked.init_from == "scratch" or is_its_origin))
    if mode is Mode.NEW:
        raise BadInput(f"{folder} holds no run to evaluate. Check --out_dir, or name a model with --init_from.")
    return mode


def refuse_own_folder(asked: RunSettings, folder: Path) -> None:
    start, own = Path(asked.init_from).expanduser().resolve(), folder.resolve()
    if start.exists() and (start == own or start.is_relative_to((own / "checkpoints").resolve())):
        raise BadInput("init_from names this run's own folder. Use --init_from=resume, or a new --out_dir.")


class Origin:
    """Where a run starts from, and the settings that it takes from there. Reads, and writes nothing."""

    def __init__(
        self, given: dict[str, Any], groups: Sequence[type], folder: Path, holds_a_run: bool, restarted: bool
    ) -> None:
        self.given, self.rules = given, Rules.of(groups)
        self.asked = asked = build(RunSettings, given)
        if restarted:  # a launcher repeats the command after a failure, which must not wipe the run a second time
            asked.overwrite = False
        if asked.eval_only:  # which replaces nothing
            asked.overwrite = False
        if not asked.read_only:
            refuse_own_folder(asked, folder)
        if asked.eval_only:
            self.mode = choose_what_to_score(asked, folder, holds_a_run)
        else:
            self.mode = choose_mode(asked, holds_a_run)
        # These keep what earlier commands set; a branch does each time that its command is run.
        branches = asked.names_a_step and asked.init_from != "scratch"
        self.remembers = self.mode is Mode.RESUME or asked.eval_only or branches

        self.checkpoint: Checkpoint | None = None  # the whole state to go on from
        self.weights: SavedModel | None = None  # or just weights to start from
        if self.mode.goes_on:
            self.checkpoint = find_checkpoint(folder, "last", FILES)
        elif self.mode is Mode.BRANCH:
            self.checkpoint = find_checkpoint(Path(asked.init_from).expanduser(), asked.checkpoint, FILES)
        elif self.mode is Mode.FINE_TUNE:
            self.weights = load_saved(asked.init_from, asked.checkpoint or "best", dataset_folder(given))
        if asked.eval_only:
            notice(f"evaluating {self.checkpoint.folder if self.checkpoint else asked.init_from}")

        manifest = self.checkpoint.manifest if self.checkpoint else {}
        self.pretrained: bool = manifest.get("pretrained", self.mode is Mode.FINE_TUNE)
        # The positions that the weights came with, which shorter rows don't take away.
        shape = self.weights.config if self.weights else manifest.get("model", {})
        self.context: int = shape["block_size"] if self.pretrained else 0
        self.id: str = manifest["id"] if self.mode.goes_on else uuid.uuid4().hex[:12]
        self.step = self.checkpoint.progress.step if self.checkpoint else 0
        self.plan: dict[str, Any] = manifest.get("plan", {})  # what `minutes` chose when the run began
        values, self.pinned = given, set(given)  # the settings so far, and those of them that a user set
        if self.checkpoint:
            values, self.pinned = inherit(manifest, given, self.remembers, self.rules)
        elif self.weights:
            values, self.pinned = adopt(self.weights.config, given, asked.init_from, self.rules)
        self.values = values | {"out_dir": str(folder)}

    @contextlib.contextmanager
    def blaming_changes(self) -> Iterator[None]:
        """A run's settings fill in what a command leaves out. If the two clash, the cause is what was changed."""
        try:
            yield
        except BadInput:
            if saved := self.checkpoint:
                self.refuse_changes(saved, changed_keys(saved.manifest, self.values, self.rules))
            raise

    def refuse_changes(self, saved: Checkpoint, changes: Changes) -> None:
        if self.mode is Mode.CONTINUE and not self.asked.read_only:
            refuse(saved.folder.parent.parent, changes)
        refuse_fixed(saved, changes, self.rules)

    def open_data(self, settings: DataSettings, scratch: Path | None) -> Dataset:
        """In the ids that the weights know, if there are any."""
        if self.weights:
            data = open_dataset(settings, self.weights.tokenizer, scratch=scratch)
            if self.weights.checkpoint:
                warn_if_seen(self.weights.checkpoint, settings, data)
            return data
        if not self.checkpoint:
            return open_dataset(settings, scratch=scratch)
        tokenizer, trained_with = self.checkpoint.tokenizer(), self.checkpoint.manifest["settings"]["tokenizer"]
        if trained_with and settings.tokenizer not in (AUTO, trained_with):  # before the long work of tokenizing
            refuse_fixed(self.checkpoint, {"tokenizer": (trained_with, settings.tokenizer)}, self.rules)
        settings.commits = self.checkpoint.commits
        reopen = functools.partial(open_dataset, settings, scratch=scratch, released=self.checkpoint.released_data)
        data = reopen(tokenizer if self.pretrained else None)
        if data.is_guess:  # which can only go by the name
            is_the_same = settings.dataset == self.checkpoint.manifest["settings"]["dataset"]
            fingerprint = self.checkpoint.manifest["data"] if is_the_same else "unknown"
            return replace(data, tokenizer=tokenizer, fingerprint=fingerprint)
        refuse_if_tokens_are_gone(self.checkpoint, data, settings.data_dir, self.given)
        if data.tokenizer.same_vocabulary(tokenizer):
            return data
        if settings.tokenizer != trained_with and (trained_with or "tokenizer" in self.given):
            refuse_fixed(self.checkpoint, {"tokenizer": (trained_with, settings.tokenizer)}, self.rules)
        # The same kind of tokenizer learns another vocabulary from other text. The run keeps its own.
        settings.tokenizer = trained_with
        if self.remembers:
            return reopen(tokenizer)
        with contextlib.suppress(BadInput):  # progress() refuses this command anyway, and names what changed
            data = reopen(tokenizer)
        return data

    def progress(self, record: dict[str, Any]) -> Progress:
        """Where the run stands. Refuses what has changed unasked, and says what a deliberate change does."""
        saved = self.checkpoint
        if not saved:
            return Progress()
        settings, others = differences(saved, record, self.given, self.rules)
        changes = settings | others
        self.refuse_changes(saved, changes)
        if settings and not self.asked.read_only:
            self.refuse_if_no_step_is_left(saved, record["settings"]["max_iters"], settings)
        announce(saved, record["settings"], changes)

        progress = copy.deepcopy(saved.progress)
        history = progress.history
        for key, (old, new) in changes.items():
            if key not in ("init_from", "checkpoint"):
                history.changes.append({"step": progress.step, "key": key, "old": old, "new": new})
        if DATA in changes:
            history.first_loss = None
        if changes.keys() & VALIDATION & self.given.keys():
            progress.eval_rows = 0  # to be sized anew
        if self.mode is Mode.BRANCH:  # its folder has none of the earlier checkpoints
            history.former_bests, progress.best_step, progress.best_loss = [], None, None
        elif changes.keys() & {*VALIDATION, DATA}:
            progress.choose_best_anew()
        return progress

    def refuse_if_no_step_is_left(self, saved: Checkpoint, max_iters: int, changes: Changes) -> None:
        step = saved.progress.step
        if saved.finished and saved.progress.is_unvalidated and changes.keys() <= {"eval_iters", "val_dataset"}:
            return  # the last validation failed, and these may mend it
        if step >= min(max_iters, self.asked.stop_at or math.inf):
            key = "max_iters" if step >= max_iters else "stop_at"
            raise BadInput(
                f"{saved.folder} is at step {step} already, so no step is left to take with this:"
                f"{listed(changes)}\nSet --{key} above {step}."
            )
