"""Text to token files, in two streaming passes: one to validate and split it, and one to tokenize on every core."""

import contextlib
import copy
import hashlib
import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from steadygpt.data.chat_records import Chat
from steadygpt.data.chat_template import (
    END_OF_TEXT,
    HEADINGS,
    MARKERS_READ,
    any_of,
    as_marked,
    encode_example,
    examples_of,
    restore,
)
from steadygpt.data.readers import CHUNK, ENDINGS, Reader, Span, ending
from steadygpt.data.token_files import fingerprint_of, id_type, write_checksums
from steadygpt.data.tokenizer import HubTokenizer, Tokenizer, char_tokenizer, named_tokenizer, train_bpe
from steadygpt.errors import BadInput, notice
from steadygpt.old_formats import DATA_VERSION
from steadygpt.progress_bar import Bar

SIDES = ("train", "val")
MAX_WORD = 1 << 22  # characters in a row with no place at which a BPE surely starts a new token
BPE_SAMPLE = 1 << 28  # characters of the training split that a BPE learns from


TRAIN, VAL = 0, 1
MANY_FILES = 20  # among fewer, validation draws on each one
LARGE_SHARE = 0.1  # and among more, on each that holds this much of the text
LONG_TEXT = 2000  # characters. A shorter one, among a few like it, is a note or a poem, and stays whole.
Sided = tuple[int, Span]


@dataclass
class Source:
    path: Path
    side: int | None  # None if it has to be split
    length: int = 0
    documents: int = 0
    lowest: int = 2**64  # of its documents' hashes
    highest: int = -1
    cut: int | None = None  # in one long text, the characters that come before validation's


