"""compare.py's two plots: the loss curves, and the final loss against a setting."""

import math
import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from steadygpt.errors import BadInput
from steadygpt.run.metrics import read_rows
from steadygpt.run.progress import METRIC_NAMES, Metric
from steadygpt.studies.results import (
    Group,
    Result,
    asked_values,
    count_distinct,
    mean_interval,
    name_of,
    short_text,
    value_order,
    with_interval,
)

AXES = {"tokens": "tokens", "elapsed": "seconds"}  # a field of the rows, and its name
DASHES = ("-", "--", "-.", ":")
MAX_TICKS = 10
COSTS = ("parameters", "tokens", "flops")
LENGTHS = ("max_iters", "epochs", "minutes")
WIDTHS, DEPTHS = ("n_embd", "n_head", "n_kv_head", "head_dim", "mlp_width"), ("n_layer", "size")
Curve = tuple[list[float], list[float]]  # x and y


def styles(count: int) -> list[dict[str, Any]]:
    """A different colour for each line. With more than ten the colours are close, so the dashes vary too."""
    if count <= 10:
        return [{"color": f"C{i}"} for i in range(count)]
    colours = colormaps["turbo"](np.linspace(0.02, 0.98, count))[:, :3] * 0.85  # darkened, to show on white
    return [{"color": colour, "linestyle": DASHES[i % len(DASHES)]} for i, colour in enumerate(colours)]


def escape(text: str) -> str:
    """matplotlib would read $...$ as a formula."""
    return text[:130].replace("$", r"\$")


def validation_curve(run: Result, metric: Metric, axis: str) -> Curve:
    points = list(zip(run.evaluations, run.curve(metric), strict=True))
    ends_off_the_curve = metric.key in METRIC_NAMES and "curve_loss" not in run.evaluations[-1]
    if ends_off_the_curve and len(points) > 1:
        points = points[:-1]
    if len(points) > 2:  # the untrained model's loss would flatten the rest
        points = points[1:]
    return [row[axis] for row, _ in points], [score for _, score in points]


def training_curve(run: Result, axis: str) -> Curve:
    rows = read_rows(run.folder / "metrics.jsonl")
    rows = [row for row in rows if row.get("loss") is not None and row["step"] <= run.evaluations[-1]["step"]]
    return [row[axis] for row in rows], [row["loss"] for row in rows]


def draw_band(panel: Any, curves: list[Curve], **style: Any) -> None:
    """Draw the seeds' mean and range. Each curve is stretched to the mean length, so that all end together."""
    curves = [(x, y) for x, y in curves if x and x[-1]]
    if not curves:
        return
    shares = np.array(curves[0][0]) / curves[0][0][-1]
    ys = np.array([np.interp(shares, np.array(x) / x[-1], y) for x, y in curves])
    xs = shares * np.mean([x[-1] for x, _ in curves])
    panel.plot(xs, ys.mean(0), **style)
    panel.fill_between(xs, ys.min(0), ys.max(0), color=style["color"], alpha=0.2, linewidth=0)


