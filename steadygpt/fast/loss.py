"""The head and the loss at a large vocabulary, where the logits are the largest tensor of all."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadygpt.datasets.batching import IGNORE
from steadygpt.device import Device
from steadygpt.fast.checking import close, passes, some_tokens, stand_in
from steadygpt.fast.lean_operations import LeanOperations
from steadygpt.fast.wrapping import in_training

if TYPE_CHECKING:
    from model import GPT

LARGE_VOCABULARY = 4096


def chunk_tokens(device: torch.device) -> int:
    return 512 if device.type == "cpu" else 8192


class WithGradients(torch.autograd.Function):
    """A value whose gradients for some inputs are known already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)


def chunked_loss(tokens: int, own_loss: Callable[..., Tensor], model: GPT, x: Tensor, targets: Tensor) -> Tensor:
    """The model's own loss, a few rows at a time. Autograd takes each chunk's gradients at once, so that the
    (B, T, V) logits never exist together. A chunk has about `tokens` tokens, but a row is never cut: the loss may
    look along it."""
    if targets.numel() <= tokens or not x.requires_grad:
        return own_loss(model, x, targets)
    rows = max(1, tokens // targets.size(1))
    from_blocks = model.added_loss(targets)
    weights = [p for p in model.parameters() if p.requires_grad]
    total, x_grads = x.new_zeros((), dtype=torch.float32), []
    weight_grads: dict[Tensor, Tensor] = {}
    operations: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if lean_operations_apply(model, x):
        operations = lean = LeanOperations(model.head.weight, model.config.vocab_size)
        if lean.head_grad is not None:
            weight_grads[model.head.weight] = lean.head_grad
    for x_part, targets_part in zip(x.split(rows), targets.split(rows), strict=True):
        x_part = x_part.detach().requires_grad_()
        with operations:
            loss = own_loss(model, x_part, targets_part)
        total += loss.detach()
        x_grads.append(differentiate(loss, x_part, weights, weight_grads))
    gradients = [torch.cat(x_grads), *weight_grads.values()]
    return WithGradients.apply(total, gradients, x, *weight_grads) + from_blocks


def lean_operations_apply(model: GPT, x: Tensor) -> bool:
    return x.is_cpu and type(model.head) is nn.Linear  # on a GPU the compiler does better


def differentiate(loss: Tensor, x: Tensor, weights: list[nn.Parameter], sums: dict[Tensor, Tensor]) -> Tensor:
    """Returns x's gradient, and adds to `sums` those of the weights that the loss uses."""
    with torch.autocast(x.device.type, enabled=False):
        x_grad, *grads = torch.autograd.grad(loss, [x, *weights], allow_unused=True)
    for weight, grad in zip(weights, grads, strict=True):
        if grad is not None and weight in sums:
            sums[weight] += grad
        elif grad is not None:
            sums[weight] = grad.contiguous()
    return x_grad


def in_chunks(model: GPT, tokens: int) -> None:
    in_training(model, "loss", lambda own_loss: functools.partial(chunked_loss, tokens, own_loss))


def chunks_agree(model: GPT, device: Device) -> bool:
    """They do if the loss is a sum over rows, and not if it holds a mean or sets one row against another."""
    trial = stand_in(model, device.where).train()
    for p in trial.parameters():
        p.requires_grad_(p.is_floating_point())
    outside_blocks = [p for name, p in trial.named_parameters() if p.requires_grad and not name.startswith("blocks.")]
    tokens = some_tokens(model, 2, 8, device)
    targets = tokens.flip(1).long()
    targets[0, 0] = IGNORE

    def loss_and_gradients() -> tuple[Tensor, list[Tensor]]:
        device.seed(0)  # for dropout
        loss = trial(tokens, targets)
        grads = torch.autograd.grad(loss, outside_blocks, materialize_grads=True)
        return loss.detach(), [along_rows(grad) for grad in grads]

    plain_loss, plain_grads = loss_and_gradients()
    in_chunks(trial, tokens.size(1))
    loss, grads = loss_and_gradients()
    return close(loss, plain_loss, 2e-6) and all(close(a, b, 1e-4) for a, b in zip(grads, plain_grads, strict=True))


def along_rows(grad: Tensor) -> Tensor:
    """A number for each row of a matrix, which is enough to compare, and far less to keep."""
    return grad @ torch.arange(grad.size(-1)).to(grad).cos() if grad.ndim > 1 else grad


def wants_chunks(model: GPT, dtype: str) -> bool:
    # fp16 gradients need the loss scale, which comes only after the chunks have been differentiated.
    return model.config.vocab_size > LARGE_VOCABULARY and dtype != "float16" and not model.config.plain_path


def chunks_apply(model: GPT, device: Device) -> bool:
    wanted = wants_chunks(model, device.dtype)
    return wanted and passes("the chunked loss", lambda: chunks_agree(model, device), device.where)


def centred_linear(head: nn.Linear, x: Tensor) -> Tensor:
    mean = head.weight.detach().mean(0)
    return F.linear(x, head.weight - mean, head.bias) + (x * mean).sum(-1, keepdim=True)


def centre_head(model: GPT) -> None:
    """GPT-2's logits all lie near -100, where half precision can't tell them apart. So the head gives the same
    product in two parts, and what all logits share stays in fp32."""
    if type(model.head) is nn.Linear:
        vars(model.head).setdefault("forward", MethodType(centred_linear, model.head))


@torch.no_grad()
def head_stands_alone(model: GPT, device: Device) -> bool:
    """Whether the head may be run on just the positions that are wanted."""
    tokens = some_tokens(model, 1, 4, device)
    return passes(
        "the head on scored positions alone",
        lambda: close(model.logits(model.features(tokens)[0]), model(tokens)[0], 1e-6),
        device.where,
    )
