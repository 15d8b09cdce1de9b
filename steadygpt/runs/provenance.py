"""What made a run: its code, its packages and its hardware."""

import contextlib
import hashlib
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from steadygpt import __version__
from steadygpt.datasets.preparation import cores
from steadygpt.files import fingerprint, write_text

WATCHED = ("model.py", "train.py")  # a change to these makes it another run


def describe_code(folder: Path) -> dict[str, Any]:
    """Hashes of the scripts in `folder`, whatever their line endings, and the commit if it is a clone."""
    hashes = {
        name: hashlib.sha256((folder / name).read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12] for name in WATCHED
    }
    commit = None
    if (folder / ".git").exists():
        command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            commit = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip() or None
        except (OSError, subprocess.TimeoutExpired):
            commit = None
    return {"steadygpt": __version__, "commit": commit, "hashes": hashes, "copy": fingerprint(hashes)[:12]}


def copy_scripts(folder: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for name in (*WATCHED, "sample.py", "eval.py", "export.py"):
        if (folder / name).exists() and not (destination / name).exists():
            write_text(destination / name, (folder / name).read_text(encoding="utf-8"))


def describe_machine(device: str, processes: int) -> dict[str, Any]:
    from importlib import metadata

    packages = {"python": sys.version.split()[0]}
    for name in ("torch", "numpy", "safetensors", "tiktoken", "tokenizers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    hardware = {"device": device, "cores": cores(), "threads": torch.get_num_threads(), "processes": processes}
    return {"packages": packages, "hardware": hardware, "platform": platform.platform()}
