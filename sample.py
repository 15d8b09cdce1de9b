"""Generate text from a trained model.

python sample.py [--out_dir=RUN | --init_from=gpt2] [--start=TEXT | --start=FILE:path] [--chat]
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import codecs
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
from torch import Tensor

from model import GPT
from steadygpt.chat import checked, converse, first_messages, read_argument
from steadygpt.cli import Verbatim, build, parse, warn_unused
from steadygpt.convert.load import LoadSettings
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import Device
from steadygpt.errors import notice, run_script
from steadygpt.fast.inference import InferenceSettings, cuda_graph, to_read, uses_cache
from steadygpt.keys import AUTO, Count, Natural, NonNegative

LOOK_EVERY = 8  # tokens between the host's looks at what was drawn
RULE = "-" * 15


@dataclass
class Sampling:
    """Sampling"""

    start: Verbatim = AUTO  # the prompt, or FILE:path. Default: a newline, or a new document if the model knows them
    num_samples: Count = 10  # decoded together, as one batch
    max_new_tokens: Natural = 500  # the longest a sample may grow
    temperature: NonNegative = 0.8  # divides the logits; 0 always takes the likeliest token
    top_k: Natural = 200  # draw among this many likeliest tokens; 0 for all
    top_p: Annotated[float, "> 0", "<= 1"] = 1.0  # then among the fewest that hold this much probability
    min_p: Annotated[float, ">= 0", "<= 1"] = 0.0  # and at least this share of the likeliest token's
    repetition_penalty: Annotated[float, "> 0", "<= 100"] = 1.0  # above 1, discourages tokens already in the text
    stop: list[str] = field(default_factory=list)  # a sample ends before this text; may be repeated
    seed: Natural | None = 1337  # of the draws; none draws afresh each time
    json: bool = False  # print one JSON object a sample
    chat: bool = False  # start is the user's turn, and gets one answer; with no start, talk in the terminal
    system: str = ""  # a chat's system prompt, or FILE:path

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise ValueError("An empty stop would end every sample at once. Give it some text, or leave it out.")


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))


def draw(logits: Tensor, s: Sampling, generator: torch.Generator | None) -> Tensor:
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
    """Put tokens (B, T) into the cache's slots (B or 1, T), and return the logits (B, V) that follow the last."""
    return model.logits(model.features(tokens, slots, cache)[:, -1])


@dataclass
class Group:
    """Neighbouring rows with one prompt."""

    rows: slice
    context: int  # how many of their last tokens the model sees


