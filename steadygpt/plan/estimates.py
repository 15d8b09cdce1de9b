"""Rough estimates of a run's speed and memory, made before it starts."""

from __future__ import annotations

import contextlib
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.nn import functional as F

from steadygpt.device import Device, current_gpu, keep_freed_memory
from steadygpt.errors import BadInput
from steadygpt.fast.chunked_loss import chunk_tokens, wants_chunks
from steadygpt.keys import Settings
from steadygpt.optim.muon import block_matrices
from steadygpt.settings import Facts, step_flops

if TYPE_CHECKING:
    from model import GPT

LAYER_SHAPES = {"cpu": (256, 128), "mps": (8192, 512), "cuda": (32768, 768)}  # tokens and width
MEASURING_SECONDS = 0.2
START_UP_SECONDS = 4  # for the imports and the exit, if the data is quick to open
THREAD_SCALING = 0.7  # two threads are 2 ** 0.7 times as fast as one
STEP_EFFICIENCY = 0.7  # a step's FLOP/s, as a share of the measured layer's
# Python's overhead for each layer of a micro-batch. In a small model on a GPU, this is most of the time.
PYTHON_SECONDS = 0.002
FORWARD_SHARE = 1 / 3  # evaluating a row costs this share of training on it
LOGIT_BYTES = 12  # for each logit, uncompiled and in any dtype: a log-probability and two gradients, all in fp32
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def measure_speed(device: Device) -> int:
    """In FLOP/s. A CPU is timed on one thread and scaled up, because other programs disturb a multi-thread timing."""
    if device.device != "cpu":
        return round(layer_speed(device))
    threads = torch.get_num_threads()
    keep_freed_memory()  # as in training
    torch.set_num_threads(1)
    speed = layer_speed(device)
    torch.set_num_threads(threads)
    return round(speed * threads**THREAD_SCALING)


def layer_speed(device: Device) -> float:
    """The FLOP/s of a norm and a gated MLP, at the best of many short repetitions."""
    tokens, width = LAYER_SHAPES[device.torch_device.type]
    x = torch.ones(tokens, width, device=device.torch_device)
    matrix = torch.ones(width, width, device=device.torch_device)

    def time_layer() -> float:
        start = time.perf_counter()
        with device.autocast():
            normed = F.rms_norm(x, (width,))
            x + F.linear(F.silu(F.linear(normed, matrix)) * F.linear(normed, matrix), matrix)
        if device.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    time_layer()  # the first call loads the kernels
    seconds: list[float] = []
    while sum(seconds) < MEASURING_SECONDS:
        seconds.append(time_layer())
    return 6 * tokens * width**2 / min(seconds)


def estimate_step_seconds(cfg: Settings, facts: Facts) -> float:
    micro_batches = max(1, cfg.gradient_accumulation_steps / facts.processes)
    in_python = PYTHON_SECONDS * (cfg.model.n_layer + 1) * micro_batches
    return in_python + step_flops(cfg) / (STEP_EFFICIENCY * facts.speed)


def ending_seconds(parameters: int) -> float:
    """The time for the last save, the closing sample and the exit."""
    return 1 + 4e-8 * parameters


def evaluation_steps(cfg: Settings, facts: Facts, final: bool = False) -> float:
    """What an evaluation costs, in training steps. The final one also includes an ordinary one."""
    tokens = min(facts.val_tokens, cfg.eval_iters * cfg.batch_size * cfg.model.block_size)
    if final:
        tokens += min(facts.val_tokens, cfg.final_eval_tokens)
    return FORWARD_SHARE * tokens / (cfg.rows_per_step * cfg.model.block_size)


def estimate_seconds(cfg: Settings, facts: Facts, steps: int) -> float:
    evaluating = steps / cfg.eval_interval * evaluation_steps(cfg, facts) + evaluation_steps(cfg, facts, final=True)
    return START_UP_SECONDS + (steps + evaluating) * estimate_step_seconds(cfg, facts)


def total_memory(device: str) -> float:
    """In bytes. On Windows we return infinity, since there an allocation that is too large fails cleanly."""
    if device.startswith("cuda"):
        return current_gpu().memory
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def state_bytes(model: GPT, cfg: Settings, processes: int) -> int:
    """Each process's weights, gradients and optimizer state, in fp32. Muon keeps one average, and AdamW two."""
    weights = sum(p.numel() for p in model.parameters())
    by_muon = block_matrices(model.blocks) if cfg.optimizer == "muon" else set()
    others = sum(p.numel() * (2 if p in by_muon else 3) for p in model.parameters() if p.requires_grad)
    if cfg.parallel != "fsdp" or processes == 1:
        return 4 * (weights + others)
    # FSDP shards all of that. But it gathers one block at a time, and everything outside the blocks, with gradients.
    whole = (set(model.parameters()) - set(model.blocks.parameters())) | set(model.blocks[0].parameters())
    return 4 * ((weights + others) // processes + sum(p.numel() * (1 + p.requires_grad) for p in whole))


def memory_per_device(model: GPT, cfg: Settings, processes: int) -> int:
    """A rough number of bytes for the state and one micro-batch's activations."""
    vocab, width = model.head.weight.shape
    size = 4 if cfg.dtype == "float32" else 2  # of an activation
    tokens = min(cfg.batch_size, cfg.rows_per_step // processes) * cfg.model.block_size
    # A block keeps each matmul's input and output, and a few fp32 copies of the residual stream.
    block = size * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in block_matrices(model.blocks[0])) + 24 * width
    if cfg.batching == "packed":  # and each row's mask
        block += size * cfg.model.block_size
    depth = len(model.blocks)
    activations = tokens * (block + 4 * width * depth if cfg.activation_checkpointing else block * depth)
    at_once = tokens
    if wants_chunks(model):
        at_once = min(tokens, max(cfg.model.block_size, chunk_tokens(torch.device(cfg.device))))
    logits = at_once * vocab * LOGIT_BYTES
    casts = 2 * sum(p.numel() for p in model.parameters()) if size == 2 else 0
    return state_bytes(model, cfg, processes) + casts + activations + logits


def check_state_fits(model: GPT, cfg: Settings, processes: int) -> None:
    """Activations are left out, because their estimate is too rough to refuse a run by."""
    needed, available = state_bytes(model, cfg, processes), total_memory(cfg.device)
    if needed > available:
        raise BadInput(
            f"This model has {sum(p.numel() for p in model.parameters()):,} parameters. Its weights, gradients and "
            f"optimizer state need {needed / 1e9:,.1f} GB, and device={cfg.device} has {available / 1e9:,.1f} GB. "
            "Lower size, n_layer, n_embd or ngram_rows, fine-tune with --lora_rank=8, or use --parallel=fsdp on more "
            "GPUs."
        )
