"""Two torch operations that move less memory, for the chunked loss on a CPU. Each stands in for one call that the
model's own code makes, so whatever the model does between them, such as a soft cap, goes through autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadygpt.fast.lean_layers import blas_is_slow, matrix_gradient, product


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
    """Its backward pass turns the log-probabilities into the gradient where they lie."""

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
        p = log_p.mul_(math.log2(math.e)).exp2_()  # several times as fast as exp, where that is MKL's on an AMD
        return p.mul_(weight).scatter_add_(1, targets[:, None] * counted, -weight), None, None  # p - onehot


class LeanOperations(TorchFunctionMode):
    """The head also leaves out its padding, which spares the copies that cutting it off would make."""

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
    """torch passes on every option of cross_entropy by name."""
    usual = (logits.ndim, targets.ndim, logits.dtype) == (2, 1, torch.float32)
    unweighted = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    return usual and unweighted and options["reduction"] == "sum" and not options["label_smoothing"]
