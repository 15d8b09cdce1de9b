"""Which settings a run takes from the checkpoint or model that it starts from, and which may differ."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadygpt.datasets.opening import DataSettings
from steadygpt.errors import BadInput, notice
from steadygpt.runs.metrics import ReportSettings
from steadygpt.settings import RIVALS, build, fields_of
from steadygpt.training.schedule import Schedule
from steadygpt.weights.checkpoints import Checkpoint
from steadygpt.weights.saving import SaveSettings

# Orders for one command, and their values when not given. A run doesn't remember them.
ONE_OFF = {"overwrite": False, "stop_at": None, "eval_only": False, "dry_run": False, "profile": False}
# Worked out again at each start, unless the user has set them.
FOLLOWING = {"warmup_iters", "lr_decay_iters", "min_lr", "eval_interval", "checkpoint_interval", "batching"}
FOLLOWING |= {"device", "dtype", "compile", "backend"}
# These don't shape what is learnt. The batch counts by its rows, and the data by its tokens.
FREE = {*ONE_OFF, *fields_of([SaveSettings, ReportSettings]), "out_dir", "data_dir", "epochs"} - {"eval_iters"}
FREE |= {"device", "compile", "backend", "parallel", "index_dtype", "activation_checkpointing"}
FREE |= {"batch_size", "gradient_accumulation_steps"}
VALIDATION = {"eval_iters", "block_size", "batching"}  # these move the windows on which the best is chosen
ADJUSTABLE = {"dropout", "block_size", "plain_path", "size"}  # model settings that trained weights allow to change


def inherit(manifest: Mapping[str, Any], given: Mapping[str, Any], remember: bool) -> tuple[dict[str, Any], set[str]]:
    """The settings to go on with, and which of them the user has set.

    `remember` keeps what earlier commands set. Without it, a key that this command no longer sets goes back to
    its default, and so shows as a change.
    """
    saved, pinned = manifest["settings"], set(manifest["given"]) - {RIVALS.get(key) for key in given}
    dropped = (FOLLOWING - pinned) | {RIVALS.get(key) for key in given}
    if not remember:
        dropped |= pinned - (manifest["model"].keys() - ADJUSTABLE if manifest["pretrained"] else set())
        pinned = set()
    now = {key: value for key, value in given.items() if (key, value) != ("init_from", "resume")}
    values = {key: value for key, value in saved.items() if key not in dropped} | now
    if manifest["pretrained"]:  # as at the start, the weights decide the shape
        values |= {key: value for key, value in manifest["model"].items() if key not in ADJUSTABLE}
        values.setdefault("block_size", manifest["model"]["block_size"])
    return values, pinned | set(now)


def adopt(config: Mapping[str, Any], given: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Settings for fine-tuning: the shape is the model's own."""
    shape = {key: value for key, value in config.items() if key not in ADJUSTABLE}
    for key in given.keys() & {*shape, "size", "tokenizer"}:
        if given[key] != shape.get(key):
            notice(f"warning: {key} has no effect: it comes from {origin}.")
    block_size = given.get("block_size", min(config["block_size"], 512))
    if config["arch"] == "gpt2" and block_size > config["block_size"]:
        raise BadInput(f"{origin} has only {config['block_size']} positions. Lower block_size={block_size} to that.")
    return {key: value for key, value in given.items() if key != "tokenizer"} | shape | {"block_size": block_size}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """(old, new) for each setting that shapes the run. An unset dtype may follow the device."""
    keys = [key for key in new if key not in FREE and (key in given or (key in old and key != "dtype"))]
    changes = {key: (old.get(key), new[key]) for key in keys if old.get(key) != new[key]}
    rows = [values.get("batch_size", 0) * values.get("gradient_accumulation_steps", 0) for values in (old, new)]
    return changes | ({"batch_size × gradient_accumulation_steps": tuple(rows)} if rows[0] != rows[1] else {})


def listed(changes: Mapping[str, Any]) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())


def refuse(run: Path, changes: Mapping[str, Any]) -> None:
    if changes:
        raise BadInput(
            f"{run} holds a run that differs from this command (its value -> yours):{listed(changes)}\n"
            "Choose a new --out_dir, replace it with --overwrite=true, or continue it with these changes "
            "by --init_from=resume."
        )


def review(saved: Checkpoint, now: Mapping[str, Any], given: Mapping[str, Any], deliberate: bool) -> bool:
    """Compare a checkpoint's run with the one about to start. Returns whether validation has changed."""
    before, run = saved.manifest, saved.folder.parent.parent
    old, new = before["settings"], now["settings"]
    changes = changed_settings(old, new, given)
    if before["data"] == now["data"]:  # the same tokens, wherever they lie now
        changes = {key: pair for key, pair in changes.items() if key not in fields_of([DataSettings])}
    else:
        changes["the data's fingerprint"] = before["data"][:12], now["data"][:12]
    for name, digest in now["code"]["hashes"].items():
        if digest != before["code"]["hashes"].get(name):
            changes[f"the code of {name}"] = before["code"]["hashes"].get(name), digest
    if not deliberate:
        refuse(run, changes)
    fixed = {*before["model"], "optimizer", "lora_rank", "tokenizer", "size"} - (ADJUSTABLE - {"size"})
    fixed |= {"block_size"} if before["model"].get("arch") == "gpt2" else set()
    if frozen := {key: pair for key, pair in changes.items() if key in fixed}:
        raise BadInput(
            f"These can't change inside a run:{listed(frozen)}\n"
            f"Start a new run in a new --out_dir; --init_from={run} would give it these weights."
        )
    if changes:
        notice(f"going on with these changes:{listed(changes)}")
    if changes.keys() & {"learning_rate", *(field.name for field in dataclasses.fields(Schedule))}:
        rates = [build(Schedule, values).rate(values["learning_rate"], saved.progress.step) for values in (old, new)]
        notice(f"the learning rate at step {saved.progress.step} goes from {rates[0]:.3g} to {rates[1]:.3g}")
    if moved := bool(changes.keys() & {*VALIDATION, "the data's fingerprint"}):
        notice("the validation windows have changed, so the best checkpoint is chosen anew")
    return moved
