"""A training run: all that the loop needs besides the model, settled before the first step."""

import contextlib
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic

from torch import nn

from steadygpt.datasets.batching import Rows, Step, mix, prefetched, validation_rows
from steadygpt.datasets.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.errors import BadInput, notice
from steadygpt.protocol import M, Model
from steadygpt.runs import planning
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.origin import Mode, Origin, RunSettings, choose_folder
from steadygpt.runs.planning import R, Settings
from steadygpt.runs.provenance import Code
from steadygpt.scoring.loss import Score, evaluate
from steadygpt.settings import build
from steadygpt.weights.checkpoints import Checkpoint, Progress
from steadygpt.weights.saving import Saver
from steadygpt.weights.state import State


@dataclass(frozen=True)
class Run(Generic[R]):
    mode: Mode
    settings: Settings[R]
    world: World
    folder: RunFolder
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

    def describe(self) -> str:
        s = self.settings
        return (
            f"{self.size['parameters']:,} parameters, {s.schedule.max_iters:,} steps, {self.size['passes']:.2f} passes "
            f"over {self.data.train.length:,} tokens\ndevice {s.device.device}, dtype {s.device.dtype}, "
            f"compile {str(s.train.compile).lower()}, batching {s.batch.batching}, processes {self.world.size}"
        )

    def place(self, model: M) -> M:
        """Move a model to the device, sharded under FSDP."""
        self.world.place(model, self.settings.train.parallel, self.settings.device.where)
        return model

    def parallelize(self, model: Model) -> nn.Module:
        """Place the model, and return the module to call in training."""
        return self.world.parallelize(model, self.settings.train.parallel, self.settings.device.where)

    @contextlib.contextmanager
    def saving(self, state: State) -> Iterator[Saver]:
        """Restore the state if the run goes on from a checkpoint, and start writing to the folder."""
        s, tokenizer = self.settings, self.data.tokenizer
        if self.checkpoint:
            self.checkpoint.restore_all(state, self.world)
            notice(f"continuing from {self.checkpoint.folder}")
        saver = Saver(self.folder.path, s.save, state, tokenizer.to_json(), self.record, self.folder.writes)
        self.folder.rewind(self.mode, self.checkpoint)
        self.folder.write_records(self.mode, self.record, self.code, tokenizer, s.device.name())
        with contextlib.closing(saver):
            yield saver

    def steps(self) -> Iterator[Step]:
        """From where the run stands, without end."""
        s = self.settings
        batches = self.rows.training_steps(self.progress.rows, s.train.seed, s.batch, self.world)
        if s.device.where.type == "cuda":
            batches = prefetched(batches)
        for number, own in enumerate(batches, start=self.progress.step):
            yield Step.of(own, mix(s.train.seed, number), self.world)

    def score(self, model: Model, final: bool = False) -> Score:
        """Plain cross-entropy on the validation split: its usual windows, or for a final score up to all of it."""
        s = self.settings
        rows = validation_rows(self.data, s.batch.batching, s.model.block_size)
        count = max(1, s.report.final_eval_tokens // s.model.block_size) if final else self.progress.eval_rows
        return evaluate(model, rows, rows.spread(count), s.batch.batch_size, self.data.tokenizer, s.device, self.world)

    def summary(self, already: bool = False) -> str:
        return summarize(self.folder.path, self.progress, self.finished, already)


def summarize(folder: Path, progress: Progress, finished: bool, already: bool) -> str:
    state = "finished" if finished else "stopped"
    if already:
        state = f"has already {state}"
    sentences = [f"{folder} {state} at step {progress.step}, after {progress.tokens:,} tokens."]
    if progress.best_step is not None:
        sentences.append(f"Its best checkpoint is step {progress.best_step}.")
    if not finished:
        sentences.append(f"To go on: --init_from=resume --out_dir={folder}")
    elif already:
        sentences.append("To train further, add --init_from=resume and a larger --max_iters.")
    return " ".join(sentences)


def make_record(
    origin: Origin, settings: dict[str, Any], model: dict[str, Any], data: Dataset, code: Code
) -> dict[str, Any]:
    record = {
        "id": origin.id,
        "settings": settings | origin.rules.one_off,
        "given": sorted(origin.pinned - origin.rules.one_off.keys()),
        "free": sorted(origin.rules.free),
        "model": model,
        "pretrained": origin.pretrained,
        "data": data.fingerprint,
        "code": code.describe(),
    }
    return json.loads(json.dumps(record))  # as it will be read back, so that the two compare: a tuple as a list


@contextlib.contextmanager
def open_run(
    given: dict[str, Any], groups: Sequence[type], model_class: type[M], scripts: Path
) -> Iterator[tuple[Run[Any], M]]:
    """The run that these settings ask for, and its model on the CPU. Holds the folder's lock until the end."""
    world, asked = World.from_environment(), build(RunSettings, given)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(RunFolder(choose_folder(given), world, asked.read_only)))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())) if asked.dry_run else None
        origin = Origin(given, groups, folder.path, folder.held_a_run, world.restarted)

        s = Settings.build(groups, origin.values)
        s.device.resolve(world.local_rank if world.size > 1 else None)
        if s.train.lora_rank and not origin.pretrained:
            raise BadInput("lora_rank adapts a trained model. Add --init_from, or leave it out.")
        data = origin.open_data(s.data, scratch)
        rows = planning.resolve(s, data, origin.pretrained, world)
        planning.warn_of_idle_keys(s, origin, data, world)
        model = planning.make_model(model_class, s, origin)
        size = planning.size_up(model, s, rows, world)

        code = Code(scripts)
        record = make_record(origin, s.flat(), asdict(s.model), data, code)
        folder.guard_unsaved_run(origin, record["settings"])
        progress = origin.progress(record)
        progress.eval_rows = progress.eval_rows or s.report.eval_iters * s.batch.batch_size
        run = Run(
            origin.mode,
            s,
            world,
            folder,
            data,
            rows,
            origin.pretrained,
            origin.checkpoint,
            progress,
            size,
            code,
            record,
        )
        del origin  # and with it any weights that were read, of which the model has its own copy
        yield run, model
