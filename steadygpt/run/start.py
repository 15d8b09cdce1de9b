"""From a command to a Run: finding its folder and checkpoint, resolving its settings and building its model."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import torch

from steadygpt.cli import as_flags, build, drop_auto, keys_marked, keys_of, warn_unused
from steadygpt.data.dataset import NO_DATA, complete_settings, find_text
from steadygpt.data.loader import Data, Rows, check_data_fits
from steadygpt.data.packing import fitting_block_size
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import BadInput, command_start, notice
from steadygpt.fast.compile import flops_worth_compiling
from steadygpt.keys import CommandSettings, DataSettings, Settings, setting_groups
from steadygpt.optim.lora import LEARNT_IDS, add_adapters
from steadygpt.plan import time_budget
from steadygpt.plan.clock import Clock
from steadygpt.plan.estimates import check_state_fits, ending_seconds, evaluation_steps, measure_speed, total_memory
from steadygpt.run import resume
from steadygpt.run.checkpoint import MODEL
from steadygpt.run.code_snapshot import CodeSnapshot, describe_machine
from steadygpt.run.progress import Metric, Progress
from steadygpt.run.resume import Mode, Origin
from steadygpt.run.run import Recipe, Run
from steadygpt.run.run_data import data_settings, open_training_data
from steadygpt.run.run_dir import RunDir, choose_folder
from steadygpt.settings import (
    Facts,
    check_learning_rate,
    check_settings,
    count_matmul_weights,
    count_table_weights,
    default_backend,
    has_adamw_learning_rate,
    resolve,
    warn_about_settings,
)
from steadygpt.urls import redact

if TYPE_CHECKING:
    from model import GPT

SAFE_BYTES_PER_WEIGHT = 32  # twice what AdamW needs. With that much memory, a model's state surely fits.


@dataclass(frozen=True)
class Script(Generic[Recipe]):
    """What a run takes from model.py and train.py, which this part of the package never imports."""

    model_class: type[GPT]
    model_config: type
    recipe: type[Recipe]
    folder: Path
    get_lr: resume.Schedule
    get_first_batch: Callable[[Data, Recipe], object]

    @property
    def groups(self) -> list[type]:
        return setting_groups(self.model_config, self.recipe)


@contextlib.contextmanager
def open_run(command: dict[str, Any], script: Script[Recipe]) -> Iterator[tuple[Run[Recipe], GPT]]:
    """The run that a command asks for, and its model on the CPU. It holds the folder's lock until the end."""
    started, world = command_start(), World.from_environment()
    with open_folder(command, world, script.groups) as (run_dir, origin):
        checkpoint = origin.checkpoint
        if origin.mode is Mode.FINE_TUNE:
            origin.load_weights(origin.asked["init_from"])
        run_dir.refuse_if_part_of_dataset(build(DataSettings, origin.asked))

        # 1. The facts. --minutes chooses the tokenizer before the data is opened.
        device, facts = gather_facts(origin, world, script, measures_speed=origin.needs_plan)
        settings = data_settings(origin)
        text = find_text(complete_settings(settings, has_model=False), {}) if needs_tokenizer(origin, facts) else None
        if text:
            text_bytes = text.count_bytes(text.files, limit=time_budget.enough_text(origin.asked, facts))
            settings = replace(settings, tokenizer=time_budget.choose_tokenizer(origin.asked, facts, text_bytes))
        data = open_training_data(origin, settings)
        facts = add_data_facts(facts, data)

        # 2. The settings.
        cfg: Any
        cfg, pinned = work_out_settings(origin, facts)
        code = CodeSnapshot(script.folder)
        changes = resume.check_changes(origin, cfg, facts, data.fingerprint, code)
        check_run(script, origin, cfg, facts, data)
        resume.check_unsaved_run(run_dir, origin, cfg, facts)

        # 3. The model. If it might not fit in memory, first build it on the meta device and check.
        weights = count_matmul_weights(cfg.model) + count_table_weights(cfg.model)
        if not cfg.eval_only and SAFE_BYTES_PER_WEIGHT * weights > total_memory(cfg.device):
            check_state_fits(make_model(script.model_class, origin, cfg, data, shapes_only=True), cfg, world.size)
        model = make_model(script.model_class, origin, cfg, data)
        origin.weights = None  # the model has its own copy

        # 4. The run's progress.
        progress = resume.carry_over_progress(checkpoint, changes, origin.mode) if checkpoint else Progress()
        progress.eval_rows = progress.eval_rows or cfg.eval_iters * cfg.batch_size
        record = make_record(origin, pinned, cfg, facts, model, data)
        # --minutes may choose different tokenizers for the same text, so compare.py needs the text's own fingerprint.
        if checkpoint:
            record["text"] = checkpoint.manifest.get("text")
        else:
            record["text"] = text.fingerprint() if text else None
        machine = describe_machine(device.name(), world.size)
        machine["vocabulary"] = hashlib.sha256(b"\0".join(data.tokenizer.pieces)).hexdigest()
        rows = Data(data, cfg)
        run = Run(cfg, device, world, run_dir, rows, checkpoint, origin.is_same_run, progress, code, record, machine)
        progress.history.length_is_open = origin.length_is_open
        if origin.length_is_open:
            run.clock = Clock(
                deadline=started + 60 * cfg.minutes - progress.elapsed - ending_seconds(record["parameters"]),
                final_eval_steps=evaluation_steps(cfg, facts, final=True),
                max_steps=time_budget.max_steps(cfg, facts),
                decay_follows_length="lr_decay_iters" not in origin.asked,
                world=world,
            )
        if cfg.eval_only:
            notice(f"evaluating {checkpoint.folder if checkpoint else cfg.init_from}")
        if checkpoint and (cfg.eval_only or not run.should_stop):
            resume.announce_changes(checkpoint, cfg, changes, script.get_lr)
        yield run, model


