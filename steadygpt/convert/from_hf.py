"""Reading Hugging Face folders, without transformers."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from steadygpt.atomic import read_json
from steadygpt.convert.hf_reference import is_transposed, layer_names
from steadygpt.data.model_tokenizer import folder_tokenizer
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput

Loaded = tuple[dict[str, Any], dict[str, Tensor], Tokenizer]
# The values of each config.json option that model.py supports. A missing option has the first value.
SUPPORTED: dict[str, list[Any]] = {
    "model_type": ["gpt2", "llama", "mistral", "qwen2", "qwen3"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu"],
    "hidden_act": ["silu"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "add_cross_attention": [False],
    "is_causal": [True],
    "mlp_bias": [False],
    "use_sliding_window": [False],
    "rope_interleaved": [False],
    "rope_type": ["default", "llama3"],
    "partial_rotary_factor": [1.0],
    "quantization_config": [None],
    "auto_map": [None],
}
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")  # llama3's
OWN_TYPE = "steadygpt"  # the model_type of a folder that has model.py's own config and weights
# Causal masks and RoPE frequencies, which older files store with the weights.
DERIVED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")


def read_config(folder: Path) -> dict[str, Any]:
    if (folder / "adapter_config.json").is_file():
        raise BadInput(
            f"{folder} holds a PEFT adapter. Merge it into its base model first, with peft's "
            "AutoPeftModelForCausalLM.from_pretrained(ADAPTER).merge_and_unload().save_pretrained(NEW), "
            "and save its tokenizer in NEW too."
        )
    if not (folder / "config.json").is_file():
        raise BadInput(f"{folder} is neither a run nor a model's folder: it has no checkpoints/ and no config.json.")
    config = {"model_type": None} | read_json(folder / "config.json")
    if config["model_type"] == OWN_TYPE:
        return config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rope.get("type", "default"), **rope}
    if set(config.get("layer_types") or []) - {"full_attention"}:
        config["use_sliding_window"] = True
    if config["model_type"] == "mistral":  # a sliding window as long as the context is just full attention
        window = config.get("sliding_window", 4096)
        if window is not None and window < config.get("max_position_embeddings", 131072):
            raise BadInput(f"sliding_window={window} is not supported ({folder}). Use a Mistral without a window.")
    for key, values in SUPPORTED.items():
        if config.get(key, values[0]) not in values:
            name = "rope_scaling's rope_type" if key == "rope_type" else key
            allowed = " or ".join(map(str, values))
            raise BadInput(f"{name}={config[key]} is not supported ({folder}). Use a model whose {key} is {allowed}.")
    return config


def model_config(stock: dict[str, Any]) -> dict[str, Any]:
    if stock["model_type"] == OWN_TYPE:
        return dict(stock["gpt"])
    if stock["model_type"] == "gpt2":
        config = {key: stock[key] for key in ("n_layer", "n_head", "n_embd", "vocab_size")}
        return config | {
            "arch": "gpt2",
            "block_size": stock["n_positions"],
            "mlp_width": stock.get("n_inner") or 4 * stock["n_embd"],
            "bias": True,
            "tie_embeddings": stock.get("tie_word_embeddings", True),
            "norm_eps": stock.get("layer_norm_epsilon", 1e-5),
            "exact_gelu": stock.get("activation_function") == "gelu",
        }
    qwen3, heads = stock["model_type"] == "qwen3", stock["num_attention_heads"]
    scaling = {"rope_scaling": {key: stock[key] for key in ROPE_SCALING}} if stock["rope_type"] == "llama3" else {}
    return scaling | {
        "arch": "modern",
        "vocab_size": stock["vocab_size"],
        "n_layer": stock["num_hidden_layers"],
        "n_head": heads,
        "n_embd": stock["hidden_size"],
        "block_size": stock["max_position_embeddings"],
        "n_kv_head": stock.get("num_key_value_heads") or heads,
        "head_dim": stock.get("head_dim") or (128 if qwen3 else stock["hidden_size"] // heads),
        "mlp_width": stock["intermediate_size"],
        "bias": stock["model_type"] == "qwen2" or stock.get("attention_bias", False),
        "qk_norm": qwen3,
        "embed_norm": False,
        "tie_embeddings": stock.get("tie_word_embeddings", False),
        "rope_theta": float(stock.get("rope_theta", 10_000)),
        "norm_eps": stock.get("rms_norm_eps", 1e-6),
    }


def read_folder(folder: Path) -> Loaded:
    stock = read_config(folder)
    paths = weight_files(folder)
    try:
        config = model_config(stock)
        tensors = {key: value for path in paths for key, value in load_file(path).items()}
    except KeyError as error:
        raise BadInput(f"{folder / 'config.json'} doesn't state {error}. Add it.") from None
    except (OSError, SafetensorError) as error:
        raise BadInput(
            f"Can't read {folder}'s weights ({error}). They must be complete, and saved as safetensors."
        ) from None
    tokenizer = folder_tokenizer(folder, stock)
    if stock["model_type"] == OWN_TYPE:  # if transformers has saved it again, its names have the wrapper's prefix
        return config, {name.removeprefix("gpt."): tensor for name, tensor in tensors.items()}, tokenizer
    weights = convert(tensors, config, tokenizer, transposed=True)
    if stock["model_type"] == "qwen2":  # it has no bias on attention's output
        weights |= {f"blocks.{i}.attn.out.bias": torch.zeros(config["n_embd"]) for i in range(config["n_layer"])}
    return config, weights, tokenizer


def weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    names = sorted(set(map(str, read_json(index).get("weight_map", {}).values())))
    for name in names:
        if PureWindowsPath(name).name != name:  # PureWindowsPath splits at both kinds of slash
            raise BadInput(f"{index} names {name}. A shard must be in the same folder, under a plain file name.")
    return [folder / name for name in names]


def convert(
    tensors: dict[str, Tensor], config: dict[str, Any], tokenizer: Tokenizer, transposed: bool
) -> dict[str, Tensor]:
    """Convert transformers' weight names and layouts to ours, and trim `config`'s vocabulary to the tokenizer's."""
    if tokenizer.vocab_size > config["vocab_size"]:
        raise BadInput(
            f"The tokenizer has {tokenizer.vocab_size} ids, and the model {config['vocab_size']}. "
            "Use the model's own tokenizer."
        )
    config["vocab_size"] = size = tokenizer.vocab_size
    bare = re.compile(r"^(transformer|model)\.")
    left = {bare.sub("", name): tensor for name, tensor in tensors.items() if not DERIVED.search(name)}
    weights = {}
    for ours, theirs in layer_names(config["arch"], config["n_layer"]).items():
        for kind in ("weight", "bias"):
            names = [f"{bare.sub('', layer)}.{kind}" for layer in theirs]
            if all(name in left for name in names):
                parts = [left.pop(name) for name in names]
                tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
                weights[f"{ours}.{kind}"] = tensor.T if transposed and is_transposed(names[0]) else tensor
    if config["tie_embeddings"] and "head.weight" in weights:  # tied weights may be stored under either name
        weights.setdefault("embed.weight", weights["head.weight"])
    tables = ["embed.weight"] if config["tie_embeddings"] else ["embed.weight", "head.weight"]
    if left or not weights.keys() >= set(tables):
        detail = f"has {', '.join(list(left)[:4])}" if left else "lacks its embedding or head"
        raise BadInput(f"The model {detail}, unlike a standard language model of its kind. Use the original files.")
    if config["tie_embeddings"] and "head.weight" in weights:
        if torch.equal(weights["head.weight"], weights["embed.weight"]):
            del weights["head.weight"]
        else:  # the weights override the config, as they do in transformers
            config["tie_embeddings"] = False
            tables.append("head.weight")
    return weights | {name: F.pad(weights[name][:size], (0, 0, 0, -size % 64)) for name in tables}
