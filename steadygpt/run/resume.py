"""Which settings a run takes from the checkpoint or model that it starts from, and which may differ."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from steadygpt.data.dataset import DataSettings
from steadygpt.data.token_files import Dataset, is_prepared
from steadygpt.errors import BadInput, notice
from steadygpt.optim.schedule import Schedule
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.settings import RIVALS, build, fields_of, marked

VALIDATION = {"eval_iters", "block_size", "batching"}  # these move the windows on which the best is chosen
DATA = "the data's fingerprint"
Changes = dict[str, tuple[Any, Any]]  # the old value and the new


class Rules(NamedTuple):
    """The keys, by the marks that their fields carry. settings.py and model.py say what each mark means."""

    free: set[str]
    following: set[str]
    one_off: dict[str, Any]  # with their defaults
    fixed: set[str]
    adjustable: set[str]
    remembered: set[str]

    @classmethod
    def of(cls, groups: Sequence[type]) -> "Rules":
        one_off = {name: key.default for name, key in fields_of(groups).items() if "one-off" in key.notes}
        adjustable = marked(groups, "adjustable")
        free, following, fixed = (marked(groups, mark) for mark in ("free", "follows", "fixed"))
        return cls(free, following, one_off, fixed, adjustable, marked(groups, "remembered"))

    def took_a_whole_config(self, given: Iterable[str]) -> bool:
        """Release 0.1 counted each line of a run's config.yaml as set by the user."""
        return self.following <= set(given)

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
    before = manifest["settings"]
    replaced = {RIVALS[key] for key in given if key in RIVALS}
    pinned = set(manifest["given"]) - replaced
    if rules.took_a_whole_config(pinned) and before["lr_decay_iters"] == before["max_iters"]:
        pinned.remove("lr_decay_iters")
    dropped = (rules.following - pinned - manifest.get("plan", {}).keys()) | replaced
    if not remember:
        dropped, pinned = dropped | (pinned - rules.remembered), pinned & rules.remembered
    now = dict(given)
    if now.get("init_from") == "resume":  # these two say where to go on from, and not where the run began
        now = {key: value for key, value in now.items() if key not in ("init_from", "checkpoint")}
    if manifest["pretrained"]:  # as at the start, the weights decide the shape
        now = without_shape(now, manifest["model"], before["init_from"], rules)
    values = {key: value for key, value in before.items() if key not in dropped} | now
    if manifest["pretrained"]:
        values |= rules.shape(manifest["model"])
        values.setdefault("block_size", before["block_size"])
    return values, pinned | set(now)


def adopt(
    config: Mapping[str, Any], given: Mapping[str, Any], origin: str, rules: Rules
) -> tuple[dict[str, Any], set[str]]:
    """The same for fine-tuning: the shape is the model's own."""
    block_size = given.get("block_size", min(config["block_size"], 512))
    if config["arch"] == "gpt2" and block_size > config["block_size"]:
        raise BadInput(f"{origin} has only {config['block_size']} positions. Lower block_size={block_size} to that.")
    own = without_shape(given, config, origin, rules)
    return own | rules.shape(config) | {"block_size": block_size}, set(own)


def without_shape(given: Mapping[str, Any], config: Mapping[str, Any], origin: str, rules: Rules) -> dict[str, Any]:
    shape = rules.shape(config)
    decided = {*shape, "size", "tokenizer"}
    for key in given:
        if key in decided and given[key] != shape.get(key):
            notice(f"warning: {key} has no effect: it comes from {origin}.")
    return {key: value for key, value in given.items() if key not in decided}


