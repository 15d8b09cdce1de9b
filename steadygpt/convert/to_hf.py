"""Exporting for transformers: as one of its stock classes, or with the model's own model.py."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from steadygpt.convert.from_hf import OWN_TYPE
from steadygpt.convert.hf_folder import WRAPPER, write_folder
from steadygpt.convert.hf_reference import is_transposed, layer_names, stock_logits
from steadygpt.convert.hf_tokenizer import named_ids
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from model import GPT

USE_OWN_CODE = "Export it with its model.py, for transformers: --format=hf_code --to=FOLDER."
EDITED = "The model no longer matches the stock class: {}. " + USE_OWN_CODE


def stock_config(ours: Any) -> dict[str, Any]:
    config = {
        "vocab_size": ours.vocab_size,
        # embed_norm is folded into the embedding, which then differs from the head.
        "tie_word_embeddings": ours.tie_embeddings and not ours.embed_norm,
    }
    if ours.arch == "gpt2":
        return config | {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": ours.n_layer,
            "n_head": ours.n_head,
            "n_embd": ours.n_embd,
            "n_inner": ours.mlp_width,
            "n_positions": ours.block_size,
            "layer_norm_epsilon": ours.norm_eps,
            "activation_function": "gelu" if ours.exact_gelu else "gelu_new",
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), ours.dropout),
        }
    if scaling := vars(ours).get("rope_scaling"):
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return config | {
        "model_type": "qwen3" if ours.qk_norm else "llama",
        "architectures": ["Qwen3ForCausalLM" if ours.qk_norm else "LlamaForCausalLM"],
        "num_hidden_layers": ours.n_layer,
        "num_attention_heads": ours.n_head,
        "num_key_value_heads": ours.n_kv_head,
        "hidden_size": ours.n_embd,
        "head_dim": ours.head_dim,
        "intermediate_size": ours.mlp_width,
        "max_position_embeddings": ours.block_size,
        "attention_bias": ours.bias,
        "hidden_act": "silu",
        "rms_norm_eps": ours.norm_eps,
        "rope_theta": ours.rope_theta,
    }


@torch.no_grad()
def stock_model(model: GPT) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The stock config and weights, checked to give the model's own logits."""
    ours: Any = model.config  # typed as Any, since a fork may change its fields
    if ours.arch == "speedrun":
        raise BadInput(f"No stock class has the lookup tables of arch=speedrun. {USE_OWN_CODE}")
    config, left = stock_config(ours), dict(model.state_dict())
    for name in ("embed.weight", "head.weight"):
        left[name] = left[name][: ours.vocab_size]
    if ours.embed_norm:
        left["embed.weight"] = F.rms_norm(left["embed.weight"], [ours.n_embd], eps=ours.norm_eps)
    if config["tie_word_embeddings"]:
        del left["head.weight"]
    weights = {}
    for layer, theirs in layer_names(ours.arch, ours.n_layer).items():
        if ours.arch == "gpt2" and not ours.bias and layer not in ("embed", "position", "head"):
            left.setdefault(f"{layer}.bias", torch.zeros(len(left.get(f"{layer}.weight", ()))))
        for kind in [kind for kind in ("weight", "bias") if f"{layer}.{kind}" in left]:
            tensor = left.pop(f"{layer}.{kind}")
            edges = [ours.n_head * ours.head_dim, (ours.n_head + ours.n_kv_head) * ours.head_dim]
            parts = tensor.tensor_split(edges) if len(theirs) == 3 else tensor.chunk(len(theirs))
            for name, part in zip((f"{name}.{kind}" for name in theirs), parts, strict=True):
                weights[name] = (part.T if is_transposed(name) else part).clone(memory_format=torch.contiguous_format)
    biased = ("transformer.",) if ours.arch == "gpt2" else (".self_attn.",) if ours.bias else ()
    odd = [*left, *(name for name in weights if name.endswith(".bias") and not any(part in name for part in biased))]
    if odd:
        raise BadInput(EDITED.format(f"it has {', '.join(odd[:4])}"))
    tokens = torch.randint(ours.vocab_size, (min(ours.block_size, 1024),), generator=torch.Generator().manual_seed(0))
    try:
        gap = (stock_logits(config, weights, tokens) - model.train(False)(tokens[None])[0]).abs().max().item()
    except (KeyError, RuntimeError) as error:
        raise BadInput(EDITED.format(f"its weights differ in name or shape ({error})")) from None
    if not gap < 2e-3:
        raise BadInput(EDITED.format(f"their logits differ by up to {gap:.3g}"))
    return config, weights


def write_stock(to: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str) -> None:
    if config["model_type"] == "llama" and config["hidden_size"] % config["num_attention_heads"]:
        # transformers' Llama refuses such a shape. Mistral without a window is the same model, but has no biases.
        if config["attention_bias"]:
            raise BadInput(f"No stock class has biases, and heads that don't divide the width. {USE_OWN_CODE}")
        config = config | {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    if "pad_token" not in named_ids(tokenizer):
        config, weights = with_pad_row(config, weights)
    write_folder(to, config, weights, tokenizer, dtype)


def with_pad_row(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Add a row for a pad token. It is the mean of the others, so that token is never the most likely."""
    names = layer_names("gpt2" if config["model_type"] == "gpt2" else "modern", 1)
    tables = [name for layer in ("embed", "head") if (name := f"{names[layer][0]}.weight") in weights]
    grown = {name: torch.cat([weights[name], weights[name].mean(0, keepdim=True)]) for name in tables}
    return config | {"vocab_size": config["vocab_size"] + 1}, weights | grown


def write_with_code(
    to: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str, source: Path
) -> None:
    """`source` is the model.py, and `config` and `weights` are as its GPT.from_weights takes them."""
    module = WRAPPER.removesuffix(".py")
    hf_config = {
        "model_type": OWN_TYPE,
        "architectures": ["SteadyGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{module}.SteadyGPTConfig",
            "AutoModelForCausalLM": f"{module}.SteadyGPTForCausalLM",
        },
        "vocab_size": config["vocab_size"],
        "max_position_embeddings": config["block_size"],
        "gpt": config,
    }
    # safetensors takes no shared tensors, so a tied weight is stored under each of its names.
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in weights.items()
    }
    code = {"model.py": source, WRAPPER: Path(__file__).with_name(WRAPPER)}
    write_folder(to, hf_config, copies, tokenizer, dtype, code)


def refuse_own_imports(source: Path) -> None:
    """A module that lies beside model.py wouldn't be there when transformers loads it."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        for top in (name.partition(".")[0] for name in names):
            if source.with_name(f"{top}.py").exists() or source.with_name(top).is_dir():
                raise BadInput(f"{source} imports {top}, which the export wouldn't have. Move that code into it.")
