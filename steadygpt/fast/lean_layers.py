"""torch's own RMSNorm and Linear, with less work, for eager training on a CPU. A subclass of either is left alone."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from steadygpt.device import cpu_name
from steadygpt.fast.wrapping import Method, in_training

if TYPE_CHECKING:
    from model import GPT


class Norm(torch.autograd.Function):
    """RMSNorm has no kernel on a CPU, and autograd makes twice as many passes through its parts as these."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(x.size(-1)).add_(eps).rsqrt_()
        unit = x * scale
        ctx.save_for_backward(unit, gain, scale)
        return unit * gain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        unit, gain, scale = ctx.saved_tensors
        products = (grad * unit).reshape(-1, len(gain))
        along_unit = products.mv(gain).view_as(scale)  # the part of the gradient that the norm cancels
        x_grad = (grad * gain).addcmul_(unit, along_unit, value=-1 / len(gain)).mul_(scale)
        return x_grad, products.sum(0), None


@functools.cache
def blas_is_slow() -> bool:
    """fp32 matmuls go to Intel's MKL, which keeps its best kernels from AMD's CPUs. oneDNN doesn't,
    which pays where there is AVX-512."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrixᵀ, by the quicker library."""
    if x.dtype == torch.float32 and x.numel() and blas_is_slow():
        return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    return x @ matrix.T


def matrix_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x. oneDNN copies its first factor, so that is the narrower one."""
    grad, x = grad.reshape(-1, grad.size(-1)), x.reshape(-1, x.size(-1))
    if x.size(1) < grad.size(1) and x.dtype == torch.float32 and blas_is_slow():
        return product(x.T, grad.T).T
    return product(grad.T, x.T)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrix)
        return product(x, matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        x, matrix = ctx.saved_tensors
        return product(grad, matrix.T), matrix_gradient(grad, x) if ctx.needs_input_grad[1] else None


def lean_norm(own: Method, norm: nn.RMSNorm, x: Tensor) -> Tensor:
    if norm.weight is None or norm.eps is None or norm.weight.ndim > 1 or x.dtype != torch.float32:
        return own(norm, x)
    return Norm.apply(x, norm.weight, norm.eps)


def lean_linear(own: Method, linear: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or x.ndim < 2:
        return own(linear, x)
    y = Product.apply(x, linear.weight)
    return y if linear.bias is None else y + linear.bias


def use_lean_layers(model: GPT) -> None:
    for module in model.modules():
        if "forward" in vars(module):  # an edit has given it a forward of its own
            continue
        if type(module) is nn.RMSNorm:
            in_training(module, "forward", lambda own: functools.partial(lean_norm, own))
        elif type(module) is nn.Linear and module is not model.head and blas_is_slow():
            in_training(module, "forward", lambda own: functools.partial(lean_linear, own))
