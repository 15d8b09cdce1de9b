"""One training step, ours and transformers', and the stall of one save."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import train
from bench.harness import Work
from model import GPT, GPTConfig
from steadygpt.cli import build
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.fast.training import speed_up
from steadygpt.optim.step import GuardedOptimizer
from steadygpt.run.progress import Progress
from steadygpt.run.saver import Saver
from steadygpt.settings import Facts, resolve


def resolve_without_data(values: dict[str, Any], device: Device) -> Any:
    """The settings of a run on one process, with `vocab_size` ids and a thousand rows of text."""
    facts = Facts(
        model_config=GPTConfig,
        recipe=train.Recipe,
        device=device,
        processes=1,
        flops_worth_compiling=math.inf,
        vocab_size=values["vocab_size"],
        rows_per_epoch=lambda *_: 1000,
        base_model={},
    )
    return resolve(values, facts)


def our_parts(values: dict[str, Any]) -> tuple[GPT, GuardedOptimizer, train.Recipe, Device]:
    device = build(Device, values).resolved()
    cfg = resolve_without_data(values, device)
    model = GPT(cfg.model)
    speed_up(model, cfg, device, pretrained=False)
    model.to(device.torch_device)
    optimizer = GuardedOptimizer(model, train.make_optimizers(model, cfg, device, World()), cfg, World())
    return model, optimizer, cfg, device


def our_steps(values: dict[str, Any], steps: int) -> Work:
    """Returns the seconds of one step: train.py's own."""
    model, optimizer, cfg, device = our_parts(values)
    ids = torch.randint(cfg.model.vocab_size, (cfg.batch_size, cfg.model.block_size + 1))
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    batches: list[train.Batch] = [(inputs, targets, None)] * cfg.gradient_accumulation_steps
    step = partial(train.train_step, model, optimizer, batches, 1e-4, cfg, device, World())
    return partial(mean_seconds, lambda: step()[0]["loss"], steps)


def mean_seconds(step: Any, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        loss = step()
    loss.item()
    return (time.perf_counter() - start) / steps


def transformers_steps(shape: dict[str, Any], dtype: torch.dtype, attention: str, steps: int) -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel, logging

    logging.set_verbosity_error()
    config = GPT2Config(
        **{key: shape[key] for key in ("n_layer", "n_head", "n_embd", "vocab_size")},
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        n_positions=shape["block_size"],
        activation_function="gelu_pytorch_tanh",  # one kernel, where its default takes eight
        attn_implementation=attention,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ids = torch.randint(shape["vocab_size"], (shape["batch_size"], shape["block_size"]))

    def step() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return partial(mean_seconds, step, steps)


def save_stall(folder: Path, size: str, blocking: bool) -> Work:
    """How long training stands still for one checkpoint of a GPT-2 with AdamW's state."""
    values = {"arch": "gpt2", "size": size, "vocab_size": 50257, "optimizer": "adamw", "keep_checkpoints": 1}
    model, optimizer, cfg, _ = our_parts(values | {"max_iters": 1000})  # a finished checkpoint is never pruned
    tensors = {"model": model.state_dict(keep_vars=True), "optimizer": optimizer.state_dict()}
    saver = Saver(folder, cfg, tensors, "{}", lambda _: {"settings": cfg.to_dict()}, lambda manifest: None, writes=True)
    progress = Progress()

    def work() -> float:
        progress.step += 1
        start = time.perf_counter()
        if blocking:
            torch.save(tensors, folder / "ckpt.pt")
        else:
            saver.save(progress)
        stall = time.perf_counter() - start
        saver.wait()
        if blocking:
            (folder / "ckpt.pt").unlink()
        return stall

    return work


def matmul(dtype: torch.dtype, size: int, device: str) -> Work:
    a = torch.randn(size, size, device=device).to(dtype)
    return lambda: a @ a


def memory_read(size: int, device: str) -> Work:
    return torch.ones(size // 4, device=device).sum
