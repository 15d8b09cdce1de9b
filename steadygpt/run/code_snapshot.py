"""What made a run: its code, its packages and its hardware."""

import ast
import contextlib
import functools
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import steadygpt
from steadygpt.atomic import code_hash, commit, fingerprint, read_code
from steadygpt.data.prepare import cores
from steadygpt.settings import HOME

PACKAGE = Path(steadygpt.__file__).parent
SCRIPTS = ("model", "train", "sample", "eval", "export")
# Code that only uses a trained model. A change to any other file makes it another run.
AFTER_TRAINING = (
    "sample.py",
    "eval.py",
    "export.py",
    "steadygpt/__init__.py",
    "steadygpt/__main__.py",
    "steadygpt/api.py",
    "steadygpt/fast/inference.py",
    "steadygpt/fast/linear.py",
    "steadygpt/run/run_data.py",
    "steadygpt/evaluation.py",
    "steadygpt/tasks.py",
    "steadygpt/studies/",
    "steadygpt/chat.py",
    "steadygpt/convert/hf_reference.py",
    "steadygpt/convert/hf_tokenizer.py",
    "steadygpt/convert/to_gguf.py",
    "steadygpt/convert/to_hf.py",
)


class Code:
    """The scripts in a folder, the modules beside them that they import, and this package, as they are at the start."""

    def __init__(self, scripts: Path) -> None:
        self.scripts = scripts
        paths = {path.relative_to(scripts): path for path in local_modules(scripts)}
        for path in sorted([*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")]):
            if path.parent != HOME:  # in a wheel the scripts lie inside the package
                paths["steadygpt" / path.relative_to(PACKAGE)] = path
        for path in sorted([*HOME.glob("configs/*.yaml"), *HOME.glob("data/*/dataset.yaml")]):
            paths[path.relative_to(HOME)] = path
        self.files = {name.as_posix(): read_code(path) for name, path in paths.items()}
        self.hashes = {name: code_hash(content) for name, content in self.files.items()}
        self.name = fingerprint(self.hashes)[:12]

    def describe(self) -> dict[str, Any]:
        shaping = [name for name in self.files if name.endswith(".py") and not name.startswith(AFTER_TRAINING)]
        return {
            "steadygpt": steadygpt.__version__,
            "commit": commit_of(self.scripts),
            "hashes": {name: self.hashes[name] for name in shaping},
            "copy": self.name,
        }

    def copy_into(self, folder: Path) -> None:
        """The copy runs by itself: a script imports the package that lies beside it."""
        if (folder / self.name).exists():
            return
        temporary = folder / f".{self.name}.tmp"
        shutil.rmtree(temporary, ignore_errors=True)
        for name, content in self.files.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
        commit(temporary, folder / self.name)


def local_modules(folder: Path) -> list[Path]:
    """The scripts, and whatever they import from their folder, directly or not, besides this package."""
    found: list[Path] = []
    names = list(SCRIPTS)
    for name in names:  # which grows on the way
        for path in [*folder.glob(f"{name}.py"), *sorted((folder / name).rglob("*.py"))]:
            found.append(path)
            names += sorted(imported_names(path.read_bytes()) - {"steadygpt", *names})
    return found


@functools.cache
def imported_names(source: bytes) -> set[str]:
    modules = []
    with contextlib.suppress(SyntaxError):  # a half-written file that this run doesn't import
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def commit_of(folder: Path) -> str | None:
    if not (folder / ".git").exists():
        return None
    command = ["git", "-C", str(folder), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip() or None
    except (OSError, subprocess.TimeoutExpired):
        return None


def describe_machine(device: str, processes: int) -> dict[str, Any]:
    from importlib import metadata

    packages = {"python": sys.version.split()[0]}
    for name in ("torch", "numpy", "safetensors", "tiktoken", "tokenizers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    hardware = {"device": device, "cores": cores(), "threads": torch.get_num_threads(), "processes": processes}
    return {"packages": packages, "hardware": hardware, "platform": platform.platform()}
