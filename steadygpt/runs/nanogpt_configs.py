"""What nanoGPT's train.py gives a .py config for all that it leaves unsaid."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steadygpt.datasets.opening import DataSettings

MODEL = {"arch": "gpt2", "exact_gelu": True, "bias": False, "n_layer": 12, "n_head": 12, "n_embd": 768}
ADAMW = {"optimizer": "adamw", "learning_rate": 6e-4, "min_lr": 6e-5, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95}
LENGTH = {"max_iters": 600_000, "lr_decay_iters": 600_000, "warmup_iters": 2000}
OTHERS = {
    "dataset": "openwebtext",
    "batching": "stream",
    "block_size": 1024,
    "batch_size": 12,
    "gradient_accumulation_steps": 40,
    "dropout": 0.0,
    "grad_clip": 1.0,
    "schedule": "cosine",
    "eval_interval": 2000,
    "eval_iters": 200,
    "log_interval": 1,
}
DEFAULTS: dict[str, Any] = MODEL | ADAMW | LENGTH | OTHERS


def defaults_under(given: Mapping[str, Any]) -> dict[str, Any]:
    """Less those that the user's own keys overrule, so that no warning or refusal names a key that nobody wrote."""
    origin = given.get("init_from", "scratch")
    rules = [
        (origin != "scratch", MODEL),
        (not origin.startswith(("scratch", "gpt2")), ["block_size"]),
        (given.get("arch") == "modern", ["exact_gelu"]),
        (given.get("optimizer", "adamw") != "adamw", ADAMW),
        ("minutes" in given, LENGTH),
        (not given.get("decay_lr", True), ["schedule", "warmup_iters", "lr_decay_iters", "min_lr"]),
    ]
    overruled = {key for applies, keys in rules if applies for key in keys}
    return {key: value for key, value in DEFAULTS.items() if key not in overruled}


def with_own_tokens(given: Mapping[str, Any], config: Path) -> dict[str, Any]:
    """In nanoGPT a dataset's name means data/NAME/train.bin, so that file outranks our download of the same name.
    It may lie here, or in the checkout that holds the config."""
    checkouts = config.resolve().parents[:3]
    for data in (Path(given.get("data_dir", DataSettings.data_dir)), *(checkout / "data" for checkout in checkouts)):
        folder = (data / given.get("dataset", "")).absolute()
        if (folder / "train.bin").is_file():
            is_described = (folder / "dataset.yaml").exists()  # then the folder itself would mean the download
            dataset = Path(glob.escape(str(folder)), "*.bin") if is_described else folder
            return {**given, "dataset": str(dataset)}
    return dict(given)
