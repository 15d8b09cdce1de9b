"""All the settings of a run, and the one order in which those left unset are worked out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import torch

from steadygpt.data.dataset import DataSettings
from steadygpt.data.loader import BatchSettings, Rows
from steadygpt.data.packing import fitting_block_size
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import notice
from steadygpt.fast.compile import compile_pays
from steadygpt.optim.lora import add_adapters
from steadygpt.optim.rates import OptimizerSettings, muon_rate
from steadygpt.optim.schedule import Schedule
from steadygpt.plan import dry_run
from steadygpt.run.metrics import ReportSettings
from steadygpt.run.origin import Origin, RunSettings
from steadygpt.run.saver import SaveSettings
from steadygpt.settings import AUTO, Fixed, Follows, Free, Natural, build, fill, flatten, warn_unused

if TYPE_CHECKING:
    from model import GPT, GPTConfig

R = TypeVar("R", bound=OptimizerSettings)
LONGEST_CONTEXT = 8192  # that a new model gets unasked


@dataclass
class TrainSettings:
    """Training"""

    seed: Natural = 1337  # of the initial weights, the data order and dropout
    compile: Free[Follows[bool]] = AUTO  # use torch.compile; on when the run is long enough to gain by it
    lora_rank: Fixed[Natural] = 0  # train adapters of this rank, and freeze the rest; 0 trains everything
    activation_checkpointing: Free[bool] = False  # less memory, for about a third more time
    parallel: Free[Literal["ddp", "fsdp"]] = "ddp"  # under torchrun: copy the model to every process, or shard it
    backend: Free[Follows[Literal["nccl", "gloo"]]] = AUTO  # of torch.distributed; nccl on CUDA


@dataclass(frozen=True)
class Settings(Generic[R]):
    run: RunSettings
    data: DataSettings
    batch: BatchSettings
    model: GPTConfig  # model.py's
    train: TrainSettings
    recipe: R  # train.py's
    schedule: Schedule
    device: Device
    report: ReportSettings
    save: SaveSettings

    @classmethod
    def build(cls, groups: Sequence[type], values: Mapping[str, Any]) -> Settings[Any]:
        return cls(*(build(group, values) for group in groups))

    def flat(self) -> dict[str, Any]:
        return flatten(*vars(self).values())


SHARED_GROUPS = [RunSettings, DataSettings, BatchSettings, TrainSettings, Schedule, Device, ReportSettings]
SHARED_GROUPS += [SaveSettings]


def setting_groups(config: type, recipe: type[OptimizerSettings]) -> list[type]:
    """The classes of Settings' fields, with the two that the scripts define."""
    return [*SHARED_GROUPS[:3], config, TrainSettings, recipe, *SHARED_GROUPS[4:]]


def resolve(s: Settings[R], data: Dataset, origin: Origin, world: World, batch_tokens: int = 0) -> Rows:
    """In order: the device and the data (both settled by now), the rows' length, batches, rates, the schedule, then
    intervals. Last of all comes compilation, in size_up, since it needs the model."""
    s.model.vocab_size, pretrained = data.tokenizer.vocab_size, origin.pretrained
    if "block_size" not in origin.given and not origin.checkpoint:
        fit_block_size(s.model, data, origin.context)
    if batch_tokens and not s.batch.batch_size:
        s.batch.hold(batch_tokens, s.model.block_size, world.size, "gradient_accumulation_steps" in origin.given)
    sized_by_user = s.batch.batch_size or s.schedule.max_iters or s.schedule.epochs
    s.batch.resolve(data, s.model.block_size, world.size)
    rows = Rows(data.train, s.batch.batching, s.model.block_size, s.model.vocab_size)
    if pretrained and not sized_by_user:  # or a single step could be many passes over a few records
        s.batch.batch_size = min(s.batch.batch_size, math.ceil(rows.count / world.size) * world.size)
    follow_settings(s, pretrained, rows.per_epoch(s.batch.rows) / s.batch.rows)
    return rows


def fit_block_size(config: GPTConfig, data: Dataset, context: int) -> None:
    """To the chats' lengths. A new model's rows are also its context, so they grow and never shrink."""
    if fitting := fitting_block_size(data, most=context or LONGEST_CONTEXT):
        config.block_size = fitting if context else max(fitting, config.block_size)
        notice(f"block_size={config.block_size}, for the records' lengths")


