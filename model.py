"""The whole model: its config, the three architectures, the KV cache and the loss. It needs only torch.

The default, arch=modern, is Qwen3's design (https://arxiv.org/abs/2505.09388). Compared with GPT-2, it has:
- RMSNorm instead of LayerNorm, and no biases
- rotary position embeddings (RoPE) instead of a learned table of positions
- QK norm: queries and keys are normalised, which keeps attention stable at a high learning rate
- a SwiGLU MLP instead of GELU
- grouped-query attention, if n_kv_head is less than n_head
- an LM head (`head` below) that is not tied to the embedding
We add a norm after the embedding, and start the LM head and each block's output projections at zero.

arch=speedrun adds value embeddings and hashed n-gram embeddings to that. arch=gpt2 is the original GPT-2.

python train.py quickstart --arch=speedrun --out_dir=out/speedrun
python train.py quickstart --arch=gpt2 --n_layer=4 --out_dir=out/gpt2 --dry_run    # only count parameters and FLOPs

Training, validation and sampling all run this code. The fast paths in steadygpt/fast/ are checked against it.
Shapes: B batch size, T sequence length, C width, H heads, D head size, V vocabulary size, S keys (T, or cache length).
A "row" is one sequence of a batch. A packed row holds several documents, one after another.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

AUTO: Any = None  # a default that is worked out from the other settings
Count = Annotated[int, ">= 1"]  # bounds such as this are checked when flags and configs are parsed
Size = Annotated[Count, "<= 16777216"]  # the size of one tensor dimension
ADJUSTABLE = "adjustable"  # marks a setting that may be overridden when loading trained weights
Probability = Annotated[float, ">= 0", "< 1", ADJUSTABLE]
IGNORE = -1  # a target that the loss ignores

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

    # Each field is a flag and a config key. Its comment is its --help text, under the title in the docstring.

    arch: Literal["modern", "speedrun", "gpt2"] = "modern"  # modern is Qwen3's; speedrun adds n-gram embeddings
    size: str = "tiny"  # a preset: tiny, small, medium, large, gpt2, gpt2-medium, gpt2-large or gpt2-xl
    n_layer: Annotated[Count, "<= 10000"] = AUTO  # transformer blocks. Default: from size
    n_head: Size = AUTO  # attention heads. Default: from size
    n_embd: Size = AUTO  # width of the residual stream. Default: from size
    block_size: Annotated[Size, ADJUSTABLE] = AUTO  # context length. Default: from size, or 512 when fine-tuning
    n_kv_head: Size = AUTO  # key and value heads (not in gpt2). Default: n_head
    head_dim: Size = AUTO  # size of each head (not in gpt2). Default: n_embd / n_head
    mlp_width: Size = AUTO  # hidden units in the MLP. Default: about 8/3 × n_embd, or 4 × n_embd in gpt2
    dropout: Probability = 0.0  # dropout probability
    bias: bool = AUTO  # add biases: to every layer in gpt2, otherwise only to attention. Default: true only in gpt2
    qk_norm: bool = True  # normalise queries and keys (not in gpt2)
    embed_norm: bool = True  # normalise the embedding (not in gpt2)
    tie_embeddings: bool = AUTO  # the LM head shares the embedding's weights. Default: true only in gpt2
    rope_theta: Annotated[float, "> 0"] = 10_000.0  # the base of the rotary embeddings (not in gpt2)
    norm_eps: Annotated[float, "> 0"] = 1e-5  # added to the variance in every norm
    exact_gelu: bool = False  # use nanoGPT's exact GELU instead of OpenAI's tanh approximation (gpt2 only)
    ngram: Annotated[int, ">= 2", "<= 16"] = AUTO  # longest n-gram (speedrun only). Default: 2 to 6, by vocab size
    ngram_rows: Size = AUTO  # rows in the n-gram table (speedrun only). Default: 131,072
    ngram_dropout: Probability = AUTO  # probability of dropping each n-gram (speedrun only). Default: 0.2
    plain_path: Annotated[bool, ADJUSTABLE] = False  # turn the fast paths off. compile and dtype still apply
    # These two aren't flags. They come from the tokenizer, and from the config of a Llama 3.1 or 3.2 model.
    vocab_size: int = field(default=0, metadata={"setting": False})
    rope_scaling: dict[str, float] | None = field(default=None, metadata={"setting": False})

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise ValueError(f"size={self.size} is not a preset. Use one of: {', '.join(SIZES)}.")
        n_layer, n_head, n_embd, block_size = SIZES[self.size]
        self.n_layer = self.n_layer or n_layer
        self.n_head = self.n_head or n_head
        self.n_embd = self.n_embd or n_embd
        self.block_size = self.block_size or block_size
        is_gpt2 = self.arch == "gpt2"
        if (is_gpt2 or not self.head_dim) and self.n_embd % self.n_head:
            fits = [n for n in range(1, 65) if self.n_embd % n == 0]
            raise ValueError(f"n_head={self.n_head} doesn't divide n_embd={self.n_embd}. Use one of {fits}.")
        if is_gpt2:
            self.n_kv_head = self.head_dim = AUTO
            self.qk_norm = self.embed_norm = False
        if self.arch == "speedrun":
            # A smaller vocabulary gets longer n-grams: 6 characters, or 2 of GPT-2's tokens.
            self.ngram = self.ngram or round(36 / math.log2(max(64, self.vocab_size)))
            self.ngram_rows = self.ngram_rows or 1 << 17
            self.ngram_dropout = 0.2 if self.ngram_dropout is AUTO else self.ngram_dropout
        self.n_kv_head = self.n_kv_head or self.n_head
        self.head_dim = self.head_dim or self.n_embd // self.n_head
        swiglu_width = 64 * math.ceil(8 * self.n_embd / 3 / 64)  # 8/3 × n_embd, rounded up to a multiple of 64
        self.mlp_width = self.mlp_width or (4 * self.n_embd if is_gpt2 else swiglu_width)
        self.bias = is_gpt2 if self.bias is AUTO else self.bias
        self.tie_embeddings = is_gpt2 if self.tie_embeddings is AUTO else self.tie_embeddings
        if self.n_head % self.n_kv_head:
            raise ValueError(f"n_kv_head={self.n_kv_head} must divide n_head={self.n_head}. Change one.")
        if not is_gpt2 and self.head_dim % 2:
            raise ValueError(f"Rotary positions need an even head_dim, not {self.head_dim}. Change it or n_head.")


class Layout(NamedTuple):
    """What a block needs besides its input: the tokens' positions, and which keys each token may attend to."""

    positions: Tensor  # (B or 1, T)
    rotation: tuple[Tensor, Tensor] | None  # cos and sin, (B or 1, T, 1, D)
    mask: Tensor  # booleans (B or 1, 1, T, S), true where a query may attend to a key
    token_values: Tensor | None  # speedrun's value embeddings, (B, T, H × D), which all blocks share


