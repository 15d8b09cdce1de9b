"""The work that the decoding and sampling cases time: ours, and the peers'."""

import json
import math
import subprocess
import time
from pathlib import Path
from typing import Any

import torch

import sample
from bench.harness import Timing, Work, run_command
from model import GPT, GPTConfig
from steadygpt.convert.load import load_saved
from steadygpt.data.tokenizer import ByteTokenizer
from steadygpt.fast.inference import InferenceSettings

PROMPT, NEW = list(range(1000, 1016)), 128


def ours(rows: int, settings: dict[str, Any], shape: dict[str, Any] | None = None) -> Work:
    """GPT-2 itself, or random weights of some shape."""
    model = GPT(GPTConfig(**shape)) if shape else load_saved("gpt2").build(GPT)
    model, device = InferenceSettings(**settings).prepare(model, decodes=True, one_row=rows == 1)
    tokenizer = ByteTokenizer({})  # with no end-of-text token, so that every sample runs its full length
    tokenizer.pieces, tokenizer.eot = [b"x"] * model.config.vocab_size, None
    s = sample.Sampling(num_samples=rows, max_new_tokens=NEW)
    return lambda: list(sample.complete(model, tokenizer, [i % model.config.vocab_size for i in PROMPT], s, device))


def transformers(rows: int, dtype: torch.dtype) -> Work:
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=dtype)
    ids = torch.tensor([PROMPT] * rows)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 200, "min_new_tokens": NEW, "max_new_tokens": NEW}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=True, **options)


def llama_cpp(folder: Path) -> Work:
    """Timed by its own benchmark, which leaves out sampling and loading."""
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
        "top k": lambda: sample.draw(logits, s, generator),
        "whole row": lambda: whole_row_draw(logits, 50, s.temperature),
        "round trip": lambda: sample.draw(logits.cpu(), s, on_host).to(device),
    }[how]

    def work() -> float:
        start = time.perf_counter()
        torch.cat([draw() for _ in range(count)]).tolist()
        return (time.perf_counter() - start) / count

    return work
