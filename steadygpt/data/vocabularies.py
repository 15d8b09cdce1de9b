"""Where a vocabulary comes from: a name, a tokenizer.json, a model's folder, a meta.pkl, or training a BPE."""

import pickle
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from steadygpt.atomic import read_json
from steadygpt.data.chat_template import END_OF_TEXT, any_of
from steadygpt.data.hub import REPO_NAME, hub_folder
from steadygpt.data.model_tokenizer import (
    GPT2_FILES,
    TOKENIZER_FILES,
    file_tokenizer,
    folder_tokenizer,
    gpt2_tokenizer,
    holds_gpt2,
    read_optional_json,
    special_token_entry,
)
from steadygpt.data.tokenizer import (
    MAX_IDS,
    ByteTokenizer,
    HubTokenizer,
    Tokenizer,
    char_tokenizer,
    from_byte_level,
    gpt2_pattern,
    id_tokenizer,
    load_tokenizer,
    tiktoken_tokenizer,
)
from steadygpt.errors import BadInput

GPT2_REPO = "openai-community/gpt2"
OFFLINE = "Without a network, use --tokenizer=bpe:4096, byte or char."
BPE_SAMPLE = 1 << 28  # characters that a BPE learns from
# GPT-2's rule for splitting text cuts words at each combining mark, such as Hindi's vowels. This is Qwen3.5's rule,
# which doesn't, and which llama.cpp supports.
MARKS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# BPE training is quadratic in a word's length, so the text is cut into short pieces, at the end of a word if possible.
# Text without spaces still takes about 70 bytes of memory for each byte.
PIECE = re.compile(r".{1,256}(?:\Z|(?<=\S)(?=\s))|.{1,256}", re.DOTALL)


def is_learnt(name: str) -> bool:
    """Whether this tokenizer is learnt from the training text."""
    return name == "char" or name.startswith("bpe:")


def is_built_in(name: str) -> bool:
    if name in ("char", "byte", "gpt2") or (re.fullmatch(r"bpe:\d{3,7}", name) and int(name[4:]) > 257):
        return True
    import tiktoken

    return name in tiktoken.list_encoding_names()


def check_name(name: str) -> None:
    is_on_hub = REPO_NAME.fullmatch(name) and not name.endswith(".json")
    if not (is_built_in(name) or Path(name).expanduser().exists() or is_on_hub):
        raise BadInput(
            f"tokenizer={name} is unknown. Use char, byte, bpe:N (N from 258 to 9999999), a tiktoken encoding such as "
            "gpt2 or cl100k_base, the path of a tokenizer.json or a model's folder, or a hub name as OWNER/NAME."
        )


def needs_no_download(name: str) -> bool:
    if name not in ("gpt2", "r50k_base"):
        return name == "byte" or is_learnt(name) or Path(name).expanduser().exists()
    from huggingface_hub import try_to_load_from_cache

    return all(isinstance(try_to_load_from_cache(GPT2_REPO, file), str) for file in GPT2_FILES)


def named_tokenizer(name: str) -> Tokenizer:
    """Load any tokenizer that isn't learnt from the text."""
    if name == "byte":
        return ByteTokenizer({"kind": "byte"})
    if name in ("gpt2", "r50k_base"):
        folder = hub_folder(GPT2_REPO, list(GPT2_FILES), "model", OFFLINE)
        if not holds_gpt2(folder):
            raise BadInput(f"GPT-2's vocabulary in {folder} is damaged. Delete that folder and run again.")
        return gpt2_tokenizer(folder)
    if not is_built_in(name):
        check_name(name)
        path = Path(name).expanduser()
        return saved_tokenizer(path if path.exists() else hub_folder(name, TOKENIZER_FILES, "model", OFFLINE))
    import tiktoken

    try:
        encoding = tiktoken.get_encoding(name)  # which checks the download's hash
    except (OSError, ValueError) as error:
        raise BadInput(f"Can't download the {name} encoding ({type(error).__name__}). {OFFLINE}") from None
    return tiktoken_tokenizer(encoding._mergeable_ranks, encoding._pat_str, encoding.eot_token)


