"""The whole model: its config, both architectures, the KV cache and the loss.

Shapes: B rows, T positions, C width, H heads, D head width, V vocabulary, S cache slots.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

AUTO: Any = None  # a default that is worked out from the other settings
Count = Annotated[int, ">= 1"]
IGNORE = -1  # a target that the loss leaves out

SIZES = {  # n_layer, n_head, n_embd, block_size
    "tiny": (2, 4, 128, 64),
    "small": (4, 3, 192, 256),
    "medium": (6, 6, 384, 256),
    "large": (8, 8, 512, 512),
    "gpt2": (12, 12, 768, 1024),
    "gpt2-medium": (24, 16, 1024, 1024),
    "gpt2-large": (36, 20, 1280, 1024),
    "gpt2-xl": (48, 25, 1600, 1024),
}


@dataclass
class GPTConfig:
    """Model"""

    arch: Literal["modern", "gpt2"] = "modern"  # modern is Qwen3's design, gpt2 is OpenAI's
    size: str = "tiny"  # tiny, small, medium, large, gpt2, gpt2-medium, gpt2-large or gpt2-xl
    n_layer: Count = AUTO  # blocks; follows size
    n_head: Count = AUTO  # query heads; follows size
    n_embd: Count = AUTO  # width of the residual stream; follows size
    block_size: Count = AUTO  # context length in tokens; follows size
    n_kv_head: Count = AUTO  # key and value heads; n_head (modern only)
    head_dim: Count = AUTO  # width of a head; n_embd / n_head (modern only)
    mlp_width: Count = AUTO  # hidden units; about 8/3 n_embd in modern, 4 n_embd in gpt2
    dropout: Annotated[float, ">= 0", "< 1"] = 0.0  # share of activations dropped in training
    bias: bool = AUTO  # biases: all layers in gpt2 (on), attention alone in modern (off)
    qk_norm: bool = True  # normalise queries and keys (modern only)
    embed_norm: bool = True  # normalise the embedding (modern only)
    tie_embeddings: bool = AUTO  # the head shares the embedding's weights; on in gpt2
    rope_theta: Annotated[float, "> 0"] = 10_000.0  # base of the rotary positions (modern only)
    norm_eps: Annotated[float, "> 0"] = 1e-5  # added to the variance in every norm
    exact_gelu: bool = False  # nanoGPT's erf GELU in place of OpenAI's tanh (gpt2 only)
    plain_path: bool = False  # stock attention and loss, unfused AdamW: the reference for speed
    vocab_size: int = field(default=0, metadata={"setting": False})  # comes from the tokenizer

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise ValueError(f"size={self.size} is not a preset. Use one of: {', '.join(SIZES)}.")
        n_layer, n_head, n_embd, block_size = SIZES[self.size]
        self.n_layer = self.n_layer or n_layer
        self.n_head = self.n_head or n_head
        self.n_embd = self.n_embd or n_embd
        self.block_size = self.block_size or block_size
        classic = self.arch == "gpt2"
        if (classic or not self.head_dim) and self.n_embd % self.n_head:
            fits = [n for n in range(1, 65) if self.n_embd % n == 0]
            raise ValueError(f"n_head={self.n_head} doesn't divide n_embd={self.n_embd}. Use one of {fits}.")
        if classic:
            self.n_kv_head, self.head_dim, self.qk_norm, self.embed_norm = AUTO, AUTO, False, False
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_dim = self.head_dim or self.n_embd // self.n_head
        self.mlp_width = self.mlp_width or (4 * self.n_embd if classic else 64 * math.ceil(self.n_embd / 24))
        self.bias = classic if self.bias is AUTO else self.bias
        self.tie_embeddings = classic if self.tie_embeddings is AUTO else self.tie_embeddings
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_kv_head={self.n_kv_head} must divide n_head={self.n_head}. Change one.")
        if not classic and self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even head_dim, not {self.head_dim}. Change it or n_head.")


class Layout(NamedTuple):
    """Where the tokens stand and what each may see. Every block gets the same one."""

    positions: Tensor  # (B or 1, T)
    rotation: tuple[Tensor, Tensor] | None  # cos and sin, (B or 1, T, 1, D)
    mask: Any  # None for plain causal attention, else booleans (B or 1, 1, T, S) or a flex BlockMask


def make_norm(config: GPTConfig, width: int) -> nn.Module:
    if config.arch == "gpt2":
        return nn.LayerNorm(width, config.norm_eps, bias=config.bias)
    return nn.RMSNorm(width, config.norm_eps)


def rotary_angles(positions: Tensor, config: GPTConfig) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[..., None, None] * (1 / config.rope_theta**exponents)  # (B, T, 1, D/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + D/2]) by its position's angle."""
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * sin


