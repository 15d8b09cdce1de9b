"""Decoding and drawing: ours, the peers', and the plain ways. As a script: sampling one at a time with no cache."""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

import sample
import steadygpt
from bench.harness import Timing, Work, run_command
from model import GPT, GPTConfig
from steadygpt.convert.load import load_saved
from steadygpt.data.tokenizer import ByteTokenizer
from steadygpt.fast.inference import InferenceSettings

PROMPT, NEW = list(range(1000, 1016)), 128


def ours(rows: int, settings: dict[str, Any], shape: dict[str, Any] | None = None, new: int = NEW) -> Work:
    """GPT-2 itself, or random weights of some shape."""
    model = GPT(GPTConfig(**shape)) if shape else load_saved("gpt2").build(GPT)
    model, device = InferenceSettings(**settings).prepare(model, decodes=True, one_row=rows == 1)
    tokenizer = ByteTokenizer({})  # with no end-of-text token, so that every sample runs its full length
    tokenizer.pieces, tokenizer.eot = [b"x"] * model.config.vocab_size, None
    s = sample.Sampling(num_samples=rows, max_new_tokens=new)
    return lambda: list(sample.complete(model, tokenizer, [i % model.config.vocab_size for i in PROMPT], s, device))


def one_token(through_api: bool) -> Work:
    """GPT-2's next token after a prompt of one."""
    lm, ids = steadygpt.load("gpt2", device="cpu"), torch.tensor([PROMPT[:1]])
    return (
        (lambda: lm.generate(PROMPT[:1], max_new_tokens=1)) if through_api else torch.no_grad()(lambda: lm.model(ids))
    )


def transformers(rows: int, dtype: torch.dtype) -> Work:
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=dtype)
    ids = torch.tensor([PROMPT] * rows)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 200, "min_new_tokens": NEW, "max_new_tokens": NEW}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=True, **options)


def llama_cpp(folder: Path) -> Work:
    """By its own benchmark, which leaves out sampling and loading."""
    full, small = folder / "gpt2.gguf", folder / "gpt2-q8.gguf"
    run_command(Timing(), "export.py", "--init_from=gpt2", f"--to={full}")
    subprocess.run(["llama-quantize", full, small, "Q8_0"], check=True, capture_output=True)
    command = f"-p 0 -n 0 -pg {len(PROMPT)},{NEW} -r 1 -t {torch.get_num_threads()} -o json".split()

    def work() -> float:
        report = subprocess.run(["llama-bench", "-m", small, *command], check=True, capture_output=True).stdout
        return json.loads(report)[0]["avg_ns"] / 1e9

    return work


def whole_row_draw(logits: torch.Tensor, k: int, temperature: float) -> torch.Tensor:
    floor = logits.topk(k).values[:, -1:]
    return torch.multinomial((logits / temperature).masked_fill(logits < floor, -math.inf).softmax(-1), 1)


def draws(how: str, device: str, count: int) -> Work:
    logits, s, generator = torch.randn(32, 50257, device=device), sample.Sampling(top_k=50), torch.Generator(device)
    on_host = torch.Generator()
    draw = {
        "survivors": lambda: sample.draw(logits, s, generator),
        "whole row": lambda: whole_row_draw(logits, 50, s.temperature),
        "round trip": lambda: sample.draw(logits.cpu(), s, on_host).to(device),
    }[how]

    def work() -> float:
        start = time.perf_counter()
        torch.cat([draw() for _ in range(count)]).tolist()
        return (time.perf_counter() - start) / count

    return work


@torch.inference_mode()
def sample_plainly(run: str) -> None:
    """sample.py's defaults, one sample at a time, with the whole context read again for every token."""
    source, s, generator = load_saved(run), sample.Sampling(), torch.Generator()
    model = source.build(GPT).eval()
    for _ in range(s.num_samples):
        tokens = torch.tensor([source.tokenizer.encode_prompt("\n")])
        for _ in range(s.max_new_tokens):
            logits = model.logits(model.features(tokens[:, -model.config.block_size :])[:, -1])
            tokens = torch.cat([tokens, sample.draw(logits, s, generator)], dim=1)
        print(source.tokenizer.decode(tokens[0].tolist()))


if __name__ == "__main__":
    sample_plainly(sys.argv[1])
