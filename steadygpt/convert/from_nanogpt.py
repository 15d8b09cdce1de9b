"""Reading a nanoGPT checkpoint as plain tensors."""

from pathlib import Path

import torch

from steadygpt.convert.from_hf import Loaded, convert
from steadygpt.data.tokenizer import Tokenizer
from steadygpt.data.vocabularies import meta_tokenizer, named_tokenizer
from steadygpt.errors import BadInput, notice


def read_nanogpt(path: Path, dataset: Path | None = None) -> Loaded:
    """`dataset` is the folder of the command's --dataset, which is also searched for a meta.pkl."""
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
    if dataset:  # searched last, since it may not be the data that the checkpoint was trained on
        places.append(dataset)
    tokenizer = find_tokenizer(path, config["vocab_size"], places)
    return config, convert(tensors, config, tokenizer, transposed=False), tokenizer


def find_tokenizer(checkpoint: Path, vocab_size: int, places: list[Path]) -> Tokenizer:
    """A nanoGPT checkpoint stores only its vocabulary's size, so use the first meta.pkl that has that size."""
    mismatch = ""
    for meta in (place / "meta.pkl" for place in places):
        if tokenizer := meta_tokenizer(meta):
            if tokenizer.vocab_size == vocab_size:
                notice(f"using the vocabulary in {meta}")
                return tokenizer
            mismatch = f", and {meta} has {tokenizer.vocab_size}"
    if vocab_size in (50257, 50304):
        return named_tokenizer("gpt2")
    raise BadInput(
        f"{checkpoint} has a vocabulary of its own, of {vocab_size} ids{mismatch}. Copy its meta.pkl into "
        f"{checkpoint.parent}, or in train.py and eval.py pass that file's folder as --dataset."
    )
