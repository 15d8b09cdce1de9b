"""Fitting a run's length to its --minutes, from the speed of its own steps.

The learning rate is constant until its decay begins, so until then max_iters can change without affecting any step.
The clock adjusts it after each step. When the decay begins the length is fixed, and the run is the same, bit for bit,
as one that had that length from the start. So a run ends early or late if the machine's speed changes during the
decay: dropping steps to catch up would make resuming inexact.
"""

import math
import time
from dataclasses import dataclass, field, replace
from typing import TypeVar

from steadygpt.distributed import World
from steadygpt.errors import notice
from steadygpt.keys import Settings

Recipe = TypeVar("Recipe", bound=Settings)
# Reserve at most this fraction of the time for the last evaluation. Otherwise a few very slow steps would end the run
# early.
MAX_FINAL_EVAL_SHARE = 0.25


@dataclass
class Clock:
    deadline: float  # when the last evaluation should end, on time.perf_counter's clock
    final_eval_steps: float  # what that evaluation costs, in steps
    max_steps: int  # the step at which the run reaches its limit on epochs
    decay_follows_length: bool  # false if the user has set lr_decay_iters
    world: World
    step_ends: list[float] = field(default_factory=list)

    def adjust(self, cfg: Recipe, step: int) -> Recipe:
        """Return `cfg` with the max_iters that fits the remaining time, now that `step` updates are done."""
        self.step_ends.append(time.perf_counter())
        if len(self.step_ends) < 2 or self.is_fixed(cfg, step - 1):  # the first step is slow, and isn't timed
            return cfg
        steps_left = self.world.min(int(self.steps_left(cfg)))[0]
        length = max(self.shortest_length(cfg, step), min(step + steps_left, self.max_steps))
        lr_decay_iters = length if self.decay_follows_length else cfg.lr_decay_iters
        return replace(cfg, max_iters=length, lr_decay_iters=lr_decay_iters)

    def step_seconds(self, cfg: Settings) -> float:
        """The mean over the later half of the steps, so that a slow start doesn't count. It includes evaluations and
        saves between the steps, and covers whole evaluation intervals if it can."""
        steps = len(self.step_ends) // 2
        if steps > cfg.eval_interval:
            steps -= steps % cfg.eval_interval
        return (self.step_ends[-1] - self.step_ends[-1 - steps]) / steps

    def steps_left(self, cfg: Settings) -> float:
        step_seconds = self.step_seconds(cfg)
        final_eval_seconds = min(self.final_eval_steps * step_seconds, MAX_FINAL_EVAL_SHARE * 60 * cfg.minutes)
        return (self.deadline - final_eval_seconds - self.step_ends[-1]) / step_seconds

    def decay_fraction(self, cfg: Settings) -> float:
        """The share of the steps after the warm-up whose learning rate depends on the length."""
        return cfg.decay_fraction if cfg.decay_lr and self.decay_follows_length else 0

    def shortest_length(self, cfg: Settings, step: int) -> int:
        """The smallest max_iters for which the decay would not have begun yet."""
        constant_steps = step - 1 - cfg.warmup_iters
        if constant_steps <= 0:
            return step
        return cfg.warmup_iters + math.floor(constant_steps / (1 - self.decay_fraction(cfg))) + 1

    def is_fixed(self, cfg: Settings, step: int) -> bool:
        return step >= cfg.max_iters - self.decay_fraction(cfg) * max(0, cfg.max_iters - cfg.warmup_iters)

    def announce(self, cfg: Settings, step: int) -> None:
        notice(f"step {step}: the number of steps is now fixed, at --max_iters={cfg.max_iters}")
        if cfg.decay_lr and cfg.max_iters <= cfg.warmup_iters:
            notice("warning: the time is up before the warm-up is over. Raise --minutes, or lower --warmup_iters.")
        if len(self.step_ends) < 2:
            return
        spare_seconds = (step + self.steps_left(cfg) - cfg.max_iters) * self.step_seconds(cfg)
        if spare_seconds < -0.1 * 60 * cfg.minutes:
            notice(f"warning: the run will end about {-spare_seconds:,.0f} s late. It needs more --minutes.")
        elif spare_seconds > 0.1 * 60 * cfg.minutes and cfg.max_iters == self.max_steps:
            notice("It will finish early, since more epochs would only memorise this text.")
