"""Opening a dataset's tokens. They are prepared on first use, and cached under a hash of the text and the settings."""

import codecs
import contextlib
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from steadygpt.atomic import commit, fingerprint, own_folder, sha256
from steadygpt.data import dry_mode, readers, size_estimate, sources, token_files
from steadygpt.data.chat_template import MARKERS_READ
from steadygpt.data.prepare import prepare
from steadygpt.data.readers import Reader, ending
from steadygpt.data.splits import Splits, find_splits
from steadygpt.data.token_files import FORMAT_VERSION, HASHED_BYTES, Dataset, open_prepared
from steadygpt.data.tokenizer import SizedTokenizer, Tokenizer, check_name, named_tokenizer
from steadygpt.errors import BadInput, notice
from steadygpt.settings import AUTO, Fixed, Free, combine, fill

TEXT_KEYS = "encoding documents text_key prompt_key response_key special_tokens"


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

    def folder_name(self, tokenizer: Tokenizer | str, version: int = FORMAT_VERSION) -> str:
        def identity(path: Path) -> tuple[str, Any]:
            size, time, digest = self.stamps[path]
            kind = Path(path.name.lower().removesuffix(".gz")).suffix if version == 1 else ending(path)
            # The hub's cache links to a file that hasn't changed from the folder of each commit.
            place = path.resolve() if path.is_symlink() and version > 1 else path
            return kind, digest or (str(place), size, time)

        sources = [[identity(path) for path in group] for group in (self.files, self.val_files)]
        vocabulary = tokenizer if isinstance(tokenizer, str) else tokenizer.spec
        shaping = [version, sources, self.options, self.fraction, vocabulary]
        if isinstance(tokenizer, Tokenizer) and isinstance(tokenizer.chat, str):
            shaping += [tokenizer.chat, tokenizer.named, tokenizer.other_ends]
        return f"{self.name}-{fingerprint(shaping)[:12]}"

    def find_in(self, cache: Path, tokenizer: Tokenizer | str, name: str | None, version: int) -> Dataset | None:
        """A run's own tokens lie under its tokenizer's `name`, and those for a pretrained model under its content."""
        if isinstance(tokenizer, Tokenizer) and name and (own := cache / self.folder_name(name, version)).exists():
            data = open_prepared(own)
            if data.tokenizer.spec == tokenizer.spec:
                return data
        folder = cache / self.folder_name(tokenizer, version)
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


