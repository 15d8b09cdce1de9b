"""Text to token files, in two streaming passes: one to validate and split it, and one to tokenize on every core.

The output is the same on any number of cores, and memory doesn't grow with the text. But under a BPE each core holds a
copy of the vocabulary, and training a BPE holds every distinct word.
"""

import contextlib
import copy
import functools
import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steadygpt.data.chat_records import Chat
from steadygpt.data.chat_template import END_OF_TEXT, HEADINGS, any_of, as_marked, encode_example, examples_of, restore
from steadygpt.data.holdout import TRAIN, Corpus, LabelledSpan
from steadygpt.data.opening import CHUNK
from steadygpt.data.readers import Reader, Span
from steadygpt.data.token_files import fingerprint_of, write_checksums
from steadygpt.data.tokenizer import HubTokenizer, Tokenizer, char_tokenizer
from steadygpt.data.vocabularies import is_learnt, named_tokenizer, train_bpe
from steadygpt.errors import BadInput, notice
from steadygpt.old_formats import DATA_VERSION
from steadygpt.progress_bar import Bar

MAX_WORD = 1 << 17  # characters. A longer run with no space or punctuation is tokenized in parts.


class Tokens(NamedTuple):
    ids: bytes  # in the token file's dtype
    scored: bytes  # 1 for each token that the loss counts
    starts_document: bool  # false if they continue one
    whole: bool  # their document may not be split


@functools.cache
def ids_to_bytes(dtype: np.dtype[Any], *ids: int) -> bytes:
    """Ids as bytes. It is cached, since the same few ids open and close every document."""
    return np.array(ids, dtype).tobytes()


class Writer:
    def __init__(self, stem: Path, tokenizer: Tokenizer, masks: bool, stack: contextlib.ExitStack) -> None:
        wanted = {"bin": True, "ends": tokenizer.documents, "scored": masks, "whole": bool(tokenizer.template)}
        self.files = {kind: stack.enter_context(open(f"{stem}.{kind}", "wb")) for kind in wanted if wanted[kind]}  # noqa: SIM115
        self.eot = ids_to_bytes(tokenizer.id_type, tokenizer.eot) if tokenizer.documents else b""
        self.count, self.has_closed = 0, False  # how many ids are written, and whether the last is end-of-text

    def add(self, tokens: Tokens) -> None:
        ids, scored = tokens.ids, tokens.scored
        if tokens.starts_document and "ends" in self.files:
            self.start_document(ids[: len(self.eot)])
            ids, scored = ids[len(self.eot) :], scored[1:]
            if "whole" in self.files:
                self.files["whole"].write(bytes([tokens.whole]))
        self.write(ids, scored)

    def finish(self) -> None:
        if "ends" in self.files:
            self.start_document(self.eot)

    def start_document(self, first: bytes) -> None:
        """Write a document's first token, unless it is the end-of-text token that just closed the previous document."""
        follows_one = self.count > 0
        if not (self.has_closed and first == self.eot):
            self.write(first, b"\0")
        if follows_one:
            self.files["ends"].write((self.count - 1).to_bytes(8, "little"))

    def write(self, ids: bytes, scored: bytes) -> None:
        self.files["bin"].write(ids)
        if "scored" in self.files:
            self.files["scored"].write(scored)
        if ids:
            self.count, self.has_closed = self.count + len(scored), ids.endswith(self.eot)


class Item(NamedTuple):
    split: int
    span: Span
    starts_document: bool  # false if it continues one


class Encoder:
    """Tokenizes one job's spans. It has its own tally, since jobs run in parallel."""

    def __init__(self, tokenizer: Tokenizer, special_tokens: bool, job: list[Item]) -> None:
        self.tokenizer, self.special_tokens = tokenizer, special_tokens
        self.tally: Counter[str] = Counter()
        self.characters = sum(len(item.span.text) for item in job)
        self.tokens: list[tuple[int, Tokens]] = []  # each with TRAIN or VAL
        for split, span, starts_document in job:
            for tokens in self.chat(span.chat, span) if span.chat else [self.text(span, starts_document)]:
                self.tokens.append((split, tokens))

    def chat(self, chat: Chat, span: Span) -> list[Tokens]:
        try:
            examples = examples_of(chat, self.tokenizer, self.tally)
        except BadInput as error:
            raise BadInput(f"{span.place}: {error}") from None
        found = []
        for example in examples:
            ids, scored = encode_example(example, self.tokenizer)
            self.count_lost(restore(example.text), ids, is_marked=True)
            found.append(
                Tokens(np.array(ids, self.tokenizer.id_type).tobytes(), scored, starts_document=True, whole=True)
            )
        return found

    def text(self, span: Span, starts_document: bool) -> Tokens:
        tokenizer = self.tokenizer
        is_marked = self.special_tokens and bool(tokenizer.markers.search(span.text))
        if is_marked:
            ids = np.array(tokenizer.encode_marked(as_marked(span.text), continued=not starts_document))
        else:
            ids = tokenizer.encode(span.text, continued=not starts_document)
        self.count_lost(span.text, ids, is_marked)
        opening = tokenizer.opening_for(ids[:1].tolist()) if starts_document else []
        closes_itself = is_marked and span.text.rstrip().endswith(tuple(tokenizer.specials))
        closing = [tokenizer.eot] if tokenizer.documents and not span.continues and not closes_itself else []
        dtype = tokenizer.id_type
        everything = ids_to_bytes(dtype, *opening) + ids.astype(dtype).tobytes() + ids_to_bytes(dtype, *closing)
        # A document's first token isn't scored, since it has no context to be predicted from.
        unscored = max(1, len(opening)) if starts_document else 0
        scored = bytes(unscored).ljust(len(opening) + len(ids) + len(closing), b"\1")
        return Tokens(everything, scored, starts_document, whole=False)

    def count_lost(self, text: str, ids: Any, is_marked: bool) -> None:
        """Some pretrained tokenizers have no id for some bytes, and silently drop them."""
        if isinstance(self.tokenizer, HubTokenizer):
            text = self.tokenizer.markers.sub(" ", text) if is_marked else text  # a special token counts as one byte
            lost = len(text.encode()) - int(self.tokenizer.byte_lengths[ids].sum())
            self.tally["bytes dropped by the model's tokenizer"] += max(lost, 0)


