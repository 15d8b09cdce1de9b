"""From a command to a whole Run: its folder, its origin, the facts, its settings and its model. Nothing is written."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from steadygpt.cli import build, drop_auto, keys_marked, keys_of, warn_unused
from steadygpt.data import dry_mode
from steadygpt.data.dataset import NO_DATA
from steadygpt.data.loader import Data, Rows, check_data_fits
from steadygpt.data.packing import fitting_block_size
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import BadInput, command_start, notice
from steadygpt.fast.compile import flops_worth_compiling
from steadygpt.keys import CommandSettings, DataSettings, Settings, setting_groups
from steadygpt.optim.lora import add_adapters
from steadygpt.plan import dry_run
from steadygpt.plan.time_budget import TimeBudget
from steadygpt.plan.timing import Stepper, WarmUpRun
from steadygpt.run import resume
from steadygpt.run.code_snapshot import CodeSnapshot, describe_machine
from steadygpt.run.progress import Progress
from steadygpt.run.resume import Origin
from steadygpt.run.run import Recipe, Run
from steadygpt.run.run_data import has_dataset, open_training_data
from steadygpt.run.run_dir import RunDir, choose_folder
from steadygpt.settings import (
    Facts,
    check_learning_rate,
    check_settings,
    has_adamw_learning_rate,
    resolve,
    warn_about_settings,
)
from steadygpt.urls import redact

if TYPE_CHECKING:
    from model import GPT


@contextlib.contextmanager
def open_run(
    command: dict[str, Any],
    model_class: type[GPT],
    model_config: type,
    recipe: type[Recipe],
    scripts: Path,
    get_lr: resume.Schedule,
    stepper: Stepper,
) -> Iterator[tuple[Run[Recipe], GPT]]:
    """The run that a command asks for, and its model on the CPU. It holds the folder's lock until the end."""
    started, world, groups = command_start(), World.from_environment(), setting_groups(model_config, recipe)
    if world.restarted or command.get("eval_only"):  # a launcher's restart must not replace the run a second time
        command = command | {"overwrite": False}
    set_now = drop_auto(command, groups)
    flags = build(CommandSettings, set_now)
    run_dir = RunDir(choose_folder(set_now), world, flags.read_only)
    command = command | {"out_dir": command.get("out_dir") or str(run_dir.path)}
    with contextlib.closing(run_dir), dry_mode.running() if flags.dry_run else contextlib.nullcontext() as scratch:
        origin = resume.find_origin(command, run_dir, groups)
        asked, checkpoint = origin.asked, origin.checkpoint

        # 1. The facts. --minutes chooses the tokenizer before the data is opened.
        device = build(Device, asked).resolved(world.local_rank if world.size > 1 else None)
        if asked.keys() & {"minutes", "epochs"} and not has_dataset(origin):
            raise BadInput(f"{NO_DATA} minutes and epochs are worked out from it.")
        budget = None
        if asked.get("minutes") and not (checkpoint or flags.eval_only):  # a run is planned once
            budget = TimeBudget(asked, groups, device, world, started, chooses_model=not origin.base_model)
        run_dir.refuse_if_part_of_dataset(build(DataSettings, asked))
        data = open_training_data(origin, budget.plan | asked if budget else asked, scratch)
        facts = gather_facts(model_config, recipe, device, world, data, origin.base_model)

        # 2. The settings. A resume and --minutes each put values under those that were asked.
        pinned = resume.find_pinned_values(origin, facts) if checkpoint else {}
        cfg: Any = budget.draft(facts) if budget else resolve(pinned | asked, facts)
        code = CodeSnapshot(scripts)
        changes = resume.check_changes(origin, cfg, facts, data.fingerprint, code)
        if not checkpoint:
            check_learning_rate(cfg, asked, facts)
        if facts.chat_length and not checkpoint and "block_size" not in asked:
            notice(f"block_size={cfg.model.block_size}, for the records' lengths")
        check_settings(cfg, facts)
        if cfg.dataset:
            check_data_fits(data, cfg.batching, cfg.model.block_size)
        new_model = functools.partial(make_model, model_class, origin)
        warm_up = WarmUpRun(new_model, stepper, data, scratch, device, world, pretrained=bool(origin.base_model))
        if budget:
            cfg, pinned = budget.choose_length(facts, warm_up), budget.plan
        new_keys = drop_auto(origin.command, groups)  # without those that the run remembers
        warn_about_settings(cfg, new_keys, facts)
        warn_unused(new_keys, groups, data.unused)
        resume.check_unsaved_run(run_dir, origin, cfg, facts)

        # 3. The model, and where the run stands.
        model = new_model(cfg)
        progress = resume.carry_over_progress(checkpoint, changes, origin.mode) if checkpoint else Progress()
        progress.eval_rows = progress.eval_rows or cfg.eval_iters * cfg.batch_size
        record = make_record(origin, pinned, cfg, facts, model, data)
        size = dry_run.measure_size(model, cfg, data, facts) | ({"plan": record["plan"]} if record["plan"] else {})
        if budget:
            size["estimated_seconds"] = round(budget.expected, 1)
        elif flags.dry_run:
            spent, steps_left = time.perf_counter() - started, max(0, cfg.max_iters - progress.step)
            size["estimated_seconds"] = round(spent + warm_up.estimate(cfg, size).total(cfg, steps_left), 1)
        machine = describe_machine(device.name(), world.size)
        machine["vocabulary"] = hashlib.sha256(b"\0".join(data.tokenizer.pieces)).hexdigest()
        rows = Data(data, cfg, scratch)
        run = Run(
            cfg, device, world, run_dir, rows, checkpoint, origin.is_same_run, progress, size, code, record, machine
        )
        if flags.eval_only:
            notice(f"evaluating {checkpoint.folder if checkpoint else cfg.init_from}")
        if checkpoint and (flags.eval_only or not run.should_stop):
            resume.announce_changes(checkpoint, cfg, changes, get_lr)
        origin.weights = None  # the model has its own copy
        yield run, model


