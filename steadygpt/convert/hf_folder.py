"""Writing a model's folder in Hugging Face's layout, replacing any earlier export."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from steadygpt.atomic import commit, fingerprint
from steadygpt.convert.hf_tokenizer import named_ids, tokenizer_file, tokenizer_settings, with_opening
from steadygpt.data.model_tokenizer import EXPORTED, STOCK_FILES
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput, RunFailed

WRAPPER = "modeling_steadygpt.py"  # lets transformers load the model.py in the same folder
# The files that transformers would read.
MODEL_FILES = [*STOCK_FILES, "model-*-of-*.safetensors", "model.safetensors.index.json"]


def is_export(folder: Path) -> bool:
    return (folder / EXPORTED).exists()


def is_missing_or_empty(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def staging(to: Path) -> Iterator[Path]:
    """A hidden folder beside `to`, in which files are written before they get their real names."""
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".export") as temporary:
            yield Path(temporary)
    except (OSError, SafetensorError) as error:
        raise RunFailed(f"Can't write {to} ({error}). Free some disk space, or choose another path.") from None


def rounded(tensor: Tensor, dtype: str) -> Tensor:
    result = tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
    if (result.isfinite() != tensor.isfinite()).any():
        raise BadInput(f"A weight is too large for {dtype}. Use --dtype=bfloat16 or float32.")
    return result


def token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """For config.json and generation_config.json. A vocabulary with no special token pads with a new last id."""
    named = named_ids(tokenizer)
    return {
        "bos_token_id": named.get("bos_token", tokenizer.generation.get("bos_token_id")),
        "eos_token_id": tokenizer.ends if len(tokenizer.ends) > 1 else tokenizer.eot,
        "pad_token_id": named.get("pad_token", tokenizer.vocab_size),
    }


def write_folder(
    to: Path,
    config: dict[str, Any],
    weights: dict[str, Tensor],
    tokenizer: Tokenizer,
    dtype: str,
    code: Mapping[str, Path] | None = None,  # files to copy, by their new names
) -> None:
    generation = tokenizer.generation | token_ids(tokenizer)
    if config["vocab_size"] > tokenizer.vocab_size:
        generation["suppress_tokens"] = [generation["pad_token_id"]]
    contents = {
        "config.json": config | token_ids(tokenizer) | {"dtype": dtype},
        "generation_config.json": generation,
        "tokenizer.json": with_opening(tokenizer_file(tokenizer), tokenizer),
        "tokenizer_config.json": tokenizer_settings(
            tokenizer, context=config.get("n_positions") or config["max_position_embeddings"]
        ),
    }
    weights = {name: rounded(tensor, dtype) for name, tensor in weights.items()}
    with staging(to) as new:
        for name, content in contents.items():
            (new / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
        (new / EXPORTED).write_text(tokenizer.to_json(vocabulary=fingerprint(contents["tokenizer.json"])), "utf-8")
        for name, source in (code or {}).items():
            shutil.copyfile(source, new / name)
        save_file(weights, new / "model.safetensors", metadata={"format": "pt"})
        shutil.copymode(new / EXPORTED, new / "model.safetensors")  # safetensors ignores the umask
        replace_files(new, to)


def replace_files(new: Path, to: Path) -> None:
    """Move the new files in, and delete any old ones that a loader would read. Other files, such as a README, stay."""
    to.mkdir(exist_ok=True)
    patterns = [*MODEL_FILES, WRAPPER, "model.py"] if (to / WRAPPER).exists() else MODEL_FILES
    stale = [path for pattern in patterns for path in to.glob(pattern) if not (new / path.name).exists()]
    for path in stale:
        path.unlink()
    for path in sorted(new.iterdir(), key=lambda path: path.name == "config.json"):  # config.json goes last
        commit(path, to / path.name)
