"""Writing checkpoints in the background, and pruning old ones. Only steadygpt's own files are ever deleted."""

import contextlib
import json
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from steadygpt.atomic import commit, fingerprint, retry_on_windows, sha256, sync, sync_all
from steadygpt.distributed import gather_full
from steadygpt.errors import Diverged, RunFailed, notice, notice_once
from steadygpt.keys import AUTO, Settings
from steadygpt.old_formats import CHECKPOINT_VERSION
from steadygpt.run.checkpoint import (
    FILES,
    FROZEN,
    MANIFEST,
    MODEL,
    OPTIMIZER,
    TOKENIZER,
    Checkpoint,
    Damaged,
    by_file,
    checkpoint_folders,
)
from steadygpt.run.progress import Progress
from steadygpt.run.state import State, flatten_state, read_state

SAVED = ".saved"  # appears in a run's folder with its first checkpoint: from then on, starting again would lose work
MAX_SAVE_TIME_SHARE = 0.03  # the fraction of a run's time that saves at evaluations may take by default
SLOW_DISK = 2e8  # the assumed bytes per second, until a save has been timed


class Snapshot(NamedTuple):
    """One file's contents, in CPU memory."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    must_be_finite: list[str]  # the weights and optimizer state. A buffer may well hold an infinity.
    frozen: list[str]  # the tensors that go into frozen.safetensors


class Saver:
    """Training pauses only while the state is copied into a reusable CPU buffer. A thread then writes that copy."""

    def __init__(
        self,
        run: Path,
        cfg: Settings,
        state: State,  # read at each save
        tokenizer_json: str,
        describe_run: Callable[[dict[str, Any]], dict[str, Any]],  # makes the manifest from the progress
        after_writing: Callable[[dict[str, Any]], None],  # called with the manifest
        writes: bool,  # false on all ranks but the first
    ) -> None:
        self.run, self.cfg, self.state, self.writes = run, cfg, state, writes
        self.tokenizer_json, self.describe_run, self.after_writing = tokenizer_json, describe_run, after_writing
        self.last_saved: tuple[int, int | None] | None = None  # its step, and the step last validated
        self.save_is_wanted = False  # forces a save after this step
        self.copies: dict[str, Snapshot] = {}  # by file
        self.pool, self.last_time = ThreadPoolExecutor(1), time.monotonic()
        self.pending: Future[None] | None = None
        self.held: dict[str, Any] | None = None  # the progress at which `copies` were taken, until they are written
        # Flattening the state raises if it can't be saved, and it is better to find that out now than hours later.
        files = [flatten_state(read_state(holder))[0] for holder in by_file(state).values()]
        self.seconds = sum(tensor.nbytes for file in files for tensor in file.values()) / SLOW_DISK  # for one save

    def is_due(self, progress: Progress) -> bool:
        """This depends on the clock, so the ranks may disagree."""
        cfg = self.cfg
        if self.pending and self.pending.done():
            self.wait()  # a failed write ends the run now, and not at the next save
        if self.save_is_wanted or 0 < cfg.checkpoint_minutes * 60 <= time.monotonic() - self.last_time:
            return True
        if any(every and progress.step % every == 0 for every in (cfg.checkpoint_interval, cfg.keep_every)):
            return True
        was_evaluated = progress.history.validated == progress.step
        if cfg.always_save_checkpoint is AUTO:
            return was_evaluated and self.is_affordable()
        last_is_best = progress.best_step is None
        return progress.is_best or (was_evaluated and (cfg.always_save_checkpoint or last_is_best))

    def is_affordable(self) -> bool:
        """The background write counts as a cost too: it takes a core, and the next copy may have to wait for it."""
        is_idle = self.writes and not self.pending
        return is_idle and self.seconds <= MAX_SAVE_TIME_SHARE * (time.monotonic() - self.last_time)

    def save(self, progress: Progress) -> None:
        """Every rank calls this: under FSDP the tensors are gathered, one at a time."""
        self.wait()
        if self.held and self.held["step"] == progress.best_step != progress.step:
            self.write_held()  # write the best first, so that no checkpoint refers to one that is missing
        self.hold(progress)
        self.write_held()
        self.save_is_wanted = False
        self.last_time, self.last_saved = time.monotonic(), (progress.step, progress.history.validated)

    def hold(self, progress: Progress) -> None:
        """Copy the state to CPU memory. If it is the best checkpoint, it is written before the next save, or at
        exit."""
        self.wait()
        self.held = None
        self.copies = {file: self.snapshot(file, holder) for file, holder in by_file(self.state).items()}
        self.held = asdict(progress)

    def write_held(self) -> None:
        if self.held and self.writes:
            self.pending = self.pool.submit(self.write, dict(self.held))

    def snapshot(self, file: str, holder: Any) -> Snapshot:
        tensors, metadata = flatten_state(read_state(holder))
        earlier = self.copies[file].tensors if file in self.copies else {}
        copies = {}
        for name, tensor in tensors.items():
            value = gather_full(tensor)
            if self.writes:
                copies[name] = host_buffer(value, earlier.get(name)).copy_(value)
        must_be_finite = [name for name in copies if file == OPTIMIZER or isinstance(tensors[name], torch.nn.Parameter)]
        frozen = [name for name in must_be_finite if file == MODEL and not tensors[name].requires_grad]
        return Snapshot(copies, metadata, must_be_finite, frozen if self.cfg.lora_rank else [])

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        with self.pool:
            self.wait()
            if self.held and self.held["step"] == self.held["best_step"]:
                with contextlib.suppress(RunFailed):  # don't hide the error that ended the loop
                    self.write_held()
                    self.wait()

    def write(self, progress: dict[str, Any]) -> None:
        final = self.run / "checkpoints" / f"step_{progress['step']}"
        temporary, start = temporary_name(final), time.monotonic()
        for snapshot in self.copies.values():
            for name in snapshot.must_be_finite:
                copy = snapshot.tensors[name]
                if copy.dtype == torch.float32 and not np.isfinite(copy.numpy()).all():
                    raise Diverged(f"The run diverged by step {progress['step']}: {name} overflowed, and wasn't saved.")
        try:
            temporary.mkdir(parents=True)
            (temporary / TOKENIZER).write_text(self.tokenizer_json, encoding="utf-8")
            for file, snapshot in self.copies.items():
                write_snapshot(snapshot, temporary / file)
            files = {path.name: sha256(path) for path in sorted(temporary.iterdir())}
            if FROZEN in files:
                link_to_earlier(temporary / FROZEN, files[FROZEN], self.run)
            manifest = {"format": "steadygpt checkpoint", "version": CHECKPOINT_VERSION}
            history = progress.pop("history")
            manifest |= {"progress": progress, "history": history, **self.describe_run(progress), "files": files}
            (temporary / MANIFEST).write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}, indent=1))
            if (self.run / "metrics.jsonl").exists():
                sync(self.run / "metrics.jsonl")  # so that a checkpoint is never newer than the metrics on disk
            put_in_place(temporary, final, files)
            (self.run / SAVED).touch()
        except (OSError, SafetensorError) as error:
            raise RunFailed(
                f"Can't write {final} ({error}). Free some disk space. The earlier checkpoints are intact."
            ) from None
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        self.held = None
        try:
            self.after_writing(manifest)
            prune(self.run, self.cfg.keep_checkpoints, self.cfg.keep_every)
        except PermissionError as error:  # the next save does both again
            notice_once(f"warning: {self.run} can't be pruned yet, since another program has a file open ({error}).")
        self.seconds = time.monotonic() - start


def write_snapshot(snapshot: Snapshot, path: Path) -> None:
    def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> None:
        save_file(tensors, path, metadata)
        shutil.copymode(path.with_name(TOKENIZER), path)  # safetensors ignores the umask

    rest = dict(snapshot.tensors)
    if snapshot.frozen:
        write(path.with_name(FROZEN), {name: rest.pop(name) for name in snapshot.frozen}, None)
    write(path, rest, snapshot.metadata)


def link_to_earlier(path: Path, digest: str, run: Path) -> None:
    """Replace the file by a hard link to the previous checkpoint's, if they are identical. It is then stored once, and
    each checkpoint's folder is still complete. A file system without hard links keeps the copy. Damage to a linked file
    affects every checkpoint, but it can be restored from any other LoRA run on the same base model. Backups made
    with cp -a, tar or rsync -H keep the links."""
    for earlier in [folder / path.name for folder in checkpoint_folders(run).values()][:1]:
        with contextlib.suppress(OSError):
            if sha256(earlier) == digest:
                path.with_suffix(".link").hardlink_to(earlier)
                path.with_suffix(".link").replace(path)


def put_in_place(temporary: Path, final: Path, files: dict[str, str]) -> None:
    if all((final / name).exists() and sha256(final / name) == digest for name, digest in files.items()):
        # This step was saved before its evaluation, so only the manifest is new.
        commit(temporary / MANIFEST, final / MANIFEST)
        return
    if final.exists():  # a folder that couldn't be pruned, for example because the user put files in it
        notice(f"{final} is now {set_aside(final).name}")
    try:
        commit(temporary, final)
    except PermissionError:  # Windows can't rename a folder while a file in it is open, but can copy it
        if not final.exists():
            copy_and_sync(temporary, final)


def copy_and_sync(folder: Path, to: Path) -> None:
    """This isn't atomic, but the checksums reveal a partial copy."""
    try:
        shutil.copytree(folder, to)
        sync_all(to)
    except OSError:
        shutil.rmtree(to, ignore_errors=True)
        raise


