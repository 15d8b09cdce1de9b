"""Reading finished runs, grouping those that differ only in their seed, and 95% intervals for each group.

Setting a key to its default doesn't make a new group, and neither does a value that --minutes chose. An edit to the
text or the code does, and so does a change made on a resume.
"""

import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.atomic import fingerprint, folders_under
from steadygpt.cli import as_text, keys_of
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings
from steadygpt.run.metrics import is_evaluation, read_rows
from steadygpt.run.progress import Metric
from steadygpt.run.run_dir import read_run_json
from steadygpt.urls import redact

# These keys may change on a resume, but affect the final loss.
FREE_KEYS_THAT_MATTER = {"batch_size", "gradient_accumulation_steps", "epochs", "final_eval_tokens", "final_eval_from"}
EVALUATION_KEYS = {"eval_iters", "best_by"}  # these don't affect the final loss
MAX_NAME_LENGTH = 70  # characters in a group's name. Longer names are replaced by folder names.


@dataclass
class Result:
    folder: Path
    record: dict[str, Any]  # its run.json
    evaluations: list[dict[str, Any]]
    source: int = 0  # which of the paths it was found under

    @property
    def settings(self) -> dict[str, Any]:
        return self.record["settings"]

    @property
    def finished(self) -> bool:
        """A run that has stopped or diverged has no final score."""
        last = self.evaluations[-1] if self.evaluations else {}
        return last.get("step") == self.settings["max_iters"] and last.get("val_loss", 0) is not None

    def has(self, metric: Metric) -> bool:
        return self.finished and isinstance(self.evaluations[-1].get(metric.key), int | float)

    def final(self, metric: Metric) -> float:
        """The last evaluation's score. For val_loss, that is on the validation split, up to final_eval_tokens."""
        if not self.has(metric):
            raise BadInput(
                f"{self.folder} has no final {metric.key}. Leave it out, or name a number that every run's evaluations "
                "hold, as in --best_by=KEY:max."
            )
        return self.evaluations[-1][metric.key]

    def curve(self, metric: Metric) -> list[float]:
        """Each evaluation's score on the same eval_iters batches. A missing one counts as the worst."""
        return [metric.sign * metric.cost(metric.on_curve(row)) for row in self.evaluations]

    def best(self, metric: Metric) -> float:
        """The run's best score. Earlier scores cover less text than the final one, so one counts only if it beats the
        last evaluation's score on the same batches."""
        *earlier, last = (score for row, score in zip(self.evaluations, self.curve(metric), strict=True) if row["step"])
        better = [score for score in earlier if metric.cost(score) < metric.cost(last)]
        return min([self.final(metric), *better], key=metric.cost)

    def costs(self) -> dict[str, float | None]:
        costs = {"parameters": self.record.get("parameters"), "tokens": None, "flops": None, "seconds": None}
        if self.finished:
            last, flops_per_token = self.evaluations[-1], self.record.get("flops_per_token")
            costs |= {"tokens": last["tokens"], "seconds": round(last["elapsed"], 2)}
            costs["flops"] = flops_per_token * last["tokens"] if flops_per_token else None
        return costs


@dataclass
class Group:
    """Runs that differ only in their seed."""

    name: str
    values: dict[str, Any]  # of the keys that differ between the groups
    runs: list[Result]  # the finished runs, one for each seed
    all_runs: list[Result]  # also includes unfinished runs and repeats of a seed

    def finals(self, metric: Metric) -> list[float]:
        return [run.final(metric) for run in self.runs]

    def mean(self, metric: Metric) -> float:
        return statistics.fmean(self.finals(metric))


def read_results(paths: Sequence[str]) -> list[Result]:
    """In the order of the paths, and within a folder in the order in which the runs were started."""
    found: dict[Path, Result] = {}
    for source, path in enumerate(Path(name).expanduser() for name in paths):
        runs = [run for run in folders_under(path) if (run / "run.json").exists() and (run / "config.yaml").exists()]
        if not runs:
            raise BadInput(f"There is no run at or under {path}. Pass a run's out_dir, or a folder of them.")
        results = [result for run in runs if run.resolve() not in found and (result := read_result(run, source))]
        results.sort(key=lambda result: (result.record.get("started", ""), result.folder))
        found |= {result.folder.resolve(): result for result in results}
    if not any(result.finished for result in found.values()):
        raise BadInput("None of these runs has finished. Run their commands again to finish them.")
    return list(found.values())


def read_result(folder: Path, source: int) -> Result | None:
    record = read_run_json(folder)
    if not record or not (folder / "metrics.jsonl").exists():
        notice(f"warning: {folder} is left out: its run.json or its metrics.jsonl can't be read.")
        return None
    rows = [row for row in read_rows(folder / "metrics.jsonl") if row["step"] <= record["settings"]["max_iters"]]
    result = Result(folder, record, [row for row in rows if is_evaluation(row)], source)
    if not result.finished:
        notice(f"warning: {folder} is left out: it hasn't finished, or has diverged.")
    if record["leak"]:
        notice(f"warning: the losses of {folder} can't be trusted: {record['leak']}")
    return result