class Corpus:
    """A document goes to a side by a hash of its text, so that identical ones go together."""

    def __init__(
        self,
        files: list[Path],
        val_files: list[Path],
        reader: Reader,
        fraction: float,
        tokenizer: Tokenizer | str,
        hashes: IO[bytes],  # an empty file, to keep one for each document out of memory
    ) -> None:
        self.reader, self.fraction, self.hashes = reader, fraction, hashes
        self.alphabet = tokenizer == "char"
        self.markers = any_of({END_OF_TEXT, *(tokenizer.specials if isinstance(tokenizer, Tokenizer) else ())})
        self.chars: set[str] = set()
        self.chats = False
        self.moved: dict[int, int] = {}  # the side of each hash that goes against the rule
        self.sources: list[Source] = []
        with Bar("reading", None, "char") as bar:
            self.survey(files, TRAIN if val_files else VAL if fraction == 1 else None, bar)
            if val_files:
                self.survey(val_files, VAL, bar)
        if self.sources[0].side is None:
            self.hold_out()
        self.documents = bool(reader.documents) or any(source.documents > 1 for source in self.sources)

    @property
    def length(self) -> int:
        return sum(source.length for source in self.sources)

    def survey(self, files: list[Path], side: int | None, bar: Bar) -> None:
        sources = [Source(path, side) for path in self.reader.readable(files)]
        for source in sources:
            digest = hashlib.sha256()
            for span in self.reader.spans(source.path):
                source.length += len(span.text)
                self.chats |= span.chat is not None
                self.chars.update(span.text if self.alphabet else "")
                self.count_markers(span)
                digest.update(span.text.encode())
                bar.advance(len(span.text))
                if span.end == "document":
                    self.hashes.write(digest.digest()[:8])
                    number, digest = int.from_bytes(digest.digest()[:8]), hashlib.sha256()
                    source.lowest, source.highest = min(source.lowest, number), max(source.highest, number)
                    source.documents += 1
        if not any(source.documents for source in sources):
            found = "".join(f"\n  {what}: {count:,}" for what, count in (+self.reader.tally).items())
            where = files[0] if len(files) == 1 else files[0].parent
            raise BadInput(f"There is no text in {where}. Pass a file that has some.{found}")
        self.sources += [source for source in sources if source.documents]

    def count_markers(self, span: Span) -> None:
        if span.chat:
            fate = "special tokens' names in messages, where they are always text"
        elif self.reader.special_tokens:
            fate = MARKERS_READ
        else:
            fate = "special tokens' names kept as text (--special_tokens=true reads them as tokens)"
        self.reader.tally[fate] += len(self.markers.findall(span.text))

    def hold_out(self) -> None:
        sources, length = self.sources, self.length
        is_lone_text = len(sources) == 1 and not self.chats  # even as a record, it has no other way to be split
        for source in sources:
            if len(sources) >= MANY_FILES and source.length <= length * LARGE_SHARE:
                continue
            is_long = ending(source.path) not in ENDINGS and source.length >= min(LONG_TEXT, length / 4)
            if source.documents == 1 and (is_long or is_lone_text):
                source.cut = int(source.length * (1 - self.fraction))
            else:
                self.put_on_both_sides([source])
        cut = sum(source.cut is not None for source in sources)
        if cut and self.reader.documents:
            self.reader.tally["texts whose tails are held out for validation"] = cut
        if not cut and not self.put_on_both_sides(sources):
            notice("warning: there is only one distinct document, so validation repeats it. Add more of them.")
            for source in sources:
                source.side = TRAIN
            self.sources = [*sources, replace(sources[0], side=VAL)]

    def put_on_both_sides(self, sources: list[Source]) -> bool:
        """If their hashes leave a side empty, it gets the document that came nearest. False if all are the same."""
        lowest, highest = min(source.lowest for source in sources), max(source.highest for source in sources)
        if lowest != highest and self.by_hash(lowest) == TRAIN:
            self.moved[lowest] = VAL
        if lowest != highest and self.by_hash(highest) == VAL:
            self.moved[highest] = TRAIN
        return lowest != highest

    def by_hash(self, number: int) -> int:
        return VAL if number < self.fraction * 2**64 else TRAIN

    def __iter__(self) -> Iterator[Sided]:
        self.hashes.seek(0)
        reader = replace(self.reader, tally=Counter())  # the survey has counted already
        for source in self.sources:
            sided = self.by_document(reader.spans(source.path), source.side)
            yield from sided if source.cut is None else cut_at((span for _, span in sided), source.cut)

    def by_document(self, spans: Iterator[Span], forced: int | None) -> Iterator[Sided]:
        side = None
        for span in spans:
            if side is None:
                number = int.from_bytes(self.hashes.read(8))
                side = self.moved.get(number, self.by_hash(number)) if forced is None else forced
            yield side, span
            if span.end == "document":
                side = None


def cut_at(spans: Iterator[Span], cut: int) -> Iterator[Sided]:
    seen = 0
    for span in spans:
        if seen < cut <= seen + len(span.text):
            yield TRAIN, Span(span.text[: cut - seen])
            if tail := span.text[cut - seen :]:
                yield VAL, span._replace(text=tail)
        elif span.text or seen != cut:
            yield VAL if seen >= cut else TRAIN, span
        seen += len(span.text)


class Tokens(NamedTuple):
    ids: np.ndarray | list[int]
    scored: bytes  # 1 for each that the loss counts
    opens: bool  # a document; else they go on with one
    whole: bool  # their document may not be split


