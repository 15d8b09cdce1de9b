"""Computing the head and the loss in chunks. With a large vocabulary, the logits are a step's largest tensor."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadygpt.errors import notice_once
from steadygpt.fast.compile import LARGE_VOCABULARY, Method, recomputed, wrap_in_training
from steadygpt.fast.matmul import blas_is_slow, matrix_gradient, product

if TYPE_CHECKING:
    from model import GPT


def chunk_tokens(device: torch.device) -> int:
    return 512 if device.type == "cpu" else 8192


class WithGradients(torch.autograd.Function):
    """Attaches precomputed gradients to a value, so that backward() passes them on to the inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)


def chunked_loss(tokens: int, dtype: str, own_loss: Method, model: GPT, x: Tensor, targets: Tensor) -> Tensor:
    """The model's own loss, a few rows at a time, so that the (B, T, V) logits never exist all at once. A chunk has
    about `tokens` tokens, but a row is never cut, since a fork's loss may combine its positions."""
    if targets.numel() <= tokens or not x.requires_grad:
        return own_loss(model, x, targets)
    if len(targets) > 1 and (name := find_batch_tensor(model, targets.shape)):
        notice_once(f"note: the chunked loss falls back to model.py's own code, since {name} holds the whole batch.")
        return own_loss(model, x, targets)
    rows = max(1, tokens // targets.size(1))
    from_blocks = model.added_loss(targets)
    chunks = zip(x.split(rows), targets.split(rows), strict=True)
    if dtype == "float16":  # gradients need the loss scale, so each chunk is computed again in the backward pass
        return torch.stack([recomputed(own_loss, model, *chunk) for chunk in chunks]).sum() + from_blocks
    return differentiate_chunks(own_loss, model, x, chunks) + from_blocks


def differentiate_chunks(own_loss: Method, model: GPT, x: Tensor, chunks: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """The summed loss. Each chunk's gradients are computed immediately, and kept for the backward pass."""
    weights = [p for p in model.parameters() if p.requires_grad]
    total, x_grads = x.new_zeros((), dtype=torch.float32), []
    weight_grads: dict[Tensor, Tensor] = {}
    operations: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if lean_operations_apply(model, x):
        operations = lean = LeanOperations(model.head.weight, model.config.vocab_size)
        if lean.head_grad is not None:
            weight_grads[model.head.weight] = lean.head_grad
    for x_part, targets_part in chunks:
        x_part = x_part.detach().requires_grad_()
        with operations:
            loss = own_loss(model, x_part, targets_part)
        total += loss.detach()
        x_grads.append(differentiate(loss, x_part, weights, weight_grads))
    gradients = [torch.cat(x_grads), *weight_grads.values()]
    return WithGradients.apply(total, gradients, x, *weight_grads)


def find_batch_tensor(model: GPT, shape: torch.Size) -> str:
    """The name of any tensor (B, T, ...) that is stored on a module, such as a teacher's probabilities. The loss might
    read it, and it wouldn't be cut into chunks with the rest."""
    for module in model.modules():
        for name, value in (vars(module) | module._buffers).items():
            if isinstance(value, Tensor) and value.shape[:2] == shape:
                return name
    return ""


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


def use_chunked_loss(model: GPT, tokens: int, dtype: str) -> None:
    wrap_in_training(model, "loss", lambda own_loss: functools.partial(chunked_loss, tokens, dtype, own_loss))


def wants_chunks(model: GPT) -> bool:
    return model.config.vocab_size > LARGE_VOCABULARY and not model.config.plain_path


def centred_linear(head: nn.Linear, x: Tensor) -> Tensor:
    mean = head.weight.detach().mean(0)
    return F.linear(x, head.weight - mean, head.bias) + (x * mean).sum(-1, keepdim=True)


def centre_head(model: GPT) -> None:
    """GPT-2's logits are all near -100, where half precision can't tell them apart. So subtract the mean row from the
    head's weights, and add its contribution back in fp32."""
    if type(model.head) is nn.Linear:
        vars(model.head).setdefault("forward", MethodType(centred_linear, model.head))


# Two torch operations that move less memory on a CPU. Each replaces one call that the model's own code makes, so
# whatever the model does between them, such as a soft cap, goes through autograd.


class HeadProduct(torch.autograd.Function):
    """x @ matrixᵀ. The matrix's gradient is added to `total` in place, with no (V, C) temporary for each chunk."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, total: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, matrix)
        ctx.total = total
        return product(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        x, matrix = ctx.saved_tensors
        by_output, inputs = grad.reshape(-1, grad.size(-1)).T, x.reshape(-1, x.size(-1))
        if ctx.total is not None and ctx.total.dtype == x.dtype and not blas_is_slow():
            ctx.total.addmm_(by_output, inputs)
        elif ctx.total is not None:
            ctx.total.add_(matrix_gradient(grad, x))
        return product(grad, matrix.T), None, None


class SummedCrossEntropy(torch.autograd.Function):
    """Its backward pass turns the log-probabilities into the gradient in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        log_p = logits.log_softmax(-1)
        ctx.save_for_backward(log_p, targets)
        ctx.ignored = ignored
        return F.nll_loss(log_p, targets, ignore_index=ignored, reduction="sum")

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        log_p, targets = ctx.saved_tensors
        counted = (targets != ctx.ignored)[:, None]
        weight = upstream * counted
        p = log_p.mul_(math.log2(math.e)).exp2_()  # on AMD CPUs, exp2 is several times as fast as MKL's exp
        return p.mul_(weight).scatter_add_(1, targets[:, None] * counted, -weight), None, None  # p - onehot


class LeanOperations(TorchFunctionMode):
    """Swaps in those two operations. The head also skips its padding rows, which avoids a copy of the logits."""

    def __init__(self, head: Tensor, vocab_size: int) -> None:
        super().__init__()
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else head.dtype
        self.head, self.matrix = head, head.detach()[:vocab_size].to(dtype)
        self.head_grad = torch.zeros_like(head) if head.requires_grad else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.linear and len(args) == 3 and args[1] is self.head and args[2] is None:
            total = None if self.head_grad is None else self.head_grad[: len(self.matrix)]
            return HeadProduct.apply(args[0].to(self.matrix.dtype), self.matrix, total)
        if function is F.cross_entropy and is_plain_sum(*args, **kwargs):
            return SummedCrossEntropy.apply(*args, kwargs["ignore_index"])
        return function(*args, **kwargs)


def is_plain_sum(logits: Tensor, targets: Tensor, **options: Any) -> bool:
    """Whether a cross_entropy call is an unweighted fp32 sum. torch passes all of its options as keywords."""
    usual = (logits.ndim, targets.ndim, logits.dtype) == (2, 1, torch.float32)
    unweighted = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    return usual and unweighted and options["reduction"] == "sum" and not options["label_smoothing"]
