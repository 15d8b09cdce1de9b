"""What nanoGPT's train.py gives a .py config for all that it leaves unsaid."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadygpt.datasets.opening import DataSettings

MODEL = {"arch": "gpt2", "exact_gelu": True, "bias": False, "n_layer": 12, "n_head": 12, "n_embd": 768}
DECAY = {"schedule": "cosine", "warmup_iters": 2000, "lr_decay_iters": 600_000, "min_lr": 6e-5}
OTHERS = {
    "dataset": "openwebtext",
    "batching": "stream",
    "block_size": 1024,
    "batch_size": 12,
    "gradient_accumulation_steps": 40,
    "max_iters": 600_000,
    "dropout": 0.0,
    "optimizer": "adamw",
    "learning_rate": 6e-4,
    "weight_decay": 0.1,
    "beta1": 0.9,
    "beta2": 0.95,
    "grad_clip": 1.0,
    "eval_interval": 2000,
    "eval_iters": 200,
}
DEFAULTS: dict[str, Any] = MODEL | DECAY | OTHERS


def defaults_under(given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that can take effect, so that no warning names a key that the user never wrote."""
    values: dict[str, Any] = dict(OTHERS)
    if given.get("init_from", "scratch") in ("scratch", "resume"):
        values |= MODEL
    if given.get("arch") == "modern":
        values.pop("exact_gelu", None)
    if given.get("decay_lr", True):
        values |= DECAY
    return values


def with_own_tokens(given: Mapping[str, Any], config: Path) -> dict[str, Any]:
    """There a dataset's name means data/NAME/train.bin, so that file outranks our download of the same name.
    It may lie here, or in the checkout whose config/ holds the config."""
    for data in (Path(given.get("data_dir", DataSettings.data_dir)), config.absolute().parent.parent / "data"):
        folder = (data / given.get("dataset", "")).absolute()
        if (folder / "train.bin").is_file():
            is_described = (folder / "dataset.yaml").exists()  # then the folder itself would mean the download
            dataset = Path(glob.escape(str(folder)), "*.bin") if is_described else folder
            return {**given, "dataset": str(dataset)}
    return dict(given)
