"""The kinds of tokenizer: characters, bytes, a BPE that tiktoken runs, a tokenizer.json and bare ids."""

import binascii
import contextlib
import json
import re
import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.atomic import read_json
from steadygpt.data import chat_template
from steadygpt.data.chat_template import (
    END_OF_TEXT,
    HEADINGS,
    RESTORING,
    Format,
    Message,
    any_of,
    as_marked,
    escape_special_tokens,
    restore,
)
from steadygpt.errors import BadInput

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")  # SentencePiece falls back to these for a character that it lacks
MAX_IDS = 1 << 22  # in a vocabulary that is known only by its size
# Byte-level BPE files spell each byte as a visible character: the byte itself if it is printable, or else a character
# from U+0100 upwards.
INVISIBLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
SPELLING = "".join(chr(256 + INVISIBLE.index(byte) if byte in INVISIBLE else byte) for byte in range(256))
BYTES = {char: byte for byte, char in enumerate(SPELLING)}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def to_byte_level(piece: bytes) -> str:
    return piece.decode("latin-1").translate(SPELLING)


def from_byte_level(name: str) -> bytes:
    try:
        return bytes([BYTES[char] for char in name])
    except KeyError:  # an added token, whose name is its literal text
        return name.encode()


class Tokenizer:
    pieces: list[bytes]  # the bytes of each id; empty for special and unused ids
    eot: int | None = None  # the end-of-text id
    cut_pattern = ""  # where a long text may be cut without changing its tokens; anywhere, if empty

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.bos: list[int] = spec.get("bos", [])  # the ids that a pretrained model expects before any text
        # The format of the training text, which a prompt must follow:
        self.documents = False  # it was documents, each closed by an end-of-text token
        self.template: Format | None = None  # it was chats, in this format
        # What a model keeps through any further training:
        self.chat: Format | None = None  # its chat template
        self.named: dict[str, str] = {}  # its bos_token, eos_token, pad_token and the like
        self.other_ends: list[int] = []  # the EOS ids in its config files, besides eot
        self.turn_ends: list[int] = []  # the token that the template ends a turn with, if it isn't one of those
        self.generation: dict[str, Any] = {}  # its generation_config.json, which only an export uses

    def inherit(self, model: "Tokenizer") -> None:
        self.chat, self.named, self.other_ends = self.template or model.chat, model.named, model.other_ends
        self.turn_ends, self.generation = self.turn_ends or model.turn_ends, model.generation

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        """int64 ids of ordinary text, in which special tokens' names are plain text. `continued` means that this text
        continues an earlier one."""
        raise NotImplementedError

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    @property
    def vocab_size(self) -> int:
        return len(self.pieces)

    @cached_property
    def id_type(self) -> np.dtype[Any]:
        """The dtype of ids in token files."""
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<u4")

    @cached_property
    def specials(self) -> dict[str, int]:
        return {} if self.eot is None else {END_OF_TEXT: self.eot}

    @cached_property
    def markers(self) -> re.Pattern[str]:
        return any_of(self.specials)

    @cached_property
    def special_names(self) -> dict[int, str]:
        return {i: name for name, i in self.specials.items()}

    @property
    def added_ids(self) -> list[int]:
        """The added tokens, in Hugging Face's sense: they are matched by name, and never produced by merges."""
        return list(self.special_names)

    @property
    def ends(self) -> list[int]:
        return [i for i in (self.eot, *self.other_ends, *self.turn_ends) if i is not None]

    @property
    def document_opening(self) -> list[int]:
        """The ids that start each document: an end-of-text token, unless a pretrained model has its own convention."""
        return self.spec.get("opening", self.bos if self.eot is None else [self.eot, *self.bos])

    @property
    def opening(self) -> list[int]:
        """The ids that came before each text in training. A model's own chat template writes its start tokens itself,
        so then this is only `bos`."""
        return self.document_opening if self.documents and not isinstance(self.template, str) else self.bos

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

    def encode_marked(self, text: str, continued: bool = False) -> list[int]:
        """Ids of text in which a special token's name means that token."""
        ids: list[int] = []
        for part in self.markers.split(text):
            if part in self.specials:
                ids.append(self.specials[part])
            elif part:
                ids += self.encode(restore(part), continued and not ids).tolist()
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """Ids of a prompt, formatted as in training."""
        return self.encode_chat([{"role": "user", "content": text}]) if self.template else self.encode_opening(text)

    def encode_opening(self, text: str) -> list[int]:
        """The text as the start of a document. Here a special token's name means that token."""
        ids = self.encode_marked(as_marked(text))
        return self.opening_for(ids) + ids or self.ends[:1]

    def opening_for(self, ids: Sequence[int]) -> list[int]:
        """The ids to put before these. If they start with a special token, they need at most a missing `bos`."""
        if ids and ids[0] in self.special_names:
            return [] if ids[0] in self.bos else self.bos
        return self.opening

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Ids of a chat so far, and of the start of the assistant's next turn."""
        self.find_turn_end()
        return self.encode_marked(self.render(messages, None, asks=True))

    def find_turn_end(self) -> None:
        """Find the token that the template puts after a response, and treat it as an end token. A base model's config
        seldom lists it."""
        if self.turn_ends or not isinstance(self.chat, str):
            return
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Last words"}]
        with contextlib.suppress(BadInput):  # a real chat will show the error, or may suit the template better
            found = self.markers.search(self.render(chat, None, asks=False).partition("Last words")[2])
            if found and self.specials[found[0]] not in self.ends:
                self.turn_ends = [self.specials[found[0]]]

    def render(self, messages: Sequence[Message], tools: Any, asks: bool) -> str:
        """A chat as marked text. `asks` is add_generation_prompt: end with the start of the assistant's turn."""
        messages, tools = escape_special_tokens([messages, tools], self.markers)
        variables = self.named | {"tools": tools, "add_generation_prompt": asks}
        return chat_template.render_template(self.chat_source(), not isinstance(self.chat, str), messages, variables)

    def chat_source(self) -> str:
        """The model's chat template in Jinja, or steadygpt's if it has none."""
        if isinstance(self.chat, str):
            return self.chat
        if self.eot not in self.special_names:
            raise BadInput("This model has no end-of-text token to end a turn with. Give it plain text, not chats.")
        opening = "".join(self.special_names[i] for i in self.document_opening)
        return chat_template.from_headings(opening, self.special_names[self.eot], **self.chat or HEADINGS)

    def to_json(self, **more: Any) -> str:
        """Empty parts are left out, so that the same tokens have the same fingerprint."""
        chat = None if self.chat == self.template else self.chat
        kept = {"chat": chat, "named": self.named, "other_ends": self.other_ends}
        kept |= {"turn_ends": self.turn_ends, "generation": self.generation, **more}
        saved = {"spec": self.spec, "documents": self.documents, "template": self.template}
        return json.dumps(saved | {key: value for key, value in kept.items() if value})


