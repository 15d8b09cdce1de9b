"""Opening a dataset's tokens. They are prepared on first use, and cached under a hash of the text and the settings."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadygpt import old_formats
from steadygpt.atomic import atomic_path, claim_folder, clear_abandoned, fingerprint, sha256
from steadygpt.cli import build
from steadygpt.data import sources
from steadygpt.data.chat_template import MARKERS_READ
from steadygpt.data.opening import extension
from steadygpt.data.prepare import prepare
from steadygpt.data.readers import Reader
from steadygpt.data.record_files import RECORD_EXTENSIONS
from steadygpt.data.splits import Splits, find_splits
from steadygpt.data.token_files import (
    HASHED_BYTES,
    Dataset,
    find_token_files,
    is_prepared,
    open_in_place,
    open_prepared,
)
from steadygpt.data.tokenizer import IdTokenizer, Tokenizer, id_tokenizer
from steadygpt.data.vocabularies import check_name, is_built_in, is_learnt, meta_tokenizer, named_tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import AUTO, DataSettings

TEXT_KEYS = "encoding documents text_key prompt_key response_key special_tokens"
NO_DATA = "No dataset was given. Pass --dataset=my.txt, or a config: try `quickstart`."
MAX_COUNTS = 20  # the most lines to print about what was skipped


class Text:
    """A dataset's source files, and the options for reading and splitting them."""

    def __init__(self, settings: DataSettings, splits: Splits) -> None:
        self.name, self.fraction = sources.short_name(settings.dataset), settings.val_fraction
        self.files, self.val_files = splits
        keys = ("encoding", "text_key", "prompt_key", "response_key")
        self.options: dict[str, Any] = {key: getattr(settings, key) for key in keys}  # the Reader's arguments
        self.options["documents"] = settings.documents or ("" if is_one_text(splits) else "file")
        if settings.special_tokens:
            self.options["special_tokens"] = True
        self.stamps = self.take_stamps()

    def take_stamps(self) -> dict[Path, tuple[int, int, str]]:
        """Each file's size and modification time, and its hash if the files are small enough to hash quickly."""
        found = {path: path.stat() for path in self.files + self.val_files}
        small = sum(found[path].st_size for path in self.files + self.val_files) <= HASHED_BYTES
        return {path: (stat.st_size, stat.st_mtime_ns, sha256(path) if small else "") for path, stat in found.items()}

    def read(self, files: list[Path]) -> Iterator[str]:
        reader = Reader(**self.options)
        return (span.text for path in reader.readable(files) for span in reader.spans(path))

    def count_bytes(self, files: list[Path], limit: float) -> int:
        """The size of the text that is read from these files. Counting stops once it has passed the limit."""
        count = 0
        for text in self.read(files):
            count += len(text.encode())
            if count > limit:
                break
        return count

    def folder_name(self, tokenizer: Tokenizer | str) -> str:
        return f"{self.name}-{self.fingerprint(tokenizer)}"

    def fingerprint(self, tokenizer: Tokenizer | str = "", version: int = old_formats.DATA_VERSION) -> str:
        def identify(path: Path) -> tuple[str, Any]:
            size, time, digest = self.stamps[path]
            # In the hub's cache, an unchanged file has a different symlink for each commit, so follow the link.
            place = path.resolve() if path.is_symlink() else path
            return extension(path), digest or (str(place), size, time)

        sources = [[identify(path) for path in group] for group in (self.files, self.val_files)]
        vocabulary = tokenizer if isinstance(tokenizer, str) else tokenizer.spec
        shaping = [version, sources, self.options, self.fraction, vocabulary]
        if isinstance(tokenizer, Tokenizer) and isinstance(tokenizer.chat, str):
            shaping += [tokenizer.chat, tokenizer.named, tokenizer.other_ends]
        return fingerprint(shaping)[:12]

    def find_in(self, cache: Path, tokenizer: Tokenizer | str, name: str | None) -> Dataset | None:
        """Find cached tokens. They are keyed by the tokenizer's `name`, or for a pretrained model by its vocabulary."""
        if isinstance(tokenizer, Tokenizer) and name and (own := cache / self.folder_name(name)).exists():
            data = open_prepared(own)
            if data.tokenizer.spec == tokenizer.spec:
                return data
        folder = cache / self.folder_name(tokenizer)
        return open_prepared(folder) if folder.exists() else None

    def prepare_in(self, cache: Path, tokenizer: Tokenizer | str) -> Dataset:
        folder = claim_folder(cache, "data_dir") / self.folder_name(tokenizer)
        with atomic_path(folder) as temporary:
            if temporary:
                temporary.mkdir()
                try:
                    prepare(temporary, self.files, self.val_files, Reader(**self.options), self.fraction, tokenizer)
                finally:
                    self.refuse_if_changed()  # if preparing failed, a changed file is the real cause
        return open_prepared(folder)

    def refuse_if_changed(self) -> None:
        for path, stamp in self.take_stamps().items():
            if stamp != self.stamps[path]:
                raise BadInput(
                    f"{path} changed while it was being read, so nothing was kept. Try again once it is complete."
                ) from None


