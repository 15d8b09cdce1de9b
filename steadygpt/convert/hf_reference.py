"""transformers' stock classes GPT2, Llama and Qwen3: their weights' names, and a reference for their logits."""

import math
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Each of our layers, and the stock layers that are concatenated to make it. N stands for a block's number.
NAMES = {
    "gpt2": {
        "embed": ["transformer.wte"],
        "position": ["transformer.wpe"],
        "blocks.N.attn_norm": ["transformer.h.N.ln_1"],
        "blocks.N.attn.qkv": ["transformer.h.N.attn.c_attn"],
        "blocks.N.attn.out": ["transformer.h.N.attn.c_proj"],
        "blocks.N.mlp_norm": ["transformer.h.N.ln_2"],
        "blocks.N.mlp.up": ["transformer.h.N.mlp.c_fc"],
        "blocks.N.mlp.down": ["transformer.h.N.mlp.c_proj"],
        "norm": ["transformer.ln_f"],
        "head": ["lm_head"],
    },
    "modern": {
        "embed": ["model.embed_tokens"],
        "blocks.N.attn_norm": ["model.layers.N.input_layernorm"],
        "blocks.N.attn.qkv": [f"model.layers.N.self_attn.{part}_proj" for part in "qkv"],
        "blocks.N.attn.q_norm": ["model.layers.N.self_attn.q_norm"],
        "blocks.N.attn.k_norm": ["model.layers.N.self_attn.k_norm"],
        "blocks.N.attn.out": ["model.layers.N.self_attn.o_proj"],
        "blocks.N.mlp_norm": ["model.layers.N.post_attention_layernorm"],
        "blocks.N.mlp.up": ["model.layers.N.mlp.gate_proj", "model.layers.N.mlp.up_proj"],
        "blocks.N.mlp.down": ["model.layers.N.mlp.down_proj"],
        "norm": ["model.norm"],
        "head": ["lm_head"],
    },
}


def layer_names(arch: str, n_layer: int) -> dict[str, list[str]]:
    return {
        ours.replace("N", str(i)): [name.replace("N", str(i)) for name in theirs]
        for i in range(n_layer)
        for ours, theirs in NAMES[arch].items()
    }


def is_transposed(name: str) -> bool:
    """GPT-2 stores its linear weights as (in, out)."""
    return bool(re.search(r"\.c_(attn|proj|fc)\.weight$", name))


def rotary_frequencies(config: dict[str, Any]) -> Tensor:
    return 1 / config["rope_theta"] ** (torch.arange(0, config["head_dim"], 2) / config["head_dim"])


def rotary_divisors(config: dict[str, Any]) -> Tensor:
    """What Llama 3.1's scaling divides each frequency by: 1 for the high ones, and `factor` for the low ones."""
    scaling = config["rope_scaling"]
    turns = rotary_frequencies(config) * scaling["original_max_position_embeddings"] / (2 * math.pi)
    edges = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.from_numpy(1 / np.interp(turns.numpy(), edges, (1 / scaling["factor"], 1))).float()


def stock_logits(config: dict[str, Any], weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
    """The stock class's logits for one row of tokens. This shares no code with model.py, so an export can use it to
    check that an edited model still matches the stock class."""
    is_gpt2 = config["model_type"] == "gpt2"
    n_layer = config["n_layer" if is_gpt2 else "num_hidden_layers"]
    size = config["n_embd"] // config["n_head"] if is_gpt2 else config["head_dim"]
    names = layer_names("gpt2" if is_gpt2 else "modern", n_layer)

    def linear(x: Tensor, layer: str) -> Tensor:
        parts = [(weights[f"{name}.weight"], weights.get(f"{name}.bias")) for name in names[layer]]
        return torch.cat([F.linear(x, weight.T if is_gpt2 else weight, bias) for weight, bias in parts], -1)

    def norm(x: Tensor, layer: str) -> Tensor:
        gain, bias = (weights.get(f"{names[layer][0]}.{kind}") for kind in ("weight", "bias"))
        if is_gpt2:
            return F.layer_norm(x, x.shape[-1:], gain, bias, config["layer_norm_epsilon"])
        return x if gain is None else F.rms_norm(x, x.shape[-1:], gain, config["rms_norm_eps"])

    def rotate(x: Tensor) -> Tensor:
        frequencies = rotary_frequencies(config) / (rotary_divisors(config) if "rope_scaling" in config else 1)
        angles = torch.arange(len(tokens))[:, None] * frequencies
        pairs = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    table = weights[f"{names['embed'][0]}.weight"]
    x = table[tokens] + (weights["transformer.wpe.weight"][: len(tokens)] if is_gpt2 else 0)
    for block in (f"blocks.{i}" for i in range(n_layer)):
        heads = linear(norm(x, f"{block}.attn_norm"), f"{block}.attn.qkv").unflatten(1, (-1, size)).transpose(0, 1)
        if is_gpt2:
            q, k, v = heads.chunk(3)
        else:
            q, k, v = heads.split([config["num_attention_heads"], *[config["num_key_value_heads"]] * 2])
            q, k = rotate(norm(q, f"{block}.attn.q_norm")), rotate(norm(k, f"{block}.attn.k_norm"))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(0, 1).flatten(1), f"{block}.attn.out")
        hidden = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
        if is_gpt2:
            hidden = F.gelu(hidden, approximate="none" if config["activation_function"] == "gelu" else "tanh")
        else:
            hidden = F.silu(hidden.chunk(2, -1)[0]) * hidden.chunk(2, -1)[1]
        x = x + linear(hidden, f"{block}.mlp.down")
    return norm(x, "norm") @ weights.get("lm_head.weight", table).T
