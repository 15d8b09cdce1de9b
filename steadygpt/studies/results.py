"""Runs, read back and grouped by all that shapes them but their seed."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from steadygpt.atomic import fingerprint, folders_under, read_json
from steadygpt.errors import BadInput, notice
from steadygpt.optim.schedule import Schedule
from steadygpt.run.metrics import read_rows
from steadygpt.run.planning import SHARED_GROUPS
from steadygpt.settings import build, marked
from steadygpt.studies.sizes import Size, size_of

# These move the final loss.
FREE_BUT_TELLING = {"batch_size", "gradient_accumulation_steps", "epochs", "final_eval_tokens", "final_eval_from"}


@dataclass
class Result:
    folder: Path
    seed: int
    identity: dict[str, Any]  # its settings, its data's fingerprint and its code's hashes
    given: set[str]  # the keys that its user set
    evaluations: list[dict[str, Any]]
    source: int = 0  # which of the paths it was found under
    finished: bool = True  # else it has stopped or diverged, and has no final score

    @property
    def kind(self) -> str:
        """What a group's runs share. The same tokens under another path are the same data."""
        return fingerprint(self.identity | {"dataset": "", "val_dataset": ""})

    def final(self, metric: str) -> float:
        """On the whole split."""
        return self.evaluations[-1][metric]

    def curve(self, metric: str) -> list[float]:
        """Each evaluation's score on the usual windows. Release 0.1 logged none at the end, so its final stands in."""
        scores = [row.get(metric.replace("val_", "curve_"), row[metric]) for row in self.evaluations]
        return [math.inf if score is None else score for score in scores]

    def best(self, metric: str) -> float:
        """An earlier score is on other text than the final one, so it counts only if the curve has risen since."""
        *earlier, last = (score for row, score in zip(self.evaluations, self.curve(metric), strict=True) if row["step"])
        return min([self.final(metric), *(score for score in earlier if score < last)])

    @cached_property
    def size(self) -> Size | None:
        return size_of(self.folder)

    def costs(self) -> dict[str, float | None]:
        size = self.size
        if not self.finished:
            return {"parameters": size.parameters if size else None, "tokens": None, "flops": None, "seconds": None}
        last = self.evaluations[-1]
        return {
            "parameters": size.parameters if size else None,
            "tokens": last["tokens"],
            "flops": size.flops_per_token * last["tokens"] if size else None,
            "seconds": round(last["elapsed"], 2),
        }


def read_result(folder: Path, source: int = 0) -> Result | None:
    record = read_json(folder / "run.json")
    try:
        settings = yaml.safe_load((folder / "config.yaml").read_bytes())
        rows = [row for row in read_rows(folder / "metrics.jsonl") if row["step"] <= record["steps"]]
    except (OSError, yaml.YAMLError) as error:
        notice(f"warning: {folder} is left out: {error}")
        return None
    evaluations = [row for row in rows if "val_loss" in row]
    finished = any(row["step"] == record["steps"] and row["val_loss"] is not None for row in evaluations[-1:])
    if not finished:
        notice(f"warning: {folder} is left out: it hasn't finished, or has diverged.")
    free = set(record.get("free") or marked(SHARED_GROUPS, "free"))  # the first release didn't record them
    ignored_keys = (free - FREE_BUT_TELLING) | {"seed", "eval_iters"}
    settings.setdefault("final_eval_from", "spread")  # as it was before there was a choice
    identity = {key: value for key, value in settings.items() if key not in ignored_keys}
    identity |= {"max_iters": record["steps"], "data": record["data"][:8], "vocabulary": record["vocabulary"][:8]}
    identity |= {name: digest[:8] for name, digest in record["code"]["hashes"].items()}
    identity["changed"] = changes_on_the_way(record, settings, rows)
    return Result(folder, settings["seed"], identity, set(record["given"]), evaluations, source, finished)


def changes_on_the_way(record: dict[str, Any], settings: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    """A run's settings are those that it ended with, and it may have begun with others."""
    telling = [change for change in record.get("changes", []) if change["key"] != "eval_iters"]
    changes = [f"{change['key']} from {change['old']} at step {change['step']}" for change in telling]
    if "changes" not in record:  # release 0.1 recorded none, but its rows show a change of the rate
        schedule, peak = build(Schedule, settings), settings["learning_rate"]
        others = [
            row for row in rows if "lr" in row and not math.isclose(row["lr"], schedule.rate(peak, row["step"] - 1))
        ]
        changes = [f"the rate from {row['lr']:.3g} after step {row['step']}" for row in others[-1:]]
    return f"({'; '.join(changes)})" if changes else "no"


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and (folder / "config.yaml").exists()


def read_results(paths: list[str]) -> list[Result]:
    """In the order of the paths, and within a folder in the order in which the runs were started."""
    folders: dict[Path, tuple[Path, int]] = {}
    for source, path in enumerate(Path(name).expanduser() for name in paths):
        found = [folder for folder in folders_under(path) if is_run(folder)]
        if not found:
            raise BadInput(f"There is no run at or under {path}. Pass a run's out_dir, or a folder of them.")
        for folder in sorted(found, key=lambda folder: (read_json(folder / "run.json")["started"], folder)):
            folders.setdefault(folder.resolve(), (folder, source))
    results = [result for folder, source in folders.values() if (result := read_result(folder, source))]
    if not any(result.finished for result in results):
        raise BadInput("None of these runs has finished. Run their commands again to finish them.")
    return results


def by_kind(results: list[Result]) -> list[list[Result]]:
    kinds: dict[str, list[Result]] = {}
    for result in results:
        kinds.setdefault(result.kind, []).append(result)
    return list(kinds.values())


def comparable(results: list[Result]) -> list[list[Result]]:
    """The finished runs of each kind, one for each seed: a repeat would make the interval too narrow."""
    first: dict[tuple[str, int], Result] = {}
    for result in results:
        if result.finished and (earlier := first.setdefault((result.kind, result.seed), result)) is not result:
            notice(f"warning: {result.folder} is left out: it repeats {earlier.folder}, seed and all.")
    return by_kind(list(first.values()))


def read_groups(paths: list[str]) -> list[list[Result]]:
    return comparable(read_results(paths))
