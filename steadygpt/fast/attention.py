"""Faster kernels for the model's attention call. Each takes the model's own mask, scale and dropout."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention as plain_attention

from steadygpt.device import GPU, Device, current_gpu

LONG = 256  # with at least this many keys, strips() is faster than one call
SHORT = 512  # with up to this many keys, written_out() is faster than the fused kernel in bf16


class Call(NamedTuple):
    q: Tensor  # (B, H, T, D)
    k: Tensor  # (B, H or fewer, S, D)
    v: Tensor
    mask: Tensor  # booleans (B or 1, H or 1, T, S)
    dropout: float
    scale: float

    @property
    def queries(self) -> int:
        return self.q.size(2)

    @property
    def keys(self) -> int:
        return self.k.size(2)

    def plain(self) -> Tensor:
        return plain_attention(self.q, self.k, self.v, self.mask, self.dropout, scale=self.scale, enable_gqa=True)

    def with_repeated_heads(self) -> "Call":
        group = self.q.size(1) // self.k.size(1)
        if group == 1:
            return self
        return self._replace(k=self.k.repeat_interleave(group, 1), v=self.v.repeat_interleave(group, 1))

    def additive_mask(self) -> Tensor:
        return torch.where(self.mask, 0.0, -math.inf).to(self.q.dtype)


class Kernel(NamedTuple):
    name: str
    applies: Callable[[Call], bool]  # looks only at shapes and dtypes
    run: Callable[[Call], Tensor]
    assumes: Callable[[Tensor], Tensor] | None = None  # a condition that the mask's values must meet


def one_token(c: Call) -> Tensor:
    """Uses elementwise products and sums, because one-row bf16 matmuls are slow on a CPU."""
    q = c.q.unflatten(1, (c.k.size(1), -1))  # (B, kv heads, group, 1, D)
    scores = (q * c.k[:, :, None]).sum(-1) * c.scale  # (B, kv heads, group, S)
    weights = torch.where(c.mask, scores, -math.inf).softmax(-1)
    return (weights[..., None] * c.v[:, :, None]).sum(-2).flatten(1, 2)[:, :, None]


def written_out(c: Call) -> Tensor:
    """Unfused softmax(q kᵀ) v. On short rows in bf16, it is 2 to 7 times as fast as the CPU's fused kernel."""
    c = c.with_repeated_heads()
    scores = ((c.q * c.scale) @ c.k.mT).add_(c.additive_mask())
    return drop(scores.softmax(-1), c.dropout) @ c.v


def strips(c: Call) -> Tensor:
    """The CPU's kernel also computes masked scores. So give each quarter of the queries only the keys up to its end."""
    mask, parts = c.additive_mask(), []
    for quarter in range(4):
        first, end = c.queries * quarter // 4, c.queries * (quarter + 1) // 4
        part = c._replace(q=c.q[:, :, first:end], k=c.k[:, :, :end], v=c.v[:, :, :end], mask=mask[..., first:end, :end])
        parts.append(part.plain().transpose(1, 2))
    return torch.cat(parts, dim=1).transpose(1, 2)  # laid out as the model flattens it


def flash(c: Call) -> Tensor:
    """Flash attention takes no mask, so this passes is_causal instead."""
    return plain_attention(c.q, c.k, c.v, None, c.dropout, is_causal=True, scale=c.scale, enable_gqa=True)


def causal(c: Call) -> Tensor:
    """Without flash attention, the memory-efficient kernel runs, which doesn't support grouped-query attention."""
    return flash(c.with_repeated_heads())


