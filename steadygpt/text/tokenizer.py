"""Text to token ids and back. A tokenizer is built from, and saved as, plain JSON data: its `spec`."""

import base64
import json
import re
import threading
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.errors import BadInput, require
from steadygpt.files import read_json

END_OF_TEXT = "<|endoftext|>"
TEMPLATE = {"system": "### System\n{}\n\n", "user": "### User\n{}\n\n", "assistant": "### Assistant\n"}


class Tokenizer:
    pieces: list[bytes]  # the bytes of each id; empty for special and unused ids
    eot: int | None = None  # the end-of-text id
    cut_pattern = ""  # where a long text may be cut without changing its tokens; anywhere, if empty

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.bos: list[int] = spec.get("bos", [])  # what a pretrained model expects before any text
        # How the training text was laid out, which a prompt must follow:
        self.documents = False  # each document came after an end-of-text token
        self.template: dict[str, str] | None = None  # prompts and responses had these headings

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        """int64 ids of ordinary text, in which special tokens' names are text. `continued`: it follows a cut."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @property
    def specials(self) -> dict[str, int]:
        return {} if self.eot is None else {END_OF_TEXT: self.eot}

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """For bits per byte. An end-of-text token counts as one byte, like the newline that it stands for."""
        return np.array([len(piece) or 1 for piece in self.pieces])

    def last_cut(self, text: str) -> int:
        if not self.cut_pattern:
            return len(text)
        import regex

        match = regex.search(f"(?rV1){self.cut_pattern}", text)
        return match.start() if match else 0

    def encode_prompt(self, text: str) -> list[int]:
        """Ids of a prompt, laid out as in training. Here a special token's name means that token."""
        if self.template:
            text = self.template["user"].replace("{}", text) + self.template["assistant"]
        return self.encode_opening(text)

    def encode_opening(self, text: str) -> list[int]:
        """The same with no template: the text as the start of a document."""
        specials = self.specials
        names = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        ids: list[int] = []
        for part in re.split(f"({names})", text) if names else [text]:
            ids += [specials[part]] if part in specials else self.encode(part).tolist()
        opens_document = self.eot is not None and (self.documents or not (ids or self.bos)) and ids[:1] != [self.eot]
        opening = [self.eot or 0] if opens_document else []
        return opening + self.bos + ids

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        return self.pieces == other.pieces

    def to_json(self) -> str:
        return json.dumps({"spec": self.spec, "documents": self.documents, "template": self.template})


class CharTokenizer(Tokenizer):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.pieces = [char.encode() for char in spec["chars"]]
        if spec["eot"]:
            self.eot = len(self.pieces)
            self.pieces.append(b"")
        self.table = np.full(0x110000, -1, np.int32)
        self.table[[ord(char) for char in spec["chars"]]] = range(len(spec["chars"]))

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        ids = self.table[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]
        if ids.min(initial=0) < 0:
            raise BadInput(
                f"The character {text[ids.argmin()]!r} is not in the vocabulary, {self.spec['chars'][:200]!r}. "
                "Leave it out, or train with --tokenizer=byte, which takes any text."
            )
        return ids.astype(np.int64)


class ByteTokenizer(Tokenizer):
    pieces = [bytes([i]) for i in range(256)] + [b""]
    eot: int | None = 256

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int64)


