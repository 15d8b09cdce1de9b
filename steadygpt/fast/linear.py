"""Faster replacements for nn.Linear in decoding.

Decoding is bound by reading the weights, so each layer stores them in the layout that its kernel reads fastest.
"""

import functools
import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadygpt.device import cpu_has_bf16

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]  # from a weight and a bias
FEW_ROWS = 32  # with more rows, it is faster to convert the int8 weights and use an ordinary matmul


def fast_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool, one_row: bool) -> nn.Module:
    """There are two int8 kernels, since torch's int8 matmul is fast only on CPUs with native bf16."""
    if int8 and older_x86():
        return Int8BagLinear(weight, bias, dtype)
    if int8 and weight.size(1) % 16 == 0:  # its kernel reads 16 weights at a time
        return Int8Linear(weight, bias, dtype)
    if one_row and weight.is_cpu and is_x86():
        return BagLinear(weight, bias, dtype)
    return PrepackedLinear(weight, bias, dtype)


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "AMD64")


def older_x86() -> bool:
    return is_x86() and not cpu_has_bf16()


class PrepackedLinear(nn.Module):
    """On a CPU, it packs the weights into oneDNN's layout once, where a plain matmul does so on every call. That
    matters when the input has only a few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, pack: bool = True) -> None:
        super().__init__()
        self.dtype, self.matrix = dtype, weight.data.to(dtype)
        self.bias_values = None if bias is None else bias.to(dtype)
        native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16())
        if pack and weight.is_cpu and native and torch.backends.mkldnn.is_available():
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, 8)

    def forward(self, x: Tensor) -> Tensor:
        if self.matrix.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.matrix, self.bias_values, "none", [], "")
        return F.linear(x.to(self.dtype), self.matrix, self.bias_values)


class Int8Linear(nn.Module):
    """int8 weights with a scale for each output. It uses torch's int8 matmul, which is fast only on bf16 inputs."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.bias_values = dtype, None if bias is None else bias.to(dtype)
        self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-7).bfloat16()
        self.matrix = (weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.size(-1))
        if len(rows) <= FEW_ROWS:
            y = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.matrix, self.scales).to(self.dtype)
        else:
            y = F.linear(rows.to(self.dtype), self.matrix.to(self.dtype)).mul_(self.scales)
        return (y if self.bias_values is None else y.add_(self.bias_values)).view(*x.shape[:-1], -1)


class BagLinear(nn.Module):
    """W x is a sum of W's columns, weighted by x, and that is what an embedding bag computes. For one row, its kernel
    reads the weights at nearly the full memory bandwidth. The columns are cut into tiles, which the threads share."""

    TILE = 128  # output features in a tile
    MAX_ROWS = 1  # with more, an ordinary matmul is faster
    SUM_DTYPE: torch.dtype | None = None  # the kernel's input and output dtype, if it isn't the layer's

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.sum_dtype = dtype, self.SUM_DTYPE or dtype
        self.bias_values = None if bias is None else bias.data.to(self.sum_dtype)
        self.outputs, inputs = weight.shape
        tiles = F.pad(weight, (0, 0, 0, -self.outputs % self.TILE)).view(-1, self.TILE, inputs).mT
        self.table = self.pack(tiles.to(self.sum_dtype).reshape(-1, self.TILE).contiguous())
        self.tiles = len(tiles)

    def pack(self, lines: Tensor) -> Tensor:
        """`lines` are the rows of the embedding table: one for each column of each tile."""
        return lines

    def unpacked(self) -> Tensor:
        return self.table

    def sum_lines(self, lines: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(self.table, lines, starts, per_sample_weights=weights)[0]

    def forward(self, x: Tensor) -> Tensor:
        *leading, inputs = x.shape
        count, rows = x.numel() // inputs, x.to(self.sum_dtype).reshape(1, -1, inputs)
        if count <= self.MAX_ROWS:
            y = self.sum_lines(*bags(self.tiles, count, inputs), rows.expand(self.tiles, -1, -1).flatten())
        else:
            y = rows @ self.unpacked().view(self.tiles, inputs, -1)
        y = (y if count == 1 else y.view(self.tiles, count, -1).transpose(0, 1)).reshape(*leading, -1)
        y = y if y.size(-1) == self.outputs else y[..., : self.outputs]
        return (y if self.bias_values is None else y.add_(self.bias_values)).to(self.dtype)


class Int8BagLinear(BagLinear):
    """The same in int8, with a scale for each line. Without native bf16, it is twice as fast as Int8Linear."""

    TILE = 96  # as many as fit in AVX2's registers
    MAX_ROWS = FEW_ROWS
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
    """embedding_bag's indices and offsets, with one bag for each tile and each of `count` input rows."""
    lines = torch.arange(tiles * inputs, dtype=torch.int32).view(tiles, 1, inputs).expand(-1, count, -1).flatten()
    return lines, torch.arange(0, len(lines), inputs, dtype=torch.int32)


class CentredHead(nn.Module):
    """GPT-2's logits are all near -100, where bf16 can't tell them apart, so their shared part is computed in fp32.
    With int8, the outlier features are too: a few reach 200, and would magnify the weights' rounding errors."""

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
