"""The checkpoint format: finding, checking and reading a run's checkpoints. docs/reference.md describes it."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from steadygpt import old_formats
from steadygpt.atomic import REPLACED, fingerprint, folders_under, sha256
from steadygpt.data.tokenizer import Tokenizer, load_tokenizer
from steadygpt.distributed import World, local
from steadygpt.errors import BadInput, notice
from steadygpt.run.progress import History, Progress
from steadygpt.run.state import Extras, State, flatten_state, read_state, unflatten_state, write_state

MANIFEST, TOKENIZER = "manifest.json", "tokenizer.json"
MODEL, OPTIMIZER, EXTRA = "model.safetensors", "optimizer.safetensors", "extra.safetensors"
FROZEN = "frozen.safetensors"  # under LoRA, the frozen weights. All of a run's checkpoints hard-link to one copy.
FILES = (MANIFEST, MODEL, FROZEN, OPTIMIZER, EXTRA, TOKENIZER)  # EXTRA exists only if a fork saves more state
OWN_FILES = {"model": MODEL, "optimizer": OPTIMIZER}  # the entries of train.py's state that don't go into EXTRA


class Damaged(BadInput):
    pass


class Checkpoint:
    def __init__(self, folder: Path, needed: tuple[str, ...] = ()) -> None:
        """Opens the manifest, and checks it and the `needed` files against their checksums."""
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            body = {key: value for key, value in self.manifest.items() if key != "checksum"}
            old_formats.refuse_newer(folder, "checkpoint", self.manifest["version"], old_formats.CHECKPOINT_VERSION)
            wrong = [MANIFEST] if fingerprint(body) != self.manifest["checksum"] else []
            digests = self.manifest["files"]
            needed = tuple(dict.fromkeys((*needed, FROZEN))) if MODEL in needed else needed
            wrong = wrong or [name for name in needed if name in digests and sha256(folder / name) != digests[name]]
        except FileNotFoundError as error:
            raise Damaged(f"{folder} is partial: {Path(error.filename).name} is missing.") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Damaged(f"{folder} is damaged: {MANIFEST} is unreadable.") from None
        if wrong:
            raise Damaged(f"{folder} is damaged: {wrong[0]} doesn't match its checksum.")
        self.manifest = old_formats.upgrade_manifest(self.manifest)
        self.progress = Progress(**self.manifest["progress"], history=History(**self.manifest["history"]))

    @property
    def finished(self) -> bool:
        """Whether the run had reached its max_iters here, even if it was extended later."""
        return self.progress.step >= self.manifest["settings"]["max_iters"]

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.folder / TOKENIZER)

    @property
    def code(self) -> Path:
        return self.folder.parent.parent / "code" / self.manifest["code"]["copy"]

    def mismatch_error(self, detail: object) -> BadInput:
        return BadInput(
            f"{self.folder} no longer fits model.py or train.py: {' '.join(str(detail).split())[:300]}\n"
            f"The scripts that wrote it are in {self.code}. Copy that model.py back, or run its scripts."
        )

    @contextlib.contextmanager
    def open(self, file: str) -> Iterator["Tensors"]:
        names = [MODEL, FROZEN] if file == MODEL and FROZEN in self.manifest["files"] else [file]
        with contextlib.ExitStack() as stack:
            yield Tensors([stack.enter_context(safe_open(self.folder / name, "pt", backend="pread")) for name in names])

    def restore_all(self, state: State, world: World) -> None:
        holders = by_file(state)
        if EXTRA in self.manifest["files"]:
            holders.setdefault(EXTRA, Extras(state, OWN_FILES))
        elif EXTRA in holders:
            raise self.mismatch_error(f"it has no state called {holders[EXTRA].names[0]}")
        tensors = [tensor for holder in holders.values() for tensor in flatten_state(read_state(holder))[0].values()]
        owners = Counter(map(memory_of, tensors))
        shared = {memory for memory, count in owners.items() if count > 1}
        for file, holder in holders.items():
            self.restore(file, holder, world, shared if file == EXTRA else ())

    def restore(self, file: str, holder: Any, world: World, shared: Container[int] = ()) -> None:
        """Fill the live tensors in place, one at a time, so that there is never a second copy of the state. A tensor
        whose memory is `shared` with another, as after `state["best"] = model.state_dict()`, is replaced instead."""
        current = read_state(holder)
        live, _ = flatten_state(current)
        with self.open(file) as saved:

            def tensor_at(name: str) -> Tensor:
                value = saved.get_tensor(name)
                if name not in live:
                    return value
                if value.shape == live[name].shape:
                    target = torch.empty_like(live[name]) if memory_of(live[name]) in shared else live[name]
                    return world.fill(target, value)
                if file != EXTRA:
                    raise self.mismatch_error(
                        f"{name} has shape {tuple(value.shape)} there and {tuple(live[name].shape)} here"
                    )
                return value.to(live[name].device)

            if file == MODEL and (odd := sorted(set(saved.keys()) ^ live.keys())):
                raise self.mismatch_error(f"only one of them has {', '.join(odd[:5])}")
            nest = unflatten_state(saved, tensor_at)
        try:
            # An older file, with no outline (see state.py), stores a tied weight under only its first name, so
            # `current` supplies the other.
            write_state(holder, current | nest if file == MODEL else nest)
        except (KeyError, ValueError, RuntimeError) as error:
            raise self.mismatch_error(error) from None


class Tensors:
    """Several open safetensors files, read as if they were one. The metadata is the first file's."""

    def __init__(self, files: list[Any]) -> None:
        self.metadata = files[0].metadata
        self.file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it isn't a dict)
        self.keys = self.file_of.keys

    def get_tensor(self, name: str) -> Tensor:
        return self.file_of[name].get_tensor(name)


