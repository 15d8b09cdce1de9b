"""Opening a dataset's tokens. They are prepared on first use, and cached under a hash of the text and the settings."""

import functools
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from steadygpt import old_formats
from steadygpt.atomic import commit, fingerprint, own_folder, sha256
from steadygpt.cli import build
from steadygpt.data import readers, sources, token_files
from steadygpt.data.chat_template import MARKERS_READ
from steadygpt.data.prepare import prepare
from steadygpt.data.readers import Reader, ending
from steadygpt.data.splits import Splits, find_splits
from steadygpt.data.token_files import HASHED_BYTES, Dataset, open_prepared
from steadygpt.data.tokenizer import Tokenizer, check_name, named_tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.keys import AUTO, DataSettings

TEXT_KEYS = "encoding documents text_key prompt_key response_key special_tokens"
NO_DATA = "No data was named. Pass --dataset=my.txt, or a config: try `quickstart`."


@dataclass
class Text:
    """Source files as they are at this moment, and how they are to be read and split."""

    name: str
    files: list[Path]
    val_files: list[Path]
    options: dict[str, Any]  # the Reader's
    fraction: float

    def __post_init__(self) -> None:
        self.stamps = self.take_stamps()

    def take_stamps(self) -> dict[Path, tuple[int, int, str]]:
        """Each file's size, its time and, unless that would be slow, its hash."""
        found = {path: path.stat() for path in self.files + self.val_files}
        small = sum(found[path].st_size for path in self.files + self.val_files) <= HASHED_BYTES
        return {path: (stat.st_size, stat.st_mtime_ns, sha256(path) if small else "") for path, stat in found.items()}

    def count_bytes(self, files: list[Path], limit: float) -> int:
        """Of the text that is read from these files. Counting stops once it has passed the limit."""
        reader, count = Reader(**self.options), 0
        for path in reader.readable(files):
            for span in reader.spans(path):
                count += len(span.text.encode())
                if count > limit:
                    return count
        return count

    def folder_name(self, tokenizer: Tokenizer | str) -> str:
        return f"{self.name}-{self.fingerprint(tokenizer)}"

    def fingerprint(self, tokenizer: Tokenizer | str = "") -> str:
        def identify(path: Path) -> tuple[str, Any]:
            size, time, digest = self.stamps[path]
            # The hub's cache links to a file that hasn't changed from the folder of each commit.
            place = path.resolve() if path.is_symlink() else path
            return ending(path), digest or (str(place), size, time)

        sources = [[identify(path) for path in group] for group in (self.files, self.val_files)]
        vocabulary = tokenizer if isinstance(tokenizer, str) else tokenizer.spec
        shaping = [old_formats.DATA_VERSION, sources, self.options, self.fraction, vocabulary]
        if isinstance(tokenizer, Tokenizer) and isinstance(tokenizer.chat, str):
            shaping += [tokenizer.chat, tokenizer.named, tokenizer.other_ends]
        return fingerprint(shaping)[:12]

    def find_in(self, cache: Path, tokenizer: Tokenizer | str, name: str | None) -> Dataset | None:
        """A run's own tokens lie under its tokenizer's `name`, and those for a pretrained model under its content."""
        if isinstance(tokenizer, Tokenizer) and name and (own := cache / self.folder_name(name)).exists():
            data = open_prepared(own)
            if data.tokenizer.spec == tokenizer.spec:
                return data
        folder = cache / self.folder_name(tokenizer)
        return open_prepared(folder) if folder.exists() else None

    def prepare_in(self, cache: Path, tokenizer: Tokenizer | str, tally: Counter[str]) -> Path:
        from filelock import FileLock

        folder = own_folder(cache, "data_dir") / self.folder_name(tokenizer)
        temporary = cache / f".{folder.name}.tmp"
        with FileLock(cache / f".{folder.name}.lock"):  # one process prepares, the rest wait
            if folder.exists():
                return folder
            try:
                shutil.rmtree(temporary, ignore_errors=True)
                temporary.mkdir()
                reader = Reader(**self.options, tally=tally)
                prepare(temporary, self.files, self.val_files, reader, self.fraction, tokenizer)
            except Exception:
                self.refuse_if_changed()  # which would be the real cause
                raise
            else:
                self.refuse_if_changed()
                commit(temporary, folder)
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
        return folder

    def refuse_if_changed(self) -> None:
        for path, stamp in self.take_stamps().items():
            if stamp != self.stamps[path]:
                raise BadInput(
                    f"{path} changed while it was being read, so nothing was kept. Try again once it is complete."
                ) from None


def dataset_folder(asked: Mapping[str, Any]) -> Path | None:
    """Where the dataset that a command names lies, if it is on this disk."""
    if not asked.get("dataset") or "://" in asked["dataset"]:
        return None
    data_dir = asked.get("data_dir", DataSettings.data_dir)
    path = Path(data_dir, sources.anchored(asked["dataset"], data_dir))
    return path if path.is_dir() else path.parent


