"""Upgrading what earlier releases wrote, as it is loaded. Nearly all the code for earlier formats is here.

Checkpoint 1 and prepared data 1 are release 0.1's. Checkpoint 2 and prepared data 2 are release 0.2's. Prepared data 3
has the same files as 2, made by other rules for reading and splitting. Nothing on the disk is rewritten.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from steadygpt.atomic import fingerprint, sha256
from steadygpt.cli import build, keys_marked, keys_of
from steadygpt.errors import BadInput, notice
from steadygpt.keys import CommandSettings, DataSettings, Settings
from steadygpt.urls import redact

if TYPE_CHECKING:
    from steadygpt.data.dataset import Text
    from steadygpt.data.token_files import Dataset
    from steadygpt.data.tokenizer import Tokenizer

CHECKPOINT_VERSION, DATA_VERSION = 3, 3  # what is written today


def refuse_newer(folder: Path, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise BadInput(
            f"{folder} has {kind} format {version}, and this steadygpt reads up to {newest}. Upgrade steadygpt."
        )


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    if manifest["version"] == CHECKPOINT_VERSION:
        return manifest
    missing: dict[str, Any] = {"history": {}, "data_format": 1, "plan": {}, "commits": {}}
    in_epochs = {"max_iters"} if manifest["settings"].get("epochs") else set()
    missing["pinned"] = {key: value for key, value in manifest.get("plan", {}).items() if key not in in_epochs}
    manifest = missing | manifest | upgrade_settings_and_code(manifest, manifest["settings"])
    for part in ("progress", "history"):  # these formats always chose the best checkpoint by validation loss
        manifest[part] = {key.replace("_loss", "_value"): value for key, value in manifest[part].items()}
    return redact(manifest)


def upgrade_settings_and_code(record: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 list only the names of the keys that were set, and have a hash for each file of the package."""
    settings = {key: value for key, value in settings.items() if key not in keys_of(CommandSettings)}
    settings.setdefault("final_eval_from", "spread")  # as it was before there was a choice
    asked = {key: settings[key] for key in record["given"] if key in settings}
    repeated_a_config = asked.keys() >= {"device", "backend", "compile", "lr_decay_iters"}
    if repeated_a_config and settings["lr_decay_iters"] == settings["max_iters"]:
        del asked["lr_decay_iters"]  # 0.1's config.yaml set every key, but this one must still follow max_iters
    hashes = record["code"]["hashes"]
    own = {name: digest for name, digest in hashes.items() if not name.startswith("steadygpt/")}
    package = fingerprint([digest for name, digest in hashes.items() if name not in own])[:12]
    return {"settings": settings, "asked": asked, "code": record["code"] | {"hashes": own, "package": package}}


