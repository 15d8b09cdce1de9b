"""Where a run starts from (random weights, another model's or a checkpoint), and what a resume may change."""

import contextlib
import copy
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadygpt.cli import build, drop_auto, keys_marked, keys_of
from steadygpt.convert.load import SavedModel, load_saved
from steadygpt.data.dataset import complete_settings
from steadygpt.data.sources import absolute_source, dataset_folder
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import CommandSettings, DataSettings, RunSettings, ScheduleSettings, Settings
from steadygpt.plan.time_budget import plans_length
from steadygpt.run.checkpoint import FILES, Checkpoint, find_checkpoint
from steadygpt.run.code_snapshot import CodeSnapshot
from steadygpt.run.progress import Progress
from steadygpt.run.run_dir import RunDir, read_run_json
from steadygpt.settings import Facts, overlay, resolve
from steadygpt.urls import redact

MACHINE_KEYS = ("device", "dtype", "compile", "backend")  # chosen again at each start
EVAL_WINDOW_KEYS = {"eval_iters", "block_size", "batching"}  # these change which tokens an evaluation scores
DATA, PACKAGE = "the data's fingerprint", "the steadygpt package"  # what can change besides keys and files
Changes = dict[str, tuple[Any, Any]]  # the old value and the new
Schedule = Callable[[int, Any], float]  # train.py's get_lr


class Mode(enum.Enum):
    NEW = "from random weights"
    FINE_TUNE = "from another model's weights, at step 0"
    BRANCH = "from another run's weights, optimizer and step"
    SAME_COMMAND = "the same command again, so nothing may differ"
    RESUME = "with --init_from=resume, which allows changes"


@dataclass
class Origin:
    mode: Mode
    command: dict[str, Any]  # what this command sets
    asked: dict[str, Any]  # the same, with what the run remembers from earlier commands
    checkpoint: Checkpoint | None = None  # the full state to continue from
    weights: SavedModel | None = None  # or only weights to start from, once they are loaded
    base_model: dict[str, Any] = field(default_factory=dict)  # the config of the weights that are fine-tuned

    @property
    def is_same_run(self) -> bool:
        return self.mode in (Mode.SAME_COMMAND, Mode.RESUME)

    @property
    def needs_plan(self) -> bool:
        """--minutes plans a run once, at its start."""
        return "minutes" in self.asked and not (self.checkpoint or self.asked.get("eval_only"))

    @property
    def length_is_open(self) -> bool:
        """Whether --minutes has yet to fix max_iters."""
        was_open = self.checkpoint.progress.history.length_is_open if self.checkpoint else self.needs_plan
        return was_open and plans_length(self.asked)

    def load_weights(self, name: str) -> None:
        self.weights = load_saved(name, self.asked.get("checkpoint", "best"), dataset_folder(self.asked))
        self.base_model = self.weights.config

    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that comes with the weights, or None for a new model."""
        if self.checkpoint:
            return self.checkpoint.tokenizer()
        return self.weights.tokenizer if self.weights else None


def find_origin(command: dict[str, Any], run_dir: RunDir, groups: Sequence[type]) -> Origin:
    """Decide how the run starts. This writes nothing."""
    asked = with_absolute_paths(drop_auto(command, groups))
    start, flags = build(RunSettings, asked), build(CommandSettings, asked)
    mode = choose_mode(start, flags, run_dir)
    if mode in (Mode.NEW, Mode.FINE_TUNE):
        return Origin(mode, command, asked)
    if mode is Mode.BRANCH:
        checkpoint = find_checkpoint(Path(start.init_from).expanduser(), start.checkpoint, FILES)
    else:
        checkpoint = find_checkpoint(run_dir.path, "last", FILES)

    remembered = saved_asked(checkpoint, groups)
    if mode is Mode.RESUME:  # the run's own init_from and checkpoint still say where it began
        command = {key: value for key, value in command.items() if key not in ("init_from", "checkpoint")}
    elif not (flags.eval_only or is_branch(start)):
        # A repeated command inherits no keys, so leaving one out counts as a change. The exception is keep_checkpoints,
        # since falling back to its default could delete checkpoints.
        remembered = {key: value for key, value in remembered.items() if key == "keep_checkpoints"}
    asked = with_absolute_paths(drop_auto(overlay(remembered, command), groups))
    base_model = checkpoint.manifest["model"] if checkpoint.manifest["pretrained"] else {}
    return Origin(mode, command, asked, checkpoint, base_model=base_model)


def with_absolute_paths(asked: dict[str, Any]) -> dict[str, Any]:
    """So that the run can be resumed from another directory."""
    data_dir = asked.get("data_dir", DataSettings.data_dir)
    return asked | {key: absolute_source(asked[key], data_dir) for key in ("dataset", "val_dataset") if key in asked}


def choose_mode(start: RunSettings, flags: CommandSettings, run_dir: RunDir) -> Mode:
    if start.init_from == "resume":
        if flags.overwrite or start.checkpoint not in (None, "last"):
            raise BadInput(
                "init_from=resume continues from the last checkpoint, so it takes no overwrite or checkpoint. "
                "To go back, branch: --init_from=RUN --checkpoint=STEP --out_dir=NEW."
            )
        return Mode.RESUME
    if not flags.read_only and run_dir.contains(Path(start.init_from).expanduser()):
        raise BadInput("init_from names this run's own folder. Use --init_from=resume, or a new --out_dir.")
    continues = run_dir.had_checkpoints and not flags.overwrite
    if flags.eval_only and start.init_from != "scratch":  # score that model, unless the folder's run came from it
        began = build(RunSettings, read_run_json(run_dir.path).get("settings", {}))
        continues = continues and (start.init_from, start.checkpoint) == (began.init_from, began.checkpoint)
    if continues:
        return Mode.SAME_COMMAND
    if start.init_from != "scratch":
        return Mode.BRANCH if is_branch(start) else Mode.FINE_TUNE
    if flags.eval_only:
        raise BadInput(f"{run_dir.path} holds no run to evaluate. Check --out_dir, or name a model with --init_from.")
    return Mode.NEW


def is_branch(start: RunSettings) -> bool:
    return start.init_from != "scratch" and (start.checkpoint or "").isdecimal()


def saved_asked(checkpoint: Checkpoint, groups: Sequence[type]) -> dict[str, Any]:
    """The keys that were set for the checkpoint's run, without any that a fork has since removed."""
    known = keys_of(*groups)
    return drop_auto({key: value for key, value in checkpoint.manifest["asked"].items() if key in known}, groups)