class Writer:
    def __init__(self, stem: Path, tokenizer: Tokenizer, masks: bool, stack: contextlib.ExitStack) -> None:
        wanted = {"bin": True, "ends": tokenizer.documents, "scored": masks, "whole": bool(tokenizer.template)}
        self.files = {kind: stack.enter_context(open(f"{stem}.{kind}", "wb")) for kind in wanted if wanted[kind]}  # noqa: SIM115
        self.eot, self.dtype = tokenizer.eot, id_type(tokenizer)
        self.count, self.last = 0, -1  # how many ids are written, and the last of them

    def add(self, tokens: Tokens) -> None:
        ids, scored = tokens.ids, tokens.scored
        if tokens.opens and "ends" in self.files:
            self.start_document(ids[0])
            ids, scored = ids[1:], scored[1:]
            if "whole" in self.files:
                self.files["whole"].write(bytes([tokens.whole]))
        self.write(ids, scored)

    def finish(self) -> None:
        if "ends" in self.files and self.eot is not None:
            self.start_document(self.eot)

    def start_document(self, first: int) -> None:
        """Write its first token, unless that is the end-of-text token that has just closed the one before."""
        follows_one = self.count > 0
        if not first == self.last == self.eot:
            self.write([first], b"\0")
        if follows_one:
            self.files["ends"].write((self.count - 1).to_bytes(8, "little"))

    def write(self, ids: np.ndarray | list[int], scored: bytes) -> None:
        self.files["bin"].write(np.asarray(ids, self.dtype).tobytes())
        if "scored" in self.files:
            self.files["scored"].write(scored)
        if len(ids):
            self.count, self.last = self.count + len(ids), ids[-1]


class Item(NamedTuple):
    side: int
    span: Span
    opens: bool  # a document; else it follows a cut


class Encoder:
    """One job's spans to tokens, with a tally of its own, since jobs run side by side."""

    def __init__(self, tokenizer: Tokenizer, special_tokens: bool, job: list[Item]) -> None:
        self.tokenizer, self.special_tokens = tokenizer, special_tokens
        self.tally: Counter[str] = Counter()
        self.characters = sum(len(item.span.text) for item in job)
        self.tokens: list[tuple[int, Tokens]] = []  # with their side
        for side, span, opens in job:
            found = self.chat(span.chat, span) if span.chat else [self.text(span, opens)]
            self.tokens += [(side, tokens) for tokens in found]

    def chat(self, chat: Chat, span: Span) -> list[Tokens]:
        try:
            examples = examples_of(chat, self.tokenizer, self.tally)
        except BadInput as error:
            raise BadInput(f"{span.place}: {error}") from None
        found = []
        for example in examples:
            ids, scored = encode_example(example, self.tokenizer)
            self.count_lost(restore(example.text), ids, is_marked=True)
            found.append(Tokens(ids, scored, opens=True, whole=True))
        return found

    def text(self, span: Span, opens: bool) -> Tokens:
        tokenizer = self.tokenizer
        is_marked = self.special_tokens and bool(tokenizer.markers.search(span.text))
        if is_marked:
            ids = np.array(tokenizer.encode_marked(as_marked(span.text), continued=not opens))
        else:
            ids = tokenizer.encode(span.text, continued=not opens)
        self.count_lost(span.text, ids, is_marked)
        opening = tokenizer.opening_for(ids[:1].tolist()) if opens else []
        closes_itself = is_marked and span.text.rstrip().endswith(tuple(tokenizer.specials))
        closing = [tokenizer.eot] if tokenizer.documents and span.end != "more" and not closes_itself else []
        ids = np.concatenate([np.array(opening, np.int64), ids, np.array(closing, np.int64)])
        unscored = max(1, len(opening)) if opens else 0  # nothing of this document comes before its first token
        return Tokens(ids, bytes(unscored).ljust(len(ids), b"\1"), opens, whole=False)

    def count_lost(self, text: str, ids: Any, is_marked: bool) -> None:
        """Some pretrained tokenizers have no id for some bytes, and drop them unasked."""
        if isinstance(self.tokenizer, HubTokenizer):
            text = self.tokenizer.markers.sub(" ", text) if is_marked else text  # a special token counts as one byte
            lost = len(text.encode()) - int(self.tokenizer.byte_lengths[ids].sum())
            self.tally["bytes dropped by the model's tokenizer"] += max(lost, 0)


