"""Where a tokenizer's vocabulary comes from: a name, the training text, or a pretrained model's folder."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from steadygpt.errors import BadInput, require
from steadygpt.files import read_json, sha256
from steadygpt.hub import hub_folder
from steadygpt.text.tokenizer import (
    END_OF_TEXT,
    ByteTokenizer,
    HubTokenizer,
    Tokenizer,
    load_tokenizer,
    tiktoken_tokenizer,
    unspell,
)

GPT2_FILES = {  # the hashes that tiktoken pins
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
EXPORTED = "steadygpt_tokenizer.json"  # an export's own tokenizer, with its prompt template
DOWNLOAD_SECONDS = 120
OFFLINE = "Without a network, use --tokenizer=bpe:4096, byte or char."


def gpt2_pattern() -> str:
    from tiktoken_ext.openai_public import r50k_pat_str

    return str(r50k_pat_str)


def check_name(name: str) -> None:
    if name in ("char", "byte", "gpt2") or (re.fullmatch(r"bpe:\d{3,7}", name) and int(name[4:]) > 257):
        return
    import tiktoken

    if name not in tiktoken.list_encoding_names():
        choices = ", ".join(["char", "byte", "bpe:N (N from 258 to 9999999)", *tiktoken.list_encoding_names()])
        raise BadInput(f"tokenizer={name} is unknown. Use one of: {choices}.")


def named_tokenizer(name: str) -> Tokenizer:
    """`byte`, or one of tiktoken's encodings."""
    if name == "byte":
        return ByteTokenizer({"kind": "byte"})
    if name in ("gpt2", "r50k_base"):
        folder = hub_folder("openai-community/gpt2", list(GPT2_FILES), "model", OFFLINE)
        if not holds_gpt2(folder):
            raise BadInput(f"GPT-2's vocabulary in {folder} is damaged. Delete that folder and run again.")
        return gpt2_tokenizer(folder)
    import tiktoken

    download: Future[Any] = Future()

    def fetch() -> None:
        try:
            download.set_result(tiktoken.get_encoding(name))
        except Exception as error:
            download.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()  # tiktoken's download has no time-out of its own
    try:
        encoding = download.result(DOWNLOAD_SECONDS)
    except (OSError, ValueError) as error:
        raise BadInput(f"Can't download the {name} encoding ({type(error).__name__}). {OFFLINE}") from None
    return tiktoken_tokenizer(encoding._mergeable_ranks, encoding._pat_str, encoding.eot_token)


def holds_gpt2(folder: Path) -> bool:
    return all((folder / name).is_file() and sha256(folder / name) == digest for name, digest in GPT2_FILES.items())


def gpt2_tokenizer(folder: Path) -> Tokenizer:
    vocab = read_json(folder / "vocab.json")
    eot = vocab.pop(END_OF_TEXT)
    return tiktoken_tokenizer({unspell(name): i for name, i in vocab.items()}, gpt2_pattern(), eot)


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE of at most `size` ids, end-of-text included, with GPT-2's splitting rule."""
    library = require("tokenizers", "--tokenizer=bpe:N")
    engine = library.Tokenizer(library.models.BPE())
    engine.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = library.pre_tokenizers.ByteLevel.alphabet()
    engine.train_from_iterator(
        texts, library.trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet, show_progress=False)
    )
    ranks = {unspell(name): i for name, i in engine.get_vocab().items()}
    return tiktoken_tokenizer(ranks, gpt2_pattern(), eot=len(ranks))


def folder_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    """The tokenizer of a Hugging Face model's folder."""
    if (folder / EXPORTED).is_file():
        return load_tokenizer(folder / EXPORTED)
    file = read_json(folder / "tokenizer.json") if (folder / "tokenizer.json").is_file() else {}
    plain = len(file.get("added_tokens", [])) <= 1 and not (file.get("pre_tokenizer") or {}).get("add_prefix_space")
    if config["model_type"] == "gpt2" and plain and holds_gpt2(folder):
        return gpt2_tokenizer(folder)
    if file.get("model", {}).get("type", "BPE") != "BPE" or not file:
        raise BadInput(f"{folder} needs a tokenizer.json of the BPE kind. Save the model's tokenizer there.")
    ends = config.get("eos_token_id")
    spec = {"kind": "hub", "file": file, "eot": ends[0] if isinstance(ends, list) else ends}
    tokenizer = HubTokenizer(spec)
    if tokenizer.eot is not None and tokenizer.eot >= tokenizer.vocab_size:  # a class's default, left in the config
        spec["eot"] = tokenizer.specials.get(END_OF_TEXT)
    opening = tokenizer.engine.encode("").ids  # what the tokenizer adds to every text
    return HubTokenizer(spec | {"bos": [i for i in opening if i == config.get("bos_token_id")][:1]})
