"""A model and its tokenizer, as a folder that transformers loads with no custom code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from steadygpt.convert.hf_reference import is_transposed, layer_names, stock_logits
from steadygpt.convert.hf_tokenizer import named_ids, tokenizer_file, with_opening
from steadygpt.data.model_tokenizer import EXPORTED
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from model import GPT

PAD = "<|pad|>"
EDITED = "The model no longer matches the stock class: {}. Export needs model.py's own design; sample.py still runs it."


def stock_config(ours: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    config = {
        "vocab_size": ours.vocab_size,
        "tie_word_embeddings": ours.tie_embeddings and not ours.embed_norm,  # the norm is folded into one of the two
        "bos_token_id": named_ids(tokenizer).get("bos_token"),
        "eos_token_id": tokenizer.ends if tokenizer.other_ends else tokenizer.eot,
        "pad_token_id": named_ids(tokenizer).get("pad_token"),
        "dtype": "float32",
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
def stock_model(model: GPT, tokenizer: Tokenizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The stock config and weights, checked to give the model's own logits."""
    ours: Any = model.config  # every key of model.py's own design
    config, left = stock_config(ours, tokenizer), dict(model.state_dict())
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


def with_pad_row(config: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """For a vocabulary with no special token. Were a character to pad, transformers would drop it from every output.
    The new row is the mean of the others, so it is never the likeliest."""
    names = layer_names("gpt2" if config["model_type"] == "gpt2" else "modern", 1)
    tables = [name for layer in ("embed", "head") if (name := f"{names[layer][0]}.weight") in weights]
    grown = {name: torch.cat([weights[name], weights[name].mean(0, keepdim=True)]) for name in tables}
    return config | {"vocab_size": config["vocab_size"] + 1, "pad_token_id": config["vocab_size"]}, weights | grown


def rounded(tensor: Tensor, dtype: str) -> Tensor:
    result = tensor.to(getattr(torch, dtype))
    if not result.isfinite().all():
        raise BadInput(f"A weight is too large for {dtype}. Use --dtype=bfloat16 or float32.")
    return result


def write_folder(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str = "float32"
) -> None:
    file = tokenizer_file(tokenizer)
    if tokenizer.documents and not isinstance(tokenizer.chat, str):  # a model's own template expects its own opening
        file = with_opening(file, tokenizer)
    names = tokenizer.special_names
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # unnamed, the model's own class would tokenize differently
        "model_max_length": config.get("n_positions") or config["max_position_embeddings"],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",  # as a batch of prompts needs
        **{key: names[i] for key, i in named_ids(tokenizer).items() if i in names},
    }
    if tokenizer.chat:
        settings["chat_template"] = tokenizer.chat_source()
    generation = {}
    if "pad_token" not in settings:
        config, weights = with_pad_row(config, weights)
        settings["pad_token"], generation["suppress_tokens"] = PAD, [config["pad_token_id"]]
    generation |= {key: value for key, value in config.items() if key.endswith("_token_id")}
    contents = {
        "config.json": config | {"dtype": dtype},
        "generation_config.json": generation,
        "tokenizer.json": file,
        "tokenizer_config.json": settings,
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
    (folder / EXPORTED).write_text(tokenizer.to_json(), encoding="utf-8")
    weights = {name: rounded(tensor, dtype) for name, tensor in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod((folder / EXPORTED).stat().st_mode)  # safetensors ignores the umask
