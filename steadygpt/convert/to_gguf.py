"""Exporting a model and its tokenizer as a GGUF file for llama.cpp. The weights come in transformers' layout."""

from pathlib import Path
from typing import Any

from torch import Tensor

from steadygpt.atomic import commit
from steadygpt.convert.hf_folder import rounded, staging, token_ids
from steadygpt.convert.hf_reference import is_transposed, rotary_divisors
from steadygpt.convert.hf_tokenizer import named_ids, tokenizer_file
from steadygpt.data.tokenizer import BYTE_TOKEN, Tokenizer
from steadygpt.data.vocabularies import MARKS_PATTERN
from steadygpt.errors import BadInput, notice, require

# llama.cpp knows pre-tokenizers only by name. This maps the steps in a tokenizer.json to that name.
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (QWEN, "ByteLevel"): "qwen2",
    (QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "ByteLevel"): "llama-bpe",
    (MARKS_PATTERN, "ByteLevel"): "qwen35",
}
SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "repetition_penalty": "penalty_repeat"}
USE_TRANSFORMERS = "Export it for transformers instead: --format=hf --to=FOLDER, with any --dtype but q8_0."
TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


def splitter_name(file: dict[str, Any]) -> str:
    top = file["pre_tokenizer"] or {}
    steps = top.get("pretokenizers", [top])
    name = SPLITTERS.get(tuple(step.get("pattern", {}).get("Regex") or step.get("type") for step in steps))
    altered = any(step.get("add_prefix_space") or not step.get("individual_digits", True) for step in steps)
    if not name or altered or file["normalizer"] not in (None, {"type": "NFC"}):
        raise BadInput(f"GGUF can't express this tokenizer's rule for splitting text. {USE_TRANSFORMERS}")
    if name == "qwen35":
        notice("note: this tokenizer needs a llama.cpp that is recent enough to know Qwen3.5.")
    return name


