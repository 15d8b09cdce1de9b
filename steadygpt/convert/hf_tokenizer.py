"""A tokenizer, written as Hugging Face's tokenizer.json and tokenizer_config.json."""

from typing import Any

from steadygpt.data.model_tokenizer import special_token_entry
from steadygpt.data.tokenizer import BYTE_LEVEL, Tokenizer, gpt2_pattern, to_byte_level
from steadygpt.data.vocabularies import words_file

# For a vocabulary with no special token. If we padded with a real character, transformers would drop it from outputs.
PAD = "<|pad|>"


def named_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """The model's own bos_token, eos_token, pad_token and the like. eos and pad default to end-of-text."""
    ids = {} if tokenizer.eot is None else {"eos_token": tokenizer.eot, "pad_token": tokenizer.eot}
    if tokenizer.document_opening:
        ids["bos_token"] = tokenizer.document_opening[-1]
    return ids | {key: tokenizer.specials[name] for key, name in tokenizer.named.items() if name in tokenizer.specials}


def tokenizer_settings(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    """The contents of a tokenizer_config.json."""
    names = tokenizer.special_names
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the model's default class would tokenize differently
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",  # batched generation needs left padding
        "pad_token": PAD,
    }
    settings |= {key: names[i] for key, i in named_ids(tokenizer).items() if i in names}
    if tokenizer.chat:
        settings["chat_template"] = tokenizer.chat_source()
    return settings


def merges_of(pieces: list[bytes]) -> list[tuple[bytes, bytes]]:
    """tiktoken stores no merges. To recover a token's merge, run BPE on its bytes until two parts are left."""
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
    if spec["kind"] == "ids":
        return words_file([str(i) for i in range(tokenizer.vocab_size)])
    splitter: dict[str, Any] | None = BYTE_LEVEL
    names = [to_byte_level(piece) or f"<|unused{i}|>" for i, piece in enumerate(tokenizer.pieces)]
    if spec["kind"] == "char":
        splitter, names = None, [piece.decode() for piece in tokenizer.pieces]
    elif spec["kind"] == "tiktoken" and spec["pattern"] != gpt2_pattern():
        pattern = spec["pattern"].replace("{1,3}+", "{1,3}").replace("$", r"\z")  # as Oniguruma spells them
        split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        splitter = {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}
    for name, i in tokenizer.specials.items():
        names[i] = name
    merges = (
        []
        if spec["kind"] == "char"
        else [f"{to_byte_level(a)} {to_byte_level(b)}" for a, b in merges_of(tokenizer.pieces)]
    )
    return {
        "version": "1.0",
        "added_tokens": [special_token_entry(name, i) for name, i in tokenizer.specials.items()],
        "normalizer": None,
        "pre_tokenizer": splitter,
        "post_processor": None,
        "decoder": BYTE_LEVEL if splitter else {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {name: i for i, name in enumerate(names)},
            "merges": merges,
            "ignore_merges": True,
        },
    }


def with_opening(file: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """Make the tokenizer prepend the ids that started each text in training, such as end-of-text, unless the model has
    a chat template of its own."""
    if tokenizer.opening == tokenizer.bos or isinstance(tokenizer.chat, str):
        return file
    names = [tokenizer.special_names.get(i, "") for i in tokenizer.opening]
    single = [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    post_processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"start": {"id": "start", "ids": tokenizer.opening, "tokens": names}},
    }
    return file | {"post_processor": post_processor}
