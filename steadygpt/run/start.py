"""From the keys that were set to a whole Run, in one order. The run's folder doesn't change yet."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadygpt.data import dry_mode
from steadygpt.data.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.errors import BadInput, command_start
from steadygpt.plan.dry_run import flops_per_token
from steadygpt.plan.time_budget import Budget
from steadygpt.plan.timing import Stepper, WarmUpRun
from steadygpt.run import planning
from steadygpt.run.code_snapshot import Code
from steadygpt.run.origin import Origin, RunSettings, choose_folder
from steadygpt.run.planning import Settings
from steadygpt.run.records import Records
from steadygpt.run.run import Run
from steadygpt.run.run_dir import RunFolder
from steadygpt.settings import build

if TYPE_CHECKING:
    from model import GPT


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
        "data_format": data.version,
        "code": code.describe(),
    }
    if origin.plan:
        record["plan"] = origin.plan
    if data.commits:
        record["commits"] = data.commits
    return json.loads(json.dumps(record))  # as it will be read back, so that the two compare: a tuple as a list


@contextlib.contextmanager
def open_run(
    given: dict[str, Any], groups: Sequence[type], model_class: type[GPT], scripts: Path, stepper: Stepper
) -> Iterator[tuple[Run[Any], GPT]]:
    """The run that these settings ask for, and its model on the CPU. Holds the folder's lock until the end."""
    started = command_start()
    world, asked = World.from_environment(), build(RunSettings, given)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(contextlib.closing(RunFolder(choose_folder(given), world, asked.read_only)))
        scratch = stack.enter_context(dry_mode.running()) if asked.dry_run else None
        origin = Origin(given, groups, folder.path, folder.held_a_run, world.restarted)

        budget = None
        if asked.minutes and not (origin.checkpoint or asked.eval_only):  # a run is planned once
            budget = Budget(origin, groups, world, started)
        with origin.blaming_changes():
            s = budget.settings() if budget else Settings.build(groups, origin.values)
            if s.train.lora_rank and not origin.pretrained:
                raise BadInput("lora_rank adapts a trained model. Add --init_from, or leave it out.")
        s.device.resolve(world.local_rank if world.size > 1 else None)
        folder.guard_data(s.data)
        data = origin.open_data(s.data, scratch)
        rows = planning.resolve(s, data, origin, world, budget.batch_tokens if budget else 0)
        rehearsal = WarmUpRun(model_class, stepper, origin, data, rows, world)
        if budget:
            s = budget.settle(s, rehearsal)
            origin.plan = budget.plan(s)
        planning.warn_of_idle_keys(s, origin, data, world)
        planning.warn_of_an_adamw_rate(s, origin)
        model = planning.make_model(model_class, s, origin)
        size = planning.size_up(model, s, rows, world)
        if data.is_guess:
            size["estimated_tokens"] = data.train.length
        if origin.plan:
            size["plan"] = origin.plan
        if budget:
            size["estimated_seconds"] = round(budget.expected, 1)
        elif asked.dry_run:
            spent, left = time.perf_counter() - started, s.schedule.max_iters - origin.step
            size["estimated_seconds"] = round(spent + rehearsal.estimate(s, size).total(s, max(0, left)), 1)

        code = Code(scripts)
        record = make_record(origin, s.flat(), asdict(model.config), data, code)
        record |= {"parameters": size["parameters"], "flops_per_token": flops_per_token(model, s.model.block_size)}
        folder.guard_unsaved_run(origin, record["settings"])
        progress = origin.progress(record)
        progress.eval_rows = progress.eval_rows or s.report.eval_iters * s.batch.batch_size
        run = Run(
            origin.mode,
            s,
            world,
            folder,
            Records(folder, groups, data.tokenizer, s.device.name()),
            data,
            rows,
            origin.pretrained,
            origin.checkpoint,
            progress,
            size,
            code,
            record,
        )
        del origin, budget, rehearsal  # and with them any weights that were read, of which the model has its own copy
        yield run, model