def add_tokenizer(writer: Any, tokenizer: Tokenizer, kinds: Any) -> None:
    file = tokenizer_file(tokenizer)
    if file["model"].get("type", "BPE") != "BPE":
        raise BadInput(f"GGUF can't express a {file['model']['type']} tokenizer. {USE_TRANSFORMERS}")
    known = {i: name for name, i in file["model"]["vocab"].items()}
    known |= {token["id"]: token["content"] for token in file["added_tokens"]}
    names = [known.get(i, f"<|unused{i}|>") for i in range(tokenizer.vocab_size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in file["model"]["merges"]]
    types = [kinds.NORMAL] * len(names)
    if tokenizer.spec["kind"] == "char":  # written as a SentencePiece vocabulary with no merges
        if "▁" in names:
            raise BadInput(f"GGUF reads this vocabulary's ▁ as a space. {USE_TRANSFORMERS}")
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(False)
        names = [name.replace(" ", "▁") for name in names]
    elif file["model"].get("byte_fallback"):  # SentencePiece, which merges the pair with the highest score first
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(adds_a_space(file, tokenizer))
        scores = {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([float(scores.get(name, -len(merges))) for name in names])
        types = [kinds.BYTE if BYTE_TOKEN.fullmatch(name) else kinds.NORMAL for name in names]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter_name(file))
        # The list of merges must not be empty, or llama.cpp refuses the file.
        writer.add_token_merges([" ".join(pair) for pair in merges] or ["never used"])
    for i in tokenizer.added_ids:  # added tokens match their text directly, without merges
        types[i] = kinds.USER_DEFINED
    writer.add_token_list(names)
    writer.add_token_types(
        [kind if piece else kinds.CONTROL for kind, piece in zip(types, tokenizer.pieces, strict=True)]
    )


def adds_a_space(file: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Whether a SentencePiece tokenizer puts a space before a text."""
    splitter = file["pre_tokenizer"] or {"type": "Metaspace", "split": False}  # if none, the normalizer adds the ▁
    if splitter["type"] != "Metaspace" or splitter.get("split", True):
        raise BadInput(f"GGUF can't express this tokenizer's rule for splitting text. {USE_TRANSFORMERS}")
    if splitter.get("prepend_scheme") == "first" and tokenizer.chat:
        notice("note: unlike this tokenizer, llama.cpp puts a space after each special token, so a chat's ids differ.")
    return tokenizer.decode(tokenizer.encode("a")) == " a"


def add_special_tokens_and_sampling(writer: Any, tokenizer: Tokenizer) -> None:
    """Write the special tokens, chat template and sampling defaults. GGUF holds one BOS and up to three end tokens."""
    opening = tokenizer.bos if isinstance(tokenizer.chat, str) else tokenizer.opening
    writer.add_add_bos_token(bool(opening))
    if tokenizer.chat:
        writer.add_chat_template(tokenizer.chat_source())
    for key, name in SAMPLING.items():
        if tokenizer.generation.get(key) is not None:
            value = tokenizer.generation[key]
            getattr(writer, f"add_sampling_{name}")(int(value) if key == "top_k" else value)
    if tokenizer.eot is None:
        return
    named, bos = named_ids(tokenizer), opening[-1] if opening else token_ids(tokenizer)["bos_token_id"]
    if bos is not None:
        writer.add_bos_token_id(bos)
    writer.add_pad_token_id(named["pad_token"])
    ends = list(dict.fromkeys([named["eos_token"], *tokenizer.ends]))
    places = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, end in zip(places, ends, strict=False):
        add(end)
    if len(ends) > 3:
        notice(f"note: GGUF has room for three end tokens, so llama.cpp may not stop at the ids {ends[3:]}.")


def encode_tensor(gguf: Any, name: str, tensor: Tensor, dtype: str) -> tuple[Any, Any]:
    """A tensor's bytes and their type. Norm gains, biases and position embeddings stay fp32, because llama.cpp combines
    them with fp32 activations."""
    if tensor.ndim == 1 or name.startswith("position_embd"):
        dtype = "float32"
    elif dtype == "q8_0" and tensor.size(-1) % 32:  # q8_0 needs rows that are a multiple of 32
        dtype = "float16"
    if dtype == "float16":
        rounded(tensor, dtype)  # raises if a weight overflows fp16
    kind = gguf.GGMLQuantizationType[TYPES[dtype]]
    return gguf.quantize(tensor.contiguous().numpy(), kind), kind


def write_gguf(
    path: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str
) -> None:
    gguf, kind = require("gguf", "--format=gguf"), config["model_type"]
    if kind == "qwen3" and (config["attention_bias"] or "rope_scaling" in config):
        raise BadInput(f"llama.cpp has no model with qk_norm and biases, or scaled positions. {USE_TRANSFORMERS}")
    if config.get("activation_function") == "gelu":
        notice("note: llama.cpp has only the tanh GELU, so its logits will differ slightly from this model's.")
    writer = gguf.GGUFWriter(None, kind)
    is_gpt2 = kind == "gpt2"
    layers, heads = (
        config[key] for key in (("n_layer", "n_head") if is_gpt2 else ("num_hidden_layers", "num_attention_heads"))
    )
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "float32" else f"MOSTLY_{TYPES[dtype]}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_context_length(config["n_positions" if is_gpt2 else "max_position_embeddings"])
    writer.add_embedding_length(config["n_embd" if is_gpt2 else "hidden_size"])
    writer.add_feed_forward_length(config["n_inner" if is_gpt2 else "intermediate_size"])
    if is_gpt2:
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
            add(config["head_dim"])
    add_tokenizer(writer, tokenizer, gguf.TokenType)
    add_special_tokens_and_sampling(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], layers)
    for name, tensor in weights.items():
        if kind == "llama" and (".q_proj" in name or ".k_proj" in name):  # llama.cpp rotates adjacent pairs
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        tensor = tensor.T if is_transposed(name) else tensor
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        data, data_type = encode_tensor(gguf, theirs, tensor, dtype)
        writer.add_tensor(theirs, data, raw_dtype=data_type)
    if "rope_scaling" in config:
        writer.add_tensor("rope_freqs.weight", rotary_divisors(config).numpy())
    with staging(path) as temporary:
        writer.write_header_to_file(temporary / path.name)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        commit(temporary / path.name, path)