class Decoder:
    """Rows of tokens that grow together, and what the cache holds of each."""

    def __init__(self, model: GPT, prompts: list[list[int]], max_new_tokens: int, device: Device) -> None:
        self.model, self.block = model, model.config.block_size
        self.end = max(map(len, prompts))  # the column that is drawn next
        # The prompts end in one column. Each is padded with its first token, so the repetition penalty is unaffected.
        rows = [prompt[:1] * (self.end - len(prompt)) + prompt + prompt[:1] * max_new_tokens for prompt in prompts]
        self.tokens = torch.tensor(rows, dtype=device.indices, device=device.where)
        self.slots = torch.zeros(len(prompts), 1, dtype=torch.int64, device=device.where)  # of each row's last token
        self.groups: list[Group] = []
        first = 0
        for prompt, copies in itertools.groupby(prompts):
            count = len(list(copies))
            self.groups.append(Group(slice(first, first + count), min(len(prompt), self.block)))
            first += count
        self.cache, self.replay = None, None
        if uses_cache(model):
            self.cache = model.new_cache(len(prompts), min(self.block, self.tokens.size(1)), device.floats)
            if self.tokens.is_cuda:  # a graph has fixed shapes, so it reads the whole cache
                self.replay = cuda_graph(functools.partial(next_logits, model, self.cache))

    def prefill(self, rows: slice, context: int) -> Tensor:
        """Read some rows' whole context, and return the logits that follow."""
        tokens = self.tokens[rows, self.end - context : self.end]
        if self.cache is None:
            return self.model(tokens)[:, -1]
        self.slots[rows] = context - 1
        slots = torch.arange(context, device=tokens.device)[None]
        return next_logits(self.model, self.cache[:, :, rows, :, :context], tokens, slots)

    def read_prompts(self) -> Tensor:
        """The logits (B, V) that follow the prompts. A group's first row is read for all of it."""
        logits = []
        for group in self.groups:
            first, others = slice(group.rows.start, group.rows.start + 1), slice(group.rows.start + 1, group.rows.stop)
            logits.append(self.prefill(first, group.context).expand(others.stop - first.start, -1))
            if self.cache is not None:
                self.cache[:, :, others] = self.cache[:, :, first]
                self.slots[others] = self.slots[first]
        return torch.cat(logits)

    def append(self, tokens: Tensor) -> None:
        self.tokens[:, self.end : self.end + 1] = tokens
        self.end += 1

    def read_newest(self) -> Tensor:
        """The logits (B, V) that follow the appended tokens. A full context keeps its later half, and is read again."""
        full = [group for group in self.groups if group.context == self.block]
        for group in self.groups:
            group.context = max(1, self.block // 2) if group.context == self.block else group.context + 1
        if self.cache is None or full == self.groups:
            return torch.cat([self.prefill(group.rows, group.context) for group in self.groups])
        self.slots.add_(1).remainder_(self.block)  # a full row wraps round, and its result is replaced below
        newest = self.tokens[:, self.end - 1 : self.end]
        slots = self.slots if len(self.groups) > 1 else self.slots[:1]  # one group shares its mask and angles
        if self.replay:
            logits = self.replay(newest, slots)
        else:
            keys = to_read(max(group.context for group in self.groups), newest.device)
            logits = next_logits(self.model, self.cache[..., :keys, :], newest, slots)
        for group in full:
            logits[group.rows] = self.prefill(group.rows, group.context)
        return logits


@torch.inference_mode()
def generate_each(model: GPT, prompts: list[list[int]], s: Sampling, device: Device) -> Iterator[Tensor]:
    """Yield the next token after every prompt, (B, 1), again and again. Nothing here waits for the device."""
    decoder = Decoder(model, prompts, s.max_new_tokens, device)
    generator = None if s.seed is None else torch.Generator(device.where).manual_seed(s.seed)
    for step in range(s.max_new_tokens):
        logits = decoder.read_newest() if step else decoder.read_prompts()
        if s.repetition_penalty != 1:
            seen = decoder.tokens[:, : to_read(decoder.end, device.where)]
            logits = penalize(logits.float(), seen.long(), s.repetition_penalty)
        tokens = draw(logits, s, generator).to(device.indices)
        decoder.append(tokens)
        yield tokens


def generate(model: GPT, prompt: list[int], s: Sampling, device: Device) -> Iterator[Tensor]:
    return generate_each(model, [prompt] * s.num_samples, s, device)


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
        if token in self.tokenizer.ends:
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


def complete_each(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], s: Sampling, device: Device
) -> Iterator[list[Completion]]:
    """Yield a sample for each prompt every few tokens, and for the last time when all have finished."""
    samples = [Completion(tokenizer, s.stop) for _ in prompts]
    columns = generate_each(model, prompts, s, device)
    while not all(sample.finish for sample in samples) and (few := list(itertools.islice(columns, LOOK_EVERY))):
        for sample, tokens in zip(samples, torch.cat(few, dim=1).tolist(), strict=True):
            for token in tokens:
                sample.add(token)
        yield samples
    for sample in samples:
        sample.end("length")
    yield samples


def complete(
    model: GPT, tokenizer: Tokenizer, prompt: list[int], s: Sampling, device: Device
) -> Iterator[list[Completion]]:
    return complete_each(model, tokenizer, [prompt] * s.num_samples, s, device)


