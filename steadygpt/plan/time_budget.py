"""Planning a new run for its `minutes`: training/scaling.py chooses the model, and a rehearsal its length."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadygpt.data import dry_mode, size_estimate, sources
from steadygpt.data.dataset import DataSettings, files_of, sizes_of
from steadygpt.data.token_files import find_token_files, is_prepared
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import notice
from steadygpt.fast.compile import can_compile
from steadygpt.plan import scaling, timing
from steadygpt.plan.timing import Costs, WarmUpRun
from steadygpt.run import planning
from steadygpt.run.origin import Origin
from steadygpt.run.planning import Settings
from steadygpt.settings import build, fields_of

REHEARSAL_SHARE = 0.05  # of the budget
FIRST_REHEARSAL, LONGEST_REHEARSAL = 2.0, 10.0  # seconds
VALIDATION_SHARE = 0.03  # for all but the last one
ONE_VALIDATION_SHARE = 0.01
LAST_VALIDATION_SHARE = 0.15
MOST_VALIDATIONS = 20
FEWEST_STEPS = 20


def survey(settings: DataSettings) -> tuple[int, bool]:
    """The bytes of the dataset's files, and whether they hold tokens already."""
    settings = replace(settings, dataset=sources.anchored(settings.dataset, settings.data_dir))
    if is_prepared(Path(settings.dataset)):
        return (Path(settings.dataset) / "train.bin").stat().st_size, True
    try:
        files = files_of("dataset", settings, Counter())
    except dry_mode.LeftUndone:
        sizes = sizes_of("dataset", settings)
        return sum(sizes.values()), size_estimate.are_tokens(sizes)
    return sum(path.stat().st_size for path in files), bool(find_token_files(files))


