"""Recording what produced a run: a copy of its code, its package versions and its hardware.

After an edit to model.py, train.py or a module of the user's that they import, the same command refuses to resume.
After an edit to this package, it resumes with a notice. Both make a new group in compare.py. Edits to the other scripts
aren't tracked, and neither is a module in a subfolder that is first imported inside a function.
"""

import contextlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import steadygpt
from steadygpt.atomic import code_hash, commit, fingerprint, read_code
from steadygpt.cli import HOME
from steadygpt.data.prepare import cores
from steadygpt.urls import redact

PACKAGE = Path(steadygpt.__file__).parent
# steadygpt's own code besides model.py and train.py. Editing it doesn't stop a run from resuming.
FRAMEWORK_FILES = (
    "steadygpt/",
    "bench/",
    "data/prepare.py",
    "sample.py",
    "eval.py",
    "export.py",
    "compare.py",
    "sweep.py",
)


class CodeSnapshot:
    """The Python files beside train.py, the user's modules, this package and the configs, as they are at the start."""

    def __init__(self, scripts: Path) -> None:
        self.scripts, self.commit = scripts, commit_of(scripts)
        own = find_own_modules(scripts)
        paths = {name: scripts / name for name in sorted(own | {path.name for path in scripts.glob("*.py")})}
        package = [path for path in sorted([*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")]) if path.parent != HOME]
        paths |= {f"steadygpt/{path.relative_to(PACKAGE).as_posix()}": path for path in package}
        configs = sorted([*HOME.glob("configs/*.yaml"), *HOME.glob("data/*/dataset.yaml")])
        paths |= {path.relative_to(HOME).as_posix(): path for path in configs}
        self.files = {name: read_code(path) for name, path in paths.items() if path.is_file()}
        self.hashes = {name: code_hash(content) for name, content in self.files.items()}
        for name in self.files.keys() - own:
            text = self.files[name].decode(errors="replace")
            if not name.startswith(FRAMEWORK_FILES) and redact(text) != text:  # it has a URL with a secret in it
                del self.files[name]
        self.name = fingerprint({name: self.hashes[name] for name in self.files})[:12]
        package_hashes = [digest for name, digest in self.hashes.items() if name.startswith("steadygpt/")]
        self.package = fingerprint(package_hashes)[:12]

    def describe(self) -> dict[str, Any]:
        """The code's entry in a manifest. It is called at each save, so it includes modules imported in the loop."""
        own = find_own_modules(self.scripts)
        return {
            "steadygpt": steadygpt.__version__,
            "commit": self.commit,
            "hashes": {name: digest for name, digest in self.hashes.items() if name in own},
            "package": self.package,
            "copy": self.name,
        }

    def copy_into(self, folder: Path) -> None:
        """The copy is self-contained: its scripts import the copy of the package next to them."""
        if (folder / self.name).exists():
            return
        temporary = folder / f".{self.name}.tmp"
        shutil.rmtree(temporary, ignore_errors=True)
        for name, content in self.files.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary / name).write_bytes(content)
        commit(temporary, folder / self.name)


def find_own_modules(scripts: Path) -> set[str]:
    """The files of model.py, train.py, and the user's modules that Python has imported from their folder."""
    found, beside = {"model.py", "train.py"}, {path.stem for path in scripts.iterdir()} - {"steadygpt"}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in beside and getattr(module, "__file__", None):
            for relative in (f"{name.replace('.', '/')}.py", f"{name.replace('.', '/')}/__init__.py"):
                if (scripts / relative).resolve() == Path(str(module.__file__)).resolve():
                    found.add(relative)
    return {name for name in found if not name.startswith(FRAMEWORK_FILES)}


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