class CharTokenizer(Tokenizer):
    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.pieces = [char.encode() for char in spec["chars"]]
        if spec["eot"]:
            self.eot = spec.get("eot_id", len(self.pieces))
            self.pieces.insert(self.eot, b"")
        self.table = np.full(0x110000, -1, np.int64)
        self.table[[ord(char) for char in spec["chars"]]] = [i for i in range(self.vocab_size) if i != self.eot]

    def grown(self, alphabet: set[str], needs_eot: bool) -> Tokenizer:
        """A copy with new ids for any missing characters and, if needed, for end-of-text. The old ids keep their
        meaning."""
        new = "".join(sorted(alphabet.difference(self.spec["chars"])))
        if not new and (self.spec["eot"] or not needs_eot):
            return self
        spec = self.spec | {"chars": self.spec["chars"] + new, "grown": True}
        grown = CharTokenizer(spec | ({"eot": needs_eot} if self.eot is None else {"eot_id": self.eot}))
        grown.inherit(self)
        return grown

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        ids = self.table[np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)]
        if len(ids) and ids[ids.argmin()] < 0:
            raise BadInput(
                f"The character {text[ids.argmin()]!r} is not in the vocabulary, {self.spec['chars'][:200]!r}. "
                "Leave it out, or first fine-tune the model on text that has it."
            )
        return ids


