"""A model and its tokenizer, as a folder that transformers loads with no custom code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from steadygpt.errors import BadInput
from steadygpt.protocol import Model
from steadygpt.text.tokenizer import END_OF_TEXT, Tokenizer, spell
from steadygpt.text.vocabularies import EXPORTED, gpt2_pattern
from steadygpt.weights.hf_classes import is_transposed, layer_names, stock_logits

EDITED = "The model no longer matches the stock class: {}. Export needs model.py's own design; sample.py still runs it."


def stock_config(ours: Any, tokenizer: Tokenizer) -> dict[str, Any]:
    config = {
        "vocab_size": ours.vocab_size,
        "tie_word_embeddings": ours.tie_embeddings and not ours.embed_norm,  # the norm is folded into one of the two
        "bos_token_id": tokenizer.bos[0] if tokenizer.bos else tokenizer.eot,
        "eos_token_id": tokenizer.eot,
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
def stock_model(model: Model, tokenizer: Tokenizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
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


def merges_of(pieces: list[bytes]) -> list[tuple[bytes, bytes]]:
    """tiktoken stores no merges. A token's is the last that BPE makes on its bytes, with the earlier tokens alone."""
    ranks = {piece: rank for rank, piece in enumerate(pieces) if piece}
    merges = []
    for piece, rank in ranks.items():
        parts = [piece[i : i + 1] for i in range(len(piece))]
        while len(parts) > 2:
            best, i = min((ranks.get(parts[i] + parts[i + 1], rank), i) for i in range(len(parts) - 1))
            if best >= rank:
                break
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
        if len(parts) == 2:
            merges.append((parts[0], parts[1]))
    return merges


def tokenizer_file(tokenizer: Tokenizer) -> dict[str, Any]:
    """The contents of a tokenizer.json."""
    spec = tokenizer.spec
    if spec["kind"] == "hub":
        return dict(spec["file"])
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    splitter: dict[str, Any] | None = byte_level
    names = [spell(piece) or f"<|unused{i}|>" for i, piece in enumerate(tokenizer.pieces)]
    if spec["kind"] == "char":
        splitter, names = None, [*spec["chars"], END_OF_TEXT] if spec["eot"] else [*spec["chars"]]
    elif spec["kind"] == "tiktoken" and spec["pattern"] != gpt2_pattern():
        pattern = spec["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z")  # as Oniguruma spells them
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    for name, i in tokenizer.specials.items():
        names[i] = name
    merges = [] if spec["kind"] == "char" else [f"{spell(a)} {spell(b)}" for a, b in merges_of(tokenizer.pieces)]
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": name, **flags} for name, i in tokenizer.specials.items()],
        "normalizer": None,
        "pre_tokenizer": splitter,
        "post_processor": None,
        "decoder": byte_level if splitter else {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {name: i for i, name in enumerate(names)},
            "merges": merges,
            "ignore_merges": True,
        },
    }


def chat_template(tokenizer: Tokenizer) -> str:
    """The training template in Jinja."""
    turns = ""
    for role, heading in (tokenizer.template or {}).items():
        before, _, after = (json.dumps(part) for part in heading.partition("{}"))
        after = "eos_token" if role == "assistant" else after
        turns += f"{{% if m.role == '{role}' %}}{{{{ {before} + m.content + {after} }}}}{{% endif %}}"
    opening = json.dumps((tokenizer.template or {})["assistant"])
    start = "{{ eos_token }}{{ bos_token }}" if tokenizer.bos else "{{ eos_token }}"
    end = f"{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}"
    return f"{start}{{% for m in messages %}}{turns}{{% endfor %}}{end}"


def write_folder(folder: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer) -> None:
    file, names = tokenizer_file(tokenizer), {i: name for name, i in tokenizer.specials.items()}
    if tokenizer.documents:  # every text starts as the training documents did
        ids = [tokenizer.eot or 0, *tokenizer.bos]
        single = [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        file["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"start": {"id": "start", "ids": ids, "tokens": [names.get(i, "") for i in ids]}},
        }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # unnamed, the model's own class would tokenize differently
        "model_max_length": config.get("n_positions") or config["max_position_embeddings"],
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{
            f"{end}_token": names[config[f"{end}_token_id"]]
            for end in ("bos", "eos")
            if config[f"{end}_token_id"] in names
        },
        **({"chat_template": chat_template(tokenizer)} if tokenizer.template else {}),
    }
    for name, content in {"config.json": config, "tokenizer.json": file, "tokenizer_config.json": settings}.items():
        (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
    (folder / EXPORTED).write_text(tokenizer.to_json(), encoding="utf-8")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "model.safetensors").chmod((folder / EXPORTED).stat().st_mode)  # safetensors ignores the umask
