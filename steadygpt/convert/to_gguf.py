"""A stock model and its tokenizer, as a file that llama.cpp runs."""

from pathlib import Path
from typing import Any

from torch import Tensor

from steadygpt.convert.hf_reference import is_transposed
from steadygpt.convert.hf_tokenizer import named_ids, tokenizer_file
from steadygpt.convert.to_hf import rounded
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.data.vocabularies import MARKS_PATTERN
from steadygpt.errors import BadInput, notice, require

# llama.cpp knows splitting rules by name alone. Here each is told by its steps in a tokenizer.json.
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (QWEN, "ByteLevel"): "qwen2",
    (QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "ByteLevel"): "llama-bpe",
    (MARKS_PATTERN, "ByteLevel"): "qwen35",
}
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


def splitter_name(file: dict[str, Any]) -> str:
    top = file["pre_tokenizer"] or {}
    steps = top.get("pretokenizers", [top])
    name = SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex") or step.get("type") for step in steps))
    altered = any(step.get("add_prefix_space") or not step.get("individual_digits", True) for step in steps)
    if (
        not name
        or altered
        or (file["normalizer"] or {"type": "NFC"}) != {"type": "NFC"}
        or "merges" not in file["model"]
    ):
        raise BadInput(
            "GGUF can't express this tokenizer's rule for splitting text. Use --format=hf, "
            "or train with the char, byte, gpt2 or bpe:N tokenizer."
        )
    return name


def add_tokenizer(writer: Any, tokenizer: Tokenizer, kinds: Any) -> None:
    added: set[int] = set()  # tokens that stand for their text, but which no merge makes
    if tokenizer.spec["kind"] == "char":  # SentencePiece's rule, with nothing to merge
        if "▁" in tokenizer.spec["chars"]:
            raise BadInput(
                "GGUF reads this vocabulary's ▁ as a space. Use --format=hf, or train with another tokenizer."
            )
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(False)
        names = [piece.decode().replace(" ", "▁") for piece in tokenizer.pieces]
    else:
        file = tokenizer_file(tokenizer)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter_name(file))
        merges = [m if isinstance(m, str) else " ".join(m) for m in file["model"]["merges"]]
        writer.add_token_merges(merges or ["never used"])  # llama.cpp wants one, and the byte tokenizer has none
        known = {i: name for name, i in file["model"]["vocab"].items()}
        known |= {token["id"]: token["content"] for token in file["added_tokens"]}
        added = {token["id"] for token in file["added_tokens"]}
        names = [known.get(i, f"<|unused{i}|>") for i in range(tokenizer.vocab_size)]
    for name, i in tokenizer.specials.items():
        names[i] = name
    writer.add_token_list(names)
    types = dict.fromkeys(added, kinds.USER_DEFINED)
    writer.add_token_types([types.get(i, kinds.NORMAL) if p else kinds.CONTROL for i, p in enumerate(tokenizer.pieces)])


def add_conventions(writer: Any, tokenizer: Tokenizer) -> None:
    """GGUF has room for one id before a text, and for three that end one."""
    opening = tokenizer.bos if isinstance(tokenizer.chat, str) else tokenizer.opening
    writer.add_add_bos_token(bool(opening))
    if tokenizer.chat:
        writer.add_chat_template(tokenizer.chat_source())
    if tokenizer.eot is None:
        return
    named = named_ids(tokenizer)
    writer.add_bos_token_id(opening[-1] if opening else named["bos_token"])
    writer.add_pad_token_id(named["pad_token"])
    ends = list(dict.fromkeys([named["eos_token"], *tokenizer.ends]))
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(places, ends, strict=False):
        add(end)
    if len(ends) > 3:
        notice(f"note: GGUF has room for three end tokens, so llama.cpp may not stop at the ids {ends[3:]}.")


def stored(gguf: Any, name: str, tensor: Tensor, dtype: str) -> tuple[Any, Any]:
    """A tensor's bytes and their type. llama.cpp adds vectors and positions to fp32 values, so those stay in it."""
    if tensor.ndim == 1 or name.startswith("position_embd"):
        dtype = "float32"
    elif dtype == "q8_0" and tensor.size(-1) % 32:  # its blocks don't fit the rows
        dtype = "float16"
    if dtype == "float16":
        rounded(tensor, dtype)  # which refuses an overflow
    kind = gguf.GGMLQuantizationType[TYPES[dtype]]
    return gguf.quantize(tensor.contiguous().numpy(), kind), kind


def write_gguf(
    path: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str = "float32"
) -> None:
    gguf, kind = require("gguf", "--format=gguf"), config["model_type"]
    if kind == "qwen3" and config["attention_bias"]:
        raise BadInput("llama.cpp has no model with both qk_norm and bias. Use --format=hf, or train without one.")
    if config.get("activation_function") == "gelu":
        notice("note: llama.cpp has only the tanh GELU, so its logits will differ slightly from this model's.")
    writer = gguf.GGUFWriter(path, kind)
    classic = kind == "gpt2"
    layers, heads = (
        config[key] for key in (("n_layer", "n_head") if classic else ("num_hidden_layers", "num_attention_heads"))
    )
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_context_length(config["n_positions" if classic else "max_position_embeddings"])
    writer.add_embedding_length(config["n_embd" if classic else "hidden_size"])
    writer.add_feed_forward_length(config["n_inner" if classic else "intermediate_size"])
    if classic:
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
            add(config["head_dim"])
    add_tokenizer(writer, tokenizer, gguf.TokenType)
    add_conventions(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    for name, tensor in weights.items():
        if kind == "llama" and (".q_proj" in name or ".k_proj" in name):  # its rotary pairs are neighbours
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.T if is_transposed(name) else tensor
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        data, data_type = stored(gguf, theirs, tensor, dtype)
        writer.add_tensor(theirs, data, raw_dtype=data_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
