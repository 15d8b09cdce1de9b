"""Runs, read back and grouped by all that shapes them but their seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.atomic import fingerprint, folders_under
from steadygpt.errors import BadInput, notice
from steadygpt.metric import Metric
from steadygpt.run.metrics import is_evaluation, read_rows
from steadygpt.run.run_dir import read_run_json

# These move the final loss.
FREE_KEYS_THAT_MATTER = {"batch_size", "gradient_accumulation_steps", "epochs", "final_eval_tokens", "final_eval_from"}
EVALUATION_KEYS = {"eval_iters", "best_by"}  # and these don't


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
    best_by: str | None = None

    @property
    def kind(self) -> str:
        """What a group's runs share. The same tokens under another path are the same data."""
        return fingerprint(self.identity | {"dataset": "", "val_dataset": ""})

    def final(self, metric: Metric) -> float:
        """For val_loss, on the whole split."""
        if not self.has(metric):
            raise BadInput(
                f"{self.folder} has no final {metric.key}. Leave it out, or name a number that every run's evaluations "
                "hold, as in --best_by=KEY:max."
            )
        return self.evaluations[-1][metric.key]

    def has(self, metric: Metric) -> bool:
        return self.finished and isinstance(self.evaluations[-1].get(metric.key), int | float)

    def curve(self, metric: Metric) -> list[float]:
        """Each evaluation's score on the usual windows. One that is missing counts as the worst."""
        return [metric.sign * metric.cost(metric.on_curve(row)) for row in self.evaluations]

    def best(self, metric: Metric) -> float:
        """An earlier score is on other text than the final one, so it counts only if the curve has worsened since."""
        *earlier, last = (score for row, score in zip(self.evaluations, self.curve(metric), strict=True) if row["step"])
        better = [score for score in earlier if metric.cost(score) < metric.cost(last)]
        return min([self.final(metric), *better], key=metric.cost)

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
    evaluations = [row for row in rows if is_evaluation(row)]
    last = evaluations[-1] if evaluations else {}
    has_diverged = "val_loss" in last and last["val_loss"] is None
    finished = last.get("step") == settings["max_iters"] and not has_diverged
    if not finished:
        notice(f"warning: {folder} is left out: it hasn't finished, or has diverged.")
    if record["leak"]:
        notice(f"warning: the losses of {folder} can't be trusted: {record['leak']}")
    ignored_keys = (set(record["free"]) - FREE_KEYS_THAT_MATTER) | {"seed", *EVALUATION_KEYS}
    identity = {key: value for key, value in settings.items() if key not in ignored_keys}
    identity |= {"data": record["data"][:8], "vocabulary": record["vocabulary"][:8]}
    identity |= {name: digest[:8] for name, digest in record["code"]["hashes"].items()}
    identity |= {"steadygpt/*.py": record["code"]["package"][:8], "changed": describe_changes(record["changes"])}
    others = record.get("parameters"), record.get("flops_per_token"), settings.get("best_by")
    return Result(folder, settings["seed"], identity, set(record["asked"]), evaluations, source, finished, *others)


def describe_changes(changes: list[dict[str, Any]]) -> str:
    """A run's settings are those that it ended with, and it may have begun with others."""
    changes = [change for change in changes if change["key"] not in EVALUATION_KEYS]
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
