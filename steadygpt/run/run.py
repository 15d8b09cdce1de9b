"""A training run: all that the loop needs besides the model, settled before the first step."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from torch import nn

from steadygpt.data.loader import Rows, Step, mix, prefetched, validation_rows
from steadygpt.data.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.evaluation import Score, evaluate
from steadygpt.plan import scaling
from steadygpt.run.checkpoint import MODEL, OPTIMIZER, Checkpoint, find_checkpoint
from steadygpt.run.code_snapshot import Code
from steadygpt.run.ending import advising, saving_last, summarize
from steadygpt.run.metrics import keep_rows_until
from steadygpt.run.origin import Mode
from steadygpt.run.planning import R, Settings
from steadygpt.run.progress import Progress
from steadygpt.run.records import Records
from steadygpt.run.replacing import delete_replaced
from steadygpt.run.run_dir import RunFolder
from steadygpt.run.saver import Saver
from steadygpt.run.state import State

if TYPE_CHECKING:
    from model import GPT


@dataclass(frozen=True)
class Run(Generic[R]):
    mode: Mode
    settings: Settings[R]
    world: World
    folder: RunFolder
    records: Records
    data: Dataset
    rows: Rows  # of the training split
    pretrained: bool  # its first weights were another model's
    checkpoint: Checkpoint | None  # that it goes on from
    progress: Progress
    size: dict[str, Any]  # parameters, compute and memory, on paper
    code: Code
    record: dict[str, Any]  # what every checkpoint says of the run

    @property
    def finished(self) -> bool:
        return self.progress.step >= self.settings.schedule.max_iters

    @property
    def should_stop(self) -> bool:
        return self.finished or self.progress.step >= (self.settings.run.stop_at or math.inf)

    @property
    def validation_is_due(self) -> bool:
        return self.finished or self.progress.step % self.settings.report.eval_interval == 0

    @property
    def owes_validation(self) -> bool:
        """At the start of a run, or after an error in the very validation."""
        return self.progress.step == 0 or (self.validation_is_due and self.progress.is_unvalidated)

    def describe(self) -> str:
        s = self.settings
        return (
            f"{self.size['parameters']:,} parameters, {s.schedule.max_iters:,} steps, {self.size['passes']:.2f} passes "
            f"over {self.data.train.length:,} tokens\ndevice {s.device.device}, dtype {s.device.dtype}, "
            f"compile {str(s.train.compile).lower()}, batching {s.batch.batching}, processes {self.world.size}"
        )

    def place(self, model: GPT) -> GPT:
        """Move a model to the device, sharded under FSDP."""
        self.world.place(model, self.settings.train.parallel, self.settings.device.where)
        return model

    def parallelize(self, model: GPT) -> nn.Module:
        """Place the model, and return the module to call in training."""
        return self.world.parallelize(model, self.settings.train.parallel, self.settings.device.where)

    @contextlib.contextmanager
    def saving(self, state: State) -> Iterator[Saver]:
        """Restore the state if the run goes on from a checkpoint, and start writing to the folder.
        Whatever ends the block, what has been learnt is saved if that can be done."""
        s, folder, update = self.settings, self.folder, state[OPTIMIZER]
        if self.checkpoint:
            if self.progress.best_step is None:
                self.score_former_bests(state[MODEL])
            self.checkpoint.restore_all(state, self.world)
            if self.checkpoint.manifest["settings"]["dtype"] != s.device.dtype:
                update.reset_scale()
            notice(f"continuing from {self.checkpoint.folder}")
        tokenizer = self.data.tokenizer.to_json()
        saver = Saver(folder.path, s.save, state, tokenizer, self.record, folder.writes, self.records.write_once)
        folder.rewind(self.mode, self.checkpoint)
        with advising(folder.path, self.progress, self.data.tokenizer.vocab_size), contextlib.closing(saver):
            self.write_records()
            with saving_last(saver, self.progress, update, alone=self.world.size == 1):
                yield saver
        if self.finished and folder.writes and not self.trouble():
            delete_replaced(folder.path)

    def write_records(self) -> None:
        if not self.folder.writes:
            return
        self.code.copy_into(self.folder.path / "code")
        if self.checkpoint and self.mode.goes_on:
            self.records.agree_with(self.checkpoint)
        else:
            self.records.write_once(self.record | {"history": asdict(self.progress.history)})

    def score_former_bests(self, model: GPT) -> None:
        """Validation has changed, so they compete again on its new windows."""
        for step in self.progress.history.former_bests:
            try:
                former = find_checkpoint(self.folder.path, str(step), (MODEL,))
            except BadInput as error:
                notice(f"warning: {error}")
                continue
            former.restore(MODEL, model, self.world)
            loss = self.score(model).loss
            self.progress.consider(step, loss)
            notice(f"step {step}, a former best, is kept. On the new validation windows its loss is {loss:.4f}")

    def steps(self) -> Iterator[Step]:
        """From where the run stands to where it should stop."""
        s = self.settings
        batches = self.rows.training_steps(self.progress.rows, s.train.seed, s.batch, self.world)
        if s.device.where.type == "cuda":
            batches = prefetched(batches)
        while not self.should_stop:
            yield Step.of(next(batches), mix(s.train.seed, self.progress.step), self.world)

    @cached_property
    def held_out(self) -> Rows:
        """Opened once: opening a plan checks it."""
        return validation_rows(self.data, self.settings.batch.batching, self.settings.model.block_size)

    def score(self, model: GPT, final: bool = False) -> Score:
        """Plain cross-entropy on the validation split: its usual windows, or for a final score up to all of it."""
        s, rows = self.settings, self.held_out
        count = max(1, s.report.final_eval_tokens // s.model.block_size) if final else self.progress.eval_rows
        from_start = final and s.report.final_eval_from == "start"
        chosen = itertools.islice(rows.spread(rows.count), count) if from_start else rows.spread(count)
        return evaluate(model, rows, chosen, s.batch.batch_size, self.data.tokenizer, s.device, self.world)

    def trouble(self) -> str:
        return self.progress.trouble(self.data.tokenizer.vocab_size)

    def leave_as_it_is(self) -> str:
        """With no step to take, only clear away what a killed command left beyond the last checkpoint."""
        if self.checkpoint and self.folder.writes:
            keep_rows_until(self.folder.path / "metrics.jsonl", self.progress.step)
            self.records.agree_with(self.checkpoint)
        return self.summary(already=True)

    def summary(self, already: bool = False) -> str:
        if self.finished and (trouble := self.trouble()):
            notice(f"warning: {self.folder.path} has finished, but {trouble}")
        summary = summarize(self.folder.path, self.progress, self.finished, already)
        if self.finished and self.settings.run.minutes:
            is_sized_by_user = not {"n_layer", "n_embd"} & self.record.get("plan", {}).keys()
            tokens_a_parameter = self.progress.tokens / self.size["parameters"]
            summary += "\n" + scaling.limit(self.size["passes"], tokens_a_parameter, is_sized_by_user, self.pretrained)
        return summary
