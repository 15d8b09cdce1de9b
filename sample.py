"""Generate text from a trained model.

python sample.py --start="The"                                                    # from the most recent run
python sample.py --out_dir=out/quickstart --start="def " --num_samples=1          # from a particular run
python sample.py --init_from=gpt2 --start="The lighthouse keeper" --max_new_tokens=40    # from a pretrained model
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()  # lets Ctrl-C exit cleanly while torch loads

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

    start: Verbatim = AUTO  # the prompt, or FILE:path. Default: a newline, or the start of a new document
    num_samples: Annotated[Count, "<= 1000000"] = 10  # samples to draw, all in one batch (1 with chat)
    max_new_tokens: Natural = 500  # the most tokens to generate for each sample
    temperature: NonNegative = 0.8  # divides the logits; 0 always takes the most likely token
    top_k: Natural = 200  # sample from the k most likely tokens; 0 means all of them
    top_p: Annotated[float, "> 0", "<= 1"] = 1.0  # nucleus sampling, applied after top_k
    min_p: Annotated[float, ">= 0", "<= 1"] = 0.0  # drop tokens less likely than min_p × the most likely one
    repetition_penalty: Annotated[float, "> 0", "<= 100"] = 1.0  # above 1, discourages tokens already in the text
    stop: list[str] = field(default_factory=list)  # end a sample at this text (\n is a newline). May be repeated
    seed: Natural | None = 1337  # the random seed. With --seed=none, the samples differ each time
    json: bool = False  # print each sample as a JSON object
    chat: bool = False  # treat --start as a user message, and reply. Without --start, chat interactively
    system: str = ""  # the system prompt for a chat, or FILE:path

    def __post_init__(self) -> None:
        if "" in self.stop:
            raise ValueError("An empty stop would end every sample at once. Give it some text, or leave it out.")


def penalize(logits: Tensor, seen: Tensor, penalty: float, eos_ids: Tensor) -> Tensor:
    """Apply the repetition penalty to the tokens in `seen`. End tokens are exempt: a chat's prompt contains them, so
    penalising them would make every answer longer."""
    scores = logits.gather(1, seen)
    penalized = logits.scatter(1, seen, torch.where(scores > 0, scores / penalty, scores * penalty))
    return penalized.index_copy_(1, eos_ids, logits.index_select(1, eos_ids))


def draw(logits: Tensor, options: Sampling, generator: torch.Generator | None) -> Tensor:
    """Sample one token (B, 1) from each row of logits (B, V). Nothing is copied from the GPU to the CPU."""
    if options.temperature == 0:
        return logits.argmax(-1, keepdim=True)
    # Keep exactly the top k, best first. Masking everything below the k-th value would keep ties, and is far slower.
    scores, candidates = logits.topk(min(options.top_k or logits.size(-1), logits.size(-1)))
    # Use fp32, because in fp16 multinomial can pick a token of probability zero. Subtracting the best score first
    # keeps a tiny temperature from overflowing.
    shifted = (scores.float() - scores[:, :1].float()).nan_to_num(nan=0.0, neginf=-math.inf)
    probabilities = (shifted / min(max(options.temperature, 1e-30), 1e30)).softmax(-1)
    if options.top_p < 1:
        probabilities[:, 1:] *= probabilities.cumsum(-1)[:, :-1] < options.top_p
    if options.min_p > 0:
        probabilities *= probabilities >= options.min_p * probabilities[:, :1]
    choice = torch.multinomial(probabilities, 1, generator=generator)
    # If multinomial picks a token of probability zero anyway, use index 0 instead, which is the most likely candidate.
    return candidates.gather(1, choice * (probabilities.gather(1, choice) > 0))


@torch.inference_mode()
def generate_batch(
    model: GPT, prompts: list[list[int]], options: Sampling, device: Device, end_tokens: Sequence[int] = ()
) -> Iterator[Tensor]:
    """The decode loop. It yields the next token for every prompt, (B, 1), and never waits for the GPU."""
    decoder = Decoder(model, prompts, options.max_new_tokens, device)
    generator = None if options.seed is None else torch.Generator(device.torch_device).manual_seed(options.seed)
    eos_ids = torch.tensor(end_tokens, dtype=torch.int64, device=device.torch_device)
    for step in range(options.max_new_tokens):
        logits = decoder.prefill_prompts() if step == 0 else decoder.decode_one_token()
        if options.repetition_penalty != 1:
            seen = decoder.tokens[:, : round_up_for_mps(decoder.length, device.torch_device)]
            logits = penalize(logits.float(), seen.long(), options.repetition_penalty, eos_ids)
        tokens = draw(logits, options, generator).to(device.torch_index_dtype)
        decoder.append(tokens)
        yield tokens


def generate(model: GPT, prompt: list[int], options: Sampling, device: Device) -> Iterator[Tensor]:
    """Yield the next token of num_samples samples of one prompt."""
    return generate_batch(model, [prompt] * options.num_samples, options, device)


def next_logits(model: GPT, cache: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
    """Run tokens (B, T) through the model, caching them in `slots` (B or 1, T). Return the next logits (B, V)."""
    return model.logits(model.features(tokens, slots, cache)[:, -1])


@dataclass
class SamePrompt:
    """Adjacent rows of the batch that have the same prompt, and so the same length."""

    rows: slice
    context_len: int  # how many of their latest tokens are in the model's context


class Decoder:
    """The tokens of a batch of samples, and their KV cache, (n_layer, 2, B, H, slots, D).

    When a row reaches block_size, we keep the second half of its context and prefill that again. Sliding the window
    by one token instead would shift every position, and so invalidate the cache at every token.
    """

    def __init__(self, model: GPT, prompts: list[list[int]], max_new_tokens: int, device: Device) -> None:
        self.model, self.block_size = model, model.config.block_size
        self.length = max(map(len, prompts))  # the length so far, including padding
        # Pad each prompt on the left with its own first token, so that the repetition penalty is unaffected.
        # The model never sees this padding.
        rows = [prompt[:1] * (self.length - len(prompt)) + prompt for prompt in prompts]
        self.tokens = torch.tensor(rows, dtype=device.torch_index_dtype, device=device.torch_device)
        # The cache slot of each row's last token.
        self.slots = torch.zeros(len(prompts), 1, dtype=torch.int64, device=device.torch_device)
        self.groups: list[SamePrompt] = []
        first = 0
        for prompt, copies in itertools.groupby(prompts):
            count = len(list(copies))
            self.groups.append(SamePrompt(slice(first, first + count), min(len(prompt), self.block_size)))
            first += count
        self.cache = model.new_cache(len(prompts), 0, device.torch_dtype) if uses_cache(model) else None
        self.graph: Callable[..., Tensor] | None = None
        self.max_length = self.length + max_new_tokens
        self.grow_buffers()

    def grow_buffers(self) -> None:
        """Grow the token buffer and the cache on demand, so that a large max_new_tokens costs no memory up front."""
        more = min(max(512, self.length), self.max_length - self.length)
        self.tokens = torch.cat([self.tokens, self.tokens[:, :1].expand(-1, more)], dim=1)
        if self.cache is not None and self.cache.size(-2) < self.block_size:
            self.cache = F.pad(self.cache, (0, 0, 0, min(self.block_size, self.tokens.size(1)) - self.cache.size(-2)))
            if self.tokens.is_cuda:  # a CUDA graph has fixed shapes, so it reads the whole cache
                self.graph = cuda_graph(functools.partial(next_logits, self.model, self.cache))

    def prefill(self, rows: slice, context_len: int) -> Tensor:
        """Run the last `context_len` tokens of these rows through the model, and return the next logits."""
        tokens = self.tokens[rows, self.length - context_len : self.length]
        if self.cache is None:
            return self.model(tokens)[:, -1]
        self.slots[rows] = context_len - 1
        slots = torch.arange(context_len, device=tokens.device)[None]
        return next_logits(self.model, self.cache[:, :, rows, :, :context_len], tokens, slots)

    def prefill_prompts(self) -> Tensor:
        """Return the logits (B, V) after the prompts. Rows with the same prompt share one prefill."""
        logits = []
        for group in self.groups:
            first = slice(group.rows.start, group.rows.start + 1)
            others = slice(first.stop, group.rows.stop)
            logits.append(self.prefill(first, group.context_len).expand(others.stop - first.start, -1))
            if self.cache is not None:
                self.cache[:, :, others] = self.cache[:, :, first]
                self.slots[others] = self.slots[first]
        return torch.cat(logits)

    def append(self, tokens: Tensor) -> None:
        if self.length == self.tokens.size(1):
            self.grow_buffers()
        self.tokens[:, self.length : self.length + 1] = tokens
        self.length += 1

    def decode_one_token(self) -> Tensor:
        """Return the logits (B, V) after the newest tokens. Rows whose context is full are prefilled again."""
        full = [group for group in self.groups if group.context_len == self.block_size]
        for group in self.groups:
            group.context_len = (
                max(1, self.block_size // 2) if group.context_len == self.block_size else group.context_len + 1
            )
        if self.cache is None or full == self.groups:
            return torch.cat([self.prefill(group.rows, group.context_len) for group in self.groups])
        # A row whose context is full writes a throwaway entry to slot 0. It is prefilled again below.
        self.slots.add_(1).remainder_(self.block_size)
        newest = self.tokens[:, self.length - 1 : self.length]
        slots = self.slots if len(self.groups) > 1 else self.slots[:1]  # one group needs only one mask
        if self.graph:
            logits = self.graph(newest, slots)
        else:
            keys = round_up_for_mps(max(group.context_len for group in self.groups), newest.device)
            logits = next_logits(self.model, self.cache[..., :keys, :], newest, slots)
        for group in full:
            logits[group.rows] = self.prefill(group.rows, group.context_len)
        return logits


def complete_batch(
    model: GPT, tokenizer: Tokenizer, prompts: list[list[int]], options: Sampling, device: Device
) -> Iterator[list[Completion]]:
    """Like generate_batch, but decoded to text. It yields the samples so far every few tokens, until all finish."""
    token_stream = generate_batch(model, prompts, options, device, tokenizer.ends)
    return read_completions(token_stream, len(prompts), tokenizer, options.stop)


def complete(
    model: GPT, tokenizer: Tokenizer, prompt: list[int], options: Sampling, device: Device
) -> Iterator[list[Completion]]:
    """Yield the text so far of num_samples samples of one prompt."""
    return complete_batch(model, tokenizer, [prompt] * options.num_samples, options, device)


def print_samples(model: GPT, tokenizer: Tokenizer, options: Sampling, device: Device) -> None:
    prompt = read_prompt(options, tokenizer)
    warn_if_too_long(prompt.ids, options.max_new_tokens, model.config.block_size)
    show(complete(model, tokenizer, prompt.ids, options, device), prompt.text, prompt.echo, options.json)


GROUPS = [LoadSettings, Sampling, InferenceSettings]  # the sections of --help


def main(argv: Sequence[str] | None = None) -> None:
    asked = parse(argv, GROUPS, __doc__)  # the keys that the user set
    if asked.get("chat"):
        asked.setdefault("num_samples", 1)
    # A shell passes '\n' as a backslash and an n. Stop at those two characters, and also at a real newline.
    asked["stop"] = [text for stop in asked.get("stop", []) for text in (stop, stop.replace("\\n", "\n"))]
    options, inference = build(Sampling, asked), build(InferenceSettings, asked)
    interactive = options.chat and options.start is None
    inference.resolved()  # fails now, before a large model is loaded, if the device doesn't exist
    model, tokenizer = build(LoadSettings, asked).build(GPT)
    rules = [  # each is (a condition, the keys that then have no effect, the reason to give)
        (options.temperature == 0, "top_k top_p min_p seed", "at temperature=0"),
        (interactive and options.num_samples > 1, "num_samples", "in a conversation"),
        (not tokenizer.chat, "system" if interactive else "system chat", "on a model with no chat template"),
    ]
    warn_unused(asked, GROUPS, rules)
    if tokenizer.chat and not options.chat:
        as_text = "" if tokenizer.template or options.system else " Without it, the prompt is treated as plain text."
        notice(f"hint: this is a chat model. Add --chat to talk to it.{as_text}")
    model, device = inference.prepare(model, decodes=True, one_row=interactive or options.num_samples == 1)
    weights = ", int8 weights" if device.quantize else ""
    notice(f"device {device.device}, dtype {device.dtype}{weights}")
    if interactive:
        reply = functools.partial(complete, model, tokenizer, device=device)
        converse(reply, tokenizer, options, model.config.block_size)
    else:
        print_samples(model, tokenizer, options, device)


if __name__ == "__main__":
    run_script(main)
