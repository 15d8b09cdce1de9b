"""Which fast paths a training run gets."""

from __future__ import annotations

import functools
import inspect
import time
from typing import TYPE_CHECKING, Any

import torch

from steadygpt.device import Device, current_gpu, keep_freed_memory
from steadygpt.errors import notice_once
from steadygpt.fast.attention import FastAttention, Kernel, attend_with, candidates
from steadygpt.fast.checks import check_fast_path, describe_error, without_tf32
from steadygpt.fast.chunked_loss import centre_head, chunk_tokens, use_chunked_loss, wants_chunks
from steadygpt.fast.compile import checkpoint_activations, compile_model
from steadygpt.fast.self_check import Findings, FirstBatch
from steadygpt.keys import Settings

if TYPE_CHECKING:
    from model import GPT


def speed_up_evaluation(model: GPT, cfg: Settings, device: Device, pretrained: bool) -> None:
    """Add the fast paths that assume nothing about the model, and so don't need the first-batch check."""
    if pretrained and device.dtype != "float32":
        centre_head(model)
    if cfg.model.plain_path:
        return
    kernels = candidates(device, cfg.model.block_size, training=True)
    attend_with(model, FastAttention([kernel for kernel in kernels if not kernel.assumes]))
    if device.torch_device.type == "cuda" and current_gpu().has_tf32:
        torch.set_float32_matmul_precision("high")
    if device.device == "cpu":
        keep_freed_memory()


def speed_up(model: GPT, cfg: Settings, device: Device, pretrained: bool) -> Findings:
    """Add a hook that checks the model when it is first called in training, and then adds the fast paths that match
    it. Waiting lets the check see the real arguments from train.py. The returned Findings are filled in then."""
    findings, signature = Findings(), inspect.signature(type(model).forward)
    waiting = [FirstBatch(model, device, cfg.model.block_size, cfg.activation_checkpointing)]
    speed_up_evaluation(model, cfg, device, pretrained)
    if cfg.compile:
        compile_model(model, device.torch_device)
    if cfg.activation_checkpointing:
        checkpoint_activations(model)

    def before_forward(module: Any, args: Any, kwargs: Any) -> None:
        if not (module is model and model.training and torch.is_grad_enabled()):  # a copy has this hook too
            return
        call = signature.bind(model, *args, **kwargs)
        call.apply_defaults()
        _, tokens, *others = call.args
        if waiting:
            start = time.perf_counter()
            with device.keeping_random_state(), without_tf32(), torch.autocast(device.torch_device.type, enabled=False):
                check(model, waiting.pop(), (tokens, *others), cfg, findings)
            findings.seconds = time.perf_counter() - start
        if findings.flops:
            findings.work += tokens.numel() * findings.flops.per_token(tokens.size(1))

    model.register_forward_pre_hook(before_forward, with_kwargs=True)
    return findings


def check(model: GPT, batch: FirstBatch, arguments: Any, cfg: Settings, findings: Findings) -> None:
    try:
        batch.take(arguments)
        findings.leak = batch.find_leak(validates_packed=cfg.batching != "stream")
        if findings.leak:
            notice_once(f"warning: this run's losses can't be trusted: {findings.leak}")
        if batch.loss_is_a_mean():
            notice_once(
                "warning: GPT.loss returns a mean, but train_step divides it by the number of targets, so the loss and "
                'its gradient are far too small. Return a sum, as with reduction="sum".'
            )
        findings.flops = batch.flops()
    except Exception as error:  # an edited model can break the check in any way
        notice_once(
            f"warning: the model can't be checked on a part of its first batch ({describe_error(error)}). "
            "It runs without fast paths, a leak may go unnoticed, and its FLOPs aren't counted."
        )
    else:
        if not cfg.model.plain_path:
            add_fast_paths(model, batch, cfg)


def add_fast_paths(model: GPT, batch: FirstBatch, cfg: Settings) -> None:
    device, kernels = batch.device, []
    for kernel in candidates(device, cfg.model.block_size, training=True, compiled=cfg.compile, packed=batch.is_packed):
        if check_fast_path(kernel.name, functools.partial(batch.kernel_matches, kernel), device):
            kernels.append(only_in_training(kernel) if kernel.assumes else kernel)
    attend_with(model, FastAttention(kernels))

    row_by_row = functools.partial(use_chunked_loss, tokens=1, dtype=device.dtype)
    if wants_chunks(model) and check_fast_path("the chunked loss", lambda: batch.matches(row_by_row), device):
        use_chunked_loss(model, chunk_tokens(device.torch_device), device.dtype)


def only_in_training(kernel: Kernel) -> Kernel:
    """Keep a kernel out of evaluations, so that they round the same before and after the first-batch check."""
    return kernel._replace(applies=lambda call: torch.is_grad_enabled() and kernel.applies(call))
