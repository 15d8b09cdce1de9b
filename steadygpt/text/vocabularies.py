"""Where a new model's vocabulary comes from: a name, or the training text."""

import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from steadygpt import dry
from steadygpt.errors import BadInput
from steadygpt.files import read_json, sha256
from steadygpt.hub import hub_folder
from steadygpt.text.markers import END_OF_TEXT
from steadygpt.text.spelling import unspell
from steadygpt.text.tokenizer import (
    ByteTokenizer,
    Tokenizer,
    tiktoken_tokenizer,
)

GPT2_FILES = {  # the hashes that tiktoken pins
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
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
    dry.stop_here()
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
    import tokenizers as library

    engine = library.Tokenizer(library.models.BPE())
    engine.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = library.pre_tokenizers.ByteLevel.alphabet()
    engine.train_from_iterator(
        texts, library.trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet, show_progress=False)
    )
    ranks = {unspell(name): i for name, i in engine.get_vocab().items()}
    return tiktoken_tokenizer(ranks, gpt2_pattern(), eot=len(ranks))
