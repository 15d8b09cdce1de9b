"""Which documents are validated on. Validation is text that the model never trains on.

Documents are compared with their white space normalised, by a hash of their text. So copies go to the same split, and
neither the seed nor the model plays a part.
"""

import hashlib
import re
import struct
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

from steadygpt.data.chat_records import Chat
from steadygpt.data.chat_template import MARKERS_READ
from steadygpt.data.readers import Reader, Span
from steadygpt.errors import BadInput
from steadygpt.progress_bar import Bar

TRAIN, VAL = 0, 1
BUCKETS = 1 << 18  # ranges of hashes. Sizes are summed for each, so that memory doesn't grow with the documents.
TOLERANCE = 0.2  # by how much of val_fraction the share that is held out may miss it
SHORTEST_TAIL = 200  # characters. A text is cut only if it is twice as long.
RECORD = struct.Struct("<Qq?")  # a Document on disk
MARKERS_IN_CHATS = "special tokens' names in messages, where they are always text"
MARKERS_KEPT = "special tokens' names kept as text (--special_tokens=true reads them as tokens)"
Sided = tuple[int, Span]  # TRAIN or VAL, and some text


class Group(NamedTuple):
    """Documents that are held out together, or not at all. Copies are in the same group."""

    bucket: int
    can_be_cut: bool


class Document(NamedTuple):
    hash: int
    size: int  # in characters
    can_be_cut: bool

    @property
    def group(self) -> Group:
        return Group(self.hash * BUCKETS >> 64, self.can_be_cut)


def choose_shares(sizes: Counter[Group], fraction: float) -> dict[Group, float]:
    """The groups that are held out, with the share of each: 1 for whole documents, and less for their tails.

    A text that is too large to be held out whole gives its tail. Then come the groups in the lowest `fraction` of the
    buckets. Groups are skipped, or the next ones added, to keep the total near the target.
    """
    target = fraction * sizes.total()
    large = {group for group, size in sizes.items() if group.can_be_cut and size > 2 * TOLERANCE * target}
    shares, held = {}, 0.0
    for group in [*sorted(large), *sorted(sizes.keys() - large)]:
        if group not in large and group.bucket >= fraction * BUCKETS and held >= (1 - TOLERANCE) * target:
            break
        share = max(fraction, min(SHORTEST_TAIL, target) / sizes[group]) if group in large else 1
        if held + share * sizes[group] <= (1 + TOLERANCE) * target:
            shares[group] = share
            held += share * sizes[group]
    left = sorted(sizes.keys() - shares.keys(), key=lambda group: (sizes[group], group))
    if held < target / 2 and len(left) > 1:  # a few chats, none of which fits
        shares[left[0]] = 1
    elif not left and not large:  # something must be left to train on
        shares.popitem()
    return shares


def documents_in(spans: Iterator[Span]) -> Iterator[Document]:
    digest, size, normalised_size = hashlib.sha256(), 0, 0
    for span in spans:
        words = " ".join(span.text.split())
        if words and normalised_size and span.text[0].isspace():  # a span that goes on never ends in white space
            words = " " + words
        digest.update(words.encode())
        size += len(span.text)
        normalised_size += len(words)
        if not span.goes_on:
            yield Document(
                int.from_bytes(digest.digest()[:8]), size, not span.chat and normalised_size >= 2 * SHORTEST_TAIL
            )
            digest, size, normalised_size = hashlib.sha256(), 0, 0


