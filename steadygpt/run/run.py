"""A training run, as train.py's loop sees it: its steps, its log, its evaluations and its checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import nn

from steadygpt.data.loader import Rows, Step, mix, prefetched, validation_rows
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import Diverged, notice
from steadygpt.evaluation import Score, evaluate
from steadygpt.keys import Settings
from steadygpt.plan import scaling
from steadygpt.run.checkpoint import OPTIMIZER, Checkpoint, checkpoint_folders
from steadygpt.run.code_snapshot import CodeSnapshot
from steadygpt.run.metrics import Monitor, keep_rows_until
from steadygpt.run.progress import Progress
from steadygpt.run.run_dir import RunDir
from steadygpt.run.saver import Saver
from steadygpt.run.signals import StopRequest
from steadygpt.run.state import State

if TYPE_CHECKING:
    from model import GPT

Recipe = TypeVar("Recipe", bound=Settings)  # the class of that name in train.py


@dataclass
class Run(Generic[Recipe]):
    cfg: Recipe
    device: Device
    world: World
    dir: RunDir
    data: Dataset
    checkpoint: Checkpoint | None  # that it goes on from
    is_same_run: bool  # that checkpoint is its own, and not another run's
    progress: Progress
    size: dict[str, Any]  # parameters, compute and memory, as --dry_run prints them
    code: CodeSnapshot
    record: dict[str, Any]  # what every checkpoint's manifest says of the run
    machine: dict[str, Any]  # what run.json says besides
    stop_signal: int = 0  # the number of the signal that stopped the loop

    # These exist inside training().
    signals: StopRequest = field(init=False)
    saver: Saver = field(init=False)
    monitor: Monitor = field(init=False)

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.cfg.max_iters

    @property
    def should_stop(self) -> bool:
        return self.finished or self.progress.step >= (self.cfg.stop_at or math.inf) or self.stop_signal > 0

    @property
    def log_is_due(self) -> bool:
        return self.finished or self.progress.step % self.cfg.log_interval == 0

    @property
    def eval_is_due(self) -> bool:
        return self.finished or self.progress.step % self.cfg.eval_interval == 0

    @property
    def starts_with_eval(self) -> bool:
        return self.progress.step == 0 or (self.eval_is_due and self.progress.last_eval_was_interrupted)

    def describe(self) -> str:
        cfg = self.cfg
        return (
            f"{self.size['parameters']:,} parameters, {cfg.max_iters:,} steps, {self.size['passes']:.2f} epochs "
            f"of {self.data.train.length:,} tokens\ndevice {cfg.device}, dtype {cfg.dtype}, "
            f"compile {str(cfg.compile).lower()}, batching {cfg.batching}, processes {self.world.size}"
        )

    def place(self, model: GPT) -> GPT:
        """Move a model to the device, sharded under FSDP."""
        self.world.place(model, self.cfg.parallel, self.device.where)
        return model

    def parallelize(self, model: GPT) -> nn.Module:
        """Place the model, and return the module to call in training."""
        return self.world.parallelize(model, self.cfg.parallel, self.device.where)

    @contextlib.contextmanager
    def training(self, state: State) -> Iterator[None]:
        """Restore the state, and start writing to the folder. However the block ends, save before anything else."""
        with StopRequest() as self.signals:
            self.restore(state)
            self.saver = Saver(
                self.dir.path,
                self.cfg,
                state,
                self.data.tokenizer.to_json(),
                self.make_manifest,
                self.write_records,
                self.dir.writes,
            )
            self.dir.prepare_for_training(self.checkpoint, self.is_same_run)
            self.monitor = Monitor(self.dir.path, self.cfg, self.record, self.progress, self.device, self.world)
            exit_code = 1
            try:
                with contextlib.closing(self.saver), self.saving_at_exit():
                    self.write_first_records()
                    yield
                exit_code = self.exit_code
            except BaseException as error:
                error.add_note(self.recovery_advice(diverged=isinstance(error, Diverged)))
                raise
            finally:
                self.monitor.close(exit_code)
        if self.finished and self.dir.writes and not self.loss_warning():
            self.dir.delete_replaced_runs()

    @property
    def exit_code(self) -> int:
        return 128 + self.stop_signal if self.stop_signal else 0

    def restore(self, state: State) -> None:
        if self.checkpoint:
            self.checkpoint.restore_all(state, self.world)
            if self.checkpoint.manifest["settings"]["dtype"] != self.cfg.dtype:
                state[OPTIMIZER].reset_scale()
            notice(f"continuing from {self.checkpoint.folder}")

    def make_manifest(self) -> dict[str, Any]:
        return self.record | {"code": self.code.describe()}

    def write_records(self, manifest: Mapping[str, Any]) -> None:
        self.dir.write_records(manifest, self.machine)

    def write_first_records(self) -> None:
        """A resume's changes enter the records only with its first checkpoint."""
        if not self.dir.writes:
            return
        self.code.copy_into(self.dir.path / "code")
        if self.checkpoint and self.is_same_run:
            self.write_records(self.checkpoint.manifest)
        else:
            self.write_records(self.make_manifest() | {"history": asdict(self.progress.history)})

    def repair_logs(self) -> None:
        """With no step to take, only clear away what a killed command left beyond the last checkpoint."""
        if self.checkpoint and self.dir.writes:
            keep_rows_until(self.dir.path / "metrics.jsonl", self.progress.step)
            self.write_records(self.checkpoint.manifest)

    def steps(self) -> Iterator[Step]:
        """From where the run stands, until it finishes, reaches stop_at or gets a signal."""
        cfg = self.cfg
        rows = Rows(self.data.train, cfg.batching, cfg.model.block_size, cfg.model.vocab_size)
        batches = rows.training_steps(self.progress.rows, cfg.seed, cfg, self.world)
        if self.device.where.type == "cuda":
            batches = prefetched(batches)
        while not self.should_stop:
            yield Step.of(next(batches), mix(cfg.seed, self.progress.step), self.world)

    def count(self, step: Step) -> None:
        """Call it after each update."""
        self.progress.advance(step.tokens, self.cfg.rows_per_step)
        self.monitor.count(step)

    def log(self, row: Mapping[str, Any]) -> None:
        """A training row, of numbers or one-element tensors. The host waits for the device here."""
        self.refuse_diverged()
        self.monitor.log_step(row)

    @cached_property
    def val_rows(self) -> Rows:
        return validation_rows(self.data, self.cfg.batching, self.cfg.model.block_size)

    def score(self, model: GPT, final: bool = False) -> Score:
        """Plain cross-entropy on the validation split: its usual windows, or for a final score up to all of it."""
        cfg, rows = self.cfg, self.val_rows
        count = max(1, cfg.final_eval_tokens // cfg.model.block_size) if final else self.progress.eval_rows
        from_start = final and cfg.final_eval_from == "start"
        chosen = itertools.islice(rows.spread(rows.count), count) if from_start else rows.spread(count)
        return evaluate(model, rows, chosen, cfg.batch_size, self.data.tokenizer, self.device, self.world)

    def log_eval(self, score: Score, final: Score | None) -> None:
        """The best checkpoint is always chosen by `score`, which is on the usual windows."""
        self.monitor.log_eval(score, final)
        self.progress.record_eval(score.loss)

    def save_if_due(self) -> None:
        """Write a checkpoint if one is due. Otherwise a new best is kept in host memory, to be written later."""
        self.progress.elapsed = self.monitor.elapsed()
        # All ranks must act at the same step, though their clocks and their signals differ.
        self.stop_signal, is_due = self.world.max(self.signals.received, self.saver.is_due(self.progress))
        if is_due or self.should_stop:
            self.refuse_diverged()
            self.saver.save(self.progress)
        elif self.progress.is_best:
            self.refuse_diverged()
            self.saver.hold(self.progress)

    def refuse_diverged(self) -> None:
        self.saver.state[OPTIMIZER].check(self.progress.step)

    @contextlib.contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        """Save what the loop left unsaved. After an error, that needs whole updates and a single process: among
        several, the others may be gone, or half-way through an exchange."""
        progress, saver, first_step = self.progress, self.saver, self.progress.step
        saver.last_saved = progress.step, progress.history.validated

        def save() -> None:
            if progress.step > 0 and saver.last_saved != (progress.step, progress.history.validated):
                progress.elapsed = self.monitor.elapsed()
                self.refuse_diverged()
                saver.save(progress)
                saver.wait()

        try:
            yield
        except BaseException as error:
            is_between_updates = saver.state[OPTIMIZER].begun == progress.step - first_step
            if self.world.size == 1 and is_between_updates and not isinstance(error, Diverged):
                try:
                    save()
                except Exception as second:  # the first error is the one to end with
                    notice(f"warning: step {progress.step} couldn't be saved. {second}")
            raise
        save()

    def recovery_advice(self, diverged: bool) -> str:
        """How to go on after an error, from what the folder holds by then."""
        path, progress = self.dir.path, self.progress
        steps = sorted(checkpoint_folders(path))
        if diverged and progress.best_step is not None and progress.best_loss is not None:
            has_learnt = progress.has_learnt(progress.best_loss, self.cfg.model.vocab_size)
            steps = [step for step in steps if has_learnt and step <= progress.best_step]  # later ones may be ruined
        if diverged and steps:
            advice = f"Branch from one of the steps {steps}, with a lower learning rate: "
            advice += f"--init_from={path} --checkpoint=STEP --out_dir=NEW --learning_rate=..."
        elif diverged:
            advice = "It has no usable checkpoint. Start it again with a lower --learning_rate and --overwrite=true."
        elif steps:
            advice = f"The run is saved up to step {steps[-1]}. To go on: --init_from=resume --out_dir={path}"
        else:
            advice = "The run has no checkpoint yet, so the same command starts it again."
        if replaced := self.dir.replaced_runs():
            advice += f"\nThe previous run is intact in {', '.join(map(str, replaced))}."
        return advice

    def loss_warning(self) -> str:
        return self.progress.loss_warning(self.cfg.model.vocab_size)

    def summarize(self, trained: bool) -> str:
        """`trained` is false if this command had no step to take."""
        path, progress = self.dir.path, self.progress
        if self.finished and (warning := self.loss_warning()):
            notice(f"warning: {path} has finished, but {warning}")
        state = ("" if trained else "has already ") + ("finished" if self.finished else "stopped")
        summary = f"{path} {state} at step {progress.step}, after {progress.tokens:,} tokens."
        if progress.best_step is not None:
            summary += f" Its best checkpoint is step {progress.best_step}."
        if not self.finished:
            return f"{summary} To go on: --init_from=resume --out_dir={path}"
        if not trained:
            summary += " To train further, add --init_from=resume and a larger --max_iters."
        if self.cfg.minutes:
            is_sized_by_user = not {"n_layer", "n_embd"} & self.record["plan"].keys()
            tokens_per_parameter = progress.tokens / self.size["parameters"]
            limit = scaling.limit(
                self.size["passes"], tokens_per_parameter, is_sized_by_user, self.record["pretrained"]
            )
            summary += f"\n{limit}"
        return summary
