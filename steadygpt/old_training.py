"""The Run and the Optimizer that release 0.1's train.py is written against, made of today's parts."""

import contextlib
import functools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from steadygpt import dry
from steadygpt.datasets import opening
from steadygpt.datasets.opening import DataSettings
from steadygpt.datasets.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.protocol import Model
from steadygpt.runs.ending import summarize
from steadygpt.runs.folder import RunFolder
from steadygpt.runs.origin import Origin, RunSettings, choose_folder
from steadygpt.runs.planning import SHARED_GROUPS
from steadygpt.runs.provenance import Code
from steadygpt.runs.records import Records
from steadygpt.runs.starting import make_record
from steadygpt.settings import AUTO, Fixed, build
from steadygpt.training import rates
from steadygpt.training.optimizers import AdamW, Muon
from steadygpt.training.update import GuardedUpdate
from steadygpt.weights.state import read_state, take_apart

# That release's eval.py doesn't say which tokens its run was trained on.
open_dataset = functools.partial(opening.open_dataset, released=opening.ANY_TOKENS)


@dataclass
class OptimizerSettings(rates.OptimizerSettings):
    """Optimizer"""

    optimizer: Fixed[Literal["muon", "adamw"]] = AUTO  # muon (with AdamW outside the blocks); adamw when fine-tuning


def model_tensors(model: Model) -> dict[str, Tensor]:
    return take_apart(read_state(model))[0]


class Optimizer(GuardedUpdate):
    def __init__(
        self, model: Model, settings: OptimizerSettings, world: World, dtype: torch.dtype, fused: bool = True
    ) -> None:
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        muon = settings.optimizer == "muon"
        matrices: list[Tensor] = []
        others: dict[tuple[float, float], list[Tensor]] = {}  # by the rate's multiple and the decay
        for name, p in model.named_parameters():
            if not p.requires_grad:
                continue
            if name.startswith("blocks.") and p.ndim == 2 and min(p.shape) > 1 and p not in tables:
                matrices.append(p)
                continue
            own_table = p is model.embed.weight and p is not model.head.weight
            multiple = settings.embedding_lr_scale if own_table else settings.head_lr_scale
            decay = settings.weight_decay if p.ndim >= 2 and not muon else 0.0
            others.setdefault((multiple, decay), []).append(p)
        rate, betas = settings.learning_rate, (settings.beta1, settings.beta2)
        first = [{"params": matrices, "lr": rate, "weight_decay": settings.weight_decay}]
        rest = [
            {"params": ps, "lr": rate * multiple, "weight_decay": decay} for (multiple, decay), ps in others.items()
        ]
        optimizers = [Muon(first, world, dtype) if muon else AdamW(first, betas, fused), AdamW(rest, betas, fused)]
        super().__init__(model, optimizers, settings, world, dtype)
        self.state = self.state_dict()


class Run:
    """That script settles the settings itself, between these calls."""

    def __init__(self, given: dict[str, Any], world: World, scripts: Path) -> None:
        with contextlib.ExitStack() as stack:
            asked = build(RunSettings, given)
            self.scratch = stack.enter_context(dry.running()) if asked.dry_run else None
            self.disk = RunFolder(choose_folder(given), world, asked.read_only)
            stack.callback(self.disk.close)
            self.folder = self.disk.path
            self.groups = [*SHARED_GROUPS, OptimizerSettings]
            self.origin = Origin(given, self.groups, self.folder, self.disk.held_a_run, world.restarted)
            self.stack = stack.pop_all()
        self.code, self.values, self.pretrained = Code(scripts), self.origin.values, self.origin.pretrained
        self.state, self.source = self.origin.checkpoint, self.origin.weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stack.close()

    def changed_by_user(self) -> dict[str, Any]:
        """The keys that were set. To that script a run's config.yaml sets them all, and so says nothing."""
        return {} if self.origin.rules.took_a_whole_config(self.origin.given) else self.origin.given

    def open_data(self, settings: DataSettings) -> Dataset:
        self.disk.guard_data(settings)
        return self.origin.open_data(settings, self.scratch)

    def check(self, values: dict[str, Any], model: dict[str, Any], data: Dataset) -> None:
        self.source = self.origin.weights = None  # the model has its own copy by now
        self.about, self.tokenizer = make_record(self.origin, values, model, data, self.code), data.tokenizer
        self.disk.guard_unsaved_run(self.origin, self.about["settings"])
        self.progress = self.origin.progress(self.about)
        self.progress.history.validated = self.progress.history.last_loss = None  # that script doesn't note them

    def start(self, device_name: str) -> None:
        self.disk.rewind(self.origin.mode, self.state)
        if self.disk.writes:
            self.code.copy_into(self.folder / "code")
            records = Records(self.disk, self.groups, self.tokenizer, device_name)
            records.write(self.about | {"history": asdict(self.progress.history)})

    def summary(self, max_iters: int, already: bool = False) -> str:
        return summarize(self.folder, self.progress, self.progress.step >= max_iters, already)
