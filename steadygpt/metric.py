"""The number by which checkpoints and runs are judged, as --best_by names it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from steadygpt.errors import BadInput

METRIC_NAMES = {"val_loss": "validation loss", "val_bpb": "validation bits per byte"}


class Metric(NamedTuple):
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
        are on more text than the earlier ones, and that row's curve_loss and curve_bpb are on the usual windows."""
        value = row.get(self.key.replace("val_", "curve_"), row.get(self.key))
        return value if value is not None and math.isfinite(value) else None