def add_loss(module: Any, name: str, value: Tensor) -> None:
    """For forks: add an auxiliary loss, and log it under `name`. Call it from any module's forward, or from GPT.loss.
    `value` is a loss for each token, (B, T), or a scalar mean. Validation does not include it."""
    if module.training:  # stored on the module, since a global list would break compiling and recomputation
        module.added_losses = [*getattr(module, "added_losses", []), (name, value)]


def take_added_losses(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Remove and return all the terms that add_loss has stored."""
    terms: list[tuple[str, Tensor]] = []
    for module in model.modules():
        if stored := getattr(module, "added_losses", []):
            terms += stored
            del module.added_losses
    return terms


def make_norm(config: GPTConfig, width: int) -> nn.Module:
    if config.arch == "gpt2":
        return nn.LayerNorm(width, config.norm_eps, bias=config.bias)
    return nn.RMSNorm(width, config.norm_eps)


def rotary_angles(positions: Tensor, config: GPTConfig) -> tuple[Tensor, Tensor]:
    """The cos and sin of each position's RoPE angles. The first half of sin is negated, as rotate() needs."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = 1 / config.rope_theta**exponents
    if scaling := config.rope_scaling:  # Llama 3.1 extends its context by slowing down the low frequencies
        cycles = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        unscaled = ((cycles - low) / (high - low)).clamp(0, 1)
        frequencies = unscaled * frequencies + (1 - unscaled) * frequencies / scaling["factor"]
    angles = positions[..., None, None] * frequencies  # (B, T, 1, D/2)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (x[i], x[i + D/2]) by the angle of its position."""
    return x * cos + x.roll(x.size(-1) // 2, dims=-1) * sin


class Attention(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.qkv = nn.Linear(config.n_embd, sum(self.heads) * config.head_dim, config.bias)
        self.q_norm = make_norm(config, config.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = make_norm(config, config.head_dim) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(config.n_head * config.head_dim, config.n_embd, config.bias)
        if config.arch == "speedrun":
            self.value_gain = nn.Parameter(torch.tensor([0.5]))
        self.attend = F.scaled_dot_product_attention  # steadygpt/fast/ may swap in a faster kernel

    def forward(self, x: Tensor, layout: Layout, cache: Tensor | None) -> Tensor:
        config = self.config
        # 1. Queries, keys and values, each (B, T, H, D). For keys and values, H is n_kv_head.
        q, k, v = self.qkv(x).unflatten(-1, (-1, config.head_dim)).split(self.heads, dim=2)
        if layout.token_values is not None:  # value embeddings, from https://github.com/KellerJordan/modded-nanogpt
            v = v + (self.value_gain * layout.token_values).view_as(v).type_as(v)
        # 2. QK norm and rotary embeddings, in fp32.
        if config.qk_norm:
            q, k = self.q_norm(q.float()), self.k_norm(k.float())
        if layout.rotation:
            q, k = rotate(q, *layout.rotation), rotate(k, *layout.rotation)
        q, k = q.type_as(v), k.type_as(v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # (B, H, T, D)
        # 3. When decoding, write the new keys and values into the cache, (2, B, H, S, D), and attend to all of it.
        if cache is not None:
            slots = layout.positions[:, None, :, None].expand_as(k)
            k = cache[0].scatter_(2, slots, k)
            v = cache[1].scatter_(2, slots, v)
        # 4. softmax(q kᵀ / √D) v, over the keys that the mask allows. Only GPT-2 has dropout on these weights.
        dropout = config.dropout if self.training and config.arch == "gpt2" else 0.0
        y = self.attend(q, k, v, attn_mask=layout.mask, dropout_p=dropout, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.gated = config.arch != "gpt2"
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


class Ngrams(nn.Module):
    """The summed embeddings of the 2-gram, 3-gram, ... that end at each token. Each n-gram is hashed to an entry of one
    large table: https://arxiv.org/abs/2501.16975."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.table = nn.Embedding.from_pretrained(torch.zeros(config.ngram_rows, config.n_embd), freeze=False)

    def forward(self, tokens: Tensor, positions: Tensor, cache: Tensor | None) -> Tensor:
        # `history` holds all of the sequence's token ids so far, and `index` says where each of `tokens` is in it.
        history, index = tokens, torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        if cache is not None:
            # Decoding passes only the new tokens, so the earlier ids are kept in an extra layer of the cache.
            # That layer is viewed as int32, because a bf16 float can't hold a large id exactly.
            index = positions.expand_as(tokens)
            cached_ids = cache[-1, 0, :, 0].view(torch.int32)[..., 0]  # (B, S): the first 4 bytes of head 0's keys
            history = cached_ids.scatter_(1, index, tokens.int())
        hashed, table_rows = tokens.long() + 1, []  # ids are shifted by one, so that 0 can mean "no token"
        for back in range(1, self.config.ngram):
            earlier = history.gather(1, (index - back).clamp(min=0)) + 1
            earlier = torch.where(positions >= back, earlier, 0)  # an n-gram stops at its document's start
            hashed = (hashed * 1_000_003 + earlier) % (2**31 - 1)  # a rolling hash, with two primes
            table_rows.append(hashed % self.config.ngram_rows)
        x = self.table(torch.stack(table_rows, dim=-1).flatten(0, 1))  # (B × T, n-grams, C)
        x = F.dropout1d(x, self.config.ngram_dropout, self.training)  # drops whole n-grams
        return x.sum(1).unflatten(0, tokens.shape)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        padded = 64 * math.ceil(config.vocab_size / 64)  # matmuls are faster on multiples of 64
        self.embed = nn.Embedding(padded, config.n_embd)
        self.position = nn.Embedding(config.block_size, config.n_embd) if config.arch == "gpt2" else None
        speedrun = config.arch == "speedrun"
        self.ngrams = Ngrams(config) if speedrun else None
        self.value_embed = nn.Embedding(padded, config.n_kv_head * config.head_dim) if speedrun else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.norm = make_norm(config, config.n_embd)
        self.head = nn.Linear(config.n_embd, padded, bias=False)
        self.loss_terms: dict[str, Tensor] = {}  # the add_loss terms in the latest loss, for logging
        if config.tie_embeddings:
            self.head.weight = self.embed.weight
        self.initialize()

    def initialize(self) -> None:
        """Zero the LM head and the blocks' output projections, so that each block starts as the identity and the first
        prediction is uniform. Other weights keep torch's defaults. GPT-2 instead starts from small random weights."""
        is_gpt2 = self.config.arch == "gpt2"
        for name, weight in self.named_parameters():
            is_output = name.endswith(("attn.out.weight", "mlp.down.weight"))
            if name.endswith(".bias"):
                nn.init.zeros_(weight)
            elif is_gpt2 and weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * self.config.n_layer) if is_output else 0.02)
            elif is_output or name == "head.weight":
                nn.init.zeros_(weight)
            elif weight is self.head.weight:  # an embedding that is tied to the head
                nn.init.normal_(weight, std=0.02)

    @classmethod
    def from_weights(cls, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        model = cls(GPTConfig(**config))
        model.load_state_dict(weights)
        return model

    def new_cache(self, batch_size: int, length: int, dtype: torch.dtype) -> Tensor:
        """An empty KV cache, (n_layer, 2, B, H, S, D). With n-grams it has one more layer, for the token ids."""
        layers = self.config.n_layer + (self.ngrams is not None)
        shape = (layers, 2, batch_size, self.config.n_kv_head, length, self.config.head_dim)
        return self.embed.weight.new_zeros(shape, dtype=dtype)

    def visible(self, layer: int, query: Tensor, key: Tensor, start: Tensor) -> Tensor:
        """The attention mask of one layer: whether the token at index `query` may attend to the one at index `key`.
        `start` is the index at which the query's document begins. Training and decoding both use this rule. The
        result takes T × S bytes in each layer, and B times that for packed rows."""
        return (key <= query) & (key >= start)

    def features(self, tokens: Tensor, positions: Tensor | None = None, cache: Tensor | None = None) -> Tensor:
        """Map token ids (B, T), int64 or int32, to the final hidden states (B, T, C).

        `positions` (B or 1, T) is each token's position in its own document. It is needed for packed rows, where it
        restarts from 0 at each document, and with a cache, where it is also the index at which the token is cached.
        """
        config = self.config
        if cache is None:  # discard any add_loss terms left over from an earlier forward pass
            take_added_losses(self)
            self.loss_terms = {}
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)[None]
        # The indices for the attention mask. In a packed row with positions 0 1 2 0 1, `query` is 0 1 2 3 4 and `start`
        # is 0 0 0 3 3. With a cache, `start` is always 0.
        query_position = positions[:, None, :, None]  # (B or 1, 1, T, 1)
        key = torch.arange(tokens.size(1) if cache is None else cache.size(-2), device=tokens.device)  # (S,)
        query = key[None, None, :, None] if cache is None else query_position
        start = query - query_position
        rotation = rotary_angles(positions, config) if self.position is None else None

        x = self.embed(tokens).float()  # the residual stream stays fp32
        if self.position is not None:
            x = x + self.position(positions)
        if self.ngrams is not None:
            x = x + self.ngrams(tokens, positions, cache)
        token_values = None if self.value_embed is None else self.value_embed(tokens)
        if config.embed_norm:
            x = F.rms_norm(x, [config.n_embd], eps=config.norm_eps)
        x = self.drop(x)
        for layer, block in enumerate(self.blocks):
            layout = Layout(positions, rotation, self.visible(layer, query, key, start), token_values)
            x = block(x, layout, None if cache is None else cache[layer])
        return self.norm(x)

    def logits(self, x: Tensor) -> Tensor:
        """Map hidden states (..., C) to logits (..., V), without the vocabulary's padding."""
        return self.head(x)[..., : self.config.vocab_size]

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        """The training loss: cross-entropy plus any add_loss terms, summed over the targets that aren't IGNORE."""
        logits = self.logits(x).float()  # (B, T, V)
        cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE, reduction="sum")
        return cross_entropy + self.added_loss(targets)

    def added_loss(self, targets: Tensor) -> Tensor | float:
        """The add_loss terms stored since the last call, summed over the targets that aren't IGNORE."""
        total: Tensor | float = 0.0
        for name, value in take_added_losses(self):
            if value.shape not in ((), targets.shape):
                raise ValueError(f"{name} has shape {tuple(value.shape)}. Give add_loss (B, T), or one number.")
            term = torch.where(targets != IGNORE, value.float(), 0).sum()
            self.loss_terms[name] = self.loss_terms.get(name, 0) + term.detach()
            total = total + term
        return total

    def forward(self, tokens: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        """Return the logits (B, T, V). Given int64 targets (B, T), return the summed loss instead."""
        x = self.features(tokens, positions)
        return self.logits(x) if targets is None else self.loss(x, targets)