@contextlib.contextmanager
def open_folder(command: dict[str, Any], world: World, groups: list[type]) -> Iterator[tuple[RunDir, Origin]]:
    if world.restarted or command.get("eval_only"):  # a launcher's restart must not replace the run a second time
        command = command | {"overwrite": False}
    set_now = drop_auto(command, groups)
    run_dir = RunDir(choose_folder(set_now), world, build(CommandSettings, set_now).read_only)
    with contextlib.closing(run_dir):
        command = command | {"out_dir": command.get("out_dir") or str(run_dir.path)}
        origin = resume.find_origin(command, run_dir, groups)
        if origin.asked.keys() & {"minutes", "epochs"} and not data_settings(origin).dataset:
            raise BadInput(f"{NO_DATA} minutes and epochs are worked out from it.")
        yield run_dir, origin


def gather_facts(origin: Origin, world: World, script: Script[Any], measures_speed: bool) -> tuple[Device, Facts]:
    """The device, and the facts that don't depend on the data."""
    device = build(Device, origin.asked).resolved(world.local_rank if world.size > 1 else None)
    worth_compiling = flops_worth_compiling(device.torch_device)
    facts = Facts(script.model_config, script.recipe, device, world.size, worth_compiling, origin.base_model)
    if measures_speed:
        world.connect(origin.asked.get("backend") or default_backend(device.device))
        facts = replace(facts, speed=world.sum(measure_speed(device))[0])  # so all processes make the same plan
    return device, facts


def needs_tokenizer(origin: Origin, facts: Facts) -> bool:
    """Whether --minutes is to choose one. A tokenizer that the user or a dataset.yaml names is kept."""
    if not (origin.needs_plan and time_budget.chooses_model(origin.asked, facts)):
        return False
    return not complete_settings(data_settings(origin), has_model=False).tokenizer


def add_data_facts(facts: Facts, data: Dataset) -> Facts:
    facts = replace(facts, data=data.settings, vocab_size=data.tokenizer.vocab_size)
    if not data.settings.dataset:
        return facts

    @functools.cache
    def training_rows(batching: str, block_size: int) -> Rows:
        return Rows(data.train, batching, block_size, data.tokenizer.vocab_size)

    return replace(
        facts,
        train_tokens=data.train.length,
        val_tokens=data.val.length,
        text_bytes=data.estimate_text_bytes() if facts.speed else 0,
        has_documents=data.train.ends is not None,
        chat_length=fitting_block_size(data),
        rows_per_epoch=lambda batching, block_size, rows: training_rows(batching, block_size).per_epoch(rows),
    )