def follow_settings(s: Settings[R], pretrained: bool, steps_per_epoch: float) -> None:
    """All that follows from other settings and from the data's length."""
    s.batch.fill_size(s.model.block_size)
    s.recipe.resolve(s.model.n_embd, s.model.arch, pretrained, adapters=s.train.lora_rank > 0)
    warm_up = pretrained or (s.model.arch, s.recipe.optimizer) != ("modern", "muon")
    s.schedule.resolve(s.recipe.learning_rate, steps_per_epoch, pretrained, warm_up)
    fill(s.report, eval_interval=min(250, max(10, s.schedule.max_iters // 20)))
    fill(s.save, checkpoint_interval=0)
    fill(s.train, backend=backend_for(s.device))


def backend_for(device: Device) -> str:
    return "nccl" if str(device.device).startswith("cuda") else "gloo"


def size_is_overruled(config: Any, origin: Origin) -> bool:
    if origin.pretrained or not {"size", "n_layer", "n_head", "n_embd", "block_size"} <= origin.given.keys():
        return False
    preset = type(config)(size=config.size)
    return (preset.n_layer, preset.n_embd) != (config.n_layer, config.n_embd)


def warn_of_idle_keys(s: Settings[R], origin: Origin, data: Dataset, world: World) -> None:
    rules = [
        (size_is_overruled(s.model, origin), "size", "beside n_layer, n_head, n_embd and block_size"),
        (s.model.arch == "gpt2", "n_kv_head head_dim qk_norm embed_norm rope_theta", "with arch=gpt2"),
        (s.model.arch == "modern", "exact_gelu", "with arch=modern"),
        (s.model.tie_embeddings, "embedding_lr_scale", "on a tied embedding, which follows head_lr_scale"),
        (s.train.lora_rank, "embedding_lr_scale head_lr_scale", "with lora_rank"),
        (not s.schedule.decay_lr, "schedule warmup_iters lr_decay_iters decay_fraction min_lr", "with decay_lr=false"),
        (not s.report.wandb_log, "wandb_project wandb_run_name", "without wandb_log"),
        (s.run.init_from == "scratch", "checkpoint", "without init_from"),
        (world.size == 1, "parallel backend", "on one process"),
        *data.unused,
    ]
    warn_unused(origin.given, map(type, vars(s).values()), rules)
    end = s.schedule.lr_decay_iters
    if end < s.schedule.max_iters and s.schedule.rate(s.recipe.learning_rate, s.schedule.max_iters - 1) == 0:
        notice(f"warning: nothing is learnt after step {end}, where the rate reaches 0. Raise lr_decay_iters.")


def warn_of_an_adamw_rate(s: Settings[R], origin: Origin) -> None:
    """Only as a run begins: later its optimizer is fixed, and a low rate is deliberate."""
    rate, usual = s.recipe.learning_rate, muon_rate(s.model.n_embd, origin.pretrained)
    if s.recipe.optimizer == "muon" and rate < usual / 8 and not origin.checkpoint:
        notice(
            f"warning: learning_rate={rate:g} is a rate for AdamW, and this run uses Muon, which learns little at it. "
            f"Either leave it to --learning_rate=auto, which is {usual:g} here, or add --optimizer=adamw."
        )


def make_model(model_class: type[GPT], s: Settings[R], origin: Origin) -> GPT:
    torch.manual_seed(s.train.seed)
    config = replace(s.model, block_size=origin.context) if origin.context > s.model.block_size else s.model
    if s.run.dry_run:
        with torch.device("meta"):  # shapes without memory
            model = model_class(config)
    elif origin.weights and origin.weights.weights:  # a dry run's rehearsal may have none
        model = origin.weights.build(model_class, **asdict(config)).train()
    else:
        model = model_class(config)
    if s.train.lora_rank:
        add_adapters(model, s.train.lora_rank)
    return model


def size_up(model: GPT, s: Settings[R], rows: Rows, world: World) -> dict[str, Any]:
    """What --dry_run prints."""
    size = dry_run.plan(model, s.flat(), rows.per_epoch(s.batch.rows), world.size)
    fill(s.train, compile=compile_pays(s.device.where, size["total_flops"]))
    return size