class Corpus:
    """The files' text. It is read once to choose the validation text, and then again with each span's split."""

    def __init__(self, reader: Reader, scratch: IO[bytes], markers: re.Pattern[str], needs_alphabet: bool) -> None:
        """`scratch` is an empty file for the Documents, and `markers` finds the special tokens' names."""
        self.reader, self.scratch, self.markers, self.needs_alphabet = reader, scratch, markers, needs_alphabet
        self.files: list[tuple[int, Path]] = []
        self.val_hashes: set[int] = set()
        self.shares: dict[Group, float] = {}
        self.alphabet: set[str] = set()
        self.length, self.has_chats, self.has_documents = 0, False, bool(reader.documents)

    def split(self, files: list[Path], val_files: list[Path], fraction: float) -> None:
        """A fraction of 1 puts everything into validation."""
        if val_files:
            self.val_hashes = {document.hash for document in self.survey(VAL, val_files)}
        sizes: Counter[Group] = Counter()
        for document in self.survey(TRAIN, files):
            if document.hash in self.val_hashes:
                self.reader.tally["training documents left out, since they are also in validation"] += 1
            else:
                sizes[document.group] += document.size
        if not sizes:
            raise BadInput("Every training document is also in the validation split. Pass other text for one of them.")
        if val_files:
            return
        self.shares = (
            choose_shares(sizes, fraction) if len(sizes) > 1 and fraction < 1 else dict.fromkeys(sizes, fraction)
        )
        if self.has_documents:
            self.reader.tally["texts whose tails are held out"] += sum(share < 1 for share in self.shares.values())

    def survey(self, side: int, files: list[Path]) -> Iterator[Document]:
        length_before = self.length
        with Bar("reading", None, "char") as bar:
            for path in self.reader.readable(files):
                self.files.append((side, path))
                for number, document in enumerate(documents_in(self.read_first_time(path, bar))):
                    self.has_documents |= number > 0
                    self.scratch.write(RECORD.pack(*document))
                    yield document
        if self.length == length_before:
            found = "".join(f"\n  {what}: {count:,}" for what, count in (+self.reader.tally).items())
            where = files[0] if len(files) == 1 else files[0].parent
            raise BadInput(f"There is no text in {where}. Pass a file that has some.{found}")

    def read_first_time(self, path: Path, bar: Bar) -> Iterator[Span]:
        for span in self.reader.spans(path):
            self.length += len(span.text)
            self.has_chats |= span.chat is not None
            if self.needs_alphabet:
                self.alphabet.update(span.text)
            if markers := self.markers.findall(span.text):
                fate = MARKERS_IN_CHATS if span.chat else MARKERS_READ if self.reader.special_tokens else MARKERS_KEPT
                self.reader.tally[fate] += len(markers)
            bar.advance(len(span.text))
            yield span

    def __iter__(self) -> Iterator[Sided]:
        self.scratch.seek(0)
        reader = replace(self.reader, tally=Counter())  # the survey has counted already
        for side, path in self.files:
            opens = True
            for span in reader.spans(path):
                if opens:
                    document = Document(*RECORD.unpack(self.scratch.read(RECORD.size)))
                    share = 1 if side == VAL else self.shares.get(document.group, 0)
                    cut = int(document.size * (1 - share)) if share else sys.maxsize  # where validation starts
                if side == VAL or document.hash not in self.val_hashes:
                    yield from cut_at(span, cut)
                cut -= len(span.text)
                opens = not span.goes_on


def cut_at(span: Span, cut: int) -> list[Sided]:
    if cut <= 0:
        return [(VAL, span)]
    if cut > len(span.text):
        return [(TRAIN, span)]
    if not span.chat:
        return [(TRAIN, Span(span.text[:cut])), (VAL, span._replace(text=span.text[cut:]))]
    # The only chat there is. Its last responses are validated on, with all that comes before them as their prompt.
    messages, responses, tools = span.chat
    if len(responses) < 2:
        raise BadInput(
            "There is only one distinct example, so none is left to validate on. Add more, or a val_dataset."
        )
    count = max(1, len(responses) * cut // len(span.text))
    head, tail = (
        Chat(messages[: responses[count - 1] + 1], responses[:count], tools),
        Chat(messages, responses[count:], tools),
    )
    return [(TRAIN, span._replace(chat=head)), (VAL, span._replace(chat=tail))]