def find_pinned_values(origin: Origin, facts: Facts) -> dict[str, Any]:
    """The saved values to use for keys that `asked` leaves unset, so that only this command changes any setting.

    It resolves the saved `asked` again, without the new keys, and pins each saved value that comes out differently.
    That happens when a default has changed. Usually nothing is pinned, so lr_decay_iters can follow a new max_iters.
    """
    assert origin.checkpoint
    manifest, settings = origin.checkpoint.manifest, origin.checkpoint.manifest["settings"]
    asked = saved_asked(origin.checkpoint, facts.groups)
    worked_out = keys_of(*facts.groups).keys() - asked.keys() - set(MACHINE_KEYS)
    pinned = {key: value for key, value in settings.items() if key in worked_out}
    saved = resolve(pinned | asked, facts)
    for key in list(pinned):
        others = {other: value for other, value in pinned.items() if other != key}
        with contextlib.suppress(BadInput):  # the other values may be invalid without this one
            if resolve(others | asked, facts) == saved:
                pinned = others
    pinned |= {key: settings[key] for key in manifest["plan"]}  # --minutes plans a run only once

    # A run keeps the keys that dataset.yaml gave it at the start. Pin any that the dataset no longer gives, as after a
    # move, so that config.yaml lists them.
    if facts.data.dataset:
        fresh = complete_settings(build(DataSettings, origin.asked), has_model=bool(facts.base_model))
        pinned |= {key: value for key, value in vars(facts.data).items() if value != getattr(fresh, key)}

    follow_the_data = {"batching", "max_iters"} if "epochs" in origin.asked else {"batching"}
    return {key: value for key, value in pinned.items() if key not in origin.command.keys() | follow_the_data}


def changed_settings(old: Mapping[str, Any], cfg: Settings, command: Mapping[str, Any], facts: Facts) -> Changes:
    """Changes to keys that aren't Free. An unset dtype may change with the device, and batch_size may be traded
    against gradient_accumulation_steps."""
    old, new = redact(dict(old)), redact(cfg.to_dict())  # as a manifest holds them
    free = keys_marked("free", facts.groups)
    compared = [key for key in new if key not in free and (key in command or (key in old and key != "dtype"))]
    changes = {key: (old.get(key), new[key]) for key in compared if old.get(key) != new[key]}
    old_rows = old["batch_size"] * old["gradient_accumulation_steps"]
    if old_rows != cfg.rows_per_step:
        changes["batch_size × gradient_accumulation_steps"] = old_rows, cfg.rows_per_step
    return changes


