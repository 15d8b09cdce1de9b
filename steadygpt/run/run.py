"""A training run, as train.py's loop sees it: its steps, its log, its evaluations and its checkpoints."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from steadygpt.data.loader import IGNORE, Data, derive_seed, row_lengths
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import BadInput, Diverged, notice, notice_once
from steadygpt.evaluation import Score, score_rows
from steadygpt.fast.self_check import Findings
from steadygpt.fast.training import speed_up, speed_up_evaluation
from steadygpt.keys import Settings
from steadygpt.plan.clock import Clock
from steadygpt.run.checkpoint import MODEL, Checkpoint
from steadygpt.run.code_snapshot import CodeSnapshot
from steadygpt.run.messages import closing_warning, recovery_advice
from steadygpt.run.metrics import Counts, Monitor, keep_rows_until, to_plain
from steadygpt.run.progress import Metric, Progress
from steadygpt.run.run_dir import RunDir
from steadygpt.run.saver import Saver
from steadygpt.run.signals import StopRequest
from steadygpt.run.state import State

if TYPE_CHECKING:
    from model import GPT

Recipe = TypeVar("Recipe", bound=Settings)  # the class of that name in train.py
MIN_VALIDATION_TOKENS = 1000  # with fewer, the validation loss is too noisy to choose a checkpoint by


@dataclass
class Run(Generic[Recipe]):
    cfg: Recipe
    device: Device
    world: World
    dir: RunDir
    data: Data
    checkpoint: Checkpoint | None  # the checkpoint that it continues from
    is_same_run: bool  # false for a branch, whose checkpoint is another run's
    progress: Progress
    code: CodeSnapshot
    record: dict[str, Any]  # the run's description, which goes into every checkpoint's manifest
    machine: dict[str, Any]  # the hardware and package versions, for run.json
    clock: Clock | None = None  # set while --minutes is still adjusting max_iters
    stop_signal: int = 0  # the number of the signal that stopped the loop
    findings: Findings = field(default_factory=Findings)  # the results of the first-batch check

    # These exist inside training().
    signals: StopRequest = field(init=False)
    saver: Saver = field(init=False)
    monitor: Monitor = field(init=False)

    @property
    def cursor(self) -> int:
        """The number of the first training row that no step has used."""
        return self.progress.rows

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
    def sample_is_due(self) -> bool:
        return self.cfg.sample_interval > 0 and self.progress.step % self.cfg.sample_interval == 0

    @property
    def starts_with_eval(self) -> bool:
        return self.progress.step == 0 or (self.eval_is_due and self.progress.last_eval_was_interrupted)

    def place(self, model: GPT) -> GPT:
        """Set up a model that is only evaluated: move it to the device, and shard it under FSDP."""
        speed_up_evaluation(model, self.cfg, self.device, self.record["pretrained"])
        self.world.place(model, self.cfg.parallel, self.device.torch_device)
        return model

    def prepare(self, model: GPT) -> None:
        """Set up the model that is trained: add its fast paths, move it to the device, and apply DDP or FSDP."""
        self.findings = speed_up(model, self.cfg, self.device, self.record["pretrained"])
        self.world.parallelize(model, self.cfg.parallel, self.device.torch_device)

    def restore_weights(self, model: GPT) -> None:
        if self.checkpoint:
            self.checkpoint.restore(MODEL, model, self.world)

    @contextlib.contextmanager
    def training(self, state: State) -> Iterator[None]:
        """Restore the state, and start writing to the folder. However the block ends, try to save first.

        `state` may hold modules, anything else with state_dict() and load_state_dict(), and tensors, numbers and
        strings in dicts and lists. Only rank 0's state is saved. A resume replaces numbers in `state` itself, so read
        them from there. Any copy of the model belongs in it, even a frozen one: before this call, `model` isn't
        restored yet.
        """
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
                error.add_note(recovery_advice(self, diverged=isinstance(error, Diverged)))
                raise
            finally:
                self.monitor.close(exit_code)
        if self.finished and self.dir.writes and not closing_warning(self):
            self.dir.delete_replaced_runs()

    @property
    def exit_code(self) -> int:
        return 128 + self.stop_signal if self.stop_signal else 0

    def restore(self, state: State) -> None:
        if self.checkpoint:
            self.checkpoint.restore_all(state, self.world)
            if self.checkpoint.manifest["settings"]["dtype"] != self.cfg.dtype:
                state["optimizer"].reset_scale()
            notice(f"continuing from {self.checkpoint.folder}")

    def make_manifest(self, progress: Mapping[str, Any]) -> dict[str, Any]:
        flops_per_token = progress["flops"] // progress["tokens"] if progress["flops"] else None
        return self.record | {"code": self.code.describe(), "flops_per_token": flops_per_token}

    def write_records(self, manifest: Mapping[str, Any]) -> None:
        self.dir.write_records(manifest, self.machine)

    def write_first_records(self) -> None:
        """Write the code snapshot, config.yaml and run.json. A resume's changes appear in them at its first save."""
        if not self.dir.writes:
            return
        self.code.copy_into(self.dir.path / "code")
        if self.checkpoint and self.is_same_run:
            self.write_records(self.checkpoint.manifest)
        else:
            progress = asdict(self.progress)
            self.write_records(self.make_manifest(progress) | {"history": progress["history"]})

    def repair_logs(self) -> None:
        """For a command with no step to take: remove whatever a killed command logged after the last checkpoint."""
        if self.checkpoint and self.dir.writes:
            keep_rows_until(self.dir.path / "metrics.jsonl", self.progress.step)
            self.write_records(self.checkpoint.manifest)

    def steps(self) -> Iterator[int]:
        """Yield each step's number, until the run finishes, reaches stop_at or gets a signal. The random generators
        are reseeded from the seed, the step and the rank, so a step draws the same numbers after a resume."""
        while not self.should_stop:
            self.device.seed(derive_seed(derive_seed(self.cfg.seed, self.progress.step), self.world.rank, 0))
            yield self.progress.step

    def finish_step(self, batches: Sequence[Sequence[Any]], cursor: int) -> None:
        """Call it after each update, with this process's batches and the cursor that the next step starts from."""
        progress, findings = self.progress, self.findings
        if not findings.seconds:
            notice_once(
                "warning: the step never called model(...), so the model isn't checked for leaks, gets no fast paths "
                "and has no FLOPs counted. With several processes, only that call exchanges the gradients."
            )
        tokens = sum(int(row_lengths(y).sum()) for _, y, *_ in batches)
        size = sum(y.numel() for _, y, *_ in batches)
        counts = Counts(*self.world.sum(tokens, size - tokens, findings.work * tokens // size))
        findings.work = 0
        if findings.flops and progress.flops is None:  # assume that any earlier steps had no padding
            progress.flops = progress.tokens * findings.flops.per_token(self.cfg.model.block_size)
        progress.flops = (progress.flops or 0) + counts.flops if findings.flops else None
        progress.step += 1
        progress.tokens += counts.tokens
        progress.rows = cursor
        progress.history.leak = findings.leak
        self.monitor.count(counts)
        if self.clock:
            self.adjust_max_iters(self.clock)

    def adjust_max_iters(self, clock: Clock) -> None:
        """Replace `cfg` with one whose max_iters fits --minutes. The next checkpoint records it."""
        self.cfg = clock.adjust(self.cfg, self.progress.step)
        length = {"max_iters": self.cfg.max_iters}
        self.record = self.record | {key: self.record[key] | length for key in ("plan", "pinned", "settings")}
        self.record["settings"]["lr_decay_iters"] = self.cfg.lr_decay_iters
        self.monitor.bar.set_total(self.cfg.max_iters)
        if clock.is_fixed(self.cfg, self.progress.step):
            clock.announce(self.cfg, self.progress.step)
            self.clock, self.progress.history.length_is_open = None, False
            self.saver.save_is_wanted = True
            self.monitor.update_settings(self.record["settings"])

    def log(self, row: Mapping[str, Any]) -> None:
        """Log a training row of numbers, one-element tensors or strings. The CPU waits for the GPU here."""
        self.check_divergence()
        self.monitor.log_step(row)

    @contextlib.contextmanager
    def evaluating(self, model: GPT) -> Iterator[None]:
        """Eval mode, with the same random numbers each time and in every process."""
        model.train(False)
        self.device.seed(derive_seed(self.cfg.seed))
        with contextlib.nullcontext() if self.cfg.eval_only else self.monitor.paused():
            yield
        self.world.reshard(model)
        model.train()

    def score(self, model: GPT, data: Data, final: bool = False) -> Score:
        """Plain cross-entropy on eval_iters batches of the validation split, or if `final` on final_eval_tokens."""
        cfg, rows = self.cfg, data.val
        count = max(1, cfg.final_eval_tokens // cfg.model.block_size) if final else self.progress.eval_rows
        from_start = final and cfg.final_eval_from == "start"
        chosen = itertools.islice(rows.spread(rows.count), count) if from_start else rows.spread(count)
        return score_rows(model, rows, chosen, cfg.batch_size, data.tokenizer, self.device, self.world)

    @cached_property
    def validation_tokens(self) -> int:
        """How many targets each evaluation scores."""
        rows = self.data.val
        return sum(int((rows.assemble([row]).targets != IGNORE).sum()) for row in rows.spread(self.progress.eval_rows))

    @property
    def metric(self) -> Metric:
        return Metric.parse(self.cfg.best_by) if self.cfg.best_by else Metric()

    @property
    def last_is_best(self) -> bool:
        return not self.cfg.best_by and self.data.has_text and self.validation_tokens < MIN_VALIDATION_TOKENS

    def log_eval(self, metrics: Mapping[str, Any]) -> None:
        """The first process's metrics are logged, and all processes choose the best checkpoint by them."""
        row = self.world.gather(to_plain(metrics, {"step", "tokens", "elapsed", "tokens_per_s", "loss"}))[0]
        numbers = [key for key, value in row.items() if not isinstance(value, str)]
        if self.cfg.best_by and self.metric.key not in numbers:
            raise BadInput(
                f"best_by={self.cfg.best_by}, but evaluate() in train.py returned no number called {self.metric.key}. "
                f"Add it there, or use one of: {', '.join(numbers)}."
            )
        self.monitor.log_eval(row)
        self.progress.history.has_metric = self.metric.key in numbers
        self.progress.record_eval(self.metric.on_curve(row), self.metric, can_be_best=not self.last_is_best)

    def save_if_due(self) -> None:
        """Write a checkpoint if one is due. Otherwise a new best is copied to CPU memory, to be written later."""
        self.progress.elapsed = self.monitor.elapsed()
        # All ranks must act at the same step, though their clocks and their signals differ.
        self.stop_signal, is_due = self.world.max(self.signals.received, self.saver.is_due(self.progress))
        if is_due or self.should_stop:
            self.check_divergence()
            self.saver.save(self.progress)
        elif self.progress.is_best:
            self.check_divergence()
            self.saver.hold(self.progress)

    def check_divergence(self) -> None:
        self.saver.state["optimizer"].check(self.progress.step)

    @contextlib.contextmanager
    def saving_at_exit(self) -> Iterator[None]:
        """Save the last step when the loop ends. After an error this is skipped if an update was half done, if the
        run diverged, or if there are other processes, which may have died or be in the middle of an exchange."""
        progress, saver, first_step = self.progress, self.saver, self.progress.step
        saver.last_saved = progress.step, progress.history.validated

        def save() -> None:
            if progress.step > 0 and saver.last_saved != (progress.step, progress.history.validated):
                progress.elapsed = self.monitor.elapsed()
                self.check_divergence()
                saver.save(progress)
                saver.wait()

        try:
            yield
        except BaseException as error:
            is_between_updates = saver.state["optimizer"].steps_started == progress.step - first_step
            if self.world.size == 1 and is_between_updates and not isinstance(error, Diverged):
                try:
                    save()
                except Exception as second:  # the original error is the one to raise
                    notice(f"warning: step {progress.step} couldn't be saved. {second}")
            raise
        save()
