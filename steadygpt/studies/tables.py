"""A comparison as text: its groups, their ranking, and a CSV file of their runs."""

import csv
import io
import statistics
from pathlib import Path
from typing import Any

from steadygpt.atomic import write_text
from steadygpt.metric import Metric
from steadygpt.studies.groups import Group
from steadygpt.studies.intervals import difference_interval, mean_interval
from steadygpt.studies.values import as_text, in_order

METRICS = {"val_loss": "validation loss", "val_bpb": "validation bits per byte"}
ONE_SEED = "can't tell: only one seed"


def describe_metric(metric: Metric) -> str:
    return METRICS.get(metric.key, metric.key) + (" (higher is better)" if metric.sign < 0 else "")


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return f"{mean:{sign}.4f}" + ("" if half_width is None else f" ± {half_width:.4f}")


def verdict(difference: float, half_width: float | None) -> str:
    if half_width is None:
        return ONE_SEED
    if abs(difference) <= half_width:
        return "within noise"
    return "better" if difference < 0 else "worse"


def against(other: Group, group: Group, metric: Metric) -> list[str]:
    """The difference of the final scores, and the verdict."""
    if group is other:
        return ["", ""]
    difference, half_width = difference_interval(other.finals(metric), group.finals(metric))
    return [with_interval(difference, half_width, sign="+"), verdict(metric.cost(difference), half_width)]


def cost_to_reach(group: Group, metric: Metric, target: float) -> list[str]:
    """Mean tokens and seconds at the first evaluation that is as good as the target, over the runs that got there."""
    rows = []
    for run in group.runs:
        curve = zip(run.evaluations, run.curve(metric), strict=True)
        reached = [row for row, score in curve if metric.cost(score) <= metric.cost(target)]
        rows += reached[:1]
    if not rows:
        return ["never", "never"]
    share = f" ({len(rows)} of {len(group.runs)})" if len(rows) < len(group.runs) else ""
    tokens, seconds = (statistics.fmean(row[key] for row in rows) for key in ("tokens", "elapsed"))
    return [f"{tokens:,.0f}{share}", f"{seconds:.1f}"]


def table(groups: list[Group], metric: Metric) -> str:
    """Each group, beside the first."""
    target = statistics.fmean(run.curve(metric)[-1] for run in groups[0].runs)
    rows = [["group", "seeds", "final", "final - first", "verdict", "best", f"tokens to {target:.4f}", "seconds"]]
    for group in groups:
        final = with_interval(*mean_interval(group.finals(metric)))
        best = with_interval(*mean_interval([run.best(metric) for run in group.runs]))
        cost = cost_to_reach(group, metric, target)
        rows.append([group.name, group.seeds, final, *against(groups[0], group, metric), best, *cost])
    return aligned(rows)


def ranking(groups: list[Group], metric: Metric) -> str:
    """Each group, beside the one with the best final score."""
    ranked = sorted(groups, key=lambda group: metric.cost(group.mean(metric)))
    rows = [["rank", "group", "seeds", "final", "final - rank 1", "verdict"]]
    for rank, group in enumerate(ranked, start=1):
        difference, said = against(ranked[0], group, metric)
        said = said.replace("within noise", "can't be told from the best") or "the best"
        rows.append([str(rank), group.name, group.seeds, f"{group.mean(metric):.4f}", difference, said])
    return aligned(rows)


def csv_cell(value: Any) -> Any:
    """A spreadsheet takes text that starts so for a formula, unless an apostrophe leads it."""
    if value is None or type(value) in (int, float):
        return value
    text = as_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(groups: list[Group], metric: Metric, path: Path) -> None:
    metrics = {each.key: each for each in [*map(Metric, METRICS), metric]}
    rows = []
    for group in groups:
        for run in group.runs:
            row = {key: group.values[key] for key in in_order(group.values)}
            row |= {"seed": run.seed} | run.costs()
            row |= {key: run.final(each) if run.has(each) else None for key, each in metrics.items()}
            row |= {f"best_{key}": run.best(each) if run.has(each) else None for key, each in metrics.items()}
            rows.append(row | {"out_dir": run.folder.as_posix()})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_cell, rows[0]))
    writer.writerows(map(csv_cell, row.values()) for row in rows)
    write_text(path, text.getvalue())