def asked_values(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's settings, with auto for those that --minutes chose, since they differ from run to run."""
    planned = set(record.get("plan", {}))
    if "max_iters" in planned:
        planned.add("lr_decay_iters")
    return record["settings"] | dict.fromkeys(planned - record["asked"].keys(), "auto")


def identify(results: list[Result]) -> list[dict[str, Any]]:
    """For each run, the values that decide its group: every key that the user set in any run, the version of its text,
    the hashes of its code, and the changes made on resumes."""
    keys = {"dtype"} | {key for result in results for key in result.record["asked"]}  # a device chooses the dtype
    first_settings: dict[str, dict[str, Any]] = {}  # by the tokens' fingerprint
    texts: dict[str, list[str]] = defaultdict(list)  # the text fingerprints seen for each set of data settings
    identities = []
    for record in (result.record for result in results):
        ignored = (set(record["free"]) - FREE_KEYS_THAT_MATTER) | EVALUATION_KEYS | {"seed"}
        identity = {key: value for key, value in asked_values(record).items() if key in keys - ignored}
        first = first_settings.setdefault(record["data"], record["settings"])
        identity |= {key: first[key] for key in identity.keys() & {"dataset", "val_dataset"}}  # the data may have moved

        data_values = [identity.get(key) for key in [*keys_of(DataSettings), "init_from"]]
        versions = texts[repr([data_values, bool(record.get("text"))])]
        if (text := record.get("text") or record["data"]) not in versions:
            versions.append(text)
        identity["text_version"] = versions.index(text) + 1

        identity |= {name: digest[:8] for name, digest in record["code"]["hashes"].items()}
        identity["steadygpt/*.py"] = record["code"]["package"][:8]
        identities.append(identity | {"changed": describe_changes(record["changes"])})
    return identities


def describe_changes(changes: list[dict[str, Any]]) -> str:
    """Describe the changes made on resumes. A run's recorded settings are only those that it ended with."""
    changes = [change for change in changes if change["key"] not in EVALUATION_KEYS]
    listed = "; ".join(f"{change['key']} from {change['old']} at step {change['step']}" for change in changes)
    return f"({listed})" if changes else "no"


def make_groups(results: list[Result]) -> list[Group]:
    """Group the runs. The groups are ordered by the paths given, then by their settings, then by start time."""
    identities = identify(results)
    keys = {key for identity in identities for key in identity}
    differing = [key for key in keys if count_distinct(identities, [key]) > 1]
    by_values: dict[str, Group] = {}
    for result, identity in zip(results, identities, strict=True):
        values = {key: identity.get(key) for key in sorted(differing)}
        group = by_values.setdefault(fingerprint(values), Group(name_of(values), values, [], []))
        group.all_runs.append(result)
        same_seed = [run for run in group.runs if run.settings["seed"] == result.settings["seed"]]
        if result.finished and same_seed:  # a repeated seed would make the interval too narrow
            notice(f"warning: {result.folder} is left out: it repeats {same_seed[0].folder}, with the same seed.")
        elif result.finished:
            group.runs.append(result)

    def place(group: Group) -> tuple[int, list[Any]]:
        first = group.all_runs[0]
        return first.source, sort_key({key: value for key, value in group.values.items() if key in settings})

    settings = {key for result in results for key in result.settings}
    groups = sorted(by_values.values(), key=place)
    if not differing or max(len(group.name) for group in groups) > MAX_NAME_LENGTH:
        for group, name in zip(groups, folder_names(groups), strict=True):
            group.name = name
    return groups


def count_distinct(rows: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> int:
    return len({repr([row.get(key) for key in keys]) for row in rows})


def folder_names(groups: list[Group]) -> list[str]:
    """Name each group after the folder that holds its runs, or after its first run if groups share a folder."""
    runs = [[run.folder.resolve() for run in group.all_runs] for group in groups]
    folders = [Path(os.path.commonpath(own)) for own in runs]
    if len(set(folders)) < len(groups):
        folders = [own[0] for own in runs]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(shared).as_posix() for folder in folders]


def short_text(value: Any) -> str:
    return redact(as_text(value)).removeprefix(os.getcwd() + os.sep)


def sorted_keys(values: Mapping[str, Any]) -> list[str]:
    return sorted(values, key=lambda key: (key == "seed", key))


def name_of(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={short_text(values[key])}" for key in sorted_keys(values))


def sort_key(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    return [value_order(values[key]) for key in sorted_keys(values)]


def value_order(value: Any) -> tuple[Any, ...]:
    """None, then numbers, then text, in which bpe:512 comes before bpe:1024."""
    if value is None:
        return (0,)
    if isinstance(value, int | float):
        return (1, value)
    parts = re.split(r"(\d+)", short_text(value))  # the odd ones are digits
    return (2, *(int(part) if i % 2 else part for i, part in enumerate(parts)))


def t_quantile(freedom: float) -> float:
    """The t within which 95% of Student's distribution lies, without scipy. With t = √freedom · tan θ, the density is
    cos θ to the power of freedom - 1, on a finite range."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    area = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, area / area[-1], angles[1:]))


def mean_interval(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean, and the half-width of its interval. One value has none."""
    n, mean = len(values), statistics.fmean(values)
    return mean, t_quantile(n - 1) * math.sqrt(statistics.variance(values) / n) if n > 1 else None


def difference_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float | None]:
    """second - first, by Welch's method, which doesn't assume equal variances."""
    difference = statistics.fmean(second) - statistics.fmean(first)
    if min(len(first), len(second)) < 2:
        return difference, None
    a, b = (statistics.variance(values) / len(values) for values in (first, second))
    if a + b == 0:
        return difference, 0.0
    freedom = (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1))
    return difference, t_quantile(freedom) * math.sqrt(a + b)


def with_interval(mean: float, half_width: float | None, sign: str = "") -> str:
    return f"{mean:{sign}.4f}" + ("" if half_width is None else f" ± {half_width:.4f}")


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
