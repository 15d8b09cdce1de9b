"""Runs, read back and grouped by all that shapes them but their seed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.atomic import fingerprint, folders_under
from steadygpt.errors import BadInput, notice
from steadygpt.run.metrics import read_rows
from steadygpt.run.run_dir import read_run_json

# These move the final loss.
FREE_KEYS_THAT_MATTER = {"batch_size", "gradient_accumulation_steps", "epochs", "final_eval_tokens", "final_eval_from"}


@dataclass
class Result:
    folder: Path
    seed: int
    identity: dict[str, Any]  # its settings, its data's fingerprint and its code's hashes
    asked: set[str]  # the keys that its user set
    evaluations: list[dict[str, Any]]
    source: int = 0  # which of the paths it was found under
    finished: bool = True  # else it has stopped or diverged, and has no final score
    parameters: int | None = None
    flops_per_token: int | None = None

    @property
    def kind(self) -> str:
        """What a group's runs share. The same tokens under another path are the same data."""
        return fingerprint(self.identity | {"dataset": "", "val_dataset": ""})

    def final(self, metric: str) -> float:
        """On the whole split."""
        return self.evaluations[-1][metric]

    def curve(self, metric: str) -> list[float]:
        """Each evaluation's score on the usual windows. Only the last row has a curve_ field."""
        scores = [row.get(metric.replace("val_", "curve_"), row[metric]) for row in self.evaluations]
        return [math.inf if score is None else score for score in scores]

    def best(self, metric: str) -> float:
        """An earlier score is on other text than the final one, so it counts only if the curve has risen since."""
        *earlier, last = (score for row, score in zip(self.evaluations, self.curve(metric), strict=True) if row["step"])
        return min([self.final(metric), *(score for score in earlier if score < last)])

    def costs(self) -> dict[str, float | None]:
        if not self.finished:
            return {"parameters": self.parameters, "tokens": None, "flops": None, "seconds": None}
        last = self.evaluations[-1]
        return {
            "parameters": self.parameters,
            "tokens": last["tokens"],
            "flops": self.flops_per_token * last["tokens"] if self.flops_per_token else None,
            "seconds": round(last["elapsed"], 2),
        }


def read_result(folder: Path, record: dict[str, Any], source: int) -> Result | None:
    if not record or not (folder / "metrics.jsonl").exists():
        notice(f"warning: {folder} is left out: its run.json or its metrics.jsonl can't be read.")
        return None
    settings = record["settings"]
    rows = [row for row in read_rows(folder / "metrics.jsonl") if row["step"] <= settings["max_iters"]]
    evaluations = [row for row in rows if "val_loss" in row]
    finished = any(row["step"] == settings["max_iters"] and row["val_loss"] is not None for row in evaluations[-1:])
    if not finished:
        notice(f"warning: {folder} is left out: it hasn't finished, or has diverged.")
    ignored_keys = (set(record["free"]) - FREE_KEYS_THAT_MATTER) | {"seed", "eval_iters"}
    identity = {key: value for key, value in settings.items() if key not in ignored_keys}
    identity |= {"data": record["data"][:8], "vocabulary": record["vocabulary"][:8]}
    identity |= {name: digest[:8] for name, digest in record["code"]["hashes"].items()}
    identity |= {"steadygpt/*.py": record["code"]["package"][:8], "changed": describe_changes(record["changes"])}
    size = record.get("parameters"), record.get("flops_per_token")
    return Result(folder, settings["seed"], identity, set(record["asked"]), evaluations, source, finished, *size)


def describe_changes(changes: list[dict[str, Any]]) -> str:
    """A run's settings are those that it ended with, and it may have begun with others."""
    changes = [change for change in changes if change["key"] != "eval_iters"]
    listed = "; ".join(f"{change['key']} from {change['old']} at step {change['step']}" for change in changes)
    return f"({listed})" if changes else "no"


def is_run(folder: Path) -> bool:
    return (folder / "run.json").exists() and (folder / "config.yaml").exists()


def read_results(paths: list[str]) -> list[Result]:
    """In the order of the paths, and within a folder in the order in which the runs were started."""
    runs: dict[Path, tuple[Path, dict[str, Any], int]] = {}
    for source, path in enumerate(Path(name).expanduser() for name in paths):
        records = {folder: read_run_json(folder) for folder in folders_under(path) if is_run(folder)}
        if not records:
            raise BadInput(f"There is no run at or under {path}. Pass a run's out_dir, or a folder of them.")
        for folder in sorted(records, key=lambda folder: (records[folder].get("started", ""), folder)):
            runs.setdefault(folder.resolve(), (folder, records[folder], source))
    results = [result for run in runs.values() if (result := read_result(*run))]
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
