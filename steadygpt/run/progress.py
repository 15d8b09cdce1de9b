"""A run's progress: its step and token counts, its history, and the metric that chooses its best checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from steadygpt.errors import BadInput

METRIC_NAMES = {"val_loss": "validation loss", "val_bpb": "validation bits per byte"}


class Metric(NamedTuple):
    """The number that checkpoints and runs are compared by, as --best_by names it."""

    key: str = "val_loss"  # a field of the evaluation rows
    sign: int = 1  # 1 if lower is better, and -1 if higher is

    @classmethod
    def parse(cls, best_by: str) -> Self:
        key, _, goal = best_by.rpartition(":")
        if not key or goal not in ("min", "max"):
            raise BadInput(f"best_by={best_by} must be KEY:min or KEY:max, as in --best_by=val_loss:min.")
        return cls(key, 1 if goal == "min" else -1)

    def describe(self) -> str:
        return METRIC_NAMES.get(self.key, self.key) + (" (higher is better)" if self.sign < 0 else "")

    def cost(self, value: float | None) -> float:
        """Lower is better, whichever way the metric goes. A value that is missing is the worst."""
        return math.inf if value is None else self.sign * value

    def on_curve(self, row: Mapping[str, Any]) -> float | None:
        """The value to compare with earlier evaluations, or None if it isn't finite. A run's last val_loss and val_bpb
        are on more text than the earlier ones, and that row's curve_loss and curve_bpb are on the usual batches."""
        value = row.get(self.key.replace("val_", "curve_"), row.get(self.key))
        return value if value is not None and math.isfinite(value) else None


@dataclass
class History:
    changes: list[dict[str, Any]] = field(default_factory=list)  # made on resumes: step, key, old and new value
    former_bests: list[int] = field(default_factory=list)  # steps that were best before validation changed
    first_value: float | None = None  # the best_by metric at step 0, unless the data has changed since
    last_value: float | None = None  # the same at the last evaluation
    has_metric: bool = True  # false if that evaluation returned no val_loss, and best_by is unset
    validated: int | None = None  # the step of the last evaluation
    leak: str = ""  # set if the first-batch check found that the model can see later tokens or other documents
    length_is_open: bool = False  # --minutes is still adjusting max_iters


@dataclass
class Progress:
    """The counts are Python integers, saved as JSON integers: they never overflow or round."""

    step: int = 0  # updates done
    tokens: int = 0  # tokens trained on, without padding
    rows: int = 0  # the data cursor
    flops: int | None = None  # spent on those tokens, or None if the model's FLOPs couldn't be counted
    elapsed: float = 0.0  # seconds spent in the loop
    eval_rows: int = 0  # fixed at the start, so that the best checkpoint is always chosen on the same windows
    best_step: int | None = None
    best_value: float | None = None
    history: History = field(default_factory=History)

    def record_eval(self, value: float | None, metric: Metric, can_be_best: bool) -> None:
        """The best is chosen among trained steps, so it is never step 0. On a tie, the latest wins."""
        self.history.validated, self.history.last_value = self.step, value
        if self.step == 0:
            self.history.first_value = value
        elif not can_be_best:
            self.reset_best()
        elif value is not None and metric.cost(value) <= metric.cost(self.best_value):
            self.best_step, self.best_value = self.step, value

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step

    def reset_best(self) -> None:
        """Forget the best, because later scores can't be compared with it. Its checkpoint stays on the disk."""
        if self.best_step is not None and self.best_step not in self.history.former_bests:
            self.history.former_bests.append(self.best_step)
        self.best_step = self.best_value = None

    @property
    def last_eval_was_interrupted(self) -> bool:
        """This is only meaningful at a step where an evaluation was due."""
        return self.history.validated not in (None, self.step)

    def has_learnt(self, value: float, metric: Metric, vocab_size: int) -> bool:
        """Whether a value beats the one at step 0. A validation loss must also beat uniform guessing."""
        beats_guessing = metric.key != "val_loss" or value < 0.99 * math.log(vocab_size)
        return beats_guessing and metric.cost(value) < metric.cost(self.history.first_value)

    def metric_warning(self, metric: Metric, vocab_size: int) -> str:
        """What is wrong with the last evaluation, if anything."""
        first, last, best = self.history.first_value, self.history.last_value, self.best_value
        if self.history.validated != self.step or not self.history.has_metric:
            return ""
        if last is None:
            return f"its {metric.key} isn't finite. Try a lower learning_rate."
        if metric.cost(last) > metric.cost(first):
            return (
                f"it ended worse than it began, with {metric.key} {last:.4f} against {first:.4f}. "
                "Try a lower learning_rate or, on little text, fewer steps."
            )
        if not self.has_learnt(last, metric, vocab_size):
            baseline = "guessing" if metric.key == "val_loss" and last != first else "at the start"
            return f"its {metric.key} of {last:.4f} is no better than {baseline}. Check learning_rate and max_iters."
        if best is not None and abs(last - best) > 0.1 * max(1, abs(best)):
            return (
                f"it ended far worse than its best, with {metric.key} {last:.4f} against {best:.4f} at step "
                f"{self.best_step}. Try fewer steps, more text or a lower learning_rate."
            )
        return ""
