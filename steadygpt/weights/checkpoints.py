"""The checkpoint format: finding, checking and reading a run's checkpoints. docs/reliability.md describes it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from steadygpt.distributed import World, is_sharded, local
from steadygpt.errors import BadInput, notice
from steadygpt.files import fingerprint, sha256
from steadygpt.text.tokenizer import Tokenizer, load_tokenizer

FORMAT, FORMAT_VERSION = "steadygpt checkpoint", 1
MANIFEST, MODEL, OPTIMIZER, TOKENIZER = FILES = (
    "manifest.json",
    "model.safetensors",
    "optimizer.safetensors",
    "tokenizer.json",
)


class Damaged(BadInput):
    pass


@dataclass
class Progress:
    """Where a run stands. The counts are Python integers, saved as JSON integers: they never overflow or round."""

    step: int = 0  # updates done
    tokens: int = 0  # real tokens seen
    rows: int = 0  # the position in the data
    elapsed: float = 0.0  # seconds spent in the loop
    eval_rows: int = 0  # fixed at the start, so that the best checkpoint is always chosen on the same windows
    best_step: int | None = None
    best_loss: float | None = None


class Checkpoint:
    def __init__(self, folder: Path, needed: tuple[str, ...] = ()) -> None:
        """Opens the manifest, and checks it and the `needed` files against their checksums."""
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            body = {key: value for key, value in self.manifest.items() if key != "checksum"}
            if self.manifest["version"] > FORMAT_VERSION:
                raise BadInput(
                    f"{folder} has checkpoint format {self.manifest['version']}, and this steadygpt reads up to "
                    f"{FORMAT_VERSION}. Upgrade steadygpt."
                )
            wrong = [MANIFEST] if fingerprint(body) != self.manifest["checksum"] else []
            wrong = wrong or [name for name in needed if sha256(folder / name) != self.manifest["files"][name]]
        except FileNotFoundError as error:
            raise Damaged(f"{folder} is partial: {Path(error.filename).name} is missing.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{folder} is damaged: {MANIFEST} is unreadable.") from None
        if wrong:
            raise Damaged(f"{folder} is damaged: {wrong[0]} doesn't match its checksum.")
        self.progress = Progress(**self.manifest["progress"])

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER)

    def misfit(self, detail: object) -> BadInput:
        copy = self.folder.parent.parent / "code" / self.manifest["code"]["copy"]
        return BadInput(
            f"{self.folder} no longer fits model.py: {' '.join(str(detail).split())[:300]}\n"
            f"The scripts that wrote it are in {copy}. Copy that model.py back, or run its scripts."
        )

    @torch.no_grad()
    def restore(self, file: str, tensors: Mapping[str, Tensor], world: World) -> None:
        """Fill live tensors one at a time, so that no second copy of the state is ever held."""
        with safe_open(self.folder / file, "pt", backend="pread") as saved:
            if odd := sorted(set(saved.keys()) ^ set(tensors)):
                raise self.misfit(f"only one of them has {', '.join(odd[:5])}")
            for name, tensor in tensors.items():
                value = saved.get_tensor(name)
                if value.shape != tensor.shape:
                    raise self.misfit(f"{name} has shape {tuple(value.shape)} there and {tuple(tensor.shape)} here")
                if is_sharded(tensor):
                    height = -(-len(value) // world.size)
                    value = value[world.rank * height : (world.rank + 1) * height]
                local(tensor).copy_(value)


def folders(run: Path) -> dict[int, Path]:
    """A run's checkpoint folders by step, newest first."""
    named = [path for path in (run / "checkpoints").glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    found = {int(path.name[5:]): path for path in named if any((path / name).exists() for name in FILES)}
    return dict(sorted(found.items(), reverse=True))


def find(run: Path, which: str, needed: tuple[str, ...]) -> Checkpoint:
    """`which` is best, last or a step. Damaged ones are named, and the one before is used."""
    if (run / MANIFEST).exists():  # a checkpoint's own folder
        return Checkpoint(run, needed)
    found = folders(run)
    if which.isdecimal():
        if int(which) not in found:
            raise BadInput(f"{run} has no checkpoint at step {which}. It has: {sorted(found)}.")
        return Checkpoint(found[int(which)], needed)
    if which not in ("best", "last"):
        raise BadInput(f"checkpoint must be best, last or a step, not {which!r}.")
    order = list(found)
    if which == "best" and found:
        best = find(run, "last", ()).progress.best_step
        order.sort(key=lambda step: step != best)
    for step in order:
        try:
            return Checkpoint(found[step], needed)
        except Damaged as error:
            if found[step].exists():  # else a live trainer has just pruned it
                notice(f"warning: {error} Looking for another.")
    if folders(run) != found:
        return find(run, which, needed)
    raise BadInput(
        f"{run} has no whole checkpoint. Name another --out_dir, restore a backup, or "
        f"train it{' afresh with --overwrite=true' if run.exists() else ' first'}."
    )


def latest_run(root: Path = Path("out")) -> Path:
    saved = [path for path in root.glob("**/checkpoints") if folders(path.parent)]
    if not saved:
        raise BadInput(f"There is no run under {root}/. Train one, or pass --out_dir=RUN or --init_from=gpt2.")
    return max(saved, key=lambda path: path.stat().st_mtime_ns).parent


def model_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """The live weights by name, with a tied one under its first name alone."""
    first_names = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    return dict(first_names.values())