def move_cuts(spans: Iterable[LabelledSpan], tokenizer: Tokenizer) -> Iterator[Item]:
    """A long text is read in chunks. Move each cut to a place where it doesn't change the tokens."""
    held, starts_document = "", True
    for split, span in spans:
        if span.continues:
            text = held + span.text
            cut = tokenizer.last_cut(text)
            if len(text) - cut > MAX_WORD:
                cut = len(text)
            span, held = span._replace(text=text[:cut]), text[cut:]
            if not cut:
                continue
        elif held:
            span, held = span._replace(text=held + span.text), ""
        yield Item(split, span, starts_document)
        starts_document = not span.continues


def jobs(items: Iterable[Item]) -> Iterator[list[Item]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += len(item.span.text) + 64  # 64 stands for each span's fixed overhead
        if size >= CHUNK:
            yield job
            job, size = [], 0
    yield job


def make_tokenizer(name: str, corpus: Corpus) -> Tokenizer:
    if name == "char":
        return char_tokenizer("".join(sorted(corpus.alphabet)), eot=corpus.has_documents)
    if not name.startswith("bpe:"):
        return named_tokenizer(name)
    notice(f"training the {name} tokenizer")
    return train_bpe((span.text for split, span in corpus if split == TRAIN), int(name[4:]), corpus.alphabet)


def write_tokens(corpus: Corpus, tokenizer: Tokenizer, folder: Path, workers: int) -> None:
    """Threads suffice: the tokenizers release the GIL."""

    special_tokens = corpus.reader.special_tokens

    def in_order(pool: ThreadPoolExecutor) -> Iterator[Encoder]:
        pending: deque[Future[Encoder]] = deque()
        for job in jobs(move_cuts(corpus, tokenizer)):
            pending.append(pool.submit(Encoder, tokenizer, special_tokens, job))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with (
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(workers) as pool,
        Bar("tokenizing", corpus.length, "char") as bar,
    ):
        # A document's first token isn't scored, unless it is the end-of-text token that closes the one before.
        opens_otherwise = special_tokens or tokenizer.opening[:1] != [tokenizer.eot]
        masks = corpus.has_chats or (corpus.has_documents and opens_otherwise)
        writers = [Writer(folder / split, tokenizer, masks, stack) for split in ("train", "val")]
        for job in in_order(pool):
            for split, tokens in job.tokens:
                writers[split].add(tokens)
            corpus.reader.tally.update(job.tally)
            bar.advance(job.characters)
        for writer in writers:
            writer.finish()


def prepare(
    folder: Path, files: list[Path], val_files: list[Path], reader: Reader, fraction: float, tokenizer: Tokenizer | str
) -> None:
    """Fill an empty folder. A fraction of 1 puts everything into validation."""
    markers = any_of({END_OF_TEXT, *(() if isinstance(tokenizer, str) else tokenizer.specials)})
    with tempfile.TemporaryFile(dir=folder) as scratch:
        corpus = Corpus(reader, scratch, markers, needs_alphabet=isinstance(tokenizer, str) and is_learnt(tokenizer))
        corpus.split(files, val_files, fraction)
        chosen = make_tokenizer(tokenizer, corpus) if isinstance(tokenizer, str) else tokenizer
        if corpus.has_documents and chosen.eot is None:
            raise BadInput(
                "This model's tokenizer has no end-of-text token to mark documents. Pass one plain text file."
            )
        chosen = with_text_format(chosen, corpus)
        write_tokens(corpus, chosen, folder, cores())
    (folder / "tokenizer.json").write_text(chosen.to_json(), encoding="utf-8")
    written = sorted(folder.iterdir())
    for path in written:
        write_checksums(path)
    meta = {
        "version": DATA_VERSION,
        "dtype": chosen.id_type.str,
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
        "fingerprint": fingerprint_of(folder, [path.name for path in written]),
        "counts": dict(+reader.tally),
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=1), encoding="utf-8")


def with_text_format(tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """A copy that records whether this text is documents or chats, and drops whatever doesn't affect its tokens."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.documents = corpus.has_documents
    tokenizer.template = tokenizer.chat = (tokenizer.chat or HEADINGS) if corpus.has_chats else None
    tokenizer.generation = {}
    if isinstance(tokenizer.template, str):
        tokenizer.find_turn_end()
    else:
        tokenizer.named, tokenizer.other_ends, tokenizer.turn_ends = {}, [], []
    return tokenizer


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