def check_changes(origin: Origin, cfg: Settings, facts: Facts, data: str, code: CodeSnapshot) -> Changes:
    """Return what differs from the checkpoint, or raise if it isn't allowed. `data` is the tokens' fingerprint."""
    if not origin.checkpoint:
        return {}
    manifest = origin.checkpoint.manifest
    changes = changed_settings(manifest["settings"], cfg, origin.command, facts)
    if manifest["data"] == data:  # the same tokens, even if they have moved
        changes = {key: pair for key, pair in changes.items() if key not in keys_of(DataSettings)}
    else:
        changes[DATA] = manifest["data"][:12], data[:12]
    edits = {}
    for name, digest in manifest["code"]["hashes"].items():
        if code.hashes.get(name, digest) != digest:
            edits[f"the code of {name}"] = digest, code.hashes[name]

    fixed = keys_marked("fixed", facts.groups) | manifest["model"].keys() - keys_marked("adjustable", facts.groups)
    if cfg.model.arch == "gpt2":  # its learned position embeddings depend on block_size
        fixed.add("block_size")
    if origin.mode is Mode.SAME_COMMAND and not cfg.read_only:
        can_resume = not changes.keys() & fixed and origin.checkpoint.progress.step < cfg.max_iters
        refuse_changes(Path(cfg.out_dir), changes | edits, can_resume)
    refuse_fixed({key: pair for key, pair in changes.items() if key in fixed})
    if changes and not cfg.read_only:
        refuse_if_no_step_is_left(origin.checkpoint, cfg, changes)
    if manifest["code"]["package"] != code.package:
        edits[PACKAGE] = manifest["code"]["package"], code.package
    return changes | edits


def list_changes(changes: Changes) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())


def refuse_changes(run: Path, changes: Changes, can_resume: bool) -> None:
    if changes:
        or_resume = ", or resume it with these changes by adding --init_from=resume" if can_resume else ""
        raise BadInput(
            f"{run} holds a run that differs from this command (saved -> requested):{list_changes(changes)}\n"
            f"Choose a new --out_dir, or replace it with --overwrite=true{or_resume}."
        )


def refuse_fixed(changes: Changes) -> None:
    if changes:
        raise BadInput(
            f"This command would continue a saved run, but these can't change during a run:{list_changes(changes)}\n"
            "Start a new run in a new --out_dir, or replace this one with --overwrite=true."
        )


def refuse_if_no_step_is_left(checkpoint: Checkpoint, cfg: Settings, changes: Changes) -> None:
    step = checkpoint.progress.step
    fixes_validation = changes.keys() <= {"eval_iters", "best_by", "val_dataset", DATA}
    if checkpoint.finished and checkpoint.progress.last_eval_was_interrupted and fixes_validation:
        return
    if step >= min(cfg.max_iters, cfg.stop_at or math.inf):
        key = "max_iters" if step >= cfg.max_iters else "stop_at"
        raise BadInput(
            f"{checkpoint.folder} is at step {step} already, so no step is left for these changes to affect:"
            f"{list_changes(changes)}\nSet --{key} above {step}."
        )


def check_unsaved_run(run_dir: RunDir, origin: Origin, cfg: Settings, facts: Facts) -> None:
    """A run that stopped before its first checkpoint starts again, but only if the same keys are asked for."""
    metrics, asked = run_dir.path / "metrics.jsonl", origin.asked
    if run_dir.had_checkpoints or cfg.read_only or not metrics.exists():
        return
    record = read_run_json(run_dir.path)
    if record and not (cfg.overwrite or origin.checkpoint) and b'"loss"' in metrics.read_bytes():
        old = {key: value for key, value in record["settings"].items() if key in asked or key in record["asked"]}
        refuse_changes(run_dir.path, changed_settings(cfg.to_dict() | old, cfg, asked, facts), can_resume=False)
    notice(f"{run_dir.path} stopped before its first checkpoint, so it starts again, with new metrics.")


def announce_changes(checkpoint: Checkpoint, cfg: Settings, changes: Changes, get_lr: Schedule) -> None:
    step = checkpoint.progress.step
    if changes:
        notice(f"resuming with these changes:{list_changes(changes)}")
    if changes.keys() & {"learning_rate", *keys_of(ScheduleSettings)}:
        old_cfg = build(type(cfg), vars(cfg) | checkpoint.manifest["settings"] | {"model": cfg.model})
        notice(
            f"this changes the learning rate at step {step} from {get_lr(step, old_cfg):.3g} to {get_lr(step, cfg):.3g}"
        )
    if DATA in changes:
        notice("warning: the data has changed, so validation may now hold text that the run has trained on.")


def carry_over_progress(checkpoint: Checkpoint, changes: Changes, mode: Mode) -> Progress:
    progress = copy.deepcopy(checkpoint.progress)
    for key, (old, new) in changes.items():
        if key not in ("init_from", "checkpoint"):
            progress.history.changes.append({"step": progress.step, "key": key, "old": old, "new": new})
    if changes.keys() & {DATA, "best_by"}:
        progress.history.first_value = None
    if changes.keys() & EVAL_WINDOW_KEYS:
        progress.eval_rows = 0  # open_run works it out again
    if mode is Mode.BRANCH:  # its folder has none of the earlier checkpoints
        progress.history.former_bests, progress.best_step, progress.best_value = [], None, None
    elif changes.keys() & {*EVAL_WINDOW_KEYS, DATA, "best_by"}:
        progress.reset_best()
    return progress
