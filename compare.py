"""Say whether a change helped: group runs that differ only in their seed, and compare and rank the groups.

python compare.py RUN_OR_FOLDER ... [--csv=FILE.csv] [--plot=FILE.png] [--x=KEY] [--best_by=KEY:max]
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import csv
import io
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.atomic import write_text
from steadygpt.cli import build, convert_all, split_arguments
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.run.progress import METRIC_NAMES, Metric
from steadygpt.studies.results import (
    Group,
    aligned,
    count_distinct,
    difference_interval,
    make_groups,
    mean_interval,
    name_of,
    read_results,
    short_text,
    with_interval,
)


@dataclass
class CompareSettings:
    """Comparison"""

    csv: str = ""  # write a row for each run to this CSV file
    plot: str = ""  # save a plot to this .png, .svg or .pdf: the loss curves, or with --x the final losses
    x: str = ""  # plot the final loss against this setting, or against parameters, tokens or flops
    best_by: str = ""  # the metric, as KEY:min or KEY:max. Default: the runs' best_by, or val_loss

    def __post_init__(self) -> None:
        if self.plot and Path(self.plot).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
            raise ValueError(f"Can't save a plot as {self.plot}. End its name with .png, .svg or .pdf.")
        if self.csv and Path(self.csv).suffix.lower() != ".csv":
            raise ValueError(f"Can't save a table as {self.csv}. End its name with .csv.")


GROUPS = [CompareSettings]
VALIDATION_KEYS = ("dataset", "val_dataset", "val_fraction", "final_eval_tokens", "final_eval_from")


def have_same_tokens(groups: list[Group]) -> bool:
    return len({run.record["vocabulary"] for group in groups for run in group.runs}) == 1


def choose_metric(asked: str, groups: list[Group]) -> Metric:
    runs = [run for group in groups for run in group.runs]
    run_metrics = sorted({run.settings["best_by"] for run in runs if run.settings.get("best_by")})
    if not asked and len(run_metrics) > 1:
        raise BadInput(f"These runs are judged by {' and '.join(run_metrics)}. Choose one with --best_by.")
    metric = Metric.parse(asked or (run_metrics[0] if run_metrics else "val_loss:min"))
    return metric._replace(key="val_bpb") if metric.key == "val_loss" and not have_same_tokens(groups) else metric


def verdict(difference: float, half_width: float | None) -> str:
    if half_width is None:
        return "can't tell: only one seed"
    if abs(difference) <= half_width:
        return "within noise"
    return "better" if difference < 0 else "worse"


def compare_with(other: Group, group: Group, metric: Metric) -> list[str]:
    """Two table cells: the difference between the groups' final scores, and the verdict."""
    if group is other:
        return ["", ""]
    difference, half_width = difference_interval(other.finals(metric), group.finals(metric))
    return [with_interval(difference, half_width, sign="+"), verdict(metric.cost(difference), half_width)]


def count_seeds(group: Group) -> str:
    tried = len({run.settings["seed"] for run in group.all_runs})
    return f"{len(group.runs)} of {tried}" if tried > len(group.runs) else str(tried)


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
    """A table that compares each group with the first. Its last columns show when each group reached the score that
    ends the first group's curve."""
    target = statistics.fmean(run.curve(metric)[-1] for run in groups[0].runs)
    rows = [["group", "seeds", "final", "final - first group", "verdict", "best", f"tokens to {target:.4f}", "seconds"]]
    for group in groups:
        final = with_interval(*mean_interval(group.finals(metric)))
        best = with_interval(*mean_interval([run.best(metric) for run in group.runs]))
        cost = cost_to_reach(group, metric, target)
        rows.append([group.name, count_seeds(group), final, *compare_with(groups[0], group, metric), best, *cost])
    return aligned(rows)


def ranking(groups: list[Group], metric: Metric) -> str:
    """A table that compares each group with the best."""
    ranked = sorted(groups, key=lambda group: metric.cost(group.mean(metric)))
    rows = [["rank", "group", "seeds", "final", "final - rank 1", "verdict"]]
    for rank, group in enumerate(ranked, start=1):
        difference, outcome = compare_with(ranked[0], group, metric)
        outcome = outcome.replace("within noise", "within noise of the best") or "the best"
        rows.append([str(rank), group.name, count_seeds(group), f"{group.mean(metric):.4f}", difference, outcome])
    return aligned(rows)


def report(groups: list[Group], metric: Metric) -> None:
    if by_folder := [group for group in groups if group.values and group.name != name_of(group.values)]:
        print("".join(f"{group.name}: {name_of(group.values)}\n" for group in by_folder))
    reason = ", since the tokenizers differ" if metric.key == "val_bpb" and not have_same_tokens(groups) else ""
    print(f"{metric.describe()}{reason}: means with 95% intervals\n{table(groups, metric)}")
    if len(groups) > 2:
        print(f"\n{ranking(groups, metric)}")
    settings = [run.settings for group in groups for run in group.runs]
    if differing := [key for key in VALIDATION_KEYS if count_distinct(settings, [key]) > 1]:
        print(f"\nThe runs differ in {' and '.join(differing)}, so their losses may be measured on different text.")


def csv_cell(value: Any) -> Any:
    """A spreadsheet takes text that starts with =, +, - or @ for a formula, unless an apostrophe comes first."""
    if value is None or type(value) in (int, float):
        return value
    text = short_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(groups: list[Group], metric: Metric, path: Path) -> None:
    metrics = {each.key: each for each in [*map(Metric, METRIC_NAMES), metric]}
    rows = []
    for group in groups:
        for run in sorted(group.all_runs, key=lambda run: run.settings["seed"]):
            row = group.values | {"seed": run.settings["seed"]} | run.costs()
            row |= {key: run.final(each) if run.has(each) else None for key, each in metrics.items()}
            row |= {f"best_{key}": run.best(each) if run.has(each) else None for key, each in metrics.items()}
            rows.append(row | {"out_dir": run.folder.as_posix()})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_cell, rows[0]))
    writer.writerows(map(csv_cell, row.values()) for row in rows)
    write_text(path, text.getvalue())


def file_to_write(name: str | Path) -> Path:
    path = Path(name).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    notice(f"writing {path}")
    return path


def main(argv: Sequence[str] | None = None) -> None:
    paths, flags = split_arguments(argv, GROUPS, __doc__)
    s = build(CompareSettings, convert_all(flags, GROUPS))
    paths = paths or ["out"]
    all_groups = make_groups(read_results(paths))
    groups = [group for group in all_groups if group.runs]
    metric = choose_metric(s.best_by, groups)
    if s.plot or s.x:
        from steadygpt.studies import plots  # matplotlib is slow to import
    lines = plots.lines_along(s.x, groups, metric) if s.x else []

    report(groups, metric)
    if lines:
        print("", *(line.describe_best(s.x) for line in lines), sep="\n")
    if s.csv:
        write_csv(all_groups, metric, file_to_write(s.csv))
    if s.plot or s.x:
        figure = plots.plot_lines(lines, s.x, metric) if s.x else plots.plot_curves(groups, metric)
        figure.savefig(file_to_write(s.plot or Path(paths[0], f"{s.x}.png")), dpi=110)


if __name__ == "__main__":
    run_script(main)