def host_buffer(like: Tensor, earlier: Tensor | None) -> Tensor:
    """The buffer isn't pinned, since torch rounds pinned blocks up to a power of two, and they can't be swapped out."""
    if earlier is not None and (earlier.shape, earlier.dtype) == (like.shape, like.dtype):
        return earlier
    if like.dtype == torch.float32:
        return torch.from_numpy(np.empty(like.shape, np.float32))  # numpy asks for huge pages: a faster first fill
    return torch.empty(like.shape, dtype=like.dtype)


def prune(run: Path, keep_checkpoints: int, keep_every: int) -> None:
    clear_leftovers(run)
    found = checkpoint_folders(run)
    newest = list(found)[:keep_checkpoints]
    bests: set[int | None] = set()
    for step, folder in found.items():
        with contextlib.suppress(Damaged):  # a folder that can't be read may not be ours, so it is kept
            saved = Checkpoint(folder)
            then = saved.manifest["settings"]
            milestone = any(every and step % every == 0 for every in (keep_every, then["keep_every"]))
            # Also keep the best that it refers to, in case the run resumes from it.
            if step in newest or saved.finished:
                bests |= {saved.progress.best_step, *saved.progress.history.former_bests}
            elif step not in bests and not milestone:
                if then["keep_checkpoints"] > keep_checkpoints:
                    notice(f"deleting {folder}, since keep_checkpoints is now {keep_checkpoints}")
                delete_checkpoint(folder)