def saved_tokenizer(path: Path) -> Tokenizer:
    """Load a tokenizer from a file, a model's folder or a run. If it has no end-of-text token, add one as its last id,
    since a new model needs it to separate documents."""
    path = max(path.glob("checkpoints/step_*[0-9]/tokenizer.json"), default=path)
    try:
        if path.is_dir():
            tokenizer = folder_tokenizer(path, read_optional_json(path / "config.json"))
        else:
            file = read_json(path)
            tokenizer = load_tokenizer(path) if "spec" in file else file_tokenizer(file, {}, [], None)
    except BadInput:
        raise
    except Exception as error:  # the tokenizers library raises no narrower class
        raise BadInput(f"Can't read {path} as a tokenizer ({error!r}). Pass a Hugging Face tokenizer.json.") from None
    if not isinstance(tokenizer, HubTokenizer) or (tokenizer.eot is not None and tokenizer.document_opening):
        return tokenizer
    file, eot = tokenizer.spec["file"], tokenizer.eot
    if eot is None:
        eot = tokenizer.vocab_size
        file = file | {"added_tokens": [*file.get("added_tokens", []), special_token_entry(END_OF_TEXT, eot)]}
    completed = HubTokenizer(tokenizer.spec | {"file": file, "eot": eot, "opening": tokenizer.bos or [eot]})
    completed.inherit(tokenizer)
    return completed


class DataOnly(pickle.Unpickler):
    """Reads numbers, strings, lists and dicts. A pickle can run code only by naming a class or function."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def meta_tokenizer(path: Path) -> Tokenizer | None:
    """Build a tokenizer from a meta.pkl's itos or stoi, or else from its vocab_size. Return None if it has neither."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            meta = DataOnly(file).load()
        table = meta.get("itos") or {i: string for string, i in meta.get("stoi", {}).items()}
        if not table:
            return id_tokenizer(meta["vocab_size"]) if "vocab_size" in meta else None
        by_id = {int(i): string for i, string in (table.items() if isinstance(table, dict) else enumerate(table))}
        strings = [by_id.get(i, f"<|unused{i}|>") for i in range(min(max(by_id), MAX_IDS) + 1)]
        if all(len(string) == 1 for string in strings):
            return char_tokenizer("".join(strings), eot=False)
        if len(set(strings)) < len(strings):
            raise ValueError("two ids have the same string")
        return HubTokenizer({"kind": "hub", "file": words_file(strings), "eot": None})
    except Exception as error:  # a damaged pickle can raise anything
        raise BadInput(f"{path} is not a vocabulary ({error}). Remove it, and pass --vocab_size.") from None


def words_file(strings: list[str]) -> dict[str, Any]:
    """A tokenizer.json for a table of strings. If they are words, spaces go between them."""
    model = {"type": "WordLevel", "vocab": {string: i for i, string in enumerate(strings)}, "unk_token": "<unk>"}
    file: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "post_processor": None,
        "model": model,
    }
    are_mostly_characters = sum(len(string) == 1 for string in strings) > len(strings) / 2
    if not (are_mostly_characters or any(" " in string for string in strings)):
        return file | {"pre_tokenizer": {"type": "WhitespaceSplit"}, "decoder": None}
    longest = {"type": "Split", "pattern": {"Regex": any_of(strings).pattern}, "behavior": "Isolated", "invert": False}
    return file | {"pre_tokenizer": longest, "decoder": {"type": "Fuse"}}


def train_bpe(texts: Iterable[str], size: int, alphabet: Iterable[str] = ()) -> Tokenizer:
    """A byte-level BPE of at most `size` ids, end-of-text included. `alphabet` is the texts' characters."""
    from tokenizers import Regex, models, pre_tokenizers, trainers
    from tokenizers import Tokenizer as Engine

    def pieces() -> Iterator[str]:
        room = BPE_SAMPLE
        for text in texts:
            yield from PIECE.findall(text)
            if (room := room - len(text)) <= 0:
                return

    has_marks = any(unicodedata.category(char).startswith("M") for char in alphabet)
    steps: list[Any] = [pre_tokenizers.Split(Regex(MARKS_PATTERN), "isolated")] if has_marks else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not has_marks))
    engine = Engine(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.Sequence(steps)
    all_bytes = pre_tokenizers.ByteLevel.alphabet()
    engine.train_from_iterator(
        pieces(), trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=all_bytes, show_progress=False)
    )
    ranks = {from_byte_level(name): i for name, i in engine.get_vocab().items()}
    return tiktoken_tokenizer(ranks, MARKS_PATTERN if has_marks else gpt2_pattern(), eot=len(ranks))
