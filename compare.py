"""Say whether a change helped: group runs that differ only in their seed, and compare each group with the first.

python compare.py RUN_OR_FOLDER ... [--plot=FILE.png]
"""

if __name__ == "__main__":
    from steadygpt.process import before_imports

    before_imports()

import statistics
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from steadygpt.errors import BadInput, require, run_script
from steadygpt.runs.intervals import difference_interval, mean_interval
from steadygpt.runs.results import Result, read_groups
from steadygpt.settings import build, combine, split_arguments


@dataclass
class CompareSettings:
    """Comparison"""

    plot: str = ""  # draw the curves into this picture file; needs matplotlib


GROUPS = [CompareSettings]
VALIDATION = ("dataset", "val_dataset", "val_fraction", "final_eval_tokens", "final_eval_from")  # what is scored
UNITS = {"val_loss": "validation loss", "val_bpb": "validation bits per byte"}


def letter(index: int) -> str:
    return string.ascii_uppercase[index % 26] * (index // 26 + 1)


def differences(groups: list[list[Result]]) -> list[str]:
    """For each group, its values of what isn't the same in all. Settings that nobody set merely follow the others,
    and are shown only if nothing else tells the groups apart."""
    identities = [group[0].identity for group in groups]
    keys = dict.fromkeys(key for identity in identities for key in identity)
    differing = [key for key in keys if len({repr(identity.get(key)) for identity in identities}) > 1]
    given = {key for group in groups for key in group[0].given}
    # A file that some runs lack counts only through the files that import it.
    edited = {key for key in keys if key.endswith(".py") and len({i[key] for i in identities if key in i}) > 1}
    chosen = [key for key in differing if key in given or key in edited or key in ("data", "changed")]
    if len({repr([identity.get(key) for key in chosen]) for identity in identities}) < len(groups):
        chosen = differing
    # After the first, a group shows only where it departs from the first.
    return [
        " ".join(f"{key}={identity.get(key)}" for key in chosen if not i or identity.get(key) != identities[0].get(key))
        for i, identity in enumerate(identities)
    ]


def with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return f"{mean:{sign}.4f}" + ("" if half_width is None else f" ± {half_width:.4f}")


def verdict(difference: float, half_width: float | None) -> str:
    if half_width is None:
        return "can't tell: only one seed"
    return "within noise" if abs(difference) <= half_width else "better" if difference < 0 else "worse"


def cost_to_reach(group: list[Result], metric: str, target: float) -> list[str]:
    """Mean tokens and seconds at the first evaluation at or below the target, over the runs that got there."""
    rows = [
        next(row for row, loss in zip(run.evaluations, run.curve(metric), strict=True) if loss <= target)
        for run in group
        if min(run.curve(metric)) <= target
    ]
    if not rows:
        return ["never", "never"]
    share = f" ({len(rows)} of {len(group)})" if len(rows) < len(group) else ""
    tokens, seconds = (statistics.fmean(row[key] for row in rows) for key in ("tokens", "elapsed"))
    return [f"{tokens:,.0f}{share}", f"{seconds:.1f}"]


def table(groups: list[list[Result]], metric: str) -> str:
    finals = [[run.curve(metric)[-1] for run in group] for group in groups]
    target = statistics.fmean(finals[0])
    rows = [["group", "seeds", "final", "best", "final - A", "verdict", f"tokens to {target:.4f}", "seconds"]]
    for i, (group, final) in enumerate(zip(groups, finals, strict=True)):
        best = mean_interval([min(run.curve(metric)) for run in group])
        difference = difference_interval(finals[0], final)
        against = [with_interval(*difference, sign="+"), verdict(*difference)] if i else ["", ""]
        against[1] = against[1] or ("only one seed" if len(group) == 1 else "")
        losses = [with_interval(*mean_interval(final)), with_interval(*best)]
        rows.append([letter(i), str(len(group)), *losses, *against, *cost_to_reach(group, metric, target)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plot(groups: list[list[Result]], labels: list[str], metric: str, path: Path) -> None:
    figure = require("matplotlib.figure", "--plot").Figure(figsize=(11, 4.4 + 0.2 * len(groups)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, key, name in zip(panels, ("tokens", "elapsed"), ("tokens", "seconds"), strict=True):
        for i, group in enumerate(groups):
            skip = int(len(group[0].evaluations) > 2)  # the untrained model's loss would flatten the rest
            xs = [np.array([row[key] for row in run.evaluations[skip:]]) for run in group]
            curves = [run.curve(metric)[skip:] for run in group]
            # Each run is stretched to the group's mean length, so that all end together.
            shares = xs[0] / xs[0][-1]
            ys = np.array([np.interp(shares, x / x[-1], y) for x, y in zip(xs, curves, strict=True)])
            x = shares * np.mean([x[-1] for x in xs])
            label = f"{letter(i)}: {labels[i][:130]}".rstrip(": ").replace("$", r"\$") if key == "tokens" else None
            (line,) = panel.plot(x, ys.mean(0), marker=".", label=label)
            panel.fill_between(x, ys.min(0), ys.max(0), color=line.get_color(), alpha=0.25, linewidth=0)
        panel.set_xlabel(name)
        panel.grid(alpha=0.3)
    panels[0].xaxis.set_major_formatter(require("matplotlib.ticker", "--plot").EngFormatter(sep=""))
    panels[0].set_ylabel(f"{UNITS[metric]}\n(mean, and range over seeds)")
    figure.legend(loc="outside lower left", frameon=False, fontsize="small")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    paths, flags = split_arguments(argv, GROUPS, __doc__)
    s = build(CompareSettings, combine([("the command line", flags)], GROUPS))
    if s.plot and Path(s.plot).suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise BadInput(f"Can't draw into {s.plot}. End its name with .png, .svg or .pdf.")
    groups = read_groups(paths or ["out"])
    same_tokens = len({group[0].identity["vocabulary"] for group in groups}) == 1
    metric, labels = "val_loss" if same_tokens else "val_bpb", differences(groups)
    for i, (group, label) in enumerate(zip(groups, labels, strict=True)):
        print(f"{letter(i)}: {label or group[0].folder}")
    print(f"\n{UNITS[metric]}{'' if same_tokens else ', since the tokenizers differ'}: means with 95% intervals")
    print(table(groups, metric))
    if apart := [key for key in VALIDATION if len({group[0].identity.get(key) for group in groups}) > 1]:
        print(f"\nThe groups differ in {' and '.join(apart)}, so their losses may be measured on different text.")
    if s.plot:
        folders = [group[0].folder.parent.name for group in groups]  # a sweep each: its name says it shortest
        plot(groups, folders if len(set(folders)) == len(groups) > 1 else labels, metric, Path(s.plot).expanduser())


if __name__ == "__main__":
    run_script(main)
