"""Text to token files, in two streaming passes: one to survey and split, one to tokenize on every core."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from steadygpt.bars import Bar
from steadygpt.datasets.disk_arrays import write_checksums
from steadygpt.datasets.token_files import FORMAT_VERSION, fingerprint_of, id_type
from steadygpt.errors import BadInput, notice
from steadygpt.text.documents import Reader, Span
from steadygpt.text.encodings import CHUNK
from steadygpt.text.tokenizer import TEMPLATE, HubTokenizer, Tokenizer, char_tokenizer
from steadygpt.text.vocabularies import named_tokenizer, train_bpe

SIDES = ("train", "val")
MIN_DOCUMENTS = 20  # with fewer, a split by document is too coarse
MAX_WORD = 1 << 22  # characters in a row with no place at which a BPE surely starts a new token
BPE_SAMPLE = 1 << 28  # characters of the training split that a BPE learns from
Sided = tuple[int, Span]  # 0 for training, 1 for validation
Item = tuple[int, Span, bool, bool]  # also: whether it opens a document, and whether it follows a cut


class Corpus:
    """The text, split into training and validation. Building one reads all of it, and finds its faults."""

    def __init__(
        self,
        files: list[Path],
        val_files: list[Path],
        reader: Reader,
        fraction: float,
        alphabet: bool,
        sides: IO[bytes],
    ) -> None:
        self.files, self.val_files, self.reader, self.sides = files, val_files, reader, sides
        self.chars: set[str] = set()
        self.length, self.chats = 0, False
        counts = [0, 0]  # documents on each side
        with Bar("reading", None, "char") as bar:
            for group, forced in ((files, 0 if val_files else None), (val_files, 1)):
                digest = hashlib.sha256()
                for span in reader.spans(group):
                    self.length += len(span.text)
                    self.chats |= not span.scored
                    self.chars.update(span.text if alphabet else "")
                    digest.update(span.text.encode())
                    bar.advance(len(span.text))
                    if span.end == "document":  # by its text, so that identical documents go the same way
                        side = int(int.from_bytes(digest.digest()[:8]) < fraction * 2**64) if forced is None else forced
                        sides.write(bytes([side]))
                        counts[side] += 1
                        digest = hashlib.sha256()
        if not sum(counts) or (val_files and not all(counts)):
            empty = (val_files if counts[0] else files)[0]
            raise BadInput(
                f"There is no text in {empty if len(files) == 1 else empty.parent}. Pass a file that has some."
            )
        by_document = val_files or fraction == 1 or (sum(counts) >= MIN_DOCUMENTS and all(counts))
        self.cut = None if by_document else int(self.length * (1 - fraction))
        if not by_document and sum(counts) > 1:
            notice(f"{sum(counts)} documents are too few to split whole: validation is the tail of the text.")

    def __iter__(self) -> Iterator[Sided]:
        self.sides.seek(0)
        reader = replace(self.reader, tally=Counter())  # the survey has counted already
        side, seen = None, 0
        for span in (span for group in (self.files, self.val_files) for span in reader.spans(group)):
            if self.cut is None:
                side = self.sides.read(1)[0] if side is None else side
                yield side, span
                side = None if span.end == "document" else side
            elif seen < self.cut <= seen + len(span.text):
                head, tail = span.text[: self.cut - seen], span.text[self.cut - seen :]
                yield 0, Span(head, "document", span.scored)
                if tail:
                    yield 1, span._replace(text=tail)
            elif span.text or seen != self.cut:
                yield int(seen >= self.cut), span
            seen += len(span.text)


def recut(spans: Iterable[Sided], tokenizer: Tokenizer) -> Iterator[Item]:
    """Move the cuts in long texts to places where they change no token."""
    held, opens, continued = "", True, False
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
        yield side, span, opens, continued
        opens, continued = span.end == "document", span.end == "more"


def jobs(items: Iterable[Item]) -> Iterator[list[Item]]:
    job, size = [], 0
    for item in items:
        job.append(item)
        size += len(item[1].text) + 64  # a short span costs more than its characters
        if size >= CHUNK:
            yield job
            job, size = [], 0
    yield job


class Writer:
    """Appends to one side's files."""

    def __init__(self, folder: Path, side: str, tokenizer: Tokenizer, stack: contextlib.ExitStack) -> None:
        kinds = ["bin"]
        if tokenizer.documents:
            kinds.append("ends")
        if tokenizer.template:
            kinds.append("scored")
        self.files = {kind: stack.enter_context((folder / f"{side}.{kind}").open("wb")) for kind in kinds}
        self.tokenizer, self.dtype, self.count = tokenizer, id_type(tokenizer), 0
        if tokenizer.documents:
            self.write([tokenizer.eot], False)

    def write(self, ids: Any, scored: bool) -> None:
        self.files["bin"].write(np.asarray(ids, self.dtype).tobytes())
        if "scored" in self.files:
            self.files["scored"].write(bytes([scored]) * len(ids))
        self.count += len(ids)

    def add(self, span: Span, opens: bool, ids: np.ndarray) -> None:
        if opens and self.tokenizer.bos:
            self.write(self.tokenizer.bos, False)
        self.write(ids, span.scored)
        if self.tokenizer.documents and span.end in ("turn", "document"):
            self.write([self.tokenizer.eot], span.scored)
            if span.end == "document":
                self.files["ends"].write((self.count - 1).to_bytes(8, "little"))