class TiktokenTokenizer(Tokenizer):
    # No pattern of tiktoken's joins a space to what precedes it, a word to the punctuation
    # after it (but for an apostrophe), or a digit to the letter after it.
    cut_pattern = r"(?<=\S) |(?<=[\p{L}\p{N}])[\s\p{P}--']|(?<=\p{N})\p{L}"

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.pieces = [base64.b64decode(piece) for piece in spec["pieces"]]
        self.eot, self.local = spec["eot"], threading.local()

    @property
    def encoding(self) -> Any:
        """One for each thread: threads that share one fight over its regex's scratch space, at up to half the speed."""
        if not hasattr(self.local, "encoding"):
            self.local.encoding = self.new_encoding()
        return self.local.encoding

    def new_encoding(self) -> Any:
        import tiktoken

        ranks = {piece: i for i, piece in enumerate(self.pieces) if piece}
        specials = self.specials  # unused, but with none tiktoken finds an empty one at every character, slowly
        return tiktoken.Encoding("bpe", pat_str=self.spec["pattern"], mergeable_ranks=ranks, special_tokens=specials)

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        try:
            return self.encoding.encode_to_numpy(text, disallowed_special=()).astype(np.int64)
        except ValueError as error:
            raise BadInput(
                f"tiktoken can't split the text that starts {text[:40]!r} ({error}). "
                "Remove any run of a million like characters, or use --tokenizer=byte."
            ) from None


class HubTokenizer(Tokenizer):
    """A pretrained model's tokenizer.json, run by the tokenizers library."""

    cut_pattern = r"(?<=\p{L}) (?=\p{L})"

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        file, self.eot = spec["file"], spec["eot"]
        self.byte_level = "ByteLevel" in json.dumps(file["decoder"])
        vocab, added = file["model"]["vocab"], file.get("added_tokens", [])
        self.pieces = [b""] * (max([*vocab.values(), *(token["id"] for token in added)]) + 1)
        for name, i in vocab.items():
            if self.byte_level:
                self.pieces[i] = unspell(name)
            elif re.fullmatch("<0x[0-9A-F]{2}>", name):  # SentencePiece's byte fallback
                self.pieces[i] = bytes.fromhex(name[3:5])
            else:
                self.pieces[i] = name.replace("▁", " ").encode()
        for token in added:
            self.pieces[token["id"]] = b"" if token["special"] else token["content"].encode()

    @property
    def specials(self) -> dict[str, int]:
        return {
            token["content"]: token["id"] for token in self.spec["file"].get("added_tokens", []) if token["special"]
        }

    @cached_property
    def engine(self) -> Any:
        library = require("tokenizers", "This model's tokenizer")
        engine = library.Tokenizer.from_str(json.dumps(self.spec["file"] | {"truncation": None, "padding": None}))
        engine.encode_special_tokens = True  # their names stay text
        return engine

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        lead = "a" if continued else ""  # takes the space that some tokenizers put before a text
        skipped, ids = (e.ids for e in self.engine.encode_batch_fast([lead, lead + text], add_special_tokens=False))
        return np.array(ids[len(skipped) :], np.int64)


KINDS = {"char": CharTokenizer, "byte": ByteTokenizer, "tiktoken": TiktokenTokenizer, "hub": HubTokenizer}


def load_tokenizer(path: Path) -> Tokenizer:
    saved = read_json(path)
    tokenizer = KINDS[saved["spec"]["kind"]](saved["spec"])
    tokenizer.documents, tokenizer.template = saved["documents"], saved["template"]
    return tokenizer


def char_tokenizer(chars: str, eot: bool) -> Tokenizer:
    return CharTokenizer({"kind": "char", "chars": chars, "eot": eot})


def tiktoken_tokenizer(ranks: dict[bytes, int], pattern: str, eot: int) -> Tokenizer:
    pieces = [""] * (max(eot, *ranks.values()) + 1)
    for piece, i in ranks.items():
        pieces[i] = base64.b64encode(piece).decode()
    return TiktokenTokenizer({"kind": "tiktoken", "pattern": pattern, "pieces": pieces, "eot": eot})


@cache
def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE files spell each byte as a visible character: itself if it is one, else one from U+0100 on."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}


def unspell(name: str) -> bytes:
    alphabet = byte_alphabet()
    return bytes(alphabet[char] for char in name) if alphabet.keys() >= set(name) else name.encode()


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_spelling())


@cache
def _spelling() -> str:
    return "".join(byte_alphabet())
