"""The final loss against one key: which groups lie on one line, and where."""

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from steadygpt.errors import BadInput
from steadygpt.metric import Metric
from steadygpt.studies.groups import Group, count_distinct, follows, is_setting
from steadygpt.studies.intervals import mean_interval
from steadygpt.studies.tables import with_interval
from steadygpt.studies.values import as_text, name_of, rank_of

COSTS = ("parameters", "tokens", "flops")
LENGTHS = ("max_iters", "epochs", "minutes")
WIDTHS, DEPTHS = ("n_embd", "n_head", "n_kv_head", "head_dim", "mlp_width"), ("n_layer", "size")


class Point(NamedTuple):
    x: Any
    losses: list[float]  # one for each seed


@dataclass
class Line:
    name: str
    points: list[Point]  # in the order of x
    metric: Metric

    @property
    def best(self) -> Point:
        return min(self.points, key=lambda point: self.metric.cost(statistics.fmean(point.losses)))

    def describe_best(self, key: str) -> str:
        x = f"{self.best.x:.3g}" if key == "flops" else as_text(self.best.x)
        said = f"best at {key}={x}: {with_interval(*mean_interval(self.best.losses))}"
        is_open_ended = key not in COSTS and is_number(self.best.x) and len(self.points) > 1
        if is_open_ended and self.best in (self.points[0], self.points[-1]):
            said += f", the {'lowest' if self.best == self.points[0] else 'highest'} value that has a result"
        return f"{self.name}: {said}" if self.name else said


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def x_of(group: Group, key: str) -> Any:
    if key not in COSTS:
        return group.identity.get(key)
    costs = [cost for run in group.runs if (cost := run.costs()[key]) is not None]
    if not costs:
        raise BadInput(f"The {key} of {group.runs[0].folder} can't be worked out. Leave it out, or choose another --x.")
    return round(statistics.fmean(costs))


def parting_keys(rows: list[dict[str, Any]], varying: list[str], key: str) -> list[str]:
    """The other keys, less those that only move a point along its line."""
    others = [other for other in varying if other != key]
    if key in ("flops", "tokens"):  # a line for each model, as in a scaling law's figure
        others = [other for other in others if other not in LENGTHS]
    if key in (*COSTS, *WIDTHS, *DEPTHS):  # the model grows along a line: in width if that will do, else in depth too
        for growing in (WIDTHS, DEPTHS):
            all_lines_are_points = count_distinct(rows, others) == len(rows)
            if all_lines_are_points:
                others = [other for other in others if not (other in growing and follows(other, [key], rows))]
    return others


def lines_along(key: str, groups: list[Group], metric: Metric) -> list[Line]:
    varying = list(groups[0].values)
    if key not in COSTS and not (is_setting(key) and count_distinct((g.identity for g in groups), [key]) > 1):
        choices = [*filter(is_setting, varying), *COSTS]
        raise BadInput(f"These groups don't differ in {key}. For --x, use one of: {', '.join(choices)}.")
    rows = [group.values | {key: x_of(group, key)} for group in groups]
    others = parting_keys(rows, varying, key)
    lines: dict[str, Line] = {}
    for row, group in zip(rows, groups, strict=True):
        name = name_of({other: row[other] for other in others})
        lines.setdefault(name, Line(name, [], metric)).points.append(Point(row[key], group.finals(metric)))
    for line in lines.values():
        line.points.sort(key=lambda point: rank_of(point.x))
    return list(lines.values())