def make_tokenizer(name: str, corpus: Corpus, documents: bool) -> Tokenizer:
    if name == "char":
        return char_tokenizer("".join(sorted(corpus.chars)), eot=documents)
    if not name.startswith("bpe:"):
        return named_tokenizer(name)

    def training_text() -> Iterator[str]:
        room = BPE_SAMPLE
        for text in (span.text for side, span in corpus if side == 0):
            yield text
            if (room := room - len(text)) <= 0:
                return

    notice(f"training the {name} tokenizer")
    return train_bpe(training_text(), int(name[4:]))


def write_tokens(corpus: Corpus, tokenizer: Tokenizer, folder: Path, workers: int) -> None:
    """Threads suffice: the tokenizers release the interpreter's lock."""

    def encode(job: list[Item]) -> list[tuple[Item, np.ndarray]]:
        return [(item, tokenizer.encode(item[1].text, item[3])) for item in job]

    def in_order(pool: ThreadPoolExecutor) -> Iterator[tuple[Item, np.ndarray]]:
        pending: deque[Future[list[tuple[Item, np.ndarray]]]] = deque()
        for job in jobs(recut(corpus, tokenizer)):
            pending.append(pool.submit(encode, job))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    with (
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(workers) as pool,
        Bar("tokenizing", corpus.length, "char") as bar,
    ):
        writers = [Writer(folder, side, tokenizer, stack) for side in SIDES]
        for (side, span, opens, _), ids in in_order(pool):
            writers[side].add(span, opens, ids)
            bar.advance(len(span.text))
            if isinstance(tokenizer, HubTokenizer):  # some have no id for some bytes, and drop them unasked
                lost = len(span.text.encode()) - int(tokenizer.byte_lengths[ids].sum())
                corpus.reader.tally["bytes dropped by the model's tokenizer"] += max(lost, 0)


def prepare(
    folder: Path, files: list[Path], val_files: list[Path], reader: Reader, fraction: float, tokenizer: Tokenizer | str
) -> None:
    """Fill an empty folder. A fraction of 1 puts everything into validation."""
    documents = bool(reader.documents)
    with tempfile.TemporaryFile(dir=folder) as sides:  # a byte for each document, kept out of memory
        corpus = Corpus(files, val_files, reader, fraction, tokenizer == "char", sides)
        chosen = make_tokenizer(tokenizer, corpus, documents) if isinstance(tokenizer, str) else tokenizer
        if documents and chosen.eot is None:
            raise BadInput(
                "This model's tokenizer has no end-of-text token to mark documents. Pass one plain text file."
            )
        chosen.documents, chosen.template = documents, TEMPLATE if corpus.chats else None
        write_tokens(corpus, chosen, folder, cores())
    (folder / "tokenizer.json").write_text(chosen.to_json(), encoding="utf-8")
    written = sorted(folder.iterdir())
    for path in written:
        write_checksums(path)
    meta = {
        "version": FORMAT_VERSION,
        "dtype": id_type(chosen),
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
        "fingerprint": fingerprint_of(folder, [path.name for path in written]),
        "counts": dict(+reader.tally),
    }
    (folder / "meta.json").write_text(json.dumps(meta, indent=1), encoding="utf-8")
    for what, count in (+reader.tally).items():
        notice(f"{what}: {count:,}")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
