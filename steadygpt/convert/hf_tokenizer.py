"""A Hugging Face folder's tokenizer, read with its template and its end tokens, and ours written in that format."""

import contextlib
from pathlib import Path
from typing import Any

from steadygpt.atomic import read_json
from steadygpt.data.chat_template import END_OF_TEXT
from steadygpt.data.tokenizer import (
    HubTokenizer,
    Tokenizer,
    gpt2_pattern,
    gpt2_tokenizer,
    holds_gpt2,
    load_tokenizer,
    spell,
)
from steadygpt.errors import BadInput, notice

EXPORTED = "steadygpt_tokenizer.json"  # an export's own tokenizer, with its prompt template


def folder_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    if (folder / EXPORTED).is_file():
        return load_tokenizer(folder / EXPORTED)
    settings = optional(folder / "special_tokens_map.json") | optional(folder / "tokenizer_config.json")
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    ends = ids_in(config) + ids_in(optional(folder / "generation_config.json"))
    tokenizer = vocabulary_in(folder, config, named, ends)
    tokenizer.named, tokenizer.chat = named, template_in(folder, settings)
    end_names = named.get("eos_token"), turn_end(tokenizer)
    ends += [i for name, i in tokenizer.specials.items() if name in end_names]
    tokenizer.other_ends = [i for i in dict.fromkeys(ends) if i != tokenizer.eot and i in tokenizer.special_names]
    return tokenizer


def optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def ids_in(config: dict[str, Any]) -> list[int]:
    ends = config.get("eos_token_id")
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def vocabulary_in(folder: Path, config: dict[str, Any], named: dict[str, str], ends: list[int]) -> Tokenizer:
    file = optional(folder / "tokenizer.json")
    plain = len(file.get("added_tokens", [])) <= 1 and not (file.get("pre_tokenizer") or {}).get("add_prefix_space")
    if config["model_type"] == "gpt2" and plain and holds_gpt2(folder):
        return gpt2_tokenizer(folder)
    if file.get("model", {}).get("type", "BPE") != "BPE" or not file:
        raise BadInput(f"{folder} needs a tokenizer.json of the BPE kind. Save the model's tokenizer there.")
    for token in file.get("added_tokens", []):  # as in transformers, these are special whatever that file says
        token["special"] = token["special"] or token["content"] in named.values() or token["id"] in ends
    spec = {"kind": "hub", "file": file, "eot": ends[0] if ends else None}
    tokenizer = HubTokenizer(spec)
    if tokenizer.eot is None or tokenizer.eot >= tokenizer.vocab_size:  # a class's default, left in the config
        spec["eot"] = tokenizer.specials.get(named.get("eos_token", END_OF_TEXT))
    opening = tokenizer.engine.encode("").ids  # what the tokenizer adds to every text
    return HubTokenizer(spec | {"bos": [i for i in opening if i == config.get("bos_token_id")][:1]})


def template_in(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8-sig") or None
    template = settings.get("chat_template")
    if isinstance(template, list):
        notice(f"note: {folder} has several chat templates, and only its default one is kept.")
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template or None


def turn_end(tokenizer: Tokenizer) -> str | None:
    """The token with which the template ends a response. A base model's config seldom lists it."""
    if tokenizer.chat:
        chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Last words"}]
        with contextlib.suppress(BadInput):  # said if the template is ever needed
            found = tokenizer.markers.search(tokenizer.render(chat, None, asks=False).partition("Last words")[2])
            return found[0] if found else None
    return None


def named_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """The model's own bos_token, eos_token, pad_token and the like. End-of-text stands in for those that it lacks."""
    own = {key: tokenizer.specials[name] for key, name in tokenizer.named.items() if name in tokenizer.specials}
    if tokenizer.eot is None:
        return own
    bos = tokenizer.bos[0] if tokenizer.bos else tokenizer.eot
    return {"bos_token": bos, "eos_token": tokenizer.eot, "pad_token": tokenizer.eot} | own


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


def with_opening(file: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    """So that every text starts as the training documents did."""
    names = [tokenizer.special_names.get(i, "") for i in tokenizer.opening]
    single = [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    post_processor = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"start": {"id": "start", "ids": tokenizer.opening, "tokens": names}},
    }
    return file | {"post_processor": post_processor}
