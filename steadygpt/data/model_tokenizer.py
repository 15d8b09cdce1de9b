"""The tokenizer in a Hugging Face model's folder, with its chat template and its end tokens."""

import contextlib
from pathlib import Path
from typing import Any

from steadygpt.atomic import read_json, sha256
from steadygpt.data.chat_template import END_OF_TEXT
from steadygpt.data.tokenizer import HubTokenizer, Tokenizer, gpt2_pattern, load_tokenizer, tiktoken_tokenizer, unspell
from steadygpt.errors import BadInput, notice

GPT2_FILES = {  # the hashes that tiktoken pins
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
TOKENIZER_FILES = [
    *GPT2_FILES,
    "config.json",
    "generation_config.json",
    "*tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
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
    if config.get("model_type", "gpt2") == "gpt2" and plain and holds_gpt2(folder):
        return gpt2_tokenizer(folder)
    if not file:
        raise BadInput(f"{folder} has no tokenizer.json. Save the model's tokenizer there.")
    return file_tokenizer(file, config, named, ends)


def file_tokenizer(file: dict[str, Any], config: dict[str, Any], named: dict[str, str], ends: list[int]) -> Tokenizer:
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


def holds_gpt2(folder: Path) -> bool:
    return all((folder / name).is_file() and sha256(folder / name) == digest for name, digest in GPT2_FILES.items())


def gpt2_tokenizer(folder: Path) -> Tokenizer:
    vocab = read_json(folder / "vocab.json")
    eot = vocab.pop(END_OF_TEXT)
    return tiktoken_tokenizer({unspell(name): i for name, i in vocab.items()}, gpt2_pattern(), eot)
