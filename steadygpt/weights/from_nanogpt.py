"""Reading a nanoGPT checkpoint as plain tensors."""

from pathlib import Path

import torch

from steadygpt.datasets.token_files import nanogpt_tokenizer
from steadygpt.errors import BadInput
from steadygpt.text.vocabularies import named_tokenizer
from steadygpt.weights.from_hf import Loaded, convert


def read_nanogpt(path: Path) -> Loaded:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        config = {key: saved["model_args"][key] for key in ("n_layer", "n_head", "n_embd", "block_size", "vocab_size")}
        config |= {"arch": "gpt2", "bias": saved["model_args"]["bias"], "tie_embeddings": True, "exact_gelu": True}
        tensors = {name.removeprefix("_orig_mod."): tensor for name, tensor in saved["model"].items()}
    except Exception as error:  # a damaged or hostile pickle can raise anything
        raise BadInput(
            f"{path} is not a nanoGPT checkpoint of plain tensors ({type(error).__name__}). "
            "Pass its ckpt.pt, or the folder of a run or a Hugging Face model."
        ) from None
    data = Path("data") / str(saved.get("config", {}).get("dataset"))
    places = [path.parent, *(parent / data for parent in path.absolute().parents[:3]), data]
    if meta := next((place / "meta.pkl" for place in places if (place / "meta.pkl").is_file()), None):
        tokenizer = nanogpt_tokenizer(meta)
    elif config["vocab_size"] in (50257, 50304):
        tokenizer = named_tokenizer("gpt2")
    else:
        raise BadInput(f"{path} has a vocabulary of its own. Copy its dataset's meta.pkl into {path.parent}.")
    if meta and tokenizer.vocab_size != config["vocab_size"]:
        raise BadInput(
            f"{meta} has {tokenizer.vocab_size} ids, and {path} {config['vocab_size']}. Put the right one beside it."
        )
    return config, convert(tensors, config, tokenizer, transposed=False), tokenizer
