"""Generate text from a trained model.

python sample.py [--out_dir=RUN | --init_from=gpt2] [--start=TEXT | --start=FILE:path]
"""

if __name__ == "__main__":
    __import__("gc").disable()  # a third of torch's import time is garbage collection; run_script turns it back on

import codecs
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor

from model import GPT
from steadygpt.device import Device
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.fast.decoding import InferenceSettings, cuda_graph
from steadygpt.settings import AUTO, Count, Natural, NonNegative, build, parse, warn_unused
from steadygpt.text.encodings import open_text
from steadygpt.text.tokenizer import Tokenizer
from steadygpt.weights.loading import SourceSettings

LOOK_EVERY = 8  # tokens between the host's looks at what was drawn
RULE = "-" * 15


@dataclass
class Sampling:
    """Sampling"""

    start: str = AUTO  # the prompt, or FILE:path; a newline, or a fresh document if the model knows documents
    num_samples: Count = 10  # decoded together, as one batch
    max_new_tokens: Natural = 500  # the longest a sample may grow
    temperature: NonNegative = 0.8  # divides the logits; 0 always takes the likeliest token
    top_k: Natural = 200  # draw among this many likeliest tokens; 0 for all
    top_p: Annotated[float, "> 0", "<= 1"] = 1.0  # then among the fewest that hold this much probability
    min_p: Annotated[float, ">= 0", "<= 1"] = 0.0  # and at least this share of the likeliest token's
    repetition_penalty: Annotated[float, "> 0", "<= 100"] = 1.0  # above 1, discourages tokens already in the text
    stop: list[str] = field(default_factory=list)  # a sample ends before this text; may be repeated
    seed: Natural = 1337  # of the draws
    json: bool = False  # print one JSON object a sample


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))


def draw(logits: Tensor, s: Sampling, generator: torch.Generator) -> Tensor:
    """One token for each row of logits (B, V), as (B, 1), without leaving the device."""
    if s.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    # Only the k survivors take part, best first. Masking by value would let ties in, and is far slower.
    scores, candidates = logits.topk(min(s.top_k or logits.size(-1), logits.size(-1)))
    # fp32, since multinomial on fp16 can return a zero's index. The best score is 0, so nothing overflows.
    gaps = (scores.float() - scores[:, :1].float()).nan_to_num(nan=0.0, neginf=-math.inf)
    probabilities = (gaps / min(max(s.temperature, 1e-30), 1e30)).softmax(-1)
    if s.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < s.top_p
    if s.min_p > 0:
        probabilities *= probabilities >= s.min_p * probabilities[:, :1]
    choice = torch.multinomial(probabilities, 1, generator=generator)
    # Should a kernel ever pick a zero all the same, take the best candidate instead.
    return candidates.gather(1, choice * (probabilities.gather(1, choice) > 0))