class ByteTokenizer(Tokenizer):
    pieces = [bytes([i]) for i in range(256)] + [b""]
    eot: int | None = 256

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8).astype(np.int64)


class TiktokenTokenizer(Tokenizer):
    # No tiktoken pattern joins a space to what precedes it, a word to the punctuation after it (except an apostrophe),
    # or a digit to the letter after it. So text can be cut at those places.
    cut_pattern = r"(?<=\S) |(?<=[\p{L}\p{N}])[\s\p{P}--']|(?<=\p{N})\p{L}"

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.pieces = [binascii.a2b_base64(piece) for piece in spec["pieces"]]
        self.eot, self.local = spec["eot"], threading.local()

    @property
    def encoding(self) -> Any:
        """One for each thread: threads that share one contend for its regex's memory, and run at half the speed."""
        if not hasattr(self.local, "encoding"):
            self.local.encoding = self.new_encoding()
        return self.local.encoding

    def new_encoding(self) -> Any:
        import tiktoken

        ranks = {piece: i for i, piece in enumerate(self.pieces) if piece}
        # We never encode these, but with no special tokens tiktoken is slow: it matches an empty one at every position.
        specials = self.specials
        return tiktoken.Encoding("bpe", pat_str=self.spec["pattern"], mergeable_ranks=ranks, special_tokens=specials)

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        try:
            return self.encoding.encode_to_numpy(text, disallowed_special=()).astype(np.int64)
        except ValueError as error:
            raise BadInput(
                f"tiktoken can't split the text that starts {text[:40]!r} ({error}). "
                "Remove any run of a million similar characters, or use --tokenizer=byte."
            ) from None


class HubTokenizer(Tokenizer):
    """A tokenizer.json, run by the tokenizers library."""

    cut_pattern = r"(?<=\p{L}) (?=\p{L})"

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        file, self.eot = spec["file"], spec["eot"]
        self.byte_level = "ByteLevel" in str(file["decoder"])
        self.is_sentencepiece = "▁" in str(file["decoder"])  # SentencePiece writes a space as ▁
        vocab, added = file["model"]["vocab"], file.get("added_tokens", [])
        if isinstance(vocab, list):  # a Unigram model's, with a score for each token
            vocab = {name: i for i, (name, _) in enumerate(vocab)}
        self.pieces = [b""] * (max([*vocab.values(), *(token["id"] for token in added)]) + 1)
        for name, i in vocab.items():
            self.pieces[i] = from_byte_level(name) if self.byte_level else self.piece_of(name)
        for token in added:
            self.pieces[token["id"]] = b"" if token["special"] else token["content"].encode()

    def piece_of(self, name: str) -> bytes:
        """The bytes that a token adds in the middle of a text, such as a space and a word."""
        if BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(name[3:5])
        decoder = self.engine.decoder
        return (decoder.decode(["a", name]).removeprefix("a") if decoder else f" {name}").encode()

    @cached_property
    def specials(self) -> dict[str, int]:
        added = self.spec["file"].get("added_tokens", [])
        return {token["content"]: token["id"] for token in added if token["special"] or token["id"] == self.eot}

    @property
    def added_ids(self) -> list[int]:
        return [token["id"] for token in self.spec["file"].get("added_tokens", [])]

    @cached_property
    def engine(self) -> Any:
        engine = new_engine(self.spec["file"])
        engine.encode_special_tokens = True  # their names stay text
        return engine

    @cached_property
    def marked_engine(self) -> Any:
        """A tokenizer for marked text. Its normalizer removes the escapes after the special tokens have been found. So
        we don't have to split the text, and the spaces next to those tokens are handled as usual."""
        file = self.spec["file"]
        own = [file["normalizer"]] if file.get("normalizer") else []
        steps = [{"type": "Replace", "pattern": {"Regex": old}, "content": new} for old, new in RESTORING.items()]
        normalizer = {"type": "Sequence", "normalizers": steps + own}
        added = file.get("added_tokens", [])
        added = [token | {"normalized": False} if token["content"] in self.specials else token for token in added]
        return new_engine(file | {"normalizer": normalizer, "added_tokens": added})

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        return np.array(self.run_engine(self.engine, text, continued), np.int64)

    def encode_marked(self, text: str, continued: bool = False) -> list[int]:
        return self.run_engine(self.marked_engine, text, continued)

    def run_engine(self, engine: Any, text: str, continued: bool) -> list[int]:
        """SentencePiece puts a space before a text. To avoid that in mid-text, encode after a newline and drop it."""
        lead = "\n" if continued and self.is_sentencepiece else ""
        try:
            skipped, ids = (e.ids for e in engine.encode_batch_fast([lead, lead + text], add_special_tokens=False))
        except Exception as error:  # the library raises no narrower class
            raise BadInput(f"The tokenizer has no ids for the text that starts {text[:40]!r} ({error}).") from None
        has_joined_lead = ids[: len(skipped)] != skipped
        return self.run_engine(engine, text, continued=False) if has_joined_lead else list(ids[len(skipped) :])


