"""Which settings a run takes from the checkpoint or model that it starts from, and which may differ."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steadygpt.datasets.opening import DataSettings
from steadygpt.errors import BadInput, notice
from steadygpt.settings import RIVALS, build, fields_of, marked
from steadygpt.training.schedule import Schedule
from steadygpt.weights.checkpoints import Checkpoint

VALIDATION = {"eval_iters", "block_size", "batching"}  # these move the windows on which the best is chosen
FIRST_ADJUSTABLE = {"dropout", "block_size", "plain_path"}  # in the first release's model.py, which marks none


class Rules(NamedTuple):
    """The keys, by the marks that their fields carry. settings.py and model.py say what each mark means."""

    free: set[str]
    following: set[str]
    one_off: dict[str, Any]  # with their defaults
    fixed: set[str]
    adjustable: set[str]

    @classmethod
    def of(cls, groups: Sequence[type]) -> "Rules":
        one_off = {name: key.default for name, key in fields_of(groups).items() if "one-off" in key.notes}
        adjustable = marked(groups, "adjustable") or FIRST_ADJUSTABLE
        return cls(marked(groups, "free"), marked(groups, "follows"), one_off, marked(groups, "fixed"), adjustable)

    def shape(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The part of a model's config that trained weights decide. `size` only names defaults."""
        return {key: value for key, value in config.items() if key not in self.adjustable and key != "size"}


def inherit(
    manifest: Mapping[str, Any], given: Mapping[str, Any], remember: bool, rules: Rules
) -> tuple[dict[str, Any], set[str]]:
    """The settings to go on with, and which of them the user has set.

    `remember` keeps what earlier commands set. Without it, a key that this command no longer sets goes back to
    its default, and so shows as a change.
    """
    replaced = {RIVALS[key] for key in given if key in RIVALS}
    pinned = set(manifest["given"]) - replaced
    dropped = (rules.following - pinned) | replaced
    if not remember:
        dropped, pinned = dropped | pinned, set()
    now = {key: value for key, value in given.items() if (key, value) != ("init_from", "resume")}
    values = {key: value for key, value in manifest["settings"].items() if key not in dropped} | now
    if manifest["pretrained"]:  # as at the start, the weights decide the shape
        values |= rules.shape(manifest["model"])
        values.setdefault("block_size", manifest["model"]["block_size"])
    return values, pinned | set(now)


def adopt(config: Mapping[str, Any], given: Mapping[str, Any], origin: str, rules: Rules) -> dict[str, Any]:
    """Settings for fine-tuning: the shape is the model's own."""
    shape = rules.shape(config)
    for key in given.keys() & {*shape, "size", "tokenizer"}:
        if given[key] != shape.get(key):
            notice(f"warning: {key} has no effect: it comes from {origin}.")
    block_size = given.get("block_size", min(config["block_size"], 512))
    if config["arch"] == "gpt2" and block_size > config["block_size"]:
        raise BadInput(f"{origin} has only {config['block_size']} positions. Lower block_size={block_size} to that.")
    return {key: value for key, value in given.items() if key != "tokenizer"} | shape | {"block_size": block_size}


def changed_settings(
    old: Mapping[str, Any], new: Mapping[str, Any], given: Mapping[str, Any], rules: Rules
) -> dict[str, Any]:
    """(old, new) for each setting that shapes the run. An unset dtype may follow the device, and the batch counts
    by its rows."""
    keys = [key for key in new if key not in rules.free and (key in given or (key in old and key != "dtype"))]
    changes = {key: (old.get(key), new[key]) for key in keys if old.get(key) != new[key]}
    rows = [values.get("batch_size", 0) * values.get("gradient_accumulation_steps", 0) for values in (old, new)]
    if rows[0] != rows[1]:
        changes["batch_size × gradient_accumulation_steps"] = rows[0], rows[1]
    return changes


def listed(changes: Mapping[str, Any]) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())


def refuse(run: Path, changes: Mapping[str, Any]) -> None:
    if changes:
        raise BadInput(
            f"{run} holds a run that differs from this command (its value -> yours):{listed(changes)}\n"
            "Choose a new --out_dir, replace it with --overwrite=true, or continue it with these changes "
            "by --init_from=resume."
        )


def review(saved: Checkpoint, now: Mapping[str, Any], given: Mapping[str, Any], deliberate: bool, rules: Rules) -> bool:
    """Compare a checkpoint's run with the one about to start. Returns whether validation has changed."""
    before, run = saved.manifest, saved.folder.parent.parent
    old, new = before["settings"], now["settings"]
    changes = changed_settings(old, new, given, rules)
    if before["data"] == now["data"]:  # the same tokens, wherever they lie now
        changes = {key: pair for key, pair in changes.items() if key not in fields_of([DataSettings])}
    else:
        changes["the data's fingerprint"] = before["data"][:12], now["data"][:12]
    for name, digest in now["code"]["hashes"].items():
        earlier = before["code"]["hashes"].get(name, digest)  # a new file runs only if an old one has changed too
        if earlier != digest:
            changes[f"the code of {name}"] = earlier, digest
    if not deliberate:
        refuse(run, changes)
    fixed = rules.fixed | (before["model"].keys() - rules.adjustable)
    if before["model"].get("arch") == "gpt2":  # it has learnt a table of positions
        fixed.add("block_size")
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
