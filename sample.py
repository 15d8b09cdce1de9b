"""Generate text from a trained model.

python sample.py --start="The"
python sample.py --out_dir=out/my --chat
python sample.py --init_from=gpt2 --start=FILE:prompt.txt --num_samples=1

Without --out_dir or --init_from, it uses the most recent run.
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F

from model import GPT
from steadygpt.chat import converse, read_prompt, warn_if_too_long
from steadygpt.cli import Verbatim, build, parse, warn_unused
from steadygpt.completion import Completion, read_completions, show
from steadygpt.convert.load import LoadSettings
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.device import Device
from steadygpt.errors import notice, run_script
from steadygpt.fast.inference import InferenceSettings, cuda_graph, round_up_for_mps, uses_cache
from steadygpt.keys import AUTO, Count, Natural, NonNegative


@dataclass
class Sampling:
    """Sampling"""

    start: Verbatim = AUTO  # the prompt, or FILE:path. Default: a newline, or a new document if the model knows them
    num_samples: Annotated[Count, "<= 1000000"] = 10  # decoded together, as one batch
    max_new_tokens: Natural = 500  # the longest a sample may grow
    temperature: NonNegative = 0.8  # divides the logits; 0 always takes the likeliest token
    top_k: Natural = 200  # draw among this many likeliest tokens; 0 for all
    top_p: Annotated[float, "> 0", "<= 1"] = 1.0  # then among the fewest that hold this much probability
    min_p: Annotated[float, ">= 0", "<= 1"] = 0.0  # and at least this share of the likeliest token's
    repetition_penalty: Annotated[float, "> 0", "<= 100"] = 1.0  # above 1, discourages tokens already in the text
    stop: list[str] = field(default_factory=list)  # text that ends a sample; \n also matches a newline. May be repeated
    seed: Natural | None = 1337  # of the draws; none draws afresh each time
    json: bool = False  # print one JSON object a sample
    chat: bool = False  # start is the user's turn, and gets one answer; with no start, talk in the terminal
    system: str = ""  # a chat's system prompt, or FILE:path

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise ValueError("An empty stop would end every sample at once. Give it some text, or leave it out.")


def penalize(logits: Tensor, seen: Tensor, penalty: float, ends: Tensor) -> Tensor:
    """The end tokens are spared. A chat's prompt has them, so a penalty on them would lengthen every answer."""
    scores = logits.gather(1, seen)
    penalized = logits.scatter(1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))
    return penalized.index_copy_(1, ends, logits.index_select(1, ends))


def draw(logits: Tensor, options: Sampling, generator: torch.Generator | None) -> Tensor:
    """One token for each row of logits (B, V), as (B, 1), without leaving the device."""
    if options.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    # Only the top k take part, best first. Masking by value would let ties in, and is far slower.
    scores, candidates = logits.topk(min(options.top_k or logits.size(-1), logits.size(-1)))
    # fp32, since multinomial on fp16 can return a zero's index. The best score is 0, so nothing overflows.
    gaps = (scores.float() - scores[:, :1].float()).nan_to_num(nan=0.0, neginf=-math.inf)
    probabilities = (gaps / min(max(options.temperature, 1e-30), 1e30)).softmax(-1)
    if options.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < options.top_p
    if options.min_p > 0:
        probabilities *= probabilities >= options.min_p * probabilities[:, :1]
    choice = torch.multinomial(probabilities, 1, generator=generator)
    # Should a kernel ever pick a zero all the same, take the best candidate instead.
    return candidates.gather(1, choice * (probabilities.gather(1, choice) > 0))


