"""The tokenizer in a Hugging Face model's folder, read as transformers' AutoTokenizer reads it.

There is one difference. In transformers 5.27, AutoTokenizer drops SmolLM2's rule for digits, so its ids differ where
several spaces or newlines precede a digit. We follow tokenizer.json, as PreTrainedTokenizerFast does.
"""

from pathlib import Path
from typing import Any

from steadygpt.atomic import fingerprint, read_json, sha256
from steadygpt.data.chat_template import END_OF_TEXT
from steadygpt.data.tokenizer import (
    BYTE_LEVEL,
    HubTokenizer,
    Tokenizer,
    from_byte_level,
    gpt2_pattern,
    load_tokenizer,
    new_engine,
    tiktoken_tokenizer,
)
from steadygpt.errors import BadInput, brief_list, notice

GPT2_FILES = {  # the hashes that tiktoken pins
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
}
STOCK_FILES = [
    *GPT2_FILES,
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
]
EXPORTED = "steadygpt_tokenizer.json"  # in an export, the tokenizer as the run had it
TOKENIZER_FILES = [*STOCK_FILES, EXPORTED]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")  # of an added token
NOT_KEPT = ("eos_token_id", "suppress_tokens", "transformers_version", "_from_model_config")  # of generation_config


def folder_tokenizer(folder: Path, config: dict[str, Any]) -> Tokenizer:
    settings, generation = read_settings(folder), read_optional_json(folder / "generation_config.json")
    named, ends = named_tokens(settings), end_ids(config) + end_ids(generation)
    file = read_vocabulary(folder, config, settings)
    tokenizer = file_tokenizer(file, settings, ends, config.get("vocab_size"))
    if (folder / EXPORTED).is_file():
        tokenizer = exported_tokenizer(folder, file, tokenizer)
    elif is_plain_gpt2(tokenizer) and holds_gpt2(folder):
        tokenizer = gpt2_tokenizer(folder)  # tiktoken is faster, and shares its prepared tokens with --tokenizer=gpt2

    chat = read_template(folder, settings)
    exported_chat = tokenizer.chat_source() if tokenizer.chat else None
    if chat != exported_chat:
        tokenizer.chat = chat
        if tokenizer.template:
            tokenizer.template = chat
    ends += [i for name, i in tokenizer.specials.items() if name == named.get("eos_token")]
    tokenizer.other_ends = [i for i in dict.fromkeys(ends) if i != tokenizer.eot and i in tokenizer.special_names]
    tokenizer.named, tokenizer.turn_ends = named, []
    tokenizer.generation = {key: value for key, value in generation.items() if key not in NOT_KEPT}
    return tokenizer


def exported_tokenizer(folder: Path, file: dict[str, Any], stock: Tokenizer) -> Tokenizer:
    """An export also stores the run's own tokenizer, which knows how its prompts are formatted. It is used unless the
    export's vocabulary has been edited. `file` and `stock` come from the folder's other files."""
    own = load_tokenizer(folder / EXPORTED)
    saved_hash = read_json(folder / EXPORTED).get("vocabulary")  # exports of 0.1 and 0.2 have none
    has_same_file = saved_hash is None or saved_hash == fingerprint(file)
    added_ids = set(stock.added_ids) - {own.vocab_size}  # without the pad token that the export added
    if has_same_file and added_ids == set(own.added_ids) and stock.eot == own.eot:
        return own
    notice(f"note: the vocabulary in {folder} has been edited since its export, so {EXPORTED} is ignored.")
    return stock


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json. Before it had added_tokens_decoder, two other files held the special and added tokens."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    settings |= read_optional_json(folder / "special_tokens_map.json")
    specials, added = special_names(settings), read_optional_json(folder / "added_tokens.json")
    entries = {i: {"content": name, "special": name in specials} for name, i in added.items()}
    return settings | {"added_tokens_decoder": entries}


