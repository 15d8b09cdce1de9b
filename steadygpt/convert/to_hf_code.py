"""A model as a folder with its own model.py, so that transformers loads it whatever has been edited."""

import ast
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadygpt.convert.from_hf import OWN_TYPE
from steadygpt.convert.hf_folder import WRAPPER, write_folder
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.errors import BadInput


def write_with_code(
    to: Path, config: dict[str, Any], weights: dict[str, Tensor], tokenizer: Tokenizer, dtype: str, source: Path
) -> None:
    """`source` is the model.py, and `config` and `weights` are as its GPT.from_weights takes them."""
    module = WRAPPER.removesuffix(".py")
    hf_config = {
        "model_type": OWN_TYPE,
        "architectures": ["SteadyGPTForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{module}.SteadyGPTConfig",
            "AutoModelForCausalLM": f"{module}.SteadyGPTForCausalLM",
        },
        "vocab_size": config["vocab_size"],
        "max_position_embeddings": config["block_size"],
        "gpt": config,
    }
    # safetensors takes no shared tensors, so a tied weight is stored under each of its names.
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in weights.items()
    }
    code = {"model.py": source, WRAPPER: Path(__file__).with_name(WRAPPER)}
    write_folder(to, hf_config, copies, tokenizer, dtype, code)


def refuse_own_imports(source: Path) -> None:
    """A module that lies beside model.py wouldn't be there when transformers loads it."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
        for top in (name.partition(".")[0] for name in names):
            if source.with_name(f"{top}.py").exists() or source.with_name(top).is_dir():
                raise BadInput(f"{source} imports {top}, which the export wouldn't have. Move that code into it.")
