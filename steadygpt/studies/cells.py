"""A sweep's grid: each combination of values, its command and its folder."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.atomic import fingerprint
from steadygpt.cli import build, drop_auto, keys_marked
from steadygpt.data.sources import anchored
from steadygpt.data.tokenizer import check_name
from steadygpt.keys import DataSettings
from steadygpt.run.run_dir import read_run_json
from steadygpt.settings import read_command
from steadygpt.studies.results import FREE_KEYS_THAT_MATTER
from steadygpt.studies.values import in_order, name_of, place_of
from steadygpt.urls import redact


@dataclass
class Cell:
    values: dict[str, Any]  # of the keys that vary, and the seed
    asked: dict[str, Any]  # all that its configs and flags set
    arguments: list[str]  # train.py's, less the folder
    folder: Path

    @property
    def name(self) -> str:
        return name_of(self.values) or "run"

    @property
    def command(self) -> list[str]:
        return [*self.arguments, f"--out_dir={self.folder}"]


def split_values(text: str) -> list[str]:
    return [value.replace("\\,", ",") for value in re.split(r"(?<!\\),", text)]


def folder_name(texts: Mapping[str, str]) -> str:
    name = ",".join(f"{key}={redact(texts[key])}" for key in in_order(texts)) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", name)
    return name if safe == name and len(name) < 120 else f"{safe[:100]}-{fingerprint(name)[:8]}"


def make_cells(configs: list[str], grid: Mapping[str, list[str]], root: Path, groups: Sequence[type]) -> list[Cell]:
    """In the order of their values. A fault in the settings of any is found here, before the first has run."""
    varied = [key for key, texts in grid.items() if len(texts) > 1 or key == "seed"]
    by_name: dict[str, Cell] = {}  # 0.01 and 1e-2 are one cell
    for combination in itertools.product(*grid.values()):
        texts = dict(zip(grid, combination, strict=True))
        arguments = [*configs, *(f"--{key}={text}" for key, text in texts.items())]
        asked = drop_auto(read_command(arguments, groups, None), groups)
        for group in groups:
            build(group, asked)
        check_name(asked.get("tokenizer", "char"))
        values = {key: asked.get(key, "auto") for key in varied}
        cell = Cell(values, asked, arguments, root / folder_name({key: texts[key] for key in varied}))
        by_name.setdefault(cell.name, cell)
    cells = sorted(by_name.values(), key=lambda cell: place_of(cell.values))
    adopt_earlier_runs(cells, root, ignored=keys_marked("free", groups) - FREE_KEYS_THAT_MATTER - set(varied))
    return cells


def holds(recorded: Mapping[str, Any], values: Mapping[str, Any], data_dir: str) -> bool:
    for key, value in values.items():
        wanted = anchored(value, data_dir) if key in ("dataset", "val_dataset") else value
        if key not in recorded or recorded[key] != redact(wanted):
            return False
    return True


def is_run_of(cell: Cell, record: Mapping[str, Any], ignored: set[str]) -> bool:
    """It has all that the cell sets, was asked for nothing else, and was so from its start, but for `ignored` keys.
    A cell that resumes means to change its run, and so knows it by the values that vary."""
    data_dir = cell.asked.get("data_dir", DataSettings.data_dir)
    if cell.asked.get("init_from") == "resume":
        return holds(record["settings"], {key: cell.asked[key] for key in cell.values if key in cell.asked}, data_dir)
    asked_besides = record["asked"].keys() - ignored - cell.asked.keys()
    compared = {key: value for key, value in cell.asked.items() if key not in ignored}
    return not (asked_besides or record["changes"]) and holds(record["settings"], compared, data_dir)


def adopt_earlier_runs(cells: list[Cell], root: Path, ignored: set[str]) -> None:
    """A folder's name holds only the keys that varied at the time, so a run is known by its settings."""
    unclaimed = {folder: record for folder in sorted(root.glob("*")) if (record := read_run_json(folder))}
    homeless = []
    for cell in cells:
        if cell.folder in unclaimed and is_run_of(cell, unclaimed[cell.folder], ignored):
            del unclaimed[cell.folder]
        else:
            homeless.append(cell)
    for cell in homeless:
        fitting = [folder for folder, record in unclaimed.items() if is_run_of(cell, record, ignored)]
        is_ambiguous = len(fitting) > 1 and cell.asked.get("init_from") == "resume"
        if fitting and not is_ambiguous:
            cell.folder = fitting[0]
            del unclaimed[cell.folder]