def gather_facts(
    model_config: type, recipe: type[Settings], device: Device, world: World, data: Dataset, base_model: dict[str, Any]
) -> Facts:
    @functools.cache
    def training_rows(batching: str, block_size: int) -> Rows:
        return Rows(data.train, batching, block_size, data.tokenizer.vocab_size)

    def rows_per_epoch(batching: str, block_size: int, rows_per_step: int) -> int:
        if not data.settings.dataset:  # train.py's own batches never run out
            return sys.maxsize
        return training_rows(batching, block_size).per_epoch(rows_per_step)

    return Facts(
        model_config=model_config,
        recipe=recipe,
        device=device,
        processes=world.size,
        flops_worth_compiling=flops_worth_compiling(device.where),
        data=data.settings,
        vocab_size=data.tokenizer.vocab_size,
        has_documents=data.has_documents,
        chat_length=fitting_block_size(data),
        rows_per_epoch=rows_per_epoch,
        base_model=base_model,
    )


def make_model(model_class: type[GPT], origin: Origin, cfg: Settings) -> GPT:
    torch.manual_seed(cfg.seed)
    # Training on shorter rows doesn't take away the context that the weights came with.
    context = origin.base_model.get("block_size", 0)
    config = replace(cfg.model, block_size=context) if context > cfg.model.block_size else cfg.model
    if cfg.dry_run:
        with torch.device("meta"):  # shapes without memory
            model = model_class(config)
    elif origin.weights and origin.weights.weights:  # a dry run downloads none, and times a random model
        model = origin.weights.build(model_class, **asdict(config)).train()
    else:
        model = model_class(config)
    if cfg.lora_rank:
        add_adapters(model, cfg.lora_rank)
    return model


def make_record(
    origin: Origin, pinned: dict[str, Any], cfg: Settings, facts: Facts, model: GPT, data: Dataset
) -> dict[str, Any]:
    """What every checkpoint's manifest says of the run. docs/reliability.md describes it."""
    # With the optimizer named in it, the run's config.yaml passes check_learning_rate.
    optimizer = {"optimizer": cfg.optimizer} if has_adamw_learning_rate(cfg, facts) else {}
    record = {
        "id": origin.checkpoint.manifest["id"] if origin.checkpoint and origin.is_same_run else uuid.uuid4().hex[:12],
        "asked": {key: value for key, value in origin.asked.items() if key not in keys_of(CommandSettings)},
        "plan": origin.checkpoint.manifest["plan"] if origin.checkpoint else pinned,
        "pinned": pinned | optimizer,
        "settings": cfg.to_dict(),
        "free": sorted(keys_marked("free", facts.groups)),
        "model": asdict(model.config),
        "pretrained": bool(facts.base_model),
        "parameters": sum(p.numel() for p in model.parameters()),
        "data": data.fingerprint,
        "data_format": data.version,
        "commits": data.commits,
    }
    return redact(record)