def work_out_settings(origin: Origin, facts: Facts) -> tuple[Settings, dict[str, Any]]:
    """Return the settings, and the values that a resume or --minutes supplied for keys that the user left unset."""
    pinned = resume.find_pinned_values(origin, facts) if origin.checkpoint else {}
    if origin.needs_plan:
        if needs_tokenizer(origin, facts) and facts.data.tokenizer:
            pinned["tokenizer"] = facts.data.tokenizer
        pinned |= time_budget.plan(origin.asked, facts)
        if pinned:  # a run's config.yaml leaves nothing to choose
            notice(f"the plan for --minutes={origin.asked['minutes']:g}: {as_flags(pinned)}")
        for key in origin.asked.keys() & {"max_iters", "epochs"}:
            notice(f"warning: {key} is set, so minutes doesn't limit the run's time. If it should, add --{key}=auto.")
    return resolve(pinned | origin.asked, facts), pinned


def check_run(script: Script[Any], origin: Origin, cfg: Settings, facts: Facts, data: Dataset | None) -> None:
    """Refuse what can't run, and warn of keys that have no effect. A dry run may have no data to check."""
    if not origin.checkpoint:
        check_learning_rate(cfg, origin.asked, facts)
    if facts.chat_length and not origin.checkpoint and "block_size" not in origin.asked:
        notice(f"block_size={cfg.model.block_size}, to fit the chats")
    check_settings(cfg, facts)
    if cfg.best_by:
        Metric.parse(cfg.best_by)  # raises if it is malformed
    if data and cfg.dataset:
        check_data_fits(data, cfg.batching, cfg.model.block_size)
    elif data:  # this is refused if train.py's batches need a dataset
        script.get_first_batch(Data(data, cfg), cfg)
    new_keys = drop_auto(origin.command, facts.groups)  # without those that the run remembers
    warn_about_settings(cfg, new_keys, facts)
    warn_unused(new_keys, facts.groups, data.unused if data else [])


def make_model(
    model_class: type[GPT], origin: Origin, cfg: Settings, data: Dataset | None, shapes_only: bool = False
) -> GPT:
    torch.manual_seed(cfg.seed)
    # Training on shorter rows doesn't take away the context that the weights came with.
    context = origin.base_model.get("block_size", 0)
    config = replace(cfg.model, block_size=context) if context > cfg.model.block_size else cfg.model
    if shapes_only:
        with torch.device("meta"):
            model = model_class(config)
    elif origin.weights:
        model = origin.weights.build(model_class, **asdict(config)).train()
    else:
        model = model_class(config)
    if cfg.lora_rank:
        add_adapters(model, cfg.lora_rank, tokens_to_learn(origin, data))
    return model


def tokens_to_learn(origin: Origin, data: Dataset | None) -> list[int]:
    """The tokens whose rows LoRA also trains: a base model has never seen a template's tokens, or new characters."""
    if origin.checkpoint:
        with origin.checkpoint.open(MODEL) as saved:
            return saved.get_tensor(LEARNT_IDS).tolist() if LEARNT_IDS in saved.file_of else []
    if data and data.tokenizer.spec.get("grown"):
        return list(range(data.tokenizer.vocab_size))
    return data.tokenizer.added_ids if data and (data.tokenizer.template or data.settings.special_tokens) else []


def make_record(
    origin: Origin, pinned: dict[str, Any], cfg: Settings, facts: Facts, model: GPT, data: Dataset
) -> dict[str, Any]:
    """The run's description, which goes into every checkpoint's manifest."""
    # With Muon at a low learning rate, config.yaml must name the optimizer, or check_learning_rate would refuse it.
    optimizer = {"optimizer": cfg.optimizer} if has_adamw_learning_rate(cfg, facts) else {}
    record = {
        "id": origin.checkpoint.manifest["id"] if origin.checkpoint and origin.is_same_run else uuid.uuid4().hex[:12],
        "asked": {key: value for key, value in origin.asked.items() if key not in keys_of(CommandSettings)},
        "plan": origin.checkpoint.manifest["plan"] if origin.checkpoint else pinned,  # what --minutes chose
        "pinned": pinned | optimizer,  # what config.yaml needs, besides `asked`, to repeat the run
        "settings": cfg.to_dict(),
        "free": sorted(keys_marked("free", facts.groups)),
        "model": asdict(model.config),  # its block_size is the context, which may be longer than the training rows
        "pretrained": bool(facts.base_model),
        "parameters": sum(p.numel() for p in model.parameters()),  # including frozen ones and vocabulary padding
        "data": data.fingerprint,
        "data_format": data.version,
        "commits": data.commits,  # the pinned commits of Hugging Face datasets
    }
    return redact(record)