@dataclass
class DataSettings:
    """Data"""

    dataset: str = ""  # a name under data/, or a file, folder, glob, URL or hf://datasets/OWNER/NAME/FILES
    data_dir: Free[str] = "data"  # holds named datasets, and prepared tokens under prepared/
    tokenizer: Fixed[str] = AUTO  # char, byte, bpe:N, or a tiktoken encoding such as gpt2; char, or the model's own
    val_fraction: Annotated[float, "> 0", "< 1"] = AUTO  # share of the data held out; 0.1
    val_dataset: str = ""  # validation data of its own, in place of val_fraction
    encoding: str = ""  # of text files that aren't UTF-8 and have no byte-order mark, such as cp1252
    documents: Literal["file", "line", "paragraph"] = AUTO  # how plain text is split; one file is one long text
    text_key: str = ""  # the field of each record that holds its text or its chat messages
    prompt_key: str = ""  # the field that holds the prompt, which the loss leaves out
    response_key: str = ""  # the field that holds the response
    special_tokens: bool = AUTO  # read special tokens' names in text as those tokens; off
    commits: dict[str, str] = field(default_factory=dict, metadata={"setting": False})  # the hub's, that a run keeps to

    def __post_init__(self) -> None:
        if bool(self.prompt_key) != bool(self.response_key) or (self.text_key and self.prompt_key):
            raise ValueError("Set text_key alone, or prompt_key and response_key together.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, UnicodeError):
            raise ValueError(f"encoding={self.encoding} is unknown. Try utf-8, cp1252, latin-1 or shift_jis.") from None
        if self.tokenizer is not AUTO:
            check_name(self.tokenizer)


def dataset_folder(given: Mapping[str, Any]) -> Path | None:
    """Where the dataset that a command names lies, if it is on this disk."""
    if not given.get("dataset"):
        return None
    data_dir = given.get("data_dir", DataSettings.data_dir)
    path = Path(data_dir, sources.anchored(given["dataset"], data_dir))
    return path if path.is_dir() else path.parent


def open_dataset(
    settings: DataSettings,
    model_tokenizer: Tokenizer | None = None,
    whole: bool = False,
    scratch: Path | None = None,
    released: str = "",
) -> Dataset:
    """With a model's tokenizer, the tokens are that one's. `whole` makes all of the data validation.
    Tokens that aren't prepared yet go to `scratch`, if given, and not to data_dir.
    `released` is the fingerprint of tokens that release 0.1 prepared, which serve if they are still those of this text.

    Completes `settings` in place: paths become absolute, and a named dataset fills in the keys left unset.
    """
    if not settings.dataset:
        raise BadInput("No data was named. Pass --dataset=my.txt, or a config: try `quickstart`.")
    settings.dataset = sources.anchored(settings.dataset, settings.data_dir)
    settings.val_dataset = sources.anchored(settings.val_dataset, settings.data_dir)
    named = sources.description(settings.dataset, settings.data_dir)
    defaults = [(key, text) for key, text in named.items() if key not in ("source", "sha256", "bytes")]
    for key, value in combine([(f"the dataset.yaml of {settings.dataset}", defaults)], [DataSettings]).items():
        if getattr(settings, key) in (AUTO, "") and not (key == "tokenizer" and model_tokenizer):
            setattr(settings, key, value)
    fill(settings, val_fraction=0.1, special_tokens=False)
    try:
        data = open_tokens(settings, model_tokenizer, whole, scratch, released)
    except dry_mode.LeftUndone:
        return guess(settings, model_tokenizer)
    data.commits = settings.commits
    if model_tokenizer:
        adopt(data, model_tokenizer)
    return data


def open_tokens(
    settings: DataSettings, model_tokenizer: Tokenizer | None, whole: bool, scratch: Path | None, released: str
) -> Dataset:
    if isinstance(model_tokenizer, SizedTokenizer):
        raise dry_mode.LeftUndone
    if token_files.is_prepared(Path(settings.dataset)) and not whole:
        data = token_files.open_prepared(Path(settings.dataset))
        data.unused = [(True, f"tokenizer val_fraction val_dataset {TEXT_KEYS}", "on prepared tokens")]
        settings.tokenizer = AUTO
    else:
        tally: Counter[str] = Counter()
        files, val_files = files_of("dataset", settings, tally), files_of("val_dataset", settings, tally)
        fraction, val_files = (1.0, []) if whole else (settings.val_fraction, val_files)
        if ready := token_files.find_token_files(files):
            data = open_ready(settings, ready, val_files, fraction, model_tokenizer)
            data.unused = [(True, TEXT_KEYS, "on ready-made tokens")]
        else:
            fill(settings, tokenizer=AUTO if model_tokenizer else "char")
            tokenizer = model_tokenizer or settings.tokenizer
            earlier = open_released(settings, files, val_files, fraction, tokenizer, released)
            data = earlier or open_tokenized(settings, files, val_files, fraction, tokenizer, tally, scratch)
            if data.fingerprint == released:  # made again, to be batched as they were
                data.version, data.train.whole, data.val.whole = 1, None, None
    return data


def adopt(data: Dataset, model_tokenizer: Tokenizer) -> None:
    if not data.tokenizer.same_vocabulary(model_tokenizer):
        raise BadInput(
            f"The tokens in {data.folder} were made by another tokenizer ({data.tokenizer.vocab_size:,} ids) than "
            f"the model's ({model_tokenizer.vocab_size:,} ids). Pass the text itself as --dataset."
        )
    if data.tokenizer.template and model_tokenizer.chat not in (None, data.tokenizer.template):
        notice(f"warning: the chats in {data.folder} aren't in the model's own format. Pass the text to use that.")
    data.tokenizer.inherit(model_tokenizer)


def guess(settings: DataSettings, model_tokenizer: Tokenizer | None) -> Dataset:
    sizes, val_sizes = size_estimate.divide(sizes_of("dataset", settings), is_published(settings.dataset, settings))
    if settings.val_dataset:
        val_sizes = sizes_of("val_dataset", settings)
    is_text = not size_estimate.are_tokens(sizes)
    if model_tokenizer:
        vocab_size = model_tokenizer.vocab_size
    else:
        fill(settings, tokenizer="char" if is_text else "gpt2")
        vocab_size = size_estimate.vocabulary_size(settings.tokenizer)
    documents = is_text and bool(settings.documents or not is_one_text(list(sizes), []))
    return size_estimate.stand_in(sizes, val_sizes, settings.val_fraction, vocab_size, documents)


def sizes_of(key: str, settings: DataSettings) -> size_estimate.Sizes:
    """For a dry run: of the files if they are here, else as a named dataset states it, else as their server does."""
    with contextlib.suppress(dry_mode.LeftUndone):
        return {path: path.stat().st_size for path in files_of(key, settings, Counter())}
    source, _ = source_of(getattr(settings, key), settings.data_dir)
    if stated := sources.description(getattr(settings, key), settings.data_dir).get("bytes"):
        return {Path(source.rpartition("/")[2]): int(stated)}
    return sources.remote_sizes(source, settings.commits)


def is_published(name: str, settings: DataSettings) -> bool:
    return source_of(name, settings.data_dir)[0].startswith("hf://")


def source_of(name: str, data_dir: str) -> tuple[str, str]:
    """A path, a glob or a URL, and the SHA-256 that a named dataset expects of it."""
    named = sources.description(name, data_dir)
    source = named.get("source", name)
    if named and "://" not in source and "{" not in source:  # a path counts from the dataset's own folder
        source = str(Path(data_dir) / name / source)
    return source, named.get("sha256", "")


def files_of(key: str, settings: DataSettings, tally: Counter[str]) -> list[Path]:
    if not getattr(settings, key):
        return []
    source, checksum = source_of(getattr(settings, key), settings.data_dir)
    return sources.find_files(source, Path(settings.data_dir) / "prepared", tally, checksum, key, settings.commits)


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
            settings.tokenizer = AUTO
    elif token_files.shard_type(files[0]) == "<u4" and model_tokenizer and model_tokenizer.vocab_size > 1 << 16:
        tokenizer = model_tokenizer  # the shards don't say which large vocabulary made them
    elif (settings.tokenizer or "").startswith(("char", "bpe:")):
        raise BadInput(f"{folder} has no meta.pkl to say what its ids mean. Add it, or name a tiktoken --tokenizer.")
    else:
        fill(settings, tokenizer="gpt2")
        tokenizer = named_tokenizer(settings.tokenizer)
    return token_files.open_in_place(files, val_tokens, fraction, tokenizer)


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
    data = text.find_in(cache, tokenizer, settings.tokenizer, FORMAT_VERSION)
    if not data:
        if (
            size_estimate.text_bytes({path: size for path, (size, _, _) in text.stamps.items()})
            > size_estimate.QUICK_BYTES
        ):
            dry_mode.stop_here()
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


def open_released(
    settings: DataSettings,
    files: list[Path],
    val_files: list[Path],
    fraction: float,
    tokenizer: Tokenizer | str,
    wanted: str,
) -> Dataset | None:
    """That release read a folder whole, and some records otherwise. Its runs go on with what it made of them."""
    if not wanted:
        return None
    text = describe(settings, files, val_files, fraction)
    data = text.find_in(Path(settings.data_dir) / "prepared", tokenizer, settings.tokenizer, version=1)
    return data if data and wanted == data.fingerprint else None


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