def flex(c: Call) -> Tensor:
    """Skips the blocks that the mask hides. It must be compiled, or it materialises the full score matrix."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rows, mask = c.q.size(0), c.mask[:, 0].expand(c.q.size(0), -1, -1)
    blocks = create_block_mask(lambda b, h, q, k: mask[b, q, k], rows, None, c.queries, c.keys, c.q.device)
    return flex_attention(c.q, c.k, c.v, block_mask=blocks, scale=c.scale, enable_gqa=True)


def repeated_heads(c: Call) -> Tensor:
    """On CUDA, grouped heads together with a mask would use the kernel that materialises all the scores."""
    return c.with_repeated_heads().plain()


def stacked_heads(c: Call) -> Tensor:
    """When decoding one token, treat the heads that share keys as several queries of one head. The cache is then read
    only once, which matters more as the context grows."""
    rows, heads, _, width = c.q.shape
    stacked = c._replace(q=c.q.reshape(rows, c.k.size(1), -1, width))  # (B, kv heads, group, D)
    return stacked.plain().reshape(rows, heads, 1, -1)


def is_one_token(c: Call) -> bool:
    return c.queries == 1 and c.mask.size(1) == 1 and not c.dropout


def one_token_applies(c: Call) -> bool:
    return c.q.dtype == torch.bfloat16 and is_one_token(c)


def written_out_applies(c: Call) -> bool:
    return c.q.dtype == torch.bfloat16 and 1 < c.queries == c.keys <= SHORT


def strips_apply(c: Call) -> bool:
    return LONG <= c.queries == c.keys


def flash_applies(c: Call) -> bool:
    return c.mask.size(0) == 1 and 1 < c.queries == c.keys


def flex_applies(c: Call) -> bool:
    return torch.compiler.is_compiling() and c.q.size(3) >= 16 and c.mask.size(1) == 1 and not c.dropout


def heads_are_grouped(c: Call) -> bool:
    return c.q.size(1) > c.k.size(1)


def stacked_heads_apply(c: Call) -> bool:
    return is_one_token(c) and heads_are_grouped(c)


def hides_the_future(mask: Tensor) -> Tensor:
    return ~mask.triu(1).any()


def is_causal(mask: Tensor) -> Tensor:
    return (mask == torch.ones_like(mask).tril()).all()


ONE_TOKEN = Kernel("one-token attention", one_token_applies, one_token)
WRITTEN_OUT = Kernel("written-out attention", written_out_applies, written_out)
STRIPS = Kernel("attention in strips", strips_apply, strips, hides_the_future)
FLASH = Kernel("flash attention", flash_applies, flash, is_causal)
CAUSAL = Kernel("causal attention", flash_applies, causal, is_causal)
FLEX = Kernel("flex attention", flex_applies, flex)
STACKED_HEADS = Kernel("attention on stacked heads", stacked_heads_apply, stacked_heads)
REPEATED_HEADS = Kernel("attention on repeated heads", heads_are_grouped, repeated_heads)


class FastAttention:
    """A replacement for scaled_dot_product_attention, which uses the first of its kernels that applies."""

    def __init__(self, kernels: list[Kernel]) -> None:
        self.kernels = kernels

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **others: Any,
    ) -> Tensor:
        if others or attn_mask is None or not has_standard_shapes(query, key, attn_mask):
            return plain_attention(
                query, key, value, attn_mask, dropout_p, scale=scale, enable_gqa=enable_gqa, **others
            )
        return self.choose(
            Call(query, key, value, attn_mask, dropout_p, query.size(3) ** -0.5 if scale is None else scale)
        )

    def choose(self, call: Call) -> Tensor:
        for kernel in self.kernels:
            if kernel.applies(call):
                if kernel.assumes:  # it held on the first batch, but a mask may change as training goes on
                    torch._assert_async(kernel.assumes(call.mask), "This mask needs --plain_path=true.")
                return kernel.run(call)
        return call.plain()


def has_standard_shapes(query: Tensor, key: Tensor, mask: Tensor) -> bool:
    whole_mask = mask.ndim == 4 and mask.shape[2:] == (query.size(-2), key.size(-2))
    return query.ndim == 4 and whole_mask and mask.dtype == torch.bool


class Recorder(FastAttention):
    """Runs torch's own attention, and records each call's arguments."""

    def __init__(self) -> None:
        self.calls: list[Call] = []

    def choose(self, call: Call) -> Tensor:
        self.calls.append(call)
        return call.with_repeated_heads().plain()


def attend_with(model: nn.Module, attend: FastAttention) -> None:
    for module in model.modules():
        current = getattr(module, "attend", None)
        if current is plain_attention or isinstance(current, FastAttention):
            vars(module)["attend"] = attend


def candidates(
    device: Device, block_size: int, training: bool, compiled: bool = False, packed: bool = False
) -> list[Kernel]:
    """The kernels to try on this device, in order of preference. MPS has none."""
    if device.torch_device.type == "cuda" and training:
        return for_training_on(current_gpu(), device.dtype, compiled, packed)
    if device.torch_device.type == "cuda":
        return [STACKED_HEADS, REPEATED_HEADS]
    if device.device != "cpu":
        return []
    kernels = [] if training else [STACKED_HEADS]
    if device.dtype == "bfloat16":
        kernels += [WRITTEN_OUT] if training else [ONE_TOKEN, WRITTEN_OUT]
    if block_size >= LONG:
        kernels.append(STRIPS)
    return kernels


def for_training_on(gpu: GPU, dtype: str, compiled: bool, packed: bool) -> list[Kernel]:
    kernels = []
    if not packed:
        kernels.append(FLASH if gpu.runs_flash(dtype) else CAUSAL)
    if compiled and gpu.runs_flex:
        kernels.append(FLEX)
    return [*kernels, REPEATED_HEADS]
