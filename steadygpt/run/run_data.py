"""The data to score a run on. Its own data, wherever that lies now, is read and split as it was in training."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from steadygpt.data.dataset import DataSettings, open_dataset
from steadygpt.data.sources import anchored, file_name
from steadygpt.data.token_files import Dataset
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.settings import build

ALTERNATIVES = [{"text_key", "prompt_key", "response_key"}, {"val_fraction", "val_dataset"}]  # one set ousts the rest


class Scored(NamedTuple):
    data: Dataset
    settings: DataSettings
    is_the_runs: bool


def open_for_scoring(given: Mapping[str, Any], tokenizer: Tokenizer, run: Checkpoint | None, whole: bool) -> Scored:
    found = run and open_as_trained(given, tokenizer, run, whole)
    if not found:
        settings = build(DataSettings, given)
        found = Scored(open_dataset(settings, tokenizer, whole), settings, is_the_runs=False)
    if run and not whole:
        warn_if_seen(run, found.settings, found.data)
    return found


def open_as_trained(given: Mapping[str, Any], tokenizer: Tokenizer, run: Checkpoint, whole: bool) -> Scored | None:
    """Nothing, if this is other data."""
    trained = run.manifest["settings"]
    ousted = {key for keys in ALTERNATIVES if keys & given.keys() for key in keys}
    settings = build(DataSettings, {key: value for key, value in trained.items() if key not in ousted} | dict(given))
    settings.commits = run.commits
    if anchored(settings.dataset, settings.data_dir) == trained["dataset"]:
        return Scored(open_dataset(settings, tokenizer, whole, released=run.released_data), settings, is_the_runs=True)
    with contextlib.suppress(BadInput):  # other data needn't suit the run's settings
        moved = None if whole else open_dataset(settings, tokenizer, released=run.released_data)
        if moved and moved.fingerprint == run.manifest["data"]:
            return Scored(moved, settings, is_the_runs=True)
    return None


def warn_if_seen(run: Checkpoint, settings: DataSettings, data: Dataset) -> None:
    """Where the data looks like the run's own or a part of it, and isn't the very tokens in the very split."""
    own = run.manifest["settings"]["dataset"]
    alike = file_name(settings.dataset) == file_name(own) or Path(settings.dataset).is_relative_to(own)
    if alike and data.fingerprint != run.manifest["data"]:
        notice(
            f"warning: the data or its split has changed since training on {own}, "
            "so the model may have seen the validation text."
        )