def complete_settings(settings: DataSettings, has_model: bool) -> DataSettings:
    """Paths become absolute, and a named dataset fills in the keys that are unset. A model has its own tokenizer."""
    if not settings.dataset:
        raise BadInput(NO_DATA)
    dataset = sources.anchored(settings.dataset, settings.data_dir)
    named = sources.description(dataset, settings.data_dir)
    if has_model:
        named.pop("tokenizer", None)
    values: dict[str, Any] = {"val_fraction": 0.1, "special_tokens": False} | named
    values |= {key: value for key, value in vars(settings).items() if value not in (AUTO, "")}
    values["dataset"] = dataset
    if settings.val_dataset:
        values["val_dataset"] = sources.anchored(settings.val_dataset, settings.data_dir)
    if "tokenizer" in values:
        check_name(values["tokenizer"])
    return build(DataSettings, values)


def open_dataset(
    settings: DataSettings,
    model_tokenizer: Tokenizer | None = None,
    whole: bool = False,
    scratch: Path | None = None,
    run: Mapping[str, Any] | None = None,
) -> Dataset:
    """With a model's tokenizer, the tokens are that one's. `whole` makes all of the data validation.
    Tokens that aren't prepared yet go to `scratch`, if given, and not to data_dir.
    `run` is the manifest of a run that was trained on this data, and holds it to that run's commits on the hub.
    """
    settings, run = complete_settings(settings, has_model=bool(model_tokenizer)), run or {}
    commits = dict(run.get("commits", {}))
    data = open_tokens(settings, model_tokenizer, whole, scratch, run, commits)
    data.commits = commits
    if model_tokenizer:
        adopt(data, model_tokenizer)
    return data


def open_tokens(
    settings: DataSettings,
    model_tokenizer: Tokenizer | None,
    whole: bool,
    scratch: Path | None,
    run: Mapping[str, Any],
    commits: dict[str, str],
) -> Dataset:
    if token_files.is_prepared(Path(settings.dataset)) and not whole:
        unused = [(True, f"tokenizer val_fraction val_dataset {TEXT_KEYS}", "on prepared tokens")]
        return replace(open_prepared(Path(settings.dataset)), settings=replace(settings, tokenizer=AUTO), unused=unused)
    tally: Counter[str] = Counter()
    files, val_files = files_of("dataset", settings, tally, commits), files_of("val_dataset", settings, tally, commits)
    fraction, val_files = (1.0, []) if whole else (settings.val_fraction, val_files)
    if ready := token_files.find_token_files(files):
        return open_ready(settings, ready, val_files, fraction, model_tokenizer)
    if not (settings.tokenizer or model_tokenizer):
        settings = replace(settings, tokenizer="char")
    tokenizer = model_tokenizer or settings.tokenizer
    describe_text = functools.partial(describe, settings, files, val_files, fraction)
    if folder := old_formats.find_old_tokens(run, describe_text, settings, tokenizer):
        return replace(open_prepared(folder), settings=settings)
    data = open_tokenized(settings, files, val_files, fraction, tokenizer, tally, scratch)
    old_formats.keep_old_batches(run, data)
    return replace(data, settings=settings)


def adopt(data: Dataset, model_tokenizer: Tokenizer) -> None:
    if not data.tokenizer.same_vocabulary(model_tokenizer):
        raise BadInput(
            f"The tokens in {data.folder} were made by another tokenizer ({data.tokenizer.vocab_size:,} ids) than "
            f"the model's ({model_tokenizer.vocab_size:,} ids). Pass the text itself as --dataset."
        )
    if data.tokenizer.template and model_tokenizer.chat not in (None, data.tokenizer.template):
        notice(f"warning: the chats in {data.folder} aren't in the model's own format. Pass the text to use that.")
    data.tokenizer.inherit(model_tokenizer)


def find_text(settings: DataSettings, commits: dict[str, str]) -> Text | None:
    """The text that open_dataset() would tokenize. It is None if the dataset holds tokens already."""
    if token_files.is_prepared(Path(settings.dataset)):
        return None
    files, val_files = (files_of(key, settings, Counter(), commits) for key in ("dataset", "val_dataset"))
    if token_files.find_token_files(files):
        return None
    splits = splits_of(settings, files, val_files)
    return describe(settings, splits.train, splits.val, settings.val_fraction)


def is_published(name: str, settings: DataSettings) -> bool:
    return source_of(name, settings.data_dir)[0].startswith("hf://")


def source_of(name: str, data_dir: str) -> tuple[str, str]:
    """A path, a glob or a URL, and the SHA-256 that a named dataset expects of it."""
    named = sources.description(name, data_dir)
    source = named.get("source", name)
    if named and "://" not in source and "{" not in source:  # a path counts from the dataset's own folder
        source = str(Path(data_dir) / name / source)
    return source, named.get("sha256", "")


