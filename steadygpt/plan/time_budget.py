"""Planning a new run for its `minutes`: scaling.py chooses the model, and a timed warm-up run its length."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steadygpt.cli import build, keys_of
from steadygpt.data import dry_mode, size_estimate
from steadygpt.data.dataset import files_of, sizes_of
from steadygpt.data.token_files import find_token_files, is_prepared
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import notice
from steadygpt.fast.compile import can_compile
from steadygpt.keys import DataSettings, Settings
from steadygpt.plan import scaling, timing
from steadygpt.plan.timing import Costs, WarmUpRun
from steadygpt.settings import Facts, count_steps_per_epoch, default_backend, grow_to_fit_chats, resolve

WARM_UP_SHARE = 0.05  # of the budget
FIRST_WARM_UP, LONGEST_WARM_UP = 2.0, 10.0  # seconds
VALIDATION_SHARE = 0.03  # for all but the last one
ONE_VALIDATION_SHARE = 0.01
LAST_VALIDATION_SHARE = 0.15
MAX_VALIDATIONS = 20
MIN_STEPS = 20


def measure_dataset(settings: DataSettings) -> tuple[int, bool]:
    """The bytes of the dataset's files, and whether they hold tokens already."""
    if is_prepared(Path(settings.dataset)):
        return (Path(settings.dataset) / "train.bin").stat().st_size, True
    try:
        files = files_of("dataset", settings, Counter(), {})
    except dry_mode.LeftUndone:
        sizes = sizes_of("dataset", settings, {})
        return sum(sizes.values()), size_estimate.are_tokens(sizes)
    return sum(path.stat().st_size for path in files), bool(find_token_files(files))


class TimeBudget:
    """Its `plan` holds values for keys that weren't asked. All ranks share each measurement, and so make one plan."""

    def __init__(
        self,
        asked: Mapping[str, Any],
        groups: Sequence[type],
        device: Device,
        world: World,
        started: float,
        chooses_model: bool,
    ) -> None:
        self.asked, self.device, self.world, self.started = dict(asked), device, world, started
        self.unset = keys_of(*groups).keys() - asked.keys()  # a fork may have dropped some
        self.seconds = 60 * asked["minutes"]
        self.chooses_model = chooses_model and "size" not in asked
        self.plan: dict[str, Any] = {}
        self.expected = 0.0  # seconds of the whole process, once the length is chosen
        world.connect(asked.get("backend") or default_backend(device.device))

        self.choose(compile=False)  # until the warm-up run shows that the run is long enough
        if self.chooses_model:
            text_bytes, is_tokenized = measure_dataset(build(DataSettings, asked))
            self.scale = scaling.scale(timing.layer_flops(device, world) * self.seconds, text_bytes)
            self.choose(**scaling.model(self.scale, asked))
            if not is_tokenized:
                self.choose(tokenizer=f"bpe:{scaling.vocabulary(self.scale, text_bytes)}")

    def choose(self, **values: Any) -> None:
        self.plan |= {key: value for key, value in values.items() if key in self.unset}

    def resolve(self, facts: Facts) -> Settings:
        return resolve(self.plan | self.asked, facts)

    def draft(self, facts: Facts) -> Settings:
        """The settings that the warm-up run is timed with."""
        if "block_size" in self.plan:
            self.choose(block_size=grow_to_fit_chats(self.plan["block_size"], facts))
        if self.chooses_model and "batch_size" not in self.asked:
            block_size = self.resolve(facts).model.block_size
            accumulation = self.asked.get("gradient_accumulation_steps")
            self.choose(**scaling.batch(scaling.batch_tokens(self.scale), block_size, self.world.size, accumulation))
        return self.resolve(facts)

    def choose_length(self, facts: Facts, warm_up: WarmUpRun) -> Settings:
        """The final settings, with the length and all that follows from it."""
        cfg = self.resolve(facts)
        self.choose(batch_size=cfg.batch_size)  # the one that is timed, whatever the length
        steps_per_epoch = count_steps_per_epoch(cfg, facts)
        max_steps = math.ceil(scaling.max_epochs(bool(facts.base_model)) * steps_per_epoch)
        costs = self.measure(facts, warm_up, max_steps)
        self.choose_validation(cfg, costs)
        cfg = self.resolve(facts)
        validations = min(MAX_VALIDATIONS, max(1, int(VALIDATION_SHARE * self.seconds / costs.validation(cfg))))
        spent = timing.slowest(time.perf_counter() - self.started, self.world)

        steps = cfg.max_iters
        if not self.asked.keys() & {"max_iters", "epochs"}:
            each_step = costs.step
            if "eval_interval" in self.asked:  # then the validations grow with the steps
                each_step, validations = each_step + costs.validation(cfg) / cfg.eval_interval, 1
            in_time = int((self.seconds - spent - costs.besides_steps(cfg, validations)) / each_step)
            steps = max(1 if facts.base_model else MIN_STEPS, min(in_time, max_steps))
            self.choose(max_iters=steps)
        self.choose(eval_interval=max(10, math.ceil(steps / validations)))
        if self.chooses_model and (cfg.optimizer, cfg.schedule) == ("muon", "linear"):
            self.choose(**scaling.recipe(steps, passes=steps / steps_per_epoch))

        cfg = self.resolve(facts)
        self.expected = spent + costs.total(cfg, steps)
        self.announce()
        return cfg

    def measure(self, facts: Facts, warm_up: WarmUpRun, max_steps: int) -> Costs:
        """Briefly at first, since a short text may end the run long before its time."""
        costs = warm_up.measure(self.resolve(facts), min(FIRST_WARM_UP, WARM_UP_SHARE * self.seconds))
        length, where = min(self.seconds, max_steps * costs.step), self.device.where
        if can_compile(where) and length >= scaling.WORTH_COMPILING.get(where.type, math.inf):
            self.choose(compile=True)
        if self.plan.get("compile") or WARM_UP_SHARE * length > 2 * FIRST_WARM_UP:
            return warm_up.measure(self.resolve(facts), min(LONGEST_WARM_UP, WARM_UP_SHARE * length))
        return costs

    def choose_validation(self, cfg: Settings, costs: Costs) -> None:
        """A short run can't afford the usual amounts. The plan always has both keys, so that config.yaml repeats it."""
        rows = max(1, int(LAST_VALIDATION_SHARE * self.seconds / costs.row))
        tokens = rows * cfg.model.block_size if rows < costs.last_rows(cfg) else cfg.final_eval_tokens
        batches = max(1, int(ONE_VALIDATION_SHARE * self.seconds / (costs.row * cfg.batch_size)))
        self.choose(final_eval_tokens=tokens, eval_iters=min(batches, cfg.eval_iters))

    def announce(self) -> None:
        flags = " ".join(f"--{key}={str(value).lower()}" for key, value in self.plan.items())
        notice(f"the plan, for about {self.expected:,.0f} s of the {self.seconds:,.0f} s allowed: {flags}")
        if "max_iters" not in self.plan:
            key = "epochs" if "epochs" in self.asked else "max_iters"
            notice(f"warning: {key} is set, so minutes doesn't decide the length. --{key}=auto lets it.")
        elif self.expected > 1.1 * self.seconds:
            notice("warning: starting up and the shortest of runs take longer than that. Raise --minutes.")
        elif self.expected < 0.9 * self.seconds:
            notice("It will finish early, since more epochs would only memorise this text. More text would help.")
