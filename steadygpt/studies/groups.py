"""Naming and ordering the groups of a comparison, by what tells them apart."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.cli import keys_of
from steadygpt.keys import DataSettings
from steadygpt.metric import Metric
from steadygpt.studies.results import Result
from steadygpt.studies.values import name_of, place_of

LONGEST_NAME = 70  # that fits in a table and a legend


@dataclass
class Group:
    """Runs that differ only in their seed."""

    name: str
    values: dict[str, Any]  # of the keys that vary between the groups
    runs: list[Result]
    tried: int  # seeds, with those that didn't finish

    @property
    def identity(self) -> dict[str, Any]:
        return self.runs[0].identity

    @property
    def seeds(self) -> str:
        return f"{len(self.runs)} of {self.tried}" if self.tried > len(self.runs) else str(self.tried)

    def finals(self, metric: Metric) -> list[float]:
        return [run.final(metric) for run in self.runs]

    def mean(self, metric: Metric) -> float:
        return statistics.fmean(self.finals(metric))


def count_distinct(rows: Iterable[Mapping[str, Any]], keys: Sequence[str]) -> int:
    return len({repr([row.get(key) for key in keys]) for row in rows})


def follows(key: str, others: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> bool:
    """Whether rows that agree in the others always agree in this key too."""
    return count_distinct(rows, [*others, key]) == count_distinct(rows, others)


def is_setting(key: str) -> bool:
    return not (key.endswith(".py") or key in ("data", "vocabulary", "changed"))


def varying_keys(groups: list[list[Result]]) -> list[str]:
    """Settings that nobody set merely follow the others, and count only if nothing else tells the groups apart."""
    identities = [runs[0].identity for runs in groups]
    keys = dict.fromkeys(key for identity in identities for key in identity)
    differing = [key for key in keys if count_distinct(identities, [key]) > 1]
    asked = {key for runs in groups for run in runs for key in run.asked}
    # A file that some runs lack counts only through the files that import it.
    edited = {key for key in keys if key.endswith(".py") and len({i[key] for i in identities if key in i}) > 1}
    chosen = [key for key in differing if key in asked or key in edited or key == "changed"]
    data_keys = [key for key in chosen if key in keys_of(DataSettings)]
    if not follows("data", data_keys, identities):  # the text itself has changed
        chosen.append("data")
    return chosen if count_distinct(identities, chosen) == len(groups) else differing


def arrange(found: list[list[Result]], unfinished: Sequence[Result] = ()) -> list[Group]:
    """In the order of the paths, then of the settings' values, and for other differences of the runs' starts."""
    keys, groups = varying_keys(found), []
    for runs in found:
        values = {key: runs[0].identity.get(key) for key in keys}
        tried = {run.seed for run in [*runs, *unfinished] if run.kind == runs[0].kind}
        groups.append(Group(name_of(values), values, sorted(runs, key=lambda run: run.seed), len(tried)))

    def place(group: Group) -> tuple[int, list[Any]]:
        settings = {key: value for key, value in group.values.items() if is_setting(key)}
        return min(run.source for run in group.runs), place_of(settings)

    groups.sort(key=place)
    if not keys or max(len(group.name) for group in groups) > LONGEST_NAME:
        for group, name in zip(groups, folder_names(groups), strict=True):
            group.name = name
    return groups


def folder_names(groups: list[Group]) -> list[str]:
    """For each group the folder of all its runs, or of its first where groups share one. Less what all have alike."""
    runs = [[run.folder.resolve() for run in group.runs] for group in groups]
    folders = [Path(os.path.commonpath(own)) for own in runs]
    if len(set(folders)) < len(groups):
        folders = [own[0] for own in runs]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(shared).as_posix() for folder in folders]
