"""A comparison's two pictures: the curves, and the final loss against a key."""

import math
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from steadygpt.metric import Metric
from steadygpt.run.metrics import read_rows
from steadygpt.studies.groups import Group
from steadygpt.studies.intervals import mean_interval
from steadygpt.studies.lines import COSTS, Line, is_number
from steadygpt.studies.results import Result
from steadygpt.studies.tables import METRICS, describe_metric
from steadygpt.studies.values import as_text, rank_of

AXES = {"tokens": "tokens", "elapsed": "seconds"}  # a field of the rows, and its name
DASHES = ("-", "--", "-.", ":")
MOST_TICKS = 10
Curve = tuple[list[float], list[float]]  # x and y


def styles(count: int) -> list[dict[str, Any]]:
    """No colour twice. Beyond ten, neighbours are close in colour, and so differ in their dashes too."""
    if count <= 10:
        return [{"color": f"C{i}"} for i in range(count)]
    colours = colormaps["turbo"](np.linspace(0.02, 0.98, count))[:, :3] * 0.85  # darkened, to show on white
    return [{"color": colour, "linestyle": DASHES[i % len(DASHES)]} for i, colour in enumerate(colours)]


def plain(text: str) -> str:
    """matplotlib would read $...$ as a formula."""
    return text[:130].replace("$", r"\$")


def validation_curve(run: Result, metric: Metric, axis: str) -> Curve:
    points = list(zip(run.evaluations, run.curve(metric), strict=True))
    ends_off_the_curve = metric.key in METRICS and "curve_loss" not in run.evaluations[-1]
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
    """The seeds' mean and range. Each is stretched to the mean length, so that all end together."""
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
            label = plain(group.name) if len(groups) > 1 else "validation"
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
    panels[0].set_ylabel(("loss" if shows_training else plain(describe_metric(metric))) + spread)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower left", ncols=columns, frameon=False, fontsize="small")
    return figure


def suits_a_log_axis(xs: list[float]) -> bool:
    """Whether these rising values span a good range, and lie more evenly on one."""
    if xs[0] <= 0 or xs[-1] < 4 * xs[0]:
        return False
    plain_gaps, log_gaps = np.diff(xs), np.diff(np.log(xs))
    return bool(log_gaps.max() / log_gaps.sum() <= plain_gaps.max() / plain_gaps.sum())


def lay_out(panel: Any, key: str, xs: list[Any]) -> dict[str, float]:
    """Set up the x axis for these rising values, and return where each lies on it, by its text."""
    names = [as_text(x) for x in xs]
    are_numbers = all(map(is_number, xs))
    places = [float(x) for x in (xs if are_numbers else range(len(xs)))]
    if are_numbers and suits_a_log_axis(places):
        panel.set_xscale("log")
    if not are_numbers or (key not in COSTS and len(xs) <= MOST_TICKS):
        panel.set_xticks(places, [plain(name) for name in names])
        panel.minorticks_off()
    panel.set_xlabel(key)
    return dict(zip(names, places, strict=True))


def plot_lines(lines: list[Line], key: str, metric: Metric) -> Figure:
    figure = Figure(figsize=(6.4, 4.4 + 0.2 * len(lines)), layout="constrained")
    panel = figure.subplots()
    distinct = {as_text(point.x): point.x for line in lines for point in line.points}
    places = lay_out(panel, key, sorted(distinct.values(), key=rank_of))
    for line, style in zip(lines, styles(len(lines)), strict=True):
        xs = [places[as_text(point.x)] for point in line.points]
        intervals = [mean_interval(point.losses) for point in line.points]
        means, half_widths = [mean for mean, _ in intervals], [half or math.nan for _, half in intervals]
        panel.plot(xs, means, marker="o", markersize=4, label=plain(line.name), **style)
        panel.errorbar(xs, means, half_widths, fmt="none", color=style["color"], linewidth=1, capsize=3, alpha=0.7)
        best = line.points.index(line.best)
        panel.scatter(xs[best], means[best], s=180, marker="*", color=style["color"], edgecolor="black", zorder=3)
    panel.scatter([], [], s=120, marker="*", color="white", edgecolor="black", label="a line's best")
    has_seeds = any(len(point.losses) > 1 for line in lines for point in line.points)
    panel.set_ylabel(
        f"final {plain(describe_metric(metric))}" + ("\n(mean, and 95% interval over seeds)" if has_seeds else "")
    )
    panel.grid(alpha=0.3)
    figure.legend(loc="outside lower left", frameon=False, fontsize="small")
    return figure