def upgrade_run_json(run: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Before format 3 the settings were in config.yaml. Release 0.1 recorded neither sizes nor changes."""
    if "version" in record:
        return record
    settings = yaml.safe_load((run / "config.yaml").read_bytes()) | {"max_iters": record["steps"]}
    record = (
        {"free": keys_marked("free", [Settings]), "leak": ""} | record | upgrade_settings_and_code(record, settings)
    )
    if "changes" not in record:
        record["changes"] = find_learning_rate_change(run, build(Settings, settings))
    if "parameters" not in record:
        record |= count_parameters_and_flops(run, settings)
    return redact(record)


def find_learning_rate_change(run: Path, cfg: Settings) -> list[dict[str, Any]]:
    """Find the last logged learning rate that doesn't match the run's final settings."""
    *lines, _torn = (run / "metrics.jsonl").read_text(encoding="utf-8").split("\n")
    for row in map(json.loads, reversed(lines)):
        if "lr" in row and not math.isclose(row["lr"], now := first_release_lr(row["step"] - 1, cfg)):
            return [{"step": row["step"], "key": "lr", "old": row["lr"], "new": now}]
    return []


def first_release_lr(step: int, cfg: Settings) -> float:
    """Release 0.1's schedule, whatever train.py's is now."""
    if not cfg.decay_lr or step < cfg.warmup_iters:
        return cfg.learning_rate * ((step + 1) / (cfg.warmup_iters + 1) if cfg.decay_lr else 1)
    decay_steps = max(1, cfg.lr_decay_iters - cfg.warmup_iters) * cfg.decay_fraction
    left = min(1.0, max(0, cfg.lr_decay_iters - step) / decay_steps)
    height = math.sin(left * math.pi / 2) ** 2 if cfg.schedule == "cosine" else left
    return cfg.min_lr + height * (cfg.learning_rate - cfg.min_lr)


def count_parameters_and_flops(run: Path, settings: Mapping[str, Any]) -> dict[str, int | None]:
    """Count them from the tensor shapes in a checkpoint. This reads no weights, and needs no model.py."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(max(run.glob("checkpoints/step_*[0-9]/model.safetensors")), "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (it isn't a dict)
    except (ValueError, OSError, SafetensorError):
        notice(f"warning: {run} didn't record its parameters and FLOPs, and has no checkpoint to work them out from.")
        return {"parameters": None, "flops_per_token": None}
    matrices = [shape for name, shape in shapes.items() if name.startswith("blocks.") and len(shape) >= 2]
    head = shapes.get("head.weight") or shapes["embed.weight"]  # a tied weight is stored once
    attention = 12 * settings["n_layer"] * settings["n_head"] * settings["head_dim"] * settings["block_size"]
    return {
        "parameters": sum(map(math.prod, shapes.values())),
        "flops_per_token": 6 * sum(map(math.prod, [*matrices, head])) + attention,
    }


def upgrade_data_meta(folder: Path, meta: dict[str, Any], max_hashed_bytes: int) -> dict[str, Any]:
    """Prepared data 1 may have no checksums. If so, a small folder is hashed in full and compared with its fingerprint.

    Raises ValueError if that fails. In the result, `checked` is false if the tokens can only be spot-checked.
    """
    meta = {"counts": {}, "checked": True, **meta}
    if "train.bin.crc" in meta["sizes"]:
        return meta
    if sum(meta["sizes"].values()) > max_hashed_bytes:
        notice(f"note: {folder} has no checksums, so only samples of it are checked. Prepare it again to get them.")
        return meta | {"checked": False}
    if meta["fingerprint"] != fingerprint([sha256(folder / name) for name in sorted(meta["sizes"])]):
        raise ValueError("the files don't match their fingerprint")
    return meta


def has_old_tokens(run: Mapping[str, Any]) -> bool:
    return bool(run) and run["data_format"] < DATA_VERSION


def find_old_tokens(
    run: Mapping[str, Any],
    text: Text,
    all_files: Callable[[], Text],
    settings: DataSettings,
    tokenizer: Tokenizer | str,
) -> Path | None:
    """Earlier releases read and split data in other ways, so their runs continue on the tokens prepared then."""
    if not has_old_tokens(run):
        return None
    version = run["data_format"]
    has_same_keys = all(
        run["settings"].get(key, value) == value for key, value in vars(settings).items() if key != "data_dir"
    )
    last_edit = max(path.stat().st_mtime for path in text.stamps)
    digests = {digest for files in (text, all_files()) for digest in old_digests(version, files, settings, tokenizer)}
    for meta in Path(settings.data_dir, "prepared").glob("[!.]*/meta.json"):
        # The folder's name is a hash of its text. That release may have read different files, so also accept the folder
        # if the keys are the same and the text hasn't been modified since.
        is_same_text = meta.parent.name[-12:] in digests or (has_same_keys and last_edit <= meta.stat().st_mtime)
        if is_same_text and json.dumps(run["data"]) in meta.read_text(encoding="utf-8"):
            notice(f"using the tokens that release 0.{version} prepared for this run, in {meta.parent}")
            return meta.parent
    return None


def old_digests(version: int, text: Text, settings: DataSettings, tokenizer: Tokenizer | str) -> list[str]:
    """The hashes with which that release may have named this text's prepared folder."""
    if version == 2:
        return [text.fingerprint(vocabulary, version) for vocabulary in (settings.tokenizer or "", tokenizer)]

    def identify(path: Path) -> tuple[str, Any]:
        size, time, digest = text.stamps[path]
        return Path(path.name.lower().removesuffix(".gz")).suffix, digest or (str(path), size, time)

    sources = [[identify(path) for path in group] for group in (text.files, text.val_files)]
    vocabularies = settings.tokenizer, getattr(tokenizer, "spec", None)
    return [fingerprint([1, sources, text.options, text.fraction, vocabulary])[:12] for vocabulary in vocabularies]


def keep_old_batches(run: Mapping[str, Any], data: Dataset) -> None:
    """If a run's tokens had to be prepared again, batch them as release 0.1 did, which could split chats."""
    if run.get("data_format") == 1 and data.fingerprint == run["data"]:
        data.version, data.train.whole, data.val.whole = 1, None, None


def refuse_if_tokens_are_gone(run: Mapping[str, Any], data: Dataset, command: Mapping[str, Any]) -> None:
    """Only the run's own release can recreate its tokens. If they still exist, a mismatch means the text changed."""
    if not has_old_tokens(run) or data.fingerprint == run["data"] or command.keys() & keys_of(DataSettings):
        return
    cache = Path(data.settings.data_dir) / "prepared"
    was_prepared_here = data.folder.parent == cache
    if was_prepared_here and not any(json.dumps(run["data"]) in meta.read_text() for meta in cache.glob("*/meta.json")):
        raise BadInput(
            f"The tokens that this run began on are gone from {cache}, and its text now gives different ones. "
            f"Restore them, or prepare them with release 0.{run['data_format']}. To continue on the new ones, pass "
            "the --dataset."
        )


def warn_if_chats_are_split(data: Dataset, block_size: int) -> None:
    """Prepared data 1 doesn't mark the chats that must stay whole."""
    if data.version > 1 or data.train.ends is None or data.train.scored is None:
        return
    lengths = np.diff(data.train.ends.read(0, len(data.train.ends)), prepend=0)
    if longer := (lengths > block_size).sum():
        notice(
            f"warning: {longer:,} records are longer than block_size={block_size}. In tokens that release 0.1 "
            "prepared they are split, even between a prompt and its response. A new run on the text won't do that."
        )