def recut(spans: Iterable[Sided], tokenizer: Tokenizer) -> Iterator[Item]:
    """Move the cuts in long texts to places where they change no token."""
    held, opens = "", True
    for side, span in spans:
        if span.end == "more":
            text = held + span.text
            cut = tokenizer.last_cut(text)
            span, held = span._replace(text=text[:cut]), text[cut:]
            if len(held) > MAX_WORD:
                raise BadInput(
                    f"{held[:40]!r} runs on for over {MAX_WORD:,} characters unbroken. Use --tokenizer=byte."
                )
            if not cut:
                continue
        elif held:
            span, held = span._replace(text=held + span.text), ""
        yield Item(side, span, opens)
        opens = span.end != "more"


def jobs(items: Iterable[Item]) -> Iterator[list[Item]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += len(item.span.text) + 64  # a short span costs more than its characters
        if size >= CHUNK:
            yield job
            job, size = [], 0
    yield job


def make_tokenizer(name: str, corpus: Corpus) -> Tokenizer:
    if name == "char":
        return char_tokenizer("".join(sorted(corpus.chars)), eot=corpus.documents)
    if not name.startswith("bpe:"):
        return named_tokenizer(name)

    def training_text() -> Iterator[str]:
        room = BPE_SAMPLE
        for text in (span.text for side, span in corpus if side == TRAIN):
            yield text
            if (room := room - len(text)) <= 0:
                return

    notice(f"training the {name} tokenizer")
    return train_bpe(training_text(), int(name[4:]))


def write_tokens(corpus: Corpus, tokenizer: Tokenizer, folder: Path, workers: int) -> None:
    """Threads suffice: the tokenizers release the interpreter's lock."""

    special_tokens = corpus.reader.special_tokens

    def in_order(pool: ThreadPoolExecutor) -> Iterator[Encoder]:
        pending: deque[Future[Encoder]] = deque()
        for job in jobs(recut(corpus, tokenizer)):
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
        masks = corpus.chats or (corpus.documents and special_tokens)
        writers = [Writer(folder / side, tokenizer, masks, stack) for side in SIDES]
        for job in in_order(pool):
            for side, tokens in job.tokens:
                writers[side].add(tokens)
            corpus.reader.tally.update(job.tally)
            bar.advance(job.characters)
        for writer in writers:
            writer.finish()


def prepare(
    folder: Path, files: list[Path], val_files: list[Path], reader: Reader, fraction: float, tokenizer: Tokenizer | str
) -> None:
    """Fill an empty folder. A fraction of 1 puts everything into validation."""
    with tempfile.TemporaryFile(dir=folder) as hashes:
        corpus = Corpus(files, val_files, reader, fraction, tokenizer, hashes)
        chosen = make_tokenizer(tokenizer, corpus) if isinstance(tokenizer, str) else tokenizer
        if corpus.documents and chosen.eot is None:
            raise BadInput(
                "This model's tokenizer has no end-of-text token to mark documents. Pass one plain text file."
            )
        chosen = laid_out(chosen, corpus)
        write_tokens(corpus, chosen, folder, cores())
    (folder / "tokenizer.json").write_text(chosen.to_json(), encoding="utf-8")
    written = sorted(folder.iterdir())
    for path in written:
        write_checksums(path)
    meta = {
        "version": DATA_VERSION,
        "dtype": id_type(chosen),
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
        "fingerprint": fingerprint_of(folder, [path.name for path in written]),
        "counts": dict(+reader.tally),
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=1), encoding="utf-8")
    for what, count in (+reader.tally).items():
        notice(f"{what}: {count:,}")


def laid_out(tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """A copy that says how this text is laid out, and holds nothing that doesn't shape its tokens."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.documents = corpus.documents
    tokenizer.template = tokenizer.chat = (tokenizer.chat or HEADINGS) if corpus.chats else None
    if not isinstance(tokenizer.template, str):
        tokenizer.named, tokenizer.other_ends = {}, []
    return tokenizer


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
