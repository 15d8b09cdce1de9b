"""The length of a run, and the learning rate as a function of the step. Steps are Python integers throughout."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from steadygpt.settings import AUTO, Count, Follows, Free, Natural, NonNegative, fill


@dataclass
class Schedule:
    """Schedule"""

    max_iters: Count = AUTO  # steps in the run; 1,000, or 15 passes over the data (3 in fine-tuning) if that is fewer
    epochs: Free[Annotated[float, "> 0"]] = AUTO  # passes over the data, in place of max_iters
    schedule: Literal["linear", "cosine"] = "linear"  # the shape of the decay
    decay_lr: bool = True  # false keeps the rate constant, with no warm-up
    warmup_iters: Follows[Natural] = AUTO  # steps of linear warm-up; none for modern with muon, else 5% of max_iters
    lr_decay_iters: Follows[Count] = AUTO  # the step at which the rate reaches min_lr; max_iters
    decay_fraction: Annotated[float, "> 0", "<= 1"] = AUTO  # last share of the way that decays; linear 0.7, cosine 1
    min_lr: Follows[NonNegative] = AUTO  # the final rate; 0 for linear, a tenth of learning_rate for cosine

    def resolve(self, peak: float, steps_per_pass: float, pretrained: bool, warm_up: bool) -> None:
        if self.epochs:
            self.max_iters = math.ceil(round(self.epochs * steps_per_pass, 6))
        fill(self, max_iters=min(1000, max(20, math.ceil((3 if pretrained else 15) * steps_per_pass))))
        fill(self, warmup_iters=self.max_iters // 20 if warm_up else 0, lr_decay_iters=self.max_iters)
        cosine = self.schedule == "cosine"
        fill(self, decay_fraction=1.0 if cosine else 0.7, min_lr=peak / 10 if cosine else 0.0)

    def rate(self, peak: float, step: int) -> float:
        """The rate of the update that follows `step` finished ones."""
        if not self.decay_lr:
            return peak
        if step < self.warmup_iters:
            return peak * (step + 1) / (self.warmup_iters + 1)
        if step >= self.lr_decay_iters:
            return self.min_lr
        left = min(1.0, (self.lr_decay_iters - step) / (self.lr_decay_iters - self.warmup_iters) / self.decay_fraction)
        height = math.sin(left * math.pi / 2) ** 2 if self.schedule == "cosine" else left
        return self.min_lr + height * (peak - self.min_lr)
