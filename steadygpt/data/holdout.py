"""Choosing the validation split, so that the model never trains on a validation document.

Documents are compared by a hash of their text, with its white space normalised. So duplicates go to the same split, and
neither the seed nor the model affects it. Text that only overlaps a document isn't detected.
"""

import hashlib
import math
import re
import struct
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from steadygpt.data.chat_records import Chat
from steadygpt.data.chat_template import MARKERS_READ
from steadygpt.data.readers import Reader, Span
from steadygpt.errors import BadInput
from steadygpt.progress_bar import Bar

TRAIN, VAL = 0, 1
BUCKETS = 1 << 16  # a hash's first two bytes. Sizes are summed by bucket, so memory doesn't grow with the documents.
TOLERANCE = 0.2  # the held-out share may differ from val_fraction by this fraction of it
SHORTEST_CUT, SHORTEST_TAIL = 100, 200  # in characters: the shortest document to cut, and the shortest tail to score
DOCUMENT = struct.Struct("<H?q?")  # a scratch file's record: a document's Group, its size, and whether it is left out
MARKERS_IN_CHATS = "special tokens' names in messages, where they are always text"
MARKERS_KEPT = "special tokens' names kept as text (--special_tokens=true reads them as tokens)"
NOT_ASCII, TO_SPACES = bytes(range(128, 256)), bytes.maketrans(b"\t\n\v\f\r", b"     ")
SPACES = re.compile(b"  +")
OTHER_SPACE = re.compile("[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")  # Unicode's
Group = tuple[int, bool]  # documents that are held out together: their bucket, and whether they may be cut
LabelledSpan = tuple[int, Span]  # TRAIN or VAL, and some text


def choose_shares(sizes: Counter[Group], fraction: float) -> dict[Group, float]:
    """Return the fraction of each group to hold out: 1 for whole documents, and less for only their tails.

    A text that is too large to be held out whole has its tail held out. Then the groups in the lowest `fraction` of the
    hash buckets are held out whole. Some may be skipped, or later ones added, to keep the total near the target.
    """
    if len(sizes) == 1 or fraction == 1:
        return dict.fromkeys(sizes, fraction)
    target = fraction * sizes.total()
    large = {group for group, size in sizes.items() if group[1] and size > 2 * TOLERANCE * target}
    shares: dict[Group, float] = {}
    held = 0.0
    for group in sorted(large, key=lambda group: (-sizes[group], group)):
        if held + 1 <= target:
            shares[group] = min(max(fraction, SHORTEST_TAIL / sizes[group]), (target - held) / sizes[group], 1)
            held += shares[group] * sizes[group]

    whole = sorted(sizes.keys() - large)
    if any(sizes[group] > 2 * target for group in whole):  # a huge chat mustn't send all the others to validation
        whole = whole[: math.ceil(2 * fraction * len(whole))]
    for group in whole:
        if held >= (1 - TOLERANCE) * target and group[0] >= fraction * BUCKETS:
            break
        if held + sizes[group] <= (1 + TOLERANCE) * target:
            shares[group] = 1
            held += sizes[group]

    left = sorted(sizes.keys() - shares.keys())
    if held < target / 2 and len(left) > 1:  # there are a few chats or short texts, and none fits
        shares[min(left, key=lambda group: abs(held + sizes[group] - target))] = 1
    elif not left and min(shares.values()) == 1:  # something must be left to train on
        shares.popitem()
    return shares


def normalise(text: str) -> bytes:
    """Replace each run of white space by one space. This takes a third of the time of splitting it into words."""
    text = text if text.isascii() else OTHER_SPACE.sub(" ", text)
    return SPACES.sub(b" ", text.encode().translate(TO_SPACES))