def plot_curves(groups: list[Group], metric: Metric) -> Figure:
    shows_training = len(groups) == 1 and metric.key == "val_loss"
    columns = 2 if len(groups) > 4 else 1
    figure = Figure(figsize=(11, 4.8 + 0.2 * math.ceil(len(groups) / columns)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (axis, name) in zip(panels, AXES.items(), strict=True):
        if shows_training:
            curves = [training_curve(run, axis) for run in groups[0].runs]
            draw_band(panel, curves, color="0.6", linewidth=1, label="training")
        for group, style in zip(groups, styles(len(groups)), strict=True):
            label = escape(group.name) if len(groups) > 1 else "validation"
            curves = [validation_curve(run, metric, axis) for run in group.runs]
            draw_band(panel, curves, marker=".", label=label, **style)
            end = np.mean([run.evaluations[-1][axis] for run in group.runs])
            panel.scatter(end, group.mean(metric), marker="D", facecolor="none", edgecolor=style["color"], zorder=3)
        panel.set_xlabel(name)
        panel.grid(alpha=0.3)
    panels[0].scatter(
        [], [], marker="D", facecolor="none", edgecolor="black", label="final, on more of the validation text"
    )
    panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
    spread = "\n(mean, and range over seeds)" if any(len(group.runs) > 1 for group in groups) else ""
    panels[0].set_ylabel(("loss" if shows_training else escape(metric.describe())) + spread)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower left", ncols=columns, frameon=False, fontsize="small")
    return figure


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
        x = f"{self.best.x:.3g}" if key == "flops" else short_text(self.best.x)
        said = f"best at {key}={x}: {with_interval(*mean_interval(self.best.losses))}"
        is_open_ended = key not in COSTS and is_number(self.best.x) and len(self.points) > 1
        if is_open_ended and self.best in (self.points[0], self.points[-1]):
            said += f", the {'lowest' if self.best == self.points[0] else 'highest'} value that has a result"
        return f"{self.name}: {said}" if self.name else said


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def x_of(group: Group, key: str) -> Any:
    if key not in COSTS:
        return asked_values(group.runs[0].record).get(key)
    costs = [cost for run in group.runs if (cost := run.costs()[key]) is not None]
    if not costs:
        raise BadInput(f"The {key} of {group.runs[0].folder} can't be worked out. Leave it out, or choose another --x.")
    return round(statistics.fmean(costs))


def follows(key: str, other: str, rows: list[dict[str, Any]]) -> bool:
    """Whether rows that agree in the other key always agree in this one too."""
    return count_distinct(rows, [other, key]) == count_distinct(rows, [other])


def keys_that_separate_lines(rows: list[dict[str, Any]], varying: list[str], key: str) -> list[str]:
    """The keys whose values get a line each: those that vary, except `key` and any that only move a point along x."""
    others = [other for other in varying if other != key]
    if key in ("flops", "tokens"):  # a line for each model, as in a scaling law's figure
        others = [other for other in others if other not in LENGTHS]
    # If every line would be a single point, let a line join models of different widths, and then of different depths.
    if key in (*COSTS, *WIDTHS, *DEPTHS):
        for growing in (WIDTHS, DEPTHS):
            all_lines_are_points = count_distinct(rows, others) == len(rows)
            if all_lines_are_points:
                others = [other for other in others if not (other in growing and follows(other, key, rows))]
    return others


def lines_along(key: str, groups: list[Group], metric: Metric) -> list[Line]:
    varying = list(groups[0].values)
    settings = [asked_values(group.runs[0].record) for group in groups]
    if key not in COSTS and count_distinct(settings, [key]) < 2:
        choices = [*(other for other in varying if other in settings[0]), *COSTS]
        raise BadInput(f"These groups don't differ in {key}. For --x, use one of: {', '.join(choices)}.")
    rows = [group.values | {key: x_of(group, key)} for group in groups]
    others = keys_that_separate_lines(rows, varying, key)
    lines: dict[str, Line] = {}
    for row, group in zip(rows, groups, strict=True):
        name = name_of({other: row[other] for other in others})
        lines.setdefault(name, Line(name, [], metric)).points.append(Point(row[key], group.finals(metric)))
    for line in lines.values():
        line.points.sort(key=lambda point: value_order(point.x))
    return list(lines.values())


def suits_a_log_axis(xs: list[float]) -> bool:
    """Whether these rising values span a good range, and are more evenly spaced on a log axis."""
    if xs[0] <= 0 or xs[-1] < 4 * xs[0]:
        return False
    plain_gaps, log_gaps = np.diff(xs), np.diff(np.log(xs))
    return bool(log_gaps.max() / log_gaps.sum() <= plain_gaps.max() / plain_gaps.sum())


def set_up_x_axis(panel: Any, key: str, xs: list[Any]) -> dict[str, float]:
    """Set up the x axis for these rising values, and return each one's position, by its label."""
    names = [short_text(x) for x in xs]
    are_numbers = all(map(is_number, xs))
    places = [float(x) for x in (xs if are_numbers else range(len(xs)))]
    if are_numbers and suits_a_log_axis(places):
        panel.set_xscale("log")
    if not are_numbers or (key not in COSTS and len(xs) <= MAX_TICKS):
        panel.set_xticks(places, [escape(name) for name in names])
        panel.minorticks_off()
    panel.set_xlabel(key)
    return dict(zip(names, places, strict=True))


def plot_lines(lines: list[Line], key: str, metric: Metric) -> Figure:
    figure = Figure(figsize=(6.4, 4.4 + 0.2 * len(lines)), layout="constrained")
    panel = figure.subplots()
    distinct = {short_text(point.x): point.x for line in lines for point in line.points}
    places = set_up_x_axis(panel, key, sorted(distinct.values(), key=value_order))
    for line, style in zip(lines, styles(len(lines)), strict=True):
        xs = [places[short_text(point.x)] for point in line.points]
        intervals = [mean_interval(point.losses) for point in line.points]
        means, half_widths = [mean for mean, _ in intervals], [half or math.nan for _, half in intervals]
        panel.plot(xs, means, marker="o", markersize=4, label=escape(line.name), **style)
        panel.errorbar(xs, means, half_widths, fmt="none", color=style["color"], linewidth=1, capsize=3, alpha=0.7)
        best = line.points.index(line.best)
        panel.scatter(xs[best], means[best], s=180, marker="*", color=style["color"], edgecolor="black", zorder=3)
    panel.scatter([], [], s=120, marker="*", color="white", edgecolor="black", label="best on its line")
    has_seeds = any(len(point.losses) > 1 for line in lines for point in line.points)
    panel.set_ylabel(
        f"final {escape(metric.describe())}" + ("\n(mean, and 95% interval over seeds)" if has_seeds else "")
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside lower left", frameon=False, fontsize="small")
    return figure
