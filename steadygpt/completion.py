"""Samples as text: decoding tokens as they reach the host, ending at a stop string, and printing."""

import codecs
import itertools
import json
from collections.abc import Iterator

import torch
from torch import Tensor

from steadygpt.data.tokenizer import Tokenizer

READ_EVERY = 8  # tokens between copies to the CPU, since each copy waits for the GPU
SEPARATOR = "-" * 15


class Completion:
    """One sample's text, as its tokens reach the host."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")  # buffers an incomplete character
        self.tokens: list[int] = []
        self.end_tokens: list[int] = []  # the end token, if the sample ended with one
        self.text = self.finish = ""

    def add(self, token: int) -> None:
        if self.finish:
            return
        if token in self.tokenizer.ends:
            self.end_tokens.append(token)
            self.end("end_of_text")
            return
        self.tokens.append(token)
        searched = self.final_length()
        self.text += self.decoder.decode(self.tokenizer.pieces[token])
        if found := [at for stop in self.stops if (at := self.text.find(stop, searched)) >= 0]:
            self.text, self.finish = self.text[: min(found)], "stop"

    def end(self, reason: str) -> None:
        if not self.finish:
            self.text, self.finish = self.text + self.decoder.decode(b"", final=True), reason

    def final_length(self) -> int:
        """How many characters are safe to print. The rest could still turn out to be the start of a stop string."""
        return max(0, len(self.text) - (0 if self.finish else max(map(len, self.stops), default=1) - 1))


def read_completions(
    columns: Iterator[Tensor], count: int, tokenizer: Tokenizer, stops: list[str]
) -> Iterator[list[Completion]]:
    """`columns` yields the next token of each sample, (count, 1). Yield the samples so far every few tokens, and once
    more when all have finished."""
    samples = [Completion(tokenizer, stops) for _ in range(count)]
    while not all(sample.finish for sample in samples) and (few := list(itertools.islice(columns, READ_EVERY))):
        for sample, tokens in zip(samples, torch.cat(few, dim=1).tolist(), strict=True):
            for token in tokens:
                sample.add(token)
        yield samples
    for sample in samples:
        sample.end("length")
    yield samples


def show(growing: Iterator[list[Completion]], prompt: str, echo: str, as_json: bool) -> str:
    """Print each sample after `echo`, and return the last one's text. A single sample is printed as it grows."""
    first = next(growing)
    growing = itertools.chain([first], growing)
    if len(first) > 1 or as_json:
        *_, samples = growing
        for sample in samples:
            record = {"prompt": prompt, "completion": sample.text, "tokens": sample.tokens, "finish": sample.finish}
            print(json.dumps(record) if as_json else f"{echo}{sample.text}\n{SEPARATOR}", flush=True)
        return samples[-1].text
    shown = ""
    print(echo, end="")
    for (sample,) in growing:
        print(sample.text[len(shown) : sample.final_length()], end="", flush=True)
        shown = sample.text[: sample.final_length()]
    print(flush=True)
    return shown