class Budget:
    """Every measurement is one that all ranks share, so they make the same plan."""

    def __init__(self, origin: Origin, groups: Sequence[type], world: World, started: float) -> None:
        self.origin, self.groups, self.world, self.started = origin, groups, world, started
        self.seconds = 60 * origin.asked.minutes
        self.chooses_model = not origin.pretrained and "size" not in origin.given
        device = build(Device, origin.values)
        device.resolve(world.local_rank if world.size > 1 else None)
        world.connect(origin.values.get("backend") or planning.backend_for(device))

        self.chosen: dict[str, Any] = {}
        self.expected = 0.0  # seconds of the whole process, once the plan is settled
        self.batch_tokens = 0  # in a step; 0 leaves it to the usual default
        self.choose(compile=False)  # until a rehearsal shows a run that is long enough
        if self.chooses_model:
            text_bytes, is_tokenized = survey(build(DataSettings, origin.values))
            scale = scaling.scale(timing.layer_flops(device, world) * self.seconds, text_bytes)
            self.batch_tokens = scaling.batch_tokens(scale)
            self.choose(**scaling.model(scale, origin.values))
            if not is_tokenized:
                self.choose(tokenizer=f"bpe:{scaling.vocabulary(scale, text_bytes)}")

    def choose(self, **values: Any) -> None:
        """Set keys win, and a fork may have dropped some."""
        unset = fields_of(self.groups).keys() - self.origin.values.keys()
        self.chosen |= {key: value for key, value in values.items() if key in unset}

    def settings(self) -> Settings[Any]:
        return Settings.build(self.groups, self.chosen | self.origin.values)

    def redraft(self, draft: Settings[Any]) -> Settings[Any]:
        """With what has been chosen since, and the parts that the data has settled."""
        return replace(self.settings(), data=draft.data, batch=draft.batch, model=draft.model, device=draft.device)

    def rehearse(self, draft: Settings[Any], rehearsal: WarmUpRun, most_steps: int) -> Costs:
        """Briefly at first, since a short text may end the run long before its time."""
        costs = rehearsal.measure(draft, min(FIRST_REHEARSAL, REHEARSAL_SHARE * self.seconds))
        length = min(self.seconds, most_steps * costs.step)
        where = draft.device.where
        worth_compiling = can_compile(where) and length >= scaling.WORTH_COMPILING.get(where.type, math.inf)
        starts_compiling = worth_compiling and "compile" in self.chosen
        if starts_compiling:
            self.chosen["compile"] = draft.train.compile = True
        if starts_compiling or REHEARSAL_SHARE * length > 2 * FIRST_REHEARSAL:
            return rehearsal.measure(draft, min(LONGEST_REHEARSAL, REHEARSAL_SHARE * length))
        return costs

    def settle(self, draft: Settings[Any], rehearsal: WarmUpRun) -> Settings[Any]:
        """The draft, with its length and all that follows from that."""
        steps_per_epoch = rehearsal.rows.per_epoch(draft.batch.rows) / draft.batch.rows
        most_steps = math.ceil(scaling.max_epochs(self.origin.pretrained) * steps_per_epoch)
        costs = self.rehearse(draft, rehearsal, most_steps)
        if self.batch_tokens:
            self.choose(batch_size=draft.batch.batch_size)
            self.choose(gradient_accumulation_steps=draft.batch.gradient_accumulation_steps)
        self.choose_validation(draft, costs)
        s = self.redraft(draft)
        validations = min(MOST_VALIDATIONS, max(1, int(VALIDATION_SHARE * self.seconds / costs.validation(s))))
        spent = timing.slowest(time.perf_counter() - self.started, self.world)

        steps = draft.schedule.max_iters
        if not (s.schedule.max_iters or s.schedule.epochs):
            each_step = costs.step
            if s.report.eval_interval:  # the user's, so the validations grow with the steps
                each_step, validations = each_step + costs.validation(s) / s.report.eval_interval, 1
            in_time = int((self.seconds - spent - costs.besides_steps(s, validations)) / each_step)
            steps = max(1 if self.origin.pretrained else FEWEST_STEPS, min(in_time, most_steps))
            self.choose(max_iters=steps)
        self.choose(eval_interval=max(10, math.ceil(steps / validations)))
        if self.chooses_model and (draft.recipe.optimizer, draft.schedule.schedule) == ("muon", "linear"):
            self.choose(**scaling.recipe(steps, passes=steps / steps_per_epoch))

        s = self.redraft(draft)
        planning.follow_settings(s, self.origin.pretrained, steps_per_epoch)
        self.expected = spent + costs.total(s, steps)
        self.announce(s)
        return s

    def choose_validation(self, draft: Settings[Any], costs: Costs) -> None:
        """A short run can't afford the usual amounts."""
        rows = max(1, int(LAST_VALIDATION_SHARE * self.seconds / costs.row))
        if rows < costs.last_rows(draft):
            self.choose(final_eval_tokens=rows * draft.model.block_size)
        batches = max(1, int(ONE_VALIDATION_SHARE * self.seconds / (costs.row * draft.batch.batch_size)))
        if batches < draft.report.eval_iters:
            self.choose(eval_iters=batches)

    def plan(self, s: Settings[Any]) -> dict[str, Any]:
        """The keys that were chosen, with their values as they came out: a context may have grown to fit chats."""
        return {key: value for key, value in s.flat().items() if key in self.chosen}

    def announce(self, s: Settings[Any]) -> None:
        flags = " ".join(f"--{key}={str(value).lower()}" for key, value in self.plan(s).items())
        notice(f"the plan, for about {self.expected:,.0f} s of the {self.seconds:,.0f} s allowed: {flags}")
        if "max_iters" not in self.chosen:
            key = "epochs" if s.schedule.epochs else "max_iters"
            notice(f"warning: {key} is set, so minutes doesn't decide the length. --{key}=auto lets it.")
        elif self.expected > 1.1 * self.seconds:
            notice("warning: starting up and the shortest of runs take longer than that. Raise --minutes.")
        elif self.expected < 0.9 * self.seconds:
            notice("It will finish early, since more passes would only memorise this text. More text would help.")