@torch.inference_mode()
def generate_each(
    model: GPT, prompts: list[list[int]], options: Sampling, device: Device, ends: Sequence[int] = ()
) -> Iterator[Tensor]:
    """The decode loop. Yields the next token of every prompt, (B, 1), and never waits for the GPU."""
    decoder = Decoder(model, prompts, options.max_new_tokens, device)
    generator = None if options.seed is None else torch.Generator(device.where).manual_seed(options.seed)
    end_ids = torch.tensor(ends, dtype=torch.int64, device=device.where)
    for step in range(options.max_new_tokens):
        logits = decoder.prefill_prompts() if step == 0 else decoder.decode_one_token()
        if options.repetition_penalty != 1:
            seen = decoder.tokens[:, : round_up_for_mps(decoder.end, device.where)]
            logits = penalize(logits.float(), seen.long(), options.repetition_penalty, end_ids)
        tokens = draw(logits, options, generator).to(device.indices)
        decoder.append(tokens)
        yield tokens


def generate(model: GPT, prompt: list[int], options: Sampling, device: Device) -> Iterator[Tensor]:
    return generate_each(model, [prompt] * options.num_samples, options, device)


def next_logits(model: GPT, cache: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    """Put tokens (B, T) into the cache's slots (B or 1, T), and return the logits (B, V) that follow the last."""
    return model.logits(model.features(tokens, slots, cache)[:, -1])


@dataclass
class SamePrompt:
    """Neighbouring rows with one prompt."""

    rows: slice
    context: int  # how many of their last tokens the model sees


class Decoder:
    """The tokens of a batch of samples, and their KV cache, (n_layer, 2, B, H, slots, D).

    A full context is cut to its later half and prefilled again. Sliding it would discard the cache at each token.
    """

    def __init__(self, model: GPT, prompts: list[list[int]], max_new_tokens: int, device: Device) -> None:
        self.model, self.block = model, model.config.block_size
        self.end = max(map(len, prompts))  # the column that is drawn next
        # The prompts end in one column. Each is padded with its first token, so the repetition penalty is unaffected.
        rows = [prompt[:1] * (self.end - len(prompt)) + prompt for prompt in prompts]
        self.tokens = torch.tensor(rows, dtype=device.indices, device=device.where)
        self.slots = torch.zeros(len(prompts), 1, dtype=torch.int64, device=device.where)  # of each row's last token
        self.groups: list[SamePrompt] = []
        first = 0
        for prompt, copies in itertools.groupby(prompts):
            count = len(list(copies))
            self.groups.append(SamePrompt(slice(first, first + count), min(len(prompt), self.block)))
            first += count
        self.cache = model.new_cache(len(prompts), 0, device.floats) if uses_cache(model) else None
        self.graph: Callable[..., Tensor] | None = None
        self.most_columns = self.end + max_new_tokens
        self.make_room()

    def make_room(self) -> None:
        """For at least 512 more tokens. The room doubles, so memory follows the tokens that are really drawn."""
        more = min(max(512, self.end), self.most_columns - self.end)
        self.tokens = torch.cat([self.tokens, self.tokens[:, :1].expand(-1, more)], dim=1)
        if self.cache is not None and self.cache.size(-2) < self.block:
            self.cache = F.pad(self.cache, (0, 0, 0, min(self.block, self.tokens.size(1)) - self.cache.size(-2)))
            if self.tokens.is_cuda:  # a CUDA graph has fixed shapes, so it reads the whole cache
                self.graph = cuda_graph(functools.partial(next_logits, self.model, self.cache))

    def prefill(self, rows: slice, context: int) -> Tensor:
        """Run some rows' last `context` tokens through the model, and return the logits that follow."""
        tokens = self.tokens[rows, self.end - context : self.end]
        if self.cache is None:
            return self.model(tokens)[:, -1]
        self.slots[rows] = context - 1
        slots = torch.arange(context, device=tokens.device)[None]
        return next_logits(self.model, self.cache[:, :, rows, :, :context], tokens, slots)

    def prefill_prompts(self) -> Tensor:
        """The logits (B, V) that follow the prompts. A prompt is prefilled once, and its cache is copied."""
        logits = []
        for group in self.groups:
            first = slice(group.rows.start, group.rows.start + 1)
            others = slice(first.stop, group.rows.stop)
            logits.append(self.prefill(first, group.context).expand(others.stop - first.start, -1))
            if self.cache is not None:
                self.cache[:, :, others] = self.cache[:, :, first]
                self.slots[others] = self.slots[first]
        return torch.cat(logits)

    def append(self, tokens: Tensor) -> None:
        if self.end == self.tokens.size(1):
            self.make_room()
        self.tokens[:, self.end : self.end + 1] = tokens
        self.end += 1

    def decode_one_token(self) -> Tensor:
        """The logits (B, V) after the newest tokens."""
        full = [group for group in self.groups if group.context == self.block]
        for group in self.groups:
            group.context = max(1, self.block // 2) if group.context == self.block else group.context + 1
        if self.cache is None or full == self.groups:
            return torch.cat([self.prefill(group.rows, group.context) for group in self.groups])
        self.slots.add_(1).remainder_(self.block)  # a full row wraps round, and its result is replaced below
        newest = self.tokens[:, self.end - 1 : self.end]
        slots = self.slots if len(self.groups) > 1 else self.slots[:1]  # one group shares its mask and angles
        if self.graph:
            logits = self.graph(newest, slots)
        else:
            keys = round_up_for_mps(max(group.context for group in self.groups), newest.device)
            logits = next_logits(self.model, self.cache[..., :keys, :], newest, slots)
        for group in full:
            logits[group.rows] = self.prefill(group.rows, group.context)
        return logits


def complete_each(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], options: Sampling, device: Device
) -> Iterator[list[Completion]]:
    """generate_each as text: a growing sample for each prompt. Decoding ends when all have finished."""
    columns = generate_each(model, prompts, options, device, tokenizer.ends)
    return read_completions(columns, len(prompts), tokenizer, options.stop)


def complete(
    model: GPT, tokenizer: Tokenizer, prompt: list[int], options: Sampling, device: Device
) -> Iterator[list[Completion]]:
    return complete_each(model, tokenizer, [prompt] * options.num_samples, options, device)


def print_samples(model: GPT, tokenizer: Tokenizer, options: Sampling, device: Device) -> None:
    prompt = read_prompt(options, tokenizer)
    warn_if_too_long(prompt.ids, options.max_new_tokens, model.config.block_size)
    show(complete(model, tokenizer, prompt.ids, options, device), prompt.text, prompt.echo, options.json)


GROUPS = [LoadSettings, Sampling, InferenceSettings]


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)
    if asked.get("chat"):
        asked.setdefault("num_samples", 1)
    # A shell passes '\n' on as two characters, which may be meant either way.
    asked["stop"] = [text for stop in asked.get("stop", []) for text in (stop, stop.replace("\\n", "\n"))]
    options, device = build(Sampling, asked), build(InferenceSettings, asked)
    talks = options.chat and options.start is None
    device.resolved()  # an absent device is named before a large model is read
    model, tokenizer = build(LoadSettings, asked).build(GPT)
    rules = [  # when, which keys then have no effect, and why
        (options.temperature == 0, "top_k top_p min_p seed", "at temperature=0"),
        (talks and options.num_samples > 1, "num_samples", "in a conversation"),
        (not tokenizer.chat, "system" if talks else "system chat", "on a model that knows no chats"),
    ]
    warn_unused(asked, GROUPS, rules)
    if tokenizer.chat and not options.chat:
        as_text = "" if tokenizer.template or options.system else " Without it, start is continued as plain text."
        notice(f"hint: this is a chat model. Add --chat to talk to it.{as_text}")
    model, device = device.prepare(model, decodes=True, one_row=talks or options.num_samples == 1)
    weights = ", int8 weights" if device.quantize else ""
    notice(f"device {device.device}, dtype {device.dtype}{weights}")
    if talks:
        reply = functools.partial(complete, model, tokenizer, device=device)
        converse(reply, tokenizer, options, model.config.block_size)
    else:
        print_samples(model, tokenizer, options, device)


if __name__ == "__main__":
    run_script(main)