def holds_only_ours(folder: Path) -> bool:
    return {path.name for path in folder.iterdir()} <= set(FILES)


def temporary_name(folder: Path) -> Path:
    """A new name each time, since the previous folder may still be in use."""
    return folder.with_name(f".{folder.name}.{time.time_ns()}.tmp")


def leftovers(run: Path) -> list[Path]:
    return list((run / "checkpoints").glob(".step_*.tmp"))


def clear_leftovers(run: Path) -> None:
    """Delete the temporary folders of interrupted saves. Any that are in use stay until the next time."""
    for leftover in leftovers(run):
        shutil.rmtree(leftover, ignore_errors=True)


def delete_checkpoint(folder: Path) -> None:
    """It is renamed first, so that a crash can't leave half of a checkpoint. A failure only costs disk space."""
    try:
        if holds_only_ours(folder):
            shutil.rmtree(folder.rename(temporary_name(folder)), ignore_errors=True)
        else:
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
    except OSError as error:
        notice_once(f"warning: {folder} can't be deleted yet ({error.strerror}). Is another program reading it?")


def move_checkpoint(folder: Path, to: Path) -> None:
    if not holds_only_ours(folder):
        to.mkdir()
        for path in [path for path in folder.iterdir() if path.name in FILES]:
            shutil.move(path, to)
    elif folder.stat().st_dev == to.parent.stat().st_dev:
        retry_on_windows(folder.rename, to)  # if that is refused, shutil.move would copy it and then delete half of it
    else:
        shutil.move(folder, to)


def set_aside(folder: Path) -> Path:
    return retry_on_windows(folder.rename, folder.with_name(f"{folder.name}.set_aside.{time.time_ns()}"))