def files_of(key: str, settings: DataSettings, tally: Counter[str], commits: dict[str, str]) -> list[Path]:
    if not getattr(settings, key):
        return []
    source, checksum = source_of(getattr(settings, key), settings.data_dir)
    return sources.find_files(source, Path(settings.data_dir) / "prepared", tally, checksum, key, commits)


def is_read_as_data(folder: Path, settings: DataSettings) -> bool:
    names = [sources.anchored(name, settings.data_dir) for name in (settings.dataset, settings.val_dataset) if name]
    found = [path for name in names for path in sources.matches(source_of(name, settings.data_dir)[0])]
    return any(folder.resolve().is_relative_to(path.resolve()) for path in found)


def open_ready(
    settings: DataSettings, files: list[Path], val_files: list[Path], fraction: float, model_tokenizer: Tokenizer | None
) -> Dataset:
    folder, val_tokens = files[0].parent, token_files.find_token_files(val_files)
    if token_files.is_prepared(folder):
        raise BadInput(f"{folder} is prepared and split already. Pass that folder as it is, or the text itself.")
    if val_files and not val_tokens:
        raise BadInput("dataset holds ready-made tokens, so val_dataset must too. Pass its .bin files.")
    if (folder / "meta.pkl").is_file():
        tokenizer = token_files.nanogpt_tokenizer(folder / "meta.pkl")
        if settings.tokenizer not in (AUTO, "char"):
            notice(f"warning: tokenizer has no effect beside {folder / 'meta.pkl'}.")
            settings = replace(settings, tokenizer=AUTO)
    elif token_files.shard_type(files[0]) == "<u4" and model_tokenizer and model_tokenizer.vocab_size > 1 << 16:
        tokenizer = model_tokenizer  # the shards don't say which large vocabulary made them
    elif (settings.tokenizer or "").startswith(("char", "bpe:")):
        raise BadInput(f"{folder} has no meta.pkl to say what its ids mean. Add it, or name a tiktoken --tokenizer.")
    else:
        settings = replace(settings, tokenizer=settings.tokenizer or "gpt2")
        tokenizer = named_tokenizer(settings.tokenizer)
    data = token_files.open_in_place(files, val_tokens, fraction, tokenizer)
    return replace(data, settings=settings, unused=[(True, TEXT_KEYS, "on ready-made tokens")])


def open_tokenized(
    settings: DataSettings,
    files: list[Path],
    val_files: list[Path],
    fraction: float,
    tokenizer: Tokenizer | str,
    tally: Counter[str],
    scratch: Path | None,
) -> Dataset:
    splits = splits_of(settings, files, val_files)
    if fraction == 1:
        splits = splits._replace(train=splits.train + splits.val, val=[])
    splits.announce()
    text, cache = describe(settings, splits.train, splits.val, fraction), Path(settings.data_dir) / "prepared"
    data = text.find_in(cache, tokenizer, settings.tokenizer)
    if not data:
        data = token_files.open_prepared(text.prepare_in(scratch or cache, tokenizer, tally))
    are_records = [ending(path) in readers.ENDINGS for path in splits.train + splits.val]
    data.unused = [
        (splits.val, "val_fraction", "beside val_dataset" if val_files else "on data with a validation split"),
        (all(are_records), "documents", "on records, each of which is a document"),
        (not any(are_records), "text_key prompt_key response_key", "on plain text"),
        (MARKERS_READ not in data.counts, "special_tokens", "on this data, which names none outside messages"),
    ]
    return data


def splits_of(settings: DataSettings, files: list[Path], val_files: list[Path]) -> Splits:
    splits = find_splits(files, is_published(settings.dataset, settings))
    if not val_files:
        return splits
    theirs = find_splits(val_files, is_published(settings.val_dataset, settings))
    val = theirs.val or theirs.test or theirs.train
    validating, held_out = set(val), {*splits.val, *splits.test}
    train = [path for path in splits.train if path not in validating] or splits.train
    unread = sorted({*files, *val_files} - {*train, *val})
    return Splits(train, val, [p for p in unread if p in held_out], [p for p in unread if p not in held_out])


def is_one_text(files: list[Path], val_files: list[Path]) -> bool:
    has_records = any(ending(path) in readers.ENDINGS for path in files + val_files)
    return len(files) == 1 and len(val_files) <= 1 and not has_records


def describe(settings: DataSettings, files: list[Path], val_files: list[Path], fraction: float) -> Text:
    options: dict[str, Any] = {
        key: value for key, value in asdict(settings).items() if key.endswith(("_key", "encoding"))
    }
    options["documents"] = settings.documents or ("" if is_one_text(files, val_files) else "file")
    if settings.special_tokens:
        options["special_tokens"] = True
    return Text(sources.short_name(settings.dataset), files, val_files, options, fraction)
