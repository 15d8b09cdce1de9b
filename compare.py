"""Say whether a change helped: group runs that differ only in their seed, and compare and rank the groups.

python compare.py RUN_OR_FOLDER ... [--csv=FILE.csv] [--plot=FILE.png] [--x=KEY] [--best_by=KEY:max]
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steadygpt.cli import build, convert_all, split_arguments
from steadygpt.errors import BadInput, notice, run_script
from steadygpt.metric import Metric
from steadygpt.studies.groups import Group, arrange, count_distinct
from steadygpt.studies.lines import lines_along
from steadygpt.studies.results import by_kind, comparable, read_results
from steadygpt.studies.tables import describe_metric, ranking, table, write_csv
from steadygpt.studies.values import name_of


@dataclass
class CompareSettings:
    """Comparison"""

    csv: str = ""  # write a row for each run into this file
    plot: str = ""  # draw the curves into this .png, .svg or .pdf; with x, that plot, by default in the runs' folder
    x: str = ""  # plot the final loss against this setting, or against parameters, tokens or flops
    best_by: str = ""  # KEY:min or KEY:max, to compare by. Default: the runs' own, else val_loss, or val_bpb

    def __post_init__(self) -> None:
        if self.plot and Path(self.plot).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
            raise ValueError(f"Can't draw into {self.plot}. End its name with .png, .svg or .pdf.")
        if self.csv and Path(self.csv).suffix.lower() != ".csv":
            raise ValueError(f"csv names the file to write, and not {self.csv}. End its name with .csv.")


GROUPS = [CompareSettings]
VALIDATION = ("dataset", "val_dataset", "val_fraction", "final_eval_tokens", "final_eval_from")  # what is scored


def have_same_tokens(groups: list[Group]) -> bool:
    return count_distinct((group.identity for group in groups), ["vocabulary"]) == 1


def choose_metric(asked: str, groups: list[Group]) -> Metric:
    theirs = sorted({run.best_by for group in groups for run in group.runs if run.best_by})
    if not asked and len(theirs) > 1:
        raise BadInput(f"These runs are judged by {' and '.join(theirs)}. Choose one with --best_by.")
    metric = Metric.parse(asked or (theirs[0] if theirs else "val_loss:min"))
    return metric._replace(key="val_bpb") if metric.key == "val_loss" and not have_same_tokens(groups) else metric


def report(groups: list[Group], metric: Metric) -> None:
    if by_folder := [group for group in groups if group.values and group.name != name_of(group.values)]:
        print("".join(f"{group.name}: {name_of(group.values)}\n" for group in by_folder))
    reason = ", since the tokenizers differ" if metric.key == "val_bpb" and not have_same_tokens(groups) else ""
    print(f"{describe_metric(metric)}{reason}: means with 95% intervals\n{table(groups, metric)}")
    if len(groups) > 2:
        print(f"\n{ranking(groups, metric)}")
    if apart := [key for key in VALIDATION if count_distinct((group.identity for group in groups), [key]) > 1]:
        print(f"\nThe groups differ in {' and '.join(apart)}, so their losses may be measured on different text.")


def file_to_write(name: str | Path) -> Path:
    path = Path(name).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    notice(f"writing {path}")
    return path


def main(argv: Sequence[str] | None = None) -> None:
    paths, flags = split_arguments(argv, GROUPS, __doc__)
    s = build(CompareSettings, convert_all(flags, GROUPS))
    paths = paths or ["out"]
    results = read_results(paths)
    groups = arrange(comparable(results), unfinished=[result for result in results if not result.finished])
    metric = choose_metric(s.best_by, groups)
    lines = lines_along(s.x, groups, metric) if s.x else []

    report(groups, metric)
    if lines:
        print("", *(line.describe_best(s.x) for line in lines), sep="\n")
    if s.csv:
        write_csv(arrange(by_kind(results)), metric, file_to_write(s.csv))
    if s.plot or s.x:
        from steadygpt.studies import plots  # matplotlib is slow to import

        figure = plots.plot_lines(lines, s.x, metric) if s.x else plots.plot_curves(groups, metric)
        figure.savefig(file_to_write(s.plot or Path(paths[0], f"{s.x}.png")), dpi=110)


if __name__ == "__main__":
    run_script(main)