def complete_settings(settings: DataSettings, has_model: bool) -> DataSettings:
    """Make paths absolute, and fill in unset keys from a named dataset's dataset.yaml. With `has_model`, that file's
    tokenizer is ignored, since the model has its own."""
    if not settings.dataset:
        raise BadInput(NO_DATA)
    dataset = sources.absolute_source(settings.dataset, settings.data_dir)
    named = sources.read_dataset_yaml(dataset, settings.data_dir)
    if has_model:
        named.pop("tokenizer", None)
    values: dict[str, Any] = {"val_fraction": 0.1, "special_tokens": False} | named
    values |= {key: value for key, value in vars(settings).items() if value not in (AUTO, "")}
    values["dataset"] = dataset
    if settings.val_dataset:
        values["val_dataset"] = sources.absolute_source(settings.val_dataset, settings.data_dir)
    return build(DataSettings, values)


def open_dataset(
    settings: DataSettings,
    model_tokenizer: Tokenizer | None = None,
    whole: bool = False,
    scratch: Path | None = None,
    run: Mapping[str, Any] | None = None,
) -> Dataset:
    """`model_tokenizer` overrides the tokenizer setting. `whole` puts all of the data in the validation split.
    Tokens that aren't prepared yet go to `scratch`, if given, and not to data_dir.
    `run` is the manifest of a run that was trained on this data, which pins the dataset's commits on the hub.
    """
    settings, run = complete_settings(settings, has_model=bool(model_tokenizer)), run or {}
    commits = dict(run.get("commits", {}))
    if settings.tokenizer and not model_tokenizer:
        check_name(settings.tokenizer)  # before any download
    if is_prepared(Path(settings.dataset)) and not whole:
        unused = [(True, f"tokenizer vocab_size val_fraction val_dataset {TEXT_KEYS}", "on prepared tokens")]
        data = replace(open_prepared(Path(settings.dataset)), settings=replace(settings, tokenizer=AUTO), unused=unused)
    else:
        settings = replace(settings, val_fraction=1.0, val_dataset="") if whole else settings
        found, skipped = list_files(settings, commits)
        splits = choose_files(found, whole)
        if not old_formats.has_old_tokens(run):
            splits.announce(found.train + found.val + skipped)
        if find_token_files(splits.train + splits.val):
            data = open_bin_files(settings, splits, model_tokenizer, has_trained_on_it=bool(run))
        else:
            data = open_tokenized(settings, splits, found, model_tokenizer, scratch, run)
        data.unused = [*data.unused, (splits.val, "val_fraction", "on data with a validation split")]
    data.commits = commits
    announce_counts(data)
    if model_tokenizer:
        use_model_tokenizer(data, model_tokenizer)
    return data


def list_files(settings: DataSettings, commits: dict[str, str]) -> tuple[Splits, list[Path]]:
    """All the files of dataset and of val_dataset, and the hidden ones."""
    skipped: list[Path] = []
    return Splits(*(sources.find_files(key, settings, skipped, commits) for key in ("dataset", "val_dataset"))), skipped


def choose_files(found: Splits, whole: bool = False) -> Splits:
    """Choose the .bin files of tokens if there are any, and otherwise the text files."""
    tokens, val_tokens = find_token_files(found.train), find_token_files(found.val)
    if found.val and bool(tokens) != bool(val_tokens):
        raise BadInput("dataset and val_dataset must both be text, or both be .bin files of tokens.")
    splits = find_splits(tokens or found.train, val_tokens or found.val)
    return Splits(splits.train + splits.val, []) if whole else splits


def announce_counts(data: Dataset) -> None:
    """A table may have hundreds of unused fields, so those come last."""
    counts = sorted(data.counts.items(), key=lambda item: item[0].endswith("is not used"))
    for what, count in counts[:MAX_COUNTS]:
        notice(f"{what}: {count:,}")
    if len(counts) > MAX_COUNTS:
        notice(f"{data.folder / 'meta.json'} has {len(counts) - MAX_COUNTS:,} more counts of what was not used.")


def use_model_tokenizer(data: Dataset, model_tokenizer: Tokenizer) -> None:
    if data.tokenizer.pieces != model_tokenizer.pieces:
        raise BadInput(
            f"The tokens in {data.folder} were made by another tokenizer ({data.tokenizer.vocab_size:,} ids) than "
            f"the model's ({model_tokenizer.vocab_size:,} ids). Pass the text itself as --dataset. If these are .bin "
            f"files of the model's own ids, add --vocab_size={model_tokenizer.vocab_size}."
        )
    if data.tokenizer.template and model_tokenizer.chat not in (None, data.tokenizer.template):
        notice(f"warning: the chats in {data.folder} aren't in the model's own format. Pass the text to use that.")
    data.tokenizer.inherit(model_tokenizer)


