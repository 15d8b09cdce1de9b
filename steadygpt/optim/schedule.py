"""The length of a run, and the learning rate as a function of the step. Steps are Python integers throughout."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from steadygpt.errors import BadInput, notice
from steadygpt.settings import AUTO, Count, Follows, Free, Natural, NonNegative, fill


@dataclass
class Schedule:
    """Schedule"""

    max_iters: Count = AUTO  # steps in the run; 15 passes, within 20 to 1,000; in fine-tuning at most 3 passes
    epochs: Free[Annotated[float, "> 0"]] = AUTO  # passes over the data, in place of max_iters
    schedule: Literal["linear", "cosine"] = "linear"  # the shape of the decay
    decay_lr: bool = True  # false keeps the rate constant, with no warm-up
    warmup_iters: Follows[Natural] = AUTO  # steps of linear warm-up; none for modern with muon, else 5% of max_iters
    lr_decay_iters: Follows[Count] = AUTO  # the step at which the rate reaches min_lr; max_iters
    decay_fraction: Annotated[float, "> 0", "<= 1"] = AUTO  # last share of the way that decays; linear 0.7, cosine 1
    min_lr: Follows[NonNegative] = AUTO  # the final rate; 0 for linear, a tenth of learning_rate for cosine

    def resolve(self, peak: float, steps_per_epoch: float, pretrained: bool, warm_up: bool) -> None:
        if self.epochs:
            if self.epochs * steps_per_epoch >= 2**63:
                raise BadInput(f"epochs={self.epochs:g} is more steps than an int64 holds. Lower it.")
            self.max_iters = max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))
        if pretrained and not self.max_iters:
            self.max_iters = min(1000, max(1, math.floor(round(3 * steps_per_epoch, 6))))
            if 3 * steps_per_epoch < 1:
                notice(f"warning: one step is {1 / steps_per_epoch:.1f} passes over the data. Lower batch_size.")
        fill(self, max_iters=min(1000, max(20, math.ceil(15 * steps_per_epoch))))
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