def changed_keys(manifest: Mapping[str, Any], values: Mapping[str, Any], rules: Rules) -> Changes:
    """What a command sets otherwise or no longer sets, before anything is worked out from it or from the data."""
    before, ignored = manifest["settings"], rules.free | fields_of([DataSettings]).keys()
    now = dict.fromkeys(manifest["given"], "not set") | dict(values)
    return {key: (old, now[key]) for key, old in before.items() if key not in ignored and now.get(key, old) != old}


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any], given: Mapping[str, Any], rules: Rules) -> Changes:
    """Among the settings that shape the run. An unset dtype may follow the device, and a batch counts by its rows."""
    keys = [key for key in new if key not in rules.free and (key in given or (key in old and key != "dtype"))]
    changes = {key: (old.get(key), new[key]) for key in keys if old.get(key) != new[key]}
    rows = [values.get("batch_size", 0) * values.get("gradient_accumulation_steps", 0) for values in (old, new)]
    if rows[0] != rows[1]:
        changes["batch_size × gradient_accumulation_steps"] = rows[0], rows[1]
    return changes


def differences(
    saved: Checkpoint, now: Mapping[str, Any], given: Mapping[str, Any], rules: Rules
) -> tuple[Changes, Changes]:
    """Between a checkpoint's run and the one about to start: in the settings, and in the data and the code."""
    before = saved.manifest
    settings = changed_settings(before["settings"], now["settings"], given, rules)
    settings.pop("tokenizer", None)  # Origin.open_data holds a run to its vocabulary, by whatever name
    others: Changes = {}
    if before["data"] == now["data"]:  # the same tokens, wherever they lie now
        settings = {key: pair for key, pair in settings.items() if key not in fields_of([DataSettings])}
    else:
        others[DATA] = before["data"][:12], now["data"][:12]
    for name, digest in now["code"]["hashes"].items():
        earlier = before["code"]["hashes"].get(name, digest)  # a new file runs only if an old one has changed too
        if earlier != digest:
            others[f"the code of {name}"] = earlier, digest
    return settings, others


def listed(changes: Changes) -> str:
    return "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())


def refuse(run: Path, changes: Changes, can_resume: bool = True) -> None:
    if changes:
        or_resume = ", or continue it with these changes by --init_from=resume" if can_resume else ""
        raise BadInput(
            f"{run} holds a run that differs from this command (its value -> yours):{listed(changes)}\n"
            f"Choose a new --out_dir, or replace it with --overwrite=true{or_resume}."
        )


def refuse_fixed(saved: Checkpoint, changes: Changes, rules: Rules) -> None:
    model = saved.manifest["model"]
    fixed = rules.fixed | (model.keys() - rules.adjustable)
    if model.get("arch") == "gpt2":  # it has learnt a table of positions
        fixed.add("block_size")
    if frozen := {key: pair for key, pair in changes.items() if key in fixed}:
        raise BadInput(
            f"These can't change inside a run:{listed(frozen)}\n"
            "Start a new run in a new --out_dir, or in place of this one with --overwrite=true."
        )


def announce(saved: Checkpoint, new: Mapping[str, Any], changes: Changes) -> None:
    old, step = saved.manifest["settings"], saved.progress.step
    if changes:
        notice(f"going on with these changes:{listed(changes)}")
    if changes.keys() & {"learning_rate", *(field.name for field in dataclasses.fields(Schedule))}:
        rates = [build(Schedule, values).rate(values["learning_rate"], step) for values in (old, new)]
        notice(f"the learning rate at step {step} goes from {rates[0]:.3g} to {rates[1]:.3g}")
    if DATA in changes:
        notice("warning: the data has changed, so validation may now hold text that the run has trained on.")


def refuse_if_tokens_are_gone(saved: Checkpoint, data: Dataset, data_dir: str, given: Mapping[str, Any]) -> None:
    """Release 0.1 read and split some data otherwise, and only it can make those tokens again. While they are there,
    other tokens mean that the text has changed, which a resume announces."""
    wanted = saved.released_data
    if wanted in ("", data.fingerprint) or given.keys() & fields_of([DataSettings]) or not is_prepared(data.folder):
        return
    if not any(wanted.encode() in path.read_bytes() for path in Path(data_dir).glob("prepared/*/meta.json")):
        raise BadInput(
            f"The tokens that this run began on are gone from {data_dir}/prepared, and its text gives others now. "
            "Restore them, or prepare them with release 0.1. To go on with the new ones, name the --dataset."
        )
