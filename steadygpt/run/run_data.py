"""Opening a run's training data, with the model's own tokenizer and the split that the run began with."""

from dataclasses import replace
from pathlib import Path

from steadygpt import old_formats
from steadygpt.cli import build
from steadygpt.data.dataset import NO_DATA, TEXT_KEYS, complete_settings, find_text, open_dataset
from steadygpt.data.sources import file_name
from steadygpt.data.token_files import Dataset, DiskArray, Split
from steadygpt.data.tokenizer import CharTokenizer, Tokenizer, id_tokenizer
from steadygpt.data.vocabularies import is_learnt, named_tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings
from steadygpt.run.checkpoint import Checkpoint
from steadygpt.run.resume import Mode, Origin, refuse_fixed


def data_settings(origin: Origin) -> DataSettings:
    """A run keeps its tokenizer, even where its text has changed and would give another vocabulary."""
    if not origin.checkpoint:
        return build(DataSettings, origin.asked | ({"tokenizer": None} if origin.base_model else {}))
    manifest = origin.checkpoint.manifest
    saved, name = manifest["settings"], manifest["settings"]["tokenizer"]
    was_asked = "tokenizer" in manifest["asked"].keys() - manifest["plan"].keys()
    wanted = origin.asked.get("tokenizer", "char" if was_asked else name)
    if name and wanted != name:
        refuse_fixed({"tokenizer": (name, wanted)})
    ever_asked = manifest["asked"].keys() | origin.command.keys()
    worked_out = {key: value for key, value in saved.items() if key not in ever_asked}
    return build(DataSettings, worked_out | origin.asked | {"tokenizer": name})


def open_training_data(origin: Origin, settings: DataSettings, scratch: Path | None = None) -> Dataset:
    if not settings.dataset:
        return empty_dataset(origin)
    if origin.checkpoint:
        return reopen_data(origin, origin.checkpoint, settings, scratch)
    if origin.weights and isinstance(origin.weights.tokenizer, CharTokenizer):
        origin.weights.tokenizer = grow_to_fit(origin.weights.tokenizer, settings)
    data = open_dataset(settings, origin.tokenizer(), scratch=scratch)
    if origin.weights and origin.weights.checkpoint:
        warn_if_trained_on(origin.weights.checkpoint, data)
    return data


def grow_to_fit(tokenizer: CharTokenizer, settings: DataSettings) -> Tokenizer:
    text = find_text(complete_settings(settings, has_model=True), {})
    if not text:
        return tokenizer
    alphabet: set[str] = set()
    for part in text.read(text.files + text.val_files):
        alphabet.update(part)
    grown = tokenizer.grown(alphabet, needs_eot=bool(text.options["documents"] or settings.special_tokens))
    if grown is not tokenizer:
        notice(f"the vocabulary grows from {tokenizer.vocab_size:,} to {grown.vocab_size:,} ids, to fit this text")
    return grown


def empty_dataset(origin: Origin) -> Dataset:
    """For a train.py that makes its own batches, and needs only a vocabulary. Reading its rows is refused."""
    settings = build(DataSettings, origin.asked)
    name, tokenizer = settings.tokenizer, origin.tokenizer()
    if not tokenizer and name and is_learnt(name):
        raise BadInput(f"{NO_DATA} tokenizer={name} is learnt from it.")
    if not (tokenizer or name) and settings.vocab_size:
        tokenizer = id_tokenizer(settings.vocab_size)
    tokenizer = tokenizer or named_tokenizer(name or "byte")
    nothing = Split(DiskArray([], "<u2"), 0, 0)
    unused = [(True, f"val_fraction val_dataset {TEXT_KEYS}", "without a dataset")]
    return Dataset(nothing, nothing, tokenizer, "none", Path(), settings=settings, unused=unused)


def reopen_data(origin: Origin, checkpoint: Checkpoint, settings: DataSettings, scratch: Path | None) -> Dataset:
    manifest, name = checkpoint.manifest, settings.tokenizer
    try:
        data = open_dataset(settings, checkpoint.tokenizer(), scratch=scratch, run=manifest)
    except BadInput as error:
        if origin.mode is Mode.SAME_COMMAND:
            error.add_note(f"This continues {checkpoint.folder}. For a new run, add --out_dir=NEW or --overwrite=true.")
        raise
    data.settings = replace(data.settings, tokenizer=name)
    data.unused = [*data.unused, (not name and not origin.base_model, "tokenizer", "here: the run keeps its own")]
    old_formats.refuse_if_tokens_are_gone(manifest, data, origin.command)
    return data


def warn_if_trained_on(checkpoint: Checkpoint, data: Dataset) -> None:
    """Warn that the model may have seen the validation text: the data has the same file name as the run's dataset, or
    is inside it, but its tokens or its split differ."""
    own, dataset = checkpoint.manifest["settings"]["dataset"], data.settings.dataset
    is_alike = file_name(dataset) == file_name(own) or Path(dataset).is_relative_to(own)
    if is_alike and data.fingerprint != checkpoint.manifest["data"]:
        notice(
            f"warning: the data or its split has changed since training on {own}, "
            "so the model may have seen the validation text."
        )