def document_mask(positions: Tensor, flex: bool) -> Any:
    """In a packed row a token sees back to its own document's start, where the position was 0."""
    B, T = positions.shape
    index = torch.arange(T, device=positions.device)
    first = index - positions  # (B, T)
    if flex:  # a kernel that skips the masked blocks
        from torch.nn.attention.flex_attention import create_block_mask

        return create_block_mask(lambda b, h, q, k: (k <= q) & (k >= first[b, q]), B, None, T, T, index.device)
    return ((index <= index[:, None]) & (index >= first[..., None]))[:, None]


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
    """One new token's attention as products and sums: in bf16 on a CPU, matmuls this thin are slow."""
    scores = (q.unflatten(1, (k.size(1), -1)) * k[:, :, None]).sum(-1) * q.size(-1) ** -0.5  # (B, kv heads, group, S)
    weights = torch.where(mask, scores, -math.inf).softmax(-1)
    return (weights[..., None] * v[:, :, None]).sum(-2).view_as(q)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float, plain: bool) -> Tensor:
    """softmax(q kᵀ / √D) v on (B, H, T, D), by the quickest kernel for the case."""
    T, D = q.shape[-2:]
    grouped = q.size(1) != k.size(1)
    if mask is not None and not isinstance(mask, Tensor):
        from torch.nn.attention.flex_attention import flex_attention

        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    if T == 1 < k.size(2) and q.is_cpu and q.dtype == torch.bfloat16 and not plain:
        return attend_to_cache(q, k, v, mask)
    short_half = q.dtype == torch.bfloat16 and 1 < T <= 512
    if plain or not q.is_cpu or k.size(2) != T or not (short_half or T >= 256):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped)
    mask = q.new_ones(T, T, dtype=torch.bool).tril() if mask is None else mask
    mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    if short_half:  # here the formula written out is 2 to 7 times as fast as the CPU's fused kernel
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) if grouped else x for x in (k, v))
        return F.dropout(((q * D**-0.5) @ k.mT).add_(mask).softmax(-1), dropout) @ v
    # That kernel computes most of what the mask hides, so each quarter of the queries gets only the keys up to its end.
    strips = [(T * i // 4, T * (i + 1) // 4) for i in range(4)]
    parts = [(q[:, :, a:b], k[:, :, :b], v[:, :, :b], mask[..., a:b, :b]) for a, b in strips]
    mixed = [F.scaled_dot_product_attention(*part, dropout, enable_gqa=grouped).transpose(1, 2) for part in parts]
    return torch.cat(mixed, dim=1).transpose(1, 2)  # laid out as the caller flattens it


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.qkv = nn.Linear(config.n_embd, sum(self.heads) * config.head_dim, config.bias)
        self.q_norm = make_norm(config, config.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = make_norm(config, config.head_dim) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(config.n_head * config.head_dim, config.n_embd, config.bias)

    def forward(self, x: Tensor, layout: Layout, cache: Tensor | None) -> Tensor:
        config = self.config
        q, k, v = self.qkv(x).unflatten(-1, (-1, config.head_dim)).split(self.heads, dim=2)  # (B, T, H, D)
        if layout.rotation:
            q = rotate(self.q_norm(q.float()), *layout.rotation).type_as(v)
            k = rotate(self.k_norm(k.float()), *layout.rotation).type_as(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        if cache is not None:  # (2, B, H, S, D)
            k = cache[0].index_copy_(2, layout.positions[0], k)
            v = cache[1].index_copy_(2, layout.positions[0], v)
        dropout = config.dropout if self.training and config.arch == "gpt2" else 0.0
        y = attend(q, k, v, layout.mask, dropout, config.plain_path)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.gated = config.arch == "modern"
        self.gelu = nn.GELU("none" if config.exact_gelu else "tanh")
        bias = config.bias and not self.gated
        self.up = nn.Linear(config.n_embd, config.mlp_width * (2 if self.gated else 1), bias)
        self.down = nn.Linear(config.mlp_width, config.n_embd, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:  # SwiGLU
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(self.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.attn_norm = make_norm(config, config.n_embd)
        self.attn = Attention(config)
        self.mlp_norm = make_norm(config, config.n_embd)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, layout: Layout, cache: Tensor | None) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), layout, cache))
        return x + self.drop(self.mlp(self.mlp_norm(x)))


class LeanLoss(torch.autograd.Function):
    """Summed cross-entropy of x @ weightᵀ. Takes the gradients a few rows at a time, in the
    forward pass, so that the (B·T, V) logits never exist all at once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
        loss, x_grads = x.new_zeros((), dtype=torch.float32), []
        weight_grad = torch.zeros_like(weight) if all(ctx.needs_input_grad[:2]) else None
        # A shift of all rows leaves the softmax alone, and keeps GPT-2's logits (near -100) precise in bf16.
        centred = weight if x.dtype == torch.float32 else (weight - weight.mean(0)).type_as(x)
        rows = 512 if x.is_cpu else 8192
        for x_part, target in zip(x.split(rows), targets[:, None].split(rows), strict=True):
            logits = x_part @ centred.T
            logits[:, vocab_size:] = -math.inf
            log_p, counted = logits.log_softmax(-1, dtype=torch.float32), target != IGNORE
            loss -= (log_p.gather(1, target * counted) * counted).sum()
            if not ctx.needs_input_grad[0]:
                continue
            error = log_p.exp_().scatter_add_(1, target * counted, -counted.float()).type_as(x)  # p - onehot
            x_grads.append(error @ centred * counted)
            if weight_grad is not None and x.dtype == weight.dtype:
                weight_grad.addmm_(error.T, x_part * counted)  # with no (V, C) temporary
            elif weight_grad is not None:
                weight_grad += error.T @ (x_part * counted)
        ctx.save_for_backward(torch.cat(x_grads) if x_grads else None, weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * grad, None if weight_grad is None else weight_grad * grad, None, None


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        padded = 64 * math.ceil(config.vocab_size / 64)  # matmuls are faster on multiples of 64
        self.embed = nn.Embedding(padded, config.n_embd)
        self.position = nn.Embedding(config.block_size, config.n_embd) if config.arch == "gpt2" else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = make_norm(config, config.n_embd)
        self.head = nn.Linear(config.n_embd, padded, bias=False)
        self.flex = False  # flex attention in training: switched on once the blocks are compiled for CUDA
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        for name, weight in self.named_parameters():
            ends_branch = name.endswith(("attn.out.weight", "mlp.down.weight"))
            if name.endswith(".bias") or (config.arch == "modern" and (ends_branch or name == "head.weight")):
                nn.init.zeros_(weight)  # a modern block starts as the identity, and the first guess is uniform
            elif weight.ndim == 2 and (config.arch == "gpt2" or weight is self.head.weight):  # or a tied table
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * config.n_layer if ends_branch else 1))

    @classmethod
    def from_weights(cls, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        model = cls(GPTConfig(**config))
        model.load_state_dict(weights)
        return model

    def new_cache(self, rows: int, slots: int, dtype: torch.dtype) -> Tensor:
        """Room for every block's keys and values: (n_layer, 2, B, H, S, D)."""
        shape = (self.config.n_layer, 2, rows, self.config.n_kv_head, slots, self.config.head_dim)
        return self.embed.weight.new_zeros(shape, dtype=dtype)

    def features(self, tokens: Tensor, positions: Tensor | None = None, cache: Tensor | None = None) -> Tensor:
        """Token ids (B, T), int64 or int32, to what the head reads, (B, T, C).

        With a cache, positions (1, T) are the slots that these tokens fill. Without one,
        positions (B, T) restart at each document of a packed row.
        """
        config, mask = self.config, None
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        elif cache is not None:
            mask = torch.arange(cache.size(-2), device=tokens.device) <= positions[:, None, :, None]
        else:
            mask = document_mask(positions, self.flex and self.training)
        layout = Layout(positions, rotary_angles(positions, config) if self.position is None else None, mask)
        x = self.embed(tokens).float()  # the residual stream stays fp32
        if self.position is not None:
            x = x + self.position(positions)
        if config.embed_norm:
            x = F.rms_norm(x, [config.n_embd], eps=config.norm_eps)
        x = self.drop(x)
        for i, block in enumerate(self.blocks):
            x = block(x, layout, None if cache is None else cache[i])
        return self.norm(x)

    def logits(self, x: Tensor) -> Tensor:
        """LeanLoss does this job itself: to train with a change made here, set plain_path or make it there too."""
        return self.head(x)[..., : self.config.vocab_size]

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """Cross-entropy in nats, summed over the targets that aren't IGNORE."""
        x, targets, device = x.flatten(0, 1), targets.flatten(), x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        lean = self.config.vocab_size > 4096 and type(self.head) is nn.Linear and not self.config.plain_path
        if lean and dtype != torch.float16:  # fp16 gradients need the loss scale, which comes too late for it
            return LeanLoss.apply(x.to(dtype), self.head.weight, targets, self.config.vocab_size)
        return F.cross_entropy(self.logits(x).float(), targets, ignore_index=IGNORE, reduction="sum")

    def forward(self, tokens: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        """Logits (B, T, V); or with int64 targets (B, T), the summed loss."""
        x = self.features(tokens, positions)
        return self.logits(x) if targets is None else self.loss(x, targets)