def memory_of(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def by_file(state: State) -> dict[str, Any]:
    """Map each of a checkpoint's files to the object whose state goes into it."""
    holders = {file: state[name] for name, file in OWN_FILES.items()}
    if len(state) > len(holders):
        holders[EXTRA] = Extras(state, OWN_FILES)
    return holders


def checkpoint_folders(run: Path) -> dict[int, Path]:
    """A run's checkpoint folders by step, newest first."""
    named = [path for path in (run / "checkpoints").glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    found = {int(path.name[5:]): path for path in named if any((path / name).exists() for name in FILES)}
    return dict(sorted(found.items(), reverse=True))


def find_checkpoint(run: Path, which: str, needed: tuple[str, ...]) -> Checkpoint:
    """`which` is best, last or a step. If the best or last is damaged, warn and fall back to the newest intact one."""
    if (run / MANIFEST).exists():  # a checkpoint's own folder
        return Checkpoint(run, needed)
    found = checkpoint_folders(run)
    if which.isdecimal():
        if int(which) not in found:
            raise BadInput(f"{run} has no checkpoint at step {which}. It has: {sorted(found)}.")
        return Checkpoint(found[int(which)], needed)
    if which not in ("best", "last"):
        raise BadInput(f"checkpoint must be best, last or a step, not {which!r}.")
    order = list(found)
    if which == "best" and found:
        best = find_checkpoint(run, "last", ()).progress.best_step
        order.sort(key=lambda step: step != best)
        if best is not None and best not in checkpoint_folders(run):
            notice(f"warning: the best checkpoint of {run}, step {best}, is gone. Looking for another.")
    for step in order:
        try:
            return Checkpoint(found[step], needed)
        except Damaged as error:
            if found[step].exists():  # otherwise a running trainer has just pruned it
                notice(f"warning: {error} Looking for another.")
    if checkpoint_folders(run) != found:
        return find_checkpoint(run, which, needed)
    if (run / "ckpt.pt").is_file():
        raise BadInput(f"{run} holds nanoGPT's checkpoint. Start from its weights with --init_from={run / 'ckpt.pt'}.")
    advice = "train it again with --overwrite=true" if run.exists() else "train it first"
    earlier = f" The run that it replaced is in {run / REPLACED}." if (run / REPLACED).exists() else ""
    raise BadInput(f"{run} has no intact checkpoint. Name another --out_dir, restore a backup, or {advice}.{earlier}")


def latest_run() -> Path:
    saved = [run / "checkpoints" for run in folders_under(Path("out")) if checkpoint_folders(run)]
    if not saved:
        raise BadInput("There is no run under out/. Train one, or pass --out_dir=RUN or --init_from=gpt2.")
    return max(saved, key=lambda path: path.stat().st_mtime_ns).parent