def find_text(settings: DataSettings, commits: dict[str, str]) -> Text | None:
    """The text that open_dataset() would tokenize. It is None if the dataset holds tokens already."""
    if is_prepared(Path(settings.dataset)):
        return None
    splits = choose_files(list_files(settings, commits)[0])
    return None if find_token_files(splits.train + splits.val) else Text(settings, splits)


def open_bin_files(
    settings: DataSettings, splits: Splits, model_tokenizer: Tokenizer | None, has_trained_on_it: bool
) -> Dataset:
    """Open .bin files of tokens. Their vocabulary is the first of these that applies: the strings in a meta.pkl, the
    model's tokenizer, --tokenizer, bare ids up to --vocab_size, and GPT-2's."""
    folder = splits.train[0].parent
    if is_prepared(folder):
        raise BadInput(f"{folder} is prepared and split already. Pass that folder as it is, or the text itself.")
    meta = meta_tokenizer(folder / "meta.pkl")
    size = settings.vocab_size or (meta and meta.vocab_size)
    has_strings = meta and not isinstance(meta, IdTokenizer)
    unused = [(True, TEXT_KEYS, "on .bin files"), (has_strings, "vocab_size", "with a meta.pkl")]
    if meta and has_strings:
        tokenizer = meta
        unused.append((settings.tokenizer != "char", "tokenizer", "with a meta.pkl"))
        settings = replace(settings, tokenizer="char" if settings.tokenizer == "char" else AUTO)
    elif model_tokenizer and (size == model_tokenizer.vocab_size or (has_trained_on_it and not settings.vocab_size)):
        tokenizer = model_tokenizer
    elif settings.tokenizer and is_learnt(settings.tokenizer):
        raise BadInput(
            f"tokenizer={settings.tokenizer} is learnt from text, and {folder} holds ids. Pass --vocab_size."
        )
    elif settings.tokenizer:
        tokenizer = named_tokenizer(settings.tokenizer)
        unused.append((True, "vocab_size", "with a tokenizer"))
    elif size:
        tokenizer = id_tokenizer(size)
    else:
        notice(
            f"note: the ids in {folder} are assumed to be GPT-2's. If they aren't, pass --vocab_size or --tokenizer."
        )
        settings, tokenizer = replace(settings, tokenizer="gpt2"), named_tokenizer("gpt2")
    return replace(open_in_place(*splits, settings.val_fraction, tokenizer), settings=settings, unused=unused)


def open_tokenized(
    settings: DataSettings,
    splits: Splits,
    found: Splits,
    model_tokenizer: Tokenizer | None,
    scratch: Path | None,
    run: Mapping[str, Any],
) -> Dataset:
    if not (settings.tokenizer or model_tokenizer):
        settings = replace(settings, tokenizer="char")
    tokenizer, cache = model_tokenizer or settings.tokenizer, Path(settings.data_dir) / "prepared"
    # Load it now, so that the cache is keyed by the tokenizer's content and not by its path.
    if isinstance(tokenizer, str) and not is_built_in(tokenizer):
        tokenizer = named_tokenizer(tokenizer)
    if not scratch:
        clear_abandoned(cache)
        clear_abandoned(cache / "downloads")
    text = Text(settings, splits)
    if old := old_formats.find_old_tokens(run, text, lambda: Text(settings, found), settings, tokenizer):
        data = open_prepared(old)
    else:
        data = text.find_in(cache, tokenizer, settings.tokenizer) or text.prepare_in(scratch or cache, tokenizer)
        old_formats.keep_old_batches(run, data)
    if isinstance(tokenizer, Tokenizer):
        data.tokenizer.inherit(tokenizer)
    are_records = [extension(path) in RECORD_EXTENSIONS for path in text.files + text.val_files]
    data.settings = settings
    data.unused = [
        (True, "vocab_size", "on text. For a vocabulary of that size, use --tokenizer=bpe:N"),
        (all(are_records), "documents", "on records, each of which is a document"),
        (not any(are_records), "text_key prompt_key response_key", "on plain text"),
        (MARKERS_READ not in data.counts, "special_tokens", "on this data, which has none outside chat messages"),
    ]
    return data


def is_one_text(splits: Splits) -> bool:
    has_records = any(extension(path) in RECORD_EXTENSIONS for path in splits.train + splits.val)
    return len(splits.train) == 1 and len(splits.val) <= 1 and not has_records
