"""Where a run stands, and what has happened to it on the way."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    changes: list[dict[str, Any]] = field(default_factory=list)  # the step, key, old and new value of each
    former_bests: list[int] = field(default_factory=list)  # steps that were best before validation changed
    first_loss: float | None = None  # in validation at step 0, unless the data has changed since
    last_loss: float | None = None  # in the last validation, on the same windows as the best
    validated: int | None = None  # the step of the last validation


@dataclass
class Progress:
    """The counts are Python integers, saved as JSON integers: they never overflow or round."""

    step: int = 0  # updates done
    tokens: int = 0  # real tokens seen
    rows: int = 0  # the position in the data
    elapsed: float = 0.0  # seconds spent in the loop
    eval_rows: int = 0  # fixed at the start, so that the best checkpoint is always chosen on the same windows
    best_step: int | None = None
    best_loss: float | None = None
    history: History = field(default_factory=History)

    def advance(self, tokens: int, rows: int) -> None:
        self.step += 1
        self.tokens += tokens
        self.rows += rows

    def record_eval(self, loss: float) -> None:
        """The best is chosen among trained steps, so never step 0."""
        self.history.validated = self.step
        self.history.last_loss = loss if math.isfinite(loss) else None
        if self.step == 0:
            self.history.first_loss = self.history.last_loss
        elif loss < (math.inf if self.best_loss is None else self.best_loss):
            self.best_step, self.best_loss = self.step, loss

    @property
    def is_best(self) -> bool:
        return self.best_step == self.step

    def retire_best(self) -> None:
        """Validation has changed, so the next evaluation starts afresh. The former best stays on the disk."""
        if self.best_step is not None and self.best_step not in self.history.former_bests:
            self.history.former_bests.append(self.best_step)
        self.best_step = self.best_loss = None

    @property
    def last_eval_was_interrupted(self) -> bool:
        """Ask this only at a step where an evaluation was due."""
        return self.history.validated not in (None, self.step)

    def has_learnt(self, loss: float, vocab_size: int) -> bool:
        """Whether a validation loss is better than guessing, and than the run's first."""
        return loss < 0.99 * math.log(vocab_size) and loss <= (self.history.first_loss or math.inf)

    def loss_warning(self, vocab_size: int) -> str:
        """What is wrong with the last validation loss, if anything."""
        first, last, best = self.history.first_loss, self.history.last_loss, self.best_loss
        if self.history.validated != self.step:
            return ""
        if last is None:
            return "its validation loss isn't finite. Try a lower learning_rate."
        if first is not None and last > first:
            return (
                f"it ended worse than it began, at a validation loss of {last:.4f} against {first:.4f}. "
                "Try a lower learning_rate or, on little text, fewer steps."
            )
        if not self.has_learnt(last, vocab_size):
            return f"its validation loss of {last:.4f} is no better than guessing. Check learning_rate and max_iters."
        if best is not None and last > best + 0.1 * max(1, best):
            return (
                f"it ended far above its best, at a validation loss of {last:.4f} against {best:.4f} at step "
                f"{self.best_step}. Try fewer steps, more text or a lower learning_rate."
            )
        return ""
