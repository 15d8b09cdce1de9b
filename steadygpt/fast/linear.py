"""Faster replacements for nn.Linear and nn.RMSNorm. A subclass of either is left alone.

Decoding is bound by reading the weights, so each of its layers stores them as its kernel reads them best.
The lean layers, for eager training on a CPU, give torch's own results with less work.
"""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from steadygpt.device import cpu_has_bf16, cpu_name
from steadygpt.fast.compile import Method, in_training

if TYPE_CHECKING:
    from model import GPT

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]  # from a weight and a bias
FEW_ROWS = 32  # with more, a real matmul wins back the time spent widening int8 weights


def quick_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool, one_row: bool) -> nn.Module:
    """There are two int8 kernels, since torch's int8 matmul is quick only where bf16 is native."""
    if int8 and older_x86():
        return Int8Columns(weight, bias, dtype)
    if int8 and weight.size(1) % 16 == 0:  # its kernel reads 16 weights at a time
        return Int8Rows(weight, bias, dtype)
    if one_row and weight.is_cpu and is_x86():
        return Columns(weight, bias, dtype)
    return Prepacked(weight, bias, dtype)


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "AMD64")


def older_x86() -> bool:
    return is_x86() and not cpu_has_bf16()


class Prepacked(nn.Module):
    """On a CPU, laid out once, where a plain matmul does so on every call: about twice the speed on a few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, pack: bool = True) -> None:
        super().__init__()
        self.dtype, self.matrix = dtype, weight.data.to(dtype)
        self.offsets = None if bias is None else bias.to(dtype)
        native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16())
        if pack and weight.is_cpu and native and torch.backends.mkldnn.is_available():
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, 8)

    def forward(self, x: Tensor) -> Tensor:
        if self.matrix.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.matrix, self.offsets, "none", [], "")
        return F.linear(x.to(self.dtype), self.matrix, self.offsets)


class Int8Rows(nn.Module):
    """A scale for each output, and torch's int8 matmul, which is fast on bf16 inputs alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.offsets = dtype, None if bias is None else bias.to(dtype)
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-7).bfloat16()
        self.matrix = (weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        if len(rows) <= FEW_ROWS:
            y = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.matrix, self.scales).to(self.dtype)
        else:
            y = F.linear(rows.to(self.dtype), self.matrix.to(self.dtype)).mul_(self.scales)
        return (y if self.offsets is None else y.add_(self.offsets)).view(*x.shape[:-1], -1)


class Columns(nn.Module):
    """W x is a sum of W's columns, weighted by x, and that is what an embedding bag computes. For one row, its kernel
    reads the weights nearly as fast as memory gives them. The columns are cut into tiles, which the threads share."""

    TILE = 128  # outputs
    MOST_ROWS = 1  # with more, a real matmul is quicker
    SUM_DTYPE: torch.dtype | None = None  # that the kernel takes and gives, if not the layer's own

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.sum_dtype = dtype, self.SUM_DTYPE or dtype
        self.offsets = None if bias is None else bias.data.to(self.sum_dtype)
        self.outputs, inputs = weight.shape
        tiles = F.pad(weight, (0, 0, 0, -self.outputs % self.TILE)).view(-1, self.TILE, inputs).mT
        self.table = self.pack(tiles.to(self.sum_dtype).reshape(-1, self.TILE).contiguous())
        self.tiles = len(tiles)

    def pack(self, lines: Tensor) -> Tensor:
        """There is a line for each column of each tile."""
        return lines

    def unpacked(self) -> Tensor:
        return self.table

    def sum_lines(self, lines: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(self.table, lines, starts, per_sample_weights=weights)[0]

    def forward(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        count, rows = x.numel() // inputs, x.to(self.sum_dtype).reshape(1, -1, inputs)
        if count <= self.MOST_ROWS:
            y = self.sum_lines(*bags(self.tiles, count, inputs), rows.expand(self.tiles, -1, -1).flatten())
        else:
            y = rows @ self.unpacked().view(self.tiles, inputs, -1)
        y = (y if count == 1 else y.view(self.tiles, count, -1).transpose(0, 1)).reshape(*leading, -1)
        y = y if y.size(-1) == self.outputs else y[..., : self.outputs]
        return (y if self.offsets is None else y.add_(self.offsets)).to(self.dtype)


class Int8Columns(Columns):
    """With a scale for each line. Without native bf16, it is twice as fast as Int8Rows."""

    TILE = 96  # as many as fit in AVX2's registers
    MOST_ROWS = FEW_ROWS
    SUM_DTYPE = torch.float32

    def pack(self, lines: Tensor) -> Tensor:
        return torch.ops.quantized.embedding_bag_byte_prepack(lines)

    def unpacked(self) -> Tensor:
        return torch.ops.quantized.embedding_bag_byte_unpack(self.table)

    def sum_lines(self, lines: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        embedding_bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
        return embedding_bag(self.table, lines, starts, per_sample_weights=weights)


@functools.lru_cache(16)
def bags(tiles: int, count: int, inputs: int) -> tuple[Tensor, Tensor]:
    """A bag for each tile and each of `count` rows: the table's lines in it, and where it starts."""
    lines = torch.arange(tiles * inputs, dtype=torch.int32).view(tiles, 1, inputs).expand(-1, count, -1).flatten()
    return lines, torch.arange(0, len(lines), inputs, dtype=torch.int32)


class CentredHead(nn.Module):
    """GPT-2's logits all lie near -100, where bf16 can't tell them apart, so what they share is computed in fp32.
    In int8 so are the outlier features: a few reach 200, and would magnify the weights' rounding as much."""

    def __init__(self, weight: Tensor, bias: Tensor | None, make: MakeLinear, outliers: Tensor | None) -> None:
        super().__init__()
        self.mean, self.outliers = weight.mean(0), outliers
        rest = weight - self.mean
        if outliers is not None:
            self.exact = rest[:, outliers].T.contiguous()
            rest[:, outliers] = 0
        self.rest = make(rest, bias)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.rest(x).float().add_((x * self.mean).sum(-1, keepdim=True))
        return logits if self.outliers is None else logits.add_(x[..., self.outliers] @ self.exact)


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
    if x.is_cpu and x.dtype == torch.float32 and x.numel() and blas_is_slow():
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


class QuickProducts(TorchFunctionMode):
    """While it is active, linear layers multiply in this dtype, by the quicker library. The model stays as it is.
    Unlike autocast, this casts each weight only once in inference mode too, and leaves the head in fp32."""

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