def encode_start(start: str | None, tokenizer: Tokenizer) -> tuple[str, list[int]]:
    """The prompt and its ids. A model needs at least one."""
    if start is None and (tokenizer.documents or tokenizer.template):
        start = ""
    elif start is None or not (start or tokenizer.encode_prompt("")):
        start = "\n" if b"\n" in tokenizer.pieces else tokenizer.decode([0])
    return start, tokenizer.encode_prompt(checked(start))


def warn_if_too_long(prompt: list[int], model: GPT) -> None:
    if len(prompt) > model.config.block_size:
        notice(f"warning: the model sees only the last {model.config.block_size} of the prompt's {len(prompt)} tokens.")


def print_samples(model: GPT, tokenizer: Tokenizer, s: Sampling, device: Device) -> None:
    if tokenizer.chat and (s.chat or s.system):
        text = read_argument(s.start or "")
        prompt = tokenizer.encode_chat([*first_messages(s.system), {"role": "user", "content": text}])
        lead = ""
    else:
        text, prompt = encode_start(s.start and read_argument(s.start), tokenizer)
        lead = text + "\n" if text and tokenizer.template else text
    warn_if_too_long(prompt, model)
    show(complete(model, tokenizer, prompt, s, device), text, lead, s)


def show(growing: Iterator[list[Completion]], text: str, lead: str, s: Sampling) -> str:
    """Print the samples that follow `text`, each after `lead`, and return the last. A single one is streamed."""
    if s.num_samples > 1 or s.json:
        *_, samples = growing
        for sample in samples:
            record = {"prompt": text, "completion": sample.text, "tokens": sample.tokens, "finish": sample.finish}
            print(json.dumps(record) if s.json else f"{lead}{sample.text}\n{RULE}", flush=True)
        return samples[-1].text
    shown = ""
    print(lead, end="")
    for (sample,) in growing:
        print(sample.text[len(shown) : sample.settled()], end="", flush=True)
        shown = sample.text[: sample.settled()]
    print(flush=True)
    return shown


def talk(model: GPT, tokenizer: Tokenizer, s: Sampling, device: Device) -> None:
    turns = itertools.count()

    def reply(prompt: list[int], turn: Sampling) -> Iterator[list[Completion]]:
        samples = [Completion(tokenizer, [])]
        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the reply, and not the conversation
            for samples in complete(model, tokenizer, prompt, turn, device):
                yield samples
        samples[0].end("stop")
        yield samples

    def answer(line: str, prompt: list[int]) -> str:
        warn_if_too_long(prompt, model)
        turn = replace(s, num_samples=1, seed=None if s.seed is None else s.seed + next(turns))
        return show(reply(prompt, turn), line, "" if tokenizer.chat else line, turn)

    context = model.config.block_size
    converse(tokenizer, s.system, context - min(s.max_new_tokens, context // 4), answer)


GROUPS = [LoadSettings, Sampling, InferenceSettings]


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    if asked.get("chat"):
        asked.setdefault("num_samples", 1)
    s, device = build(Sampling, asked), build(InferenceSettings, asked)
    talks = s.chat and s.start is None
    device.resolved()  # an absent device is named before a large model is read
    model, tokenizer = build(LoadSettings, asked).build(GPT)
    rules = [
        (s.temperature == 0, "top_k top_p min_p seed", "at temperature=0"),
        (talks and s.num_samples > 1, "num_samples", "in a conversation"),
        (not tokenizer.chat, "system" if talks else "system chat", "on a model that knows no chats"),
    ]
    warn_unused(asked, GROUPS, rules)
    if tokenizer.chat and not s.chat:
        as_text = "" if tokenizer.template or s.system else " Without it, start is continued as plain text."
        notice(f"hint: this is a chat model. Add --chat to talk to it.{as_text}")
    model, device = device.prepare(model, decodes=True, one_row=talks or s.num_samples == 1)
    weights = ", int8 weights" if device.quantize else ""
    notice(f"device {device.device}, dtype {device.dtype}{weights}")
    if talks:
        talk(model, tokenizer, s, device)
    else:
        print_samples(model, tokenizer, s, device)


if __name__ == "__main__":
    run_script(main)