def name_of(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token, pad_token and the like."""
    tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    return {key: name_of(value) for key, value in tokens.items() if isinstance(value, str | dict)}


def special_names(settings: dict[str, Any]) -> list[str]:
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    return [*named_tokens(settings).values(), *map(name_of, others)]


def end_ids(config: dict[str, Any]) -> list[int]:
    ends = config.get("eos_token_id")
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def read_vocabulary(folder: Path, config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """The contents of tokenizer.json, with the changes that transformers' classes make to it."""
    model_type, file = config.get("model_type", "gpt2"), read_optional_json(folder / "tokenizer.json")
    if not file and model_type == "gpt2" and all((folder / name).is_file() for name in GPT2_FILES):
        return join_gpt2_files(folder, settings)
    if not file:
        raise BadInput(f"{folder} has no tokenizer.json. Save the model's tokenizer there.")
    has_llama_class = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and model_type != "mistral"
    if has_llama_class and "ByteLevel" not in str(file["decoder"]):
        # That class puts a space before the text. With `legacy`, it also puts one after each special token.
        scheme = "always" if settings.get("legacy") else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return file | {"normalizer": None, "pre_tokenizer": metaspace}
    return file


def join_gpt2_files(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Older folders have vocab.json and merges.txt in place of a tokenizer.json."""
    from tokenizers.models import BPE

    vocab, merges = BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return {
        "version": "1.0",
        "added_tokens": [special_token_entry(END_OF_TEXT, vocab[END_OF_TEXT])] if END_OF_TEXT in vocab else [],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": bool(settings.get("add_prefix_space"))},
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocab, "merges": [" ".join(pair) for pair in merges]},
    }


def special_token_entry(name: str, token_id: int) -> dict[str, Any]:
    """For the added_tokens of a tokenizer.json."""
    return {"id": token_id, "content": name, **dict.fromkeys(FLAGS, False), "special": True}


def file_tokenizer(file: dict[str, Any], settings: dict[str, Any], ends: list[int], rows: int | None) -> Tokenizer:
    """`ends` are the model's end tokens, and `rows` is the size of its embedding."""
    engine, named = new_engine(file), named_tokens(settings)
    added = add_listed_tokens(engine, settings)
    for token in added:
        token["special"] = token["special"] or token["content"] in named.values() or token["id"] in ends
    rowless = [token["content"] for token in added if rows and token["id"] >= rows]
    added = [token for token in added if token["content"] not in rowless]
    if lost := [name for name in rowless if name != named.get("pad_token")]:
        notice(f"warning: the model has no row for {brief_list(lost)}, so these tokens are read as plain text.")

    ids = {token["content"]: token["id"] for token in added}
    # An id beyond the vocabulary is only the config class's default.
    has_end = ends and ends[0] < engine.get_vocab_size()
    eot = ends[0] if has_end else ids.get(named.get("eos_token", END_OF_TEXT))
    bos = ids_before_text(engine)
    # A document starts with whatever the tokenizer adds. Failing that, use BOS if it is end-of-text, as in GPT-2.
    opening = bos or [i for name, i in ids.items() if name == named.get("bos_token") and i == eot]
    spec = {"kind": "hub", "file": file | {"added_tokens": added}, "eot": eot, "bos": bos, "opening": opening}
    return HubTokenizer(spec)


def add_listed_tokens(engine: Any, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Add the tokens that only the settings have. Returns all the added tokens, as a tokenizer.json lists them."""
    from tokenizers import AddedToken

    listed = settings.get("added_tokens_decoder", {})
    tokens = []
    for i in sorted(listed, key=int):
        flags = {key: value for key, value in listed[i].items() if key in FLAGS}
        tokens.append(AddedToken(listed[i]["content"], **flags))
    engine.add_tokens(tokens)
    known = {token.content for token in engine.get_added_tokens_decoder().values()}
    engine.add_special_tokens([name for name in special_names(settings) if name not in known])
    return [
        {"id": i, "content": token.content} | {flag: getattr(token, flag) for flag in FLAGS}
        for i, token in sorted(engine.get_added_tokens_decoder().items())
    ]


def ids_before_text(engine: Any) -> list[int]:
    """The ids that the tokenizer puts before every text. To find them, we post-process a single placeholder id."""
    text, placeholder = engine.encode("", add_special_tokens=False), engine.get_vocab_size()
    text.pad(1, pad_id=placeholder)
    ids = engine.post_process(text).ids
    return list(ids[: ids.index(placeholder)])


def read_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text("utf-8-sig") or None
    template = settings.get("chat_template")
    if isinstance(template, list):
        notice(f"note: {folder} has several chat templates, and only its default one is kept.")
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template or None


def is_plain_gpt2(tokenizer: Tokenizer) -> bool:
    """Whether nothing has been added to GPT-2's vocabulary, or to its rule for splitting text."""
    splitter = tokenizer.spec["file"].get("pre_tokenizer") or {}
    splits_alike = splitter.get("type") == "ByteLevel" and not splitter["add_prefix_space"]
    return splits_alike and tokenizer.vocab_size == 50257 and not tokenizer.bos


def holds_gpt2(folder: Path) -> bool:
    return all((folder / name).is_file() and sha256(folder / name) == digest for name, digest in GPT2_FILES.items())


def gpt2_tokenizer(folder: Path) -> Tokenizer:
    vocab = read_json(folder / "vocab.json")
    eot = vocab.pop(END_OF_TEXT)
    return tiktoken_tokenizer({from_byte_level(name): i for name, i in vocab.items()}, gpt2_pattern(), eot)