def next_logits(model: GPT, cache: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    """Put tokens (B, T) into the cache's slots (1, T), and return the logits (B, V) that follow the last."""
    return model.logits(model.features(tokens, slots, cache)[:, -1])


@torch.inference_mode()
def generate(model: GPT, prompt: list[int], s: Sampling, device: Device) -> Iterator[Tensor]:
    """Yield the next token of every sample, (B, 1), again and again. Nothing here waits for the device."""
    block, length = model.config.block_size, len(prompt) + s.max_new_tokens
    tokens = torch.zeros(s.num_samples, length, dtype=device.indices, device=device.where)
    tokens[:, : len(prompt)] = torch.tensor(prompt)
    cache = model.new_cache(s.num_samples, min(block, length), device.floats)
    slots = torch.arange(cache.size(-2), device=device.where)[None]
    generator = torch.Generator(device.where).manual_seed(s.seed)
    # A CUDA graph has fixed shapes, so it reads the whole cache and masks what is not yet filled.
    replay = cuda_graph(functools.partial(next_logits, model, cache)) if tokens.is_cuda else None
    first = cached = max(0, len(prompt) - block)  # the cache holds tokens[first:cached]
    for end in range(len(prompt), length):
        if end - first > block:  # full: keep the later half of the context, and fill again
            first = cached = end - max(1, block // 2)
        new, places = tokens[:, cached:end], slots[:, cached - first : end - first]
        visible = cache[..., : end - first, :]
        if end == len(prompt):  # the samples share their prompt, so it is read once
            logits = next_logits(model, visible[:, :, :1], new[:1], places).expand(s.num_samples, -1)
            visible[:, :, 1:] = visible[:, :, :1]
        elif replay and end - cached == 1:
            logits = replay(new, places)
        else:
            logits = next_logits(model, visible, new, places)
        if s.repetition_penalty != 1:
            logits = penalize(logits.float(), tokens[:, :end].long(), s.repetition_penalty)
        tokens[:, end : end + 1], cached = draw(logits, s, generator), end
        yield tokens[:, end : end + 1]


class Completion:
    """One sample's text, as its tokens reach the host."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, stops
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")  # holds back half a character
        self.tokens: list[int] = []
        self.text = self.finish = ""

    def add(self, token: int) -> None:
        if self.finish:
            return
        if token == self.tokenizer.eot:
            self.end("end_of_text")
            return
        self.tokens.append(token)
        searched = self.settled()
        self.text += self.decoder.decode(self.tokenizer.pieces[token])
        if found := [at for stop in self.stops if (at := self.text.find(stop, searched)) >= 0]:
            self.text, self.finish = self.text[: min(found)], "stop"

    def end(self, reason: str) -> None:
        if not self.finish:
            self.text, self.finish = self.text + self.decoder.decode(b"", final=True), reason

    def settled(self) -> int:
        """How much of the text can no longer turn out to be the start of a stop string."""
        return max(0, len(self.text) - (0 if self.finish else max(map(len, self.stops), default=1) - 1))


def complete(
    model: GPT, tokenizer: Tokenizer, prompt: list[int], s: Sampling, device: Device
) -> Iterator[list[Completion]]:
    """Yield all the samples every few tokens, and for the last time when all have finished."""
    samples = [Completion(tokenizer, s.stop) for _ in range(s.num_samples)]
    columns = generate(model, prompt, s, device)
    while not all(sample.finish for sample in samples) and (few := list(itertools.islice(columns, LOOK_EVERY))):
        for sample, tokens in zip(samples, torch.cat(few, dim=1).tolist(), strict=True):
            for token in tokens:
                sample.add(token)
        yield samples
    for sample in samples:
        sample.end("length")
    yield samples


def read_prompt(start: str | None, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    if start and start.startswith("FILE:"):
        with open_text(Path(start[5:]).expanduser()) as file:
            start = file.read()
    if start is None and (tokenizer.documents or tokenizer.template):
        start = ""
    elif start is None or not (start or tokenizer.encode_prompt("")):
        start = "\n" if b"\n" in tokenizer.pieces else tokenizer.decode([0])
    try:
        start.encode()
    except UnicodeError:
        raise BadInput("start is not valid UTF-8. Save it in a file, and pass --start=FILE:path.") from None
    return start, tokenizer.encode_prompt(start)


def print_samples(model: GPT, tokenizer: Tokenizer, s: Sampling, device: Device) -> None:
    text, prompt = read_prompt(s.start, tokenizer)
    if len(prompt) > model.config.block_size:
        notice(f"warning: the model sees only the last {model.config.block_size} of the prompt's {len(prompt)} tokens.")
    lead = text + "\n" * bool(text and tokenizer.template)
    if s.num_samples == 1 and not s.json:  # stream
        shown = 0
        print(lead, end="")
        for (sample,) in complete(model, tokenizer, prompt, s, device):
            print(sample.text[shown : sample.settled()], end="", flush=True)
            shown = sample.settled()
        print()
        return
    *_, samples = complete(model, tokenizer, prompt, s, device)
    for sample in samples:
        record = {"prompt": text, "completion": sample.text, "tokens": sample.tokens, "finish": sample.finish}
        print(json.dumps(record) if s.json else f"{lead}{sample.text}\n{RULE}")


GROUPS = [SourceSettings, Sampling, InferenceSettings]


def main(argv: Sequence[str] | None = None) -> None:
    given = parse(argv, GROUPS, __doc__)
    s, device = build(Sampling, given), build(InferenceSettings, given)
    if "" in s.stop:
        raise BadInput("An empty stop would end every sample at once. Give it some text, or leave it out.")
    warn_unused(given, GROUPS, [(s.temperature == 0, "top_k top_p min_p seed", "at temperature=0")])
    build(InferenceSettings, given).resolve()  # an absent device is named before a large model is read
    source = build(SourceSettings, given).load()
    model = device.prepare(source.build(GPT))
    notice(f"device {device.device}, dtype {device.dtype}" + ", int8 weights" * bool(device.quantize))
    print_samples(model, source.tokenizer, s, device)


if __name__ == "__main__":
    run_script(main)
