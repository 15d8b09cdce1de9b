"""The data that eval.py scores, split as it was in training if it is the run's own.

A checkpoint may be someone else's. So text is read, downloaded or prepared only if the command itself names it.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadygpt import old_formats
from steadygpt.cli import as_flags, build, keys_of
from steadygpt.data.dataset import NO_DATA, open_bin_files, open_dataset, use_model_tokenizer
from steadygpt.data.sources import absolute_source
from steadygpt.data.splits import find_splits
from steadygpt.data.token_files import Dataset, find_token_files, open_prepared
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.run.run_data import warn_if_trained_on
from steadygpt.urls import redact

# Never taken from a checkpoint, since these choose what is read or where to write.
NOT_FROM_THE_RUN = {"dataset", "val_dataset", "data_dir", "vocab_size"}
SPLIT_KEYS = {"val_fraction", "val_dataset"}
PREPARING_KEYS = keys_of(DataSettings).keys() - {"dataset", "data_dir", "tokenizer"}
ALTERNATIVES = [{"text_key", "prompt_key", "response_key"}, SPLIT_KEYS]  # setting one replaces its group


def open_eval_data(
    asked: Mapping[str, Any], tokenizer: Tokenizer, checkpoint: Checkpoint | None, whole: bool
) -> tuple[Dataset, bool]:
    """The data, and whether it is the run's own. `whole` puts all of it in the validation split."""
    own = open_as_trained(asked, tokenizer, checkpoint.manifest, whole) if checkpoint else None
    data = own or open_dataset(build(DataSettings, asked), tokenizer, whole)
    if checkpoint and not whole:
        warn_if_trained_on(checkpoint, data)
    return data, own is not None


def open_as_trained(
    asked: Mapping[str, Any], tokenizer: Tokenizer, manifest: Mapping[str, Any], whole: bool
) -> Dataset | None:
    """Open the run's own data, even if it has moved. Return None if the command names other data."""
    trained = manifest["settings"]
    left_out = NOT_FROM_THE_RUN.union(*(keys for keys in ALTERNATIVES if keys & asked.keys()))
    settings = build(DataSettings, {key: value for key, value in trained.items() if key not in left_out} | dict(asked))
    has_same_name = redact(absolute_source(settings.dataset, settings.data_dir)) == trained["dataset"]
    lacks_val_dataset = trained["val_dataset"] and not (whole or SPLIT_KEYS & asked.keys())
    if not settings.dataset or (has_same_name and lacks_val_dataset):
        needs_text = whole or not PREPARING_KEYS.isdisjoint(asked)
        if not needs_text and (data := find_own_tokens(manifest, settings, tokenizer)):
            return data
        sources = {key: trained[key] for key in ("dataset", "val_dataset") if trained[key]}
        advice = f"Pass the dataset yourself, since its text is needed. The run recorded: {as_flags(sources)}"
        raise BadInput(advice if sources else NO_DATA)
    if lacks_val_dataset:
        notice(
            f"warning: the run had its own val_dataset. If {settings.dataset} holds its training text, the model has "
            "seen all of it. In that case, add --val_dataset."
        )
    if has_same_name:
        return open_dataset(settings, tokenizer, whole, run=manifest)
    with contextlib.suppress(BadInput):  # other data may not open with the run's settings
        moved = None if whole else open_dataset(settings, tokenizer, run=manifest)
        if moved and moved.fingerprint == manifest["data"]:
            return moved
    return None


def find_own_tokens(manifest: Mapping[str, Any], settings: DataSettings, tokenizer: Tokenizer) -> Dataset | None:
    """Find tokens on this disk that have the run's fingerprint."""
    trained = manifest["settings"]
    for data in open_candidates(manifest, settings, tokenizer):
        if data.fingerprint == manifest["data"]:
            use_model_tokenizer(data, tokenizer)
            old_formats.keep_old_batches(manifest, data)
            data.settings = replace(settings, dataset=trained["dataset"], val_dataset=trained["val_dataset"])
            return data
    return None


def open_candidates(manifest: Mapping[str, Any], settings: DataSettings, tokenizer: Tokenizer) -> Iterator[Dataset]:
    """Prepared folders that state the run's fingerprint, and then the run's ready-made .bin files."""
    trained = manifest["settings"]
    caches = [Path(folder, "prepared") for folder in (settings.data_dir, trained["data_dir"])]
    metas = [meta for cache in caches for meta in sorted(cache.glob("[!.]*/meta.json"))]
    for meta in [*metas, Path(trained["dataset"], "meta.json")]:
        if meta.is_file() and json.dumps(manifest["data"]).encode() in meta.read_bytes():
            yield open_prepared(meta.parent)
    train, val = (token_files_at(trained[key]) for key in ("dataset", "val_dataset"))
    with contextlib.suppress(BadInput):  # they may not be the run's
        if train:
            yield open_bin_files(settings, find_splits(train, val), tokenizer, has_trained_on_it=True)


def token_files_at(name: str) -> list[Path]:
    path = Path(name)
    if not name or not path.exists():
        return []
    return find_token_files(sorted(path.iterdir()) if path.is_dir() else [path])