def new_engine(file: dict[str, Any]) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(file | {"truncation": None, "padding": None}))


class IdTokenizer(Tokenizer):
    """For ids whose meaning isn't known. Its text is the ids themselves, with spaces between them."""

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.pieces = [b" %d" % i for i in range(spec["size"])]
        self.byte_lengths = np.ones(spec["size"], np.int64)  # so bits per byte are bits per token

    def encode(self, text: str, continued: bool = False) -> np.ndarray:
        words = text.split()
        if not all(re.fullmatch("[0-9]{1,9}", word) and int(word) < self.vocab_size for word in words):
            raise BadInput(f"This model has no vocabulary. Write ids below {self.vocab_size}, such as '7 0 3'.")
        return np.array([int(word) for word in words], np.int64)


KINDS = {
    "char": CharTokenizer,
    "byte": ByteTokenizer,
    "tiktoken": TiktokenTokenizer,
    "hub": HubTokenizer,
    "ids": IdTokenizer,
}


def load_tokenizer(path: Path) -> Tokenizer:
    saved = read_json(path)
    tokenizer = KINDS[saved["spec"]["kind"]](saved["spec"])
    tokenizer.documents, tokenizer.template = saved["documents"], saved["template"]
    tokenizer.chat = saved.get("chat", tokenizer.template)
    tokenizer.named, tokenizer.other_ends = saved.get("named", {}), saved.get("other_ends", [])
    tokenizer.turn_ends, tokenizer.generation = saved.get("turn_ends", []), saved.get("generation", {})
    return tokenizer


def char_tokenizer(chars: str, eot: bool) -> Tokenizer:
    return CharTokenizer({"kind": "char", "chars": chars, "eot": eot})


def id_tokenizer(size: int) -> Tokenizer:
    if not 2 <= size <= MAX_IDS:
        raise BadInput(f"vocab_size must be from 2 to {MAX_IDS:,}.")
    return IdTokenizer({"kind": "ids", "size": size})


def tiktoken_tokenizer(ranks: dict[bytes, int], pattern: str, eot: int) -> Tokenizer:
    pieces = [""] * (max(eot, *ranks.values()) + 1)
    for piece, i in ranks.items():
        pieces[i] = binascii.b2a_base64(piece, newline=False).decode()
    return TiktokenTokenizer({"kind": "tiktoken", "pattern": pattern, "pieces": pieces, "eot": eot})


def gpt2_pattern() -> str:
    from tiktoken_ext.openai_public import r50k_pat_str

    return str(r50k_pat_str)
