"""Matmuls with the faster of torch's two CPU libraries, for the chunked loss and the Python API."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadygpt.device import cpu_name


@functools.cache
def blas_is_slow() -> bool:
    """torch sends fp32 matmuls to Intel's MKL, which doesn't use its best kernels on AMD's CPUs. If they have AVX-512,
    oneDNN is faster."""
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and "AMD" in cpu_name() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrixᵀ, with the faster library."""
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and blas_is_slow():
        return torch.ops.mkldnn._linear_pointwise(x, matrix, None, "none", [], "")
    return x @ matrix.T


def matrix_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x. oneDNN copies its first factor, so we pass the narrower one first."""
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


class FastMatmuls(TorchFunctionMode):
    """While it is active, linear layers multiply in this dtype, with the faster library. The model stays as it is.
    Unlike autocast, this caches each weight's cast even in inference mode, and leaves the head in fp32."""

    def __init__(self, dtype: torch.dtype, head: Tensor) -> None:
        super().__init__()
        self.cast = functools.cache(lambda weight: weight if weight is head else weight.to(dtype))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.linear or kwargs or not isinstance(args[1], nn.Parameter) or args[0].ndim < 2:
            return function(*args, **kwargs or {})
        x, weight, bias = args if len(args) == 3 else (args[0], args[1], None)
        matrix = self.cast(weight)
        y = Product.apply(x.to(matrix.dtype), matrix).to(x.dtype)
        return y if bias is None else y + bias