class Corpus:
    """The files' text. split() reads it once to choose the validation text. Iterating reads it again, with labels."""

    def __init__(self, reader: Reader, scratch: IO[bytes], markers: re.Pattern[str], needs_alphabet: bool) -> None:
        """`scratch` is an empty file, and `markers` finds the special tokens' names."""
        self.reader, self.scratch, self.markers, self.needs_alphabet = reader, scratch, markers, needs_alphabet
        self.files: list[tuple[int, Path]] = []
        self.shares: dict[Group, float] = {}
        self.alphabet: set[str] = set()
        self.known_ascii = b""  # the alphabet's ASCII characters. Skipping them is much faster than adding them again.
        self.length, self.has_chats, self.has_documents = 0, False, bool(reader.documents)

    def split(self, files: list[Path], val_files: list[Path], fraction: float) -> None:
        """A fraction of 1 puts everything into validation."""
        val_hashes = set()
        is_one_document = not (val_files or self.has_documents or self.reader.special_tokens)
        for digest, group, size in self.scan(VAL, val_files) if val_files else ():
            val_hashes.add(digest)
            self.scratch.write(DOCUMENT.pack(*group, size, False))
        sizes: Counter[Group] = Counter()
        for digest, group, size in self.scan(TRAIN, files, compares=not is_one_document):
            self.scratch.write(DOCUMENT.pack(*group, size, digest in val_hashes))
            if digest in val_hashes:
                self.reader.tally["training documents left out, since they are also in validation"] += 1
            else:
                sizes[group] += size
        if not sizes:
            raise BadInput("Every training document is also in the validation split. Pass other text for one of them.")
        self.shares = {} if val_files else choose_shares(sizes, fraction)
        if self.has_documents:
            divided = sum(share < 1 for share in self.shares.values())
            self.reader.tally["documents split between training and validation"] += divided

    def scan(self, split: int, files: list[Path], compares: bool = True) -> Iterator[tuple[bytes, Group, int]]:
        """Each document's hash, group and size in characters."""
        length_before = self.length
        with Bar("reading", None, "char") as bar:
            for path in self.reader.readable(files):
                self.files.append((split, path))
                hasher, size, normal_size, documents = hashlib.sha256(), 0, 0, 0
                for span in self.reader.spans(path):
                    self.count_contents(span)
                    bar.advance(len(span.text))
                    size += len(span.text)
                    if compares:  # a document that is alone needs no hash
                        text = span.text if normal_size else span.text.lstrip()
                        normal = normalise(text).rstrip()
                        hasher.update(normal)
                        normal_size += len(normal)
                    if not span.continues:
                        digest, may_be_cut = hasher.digest(), not span.chat and normal_size >= SHORTEST_CUT
                        yield digest, (int.from_bytes(digest[:2]), may_be_cut), size
                        hasher, size, normal_size, documents = hashlib.sha256(), 0, 0, documents + 1
                self.has_documents |= documents > 1
        if self.length == length_before:
            found = "".join(f"\n  {what}: {count:,}" for what, count in (+self.reader.tally).items())
            where = files[0] if len(files) == 1 else files[0].parent
            raise BadInput(f"There is no text in {where}. Pass a file that has some.{found}")

    def count_contents(self, span: Span) -> None:
        self.length += len(span.text)
        self.has_chats |= span.chat is not None
        if self.needs_alphabet and (rest := span.text.encode().translate(None, self.known_ascii)):
            self.alphabet.update(rest.decode())
            self.known_ascii += bytes(set(rest.translate(None, NOT_ASCII)))
        if markers := self.markers.findall(span.text):
            fate = MARKERS_IN_CHATS if span.chat else MARKERS_READ if self.reader.special_tokens else MARKERS_KEPT
            self.reader.tally[fate] += len(markers)

    def __iter__(self) -> Iterator[LabelledSpan]:
        self.scratch.seek(0)
        reader = replace(self.reader, tally=Counter())  # a separate tally, since split() has already counted everything
        for split, path in self.files:
            starts_document = True
            for span in reader.spans(path):
                if starts_document:
                    bucket, may_be_cut, size, is_left_out = DOCUMENT.unpack(self.scratch.read(DOCUMENT.size))
                    share = 1 if split == VAL else self.shares.get((bucket, may_be_cut), 0)
                    cut = int(size * (1 - share)) if share else sys.maxsize  # where validation starts
                if not is_left_out:
                    yield from cut_at(span, cut)
                cut -= len(span.text)
                starts_document = not span.continues


def cut_at(span: Span, cut: int) -> list[LabelledSpan]:
    if cut <= 0:
        return [(VAL, span)]
    if cut > len(span.text):
        return [(TRAIN, span)]
    if not span.chat:
        return [(TRAIN, Span(span.text[:cut])), (VAL, span._replace(text=span.text[cut:]))]
    # This is the only chat. Its last responses are validated on, with all that comes before them as their prompt.
    messages, responses, tools = span.chat
    if len(responses) < 2:
        raise BadInput("There is only one distinct example, so none is left to validate on. Add more of them.")
    count = max(1, len(responses) * cut // len(span.text))
    head = Chat(messages[: responses[count - 1] + 1], responses[:count], tools)
    tail = Chat(messages, responses[count:], tools)
    return [(TRAIN, span._replace(chat=head)), (VAL, span._replace(chat=tail))]
