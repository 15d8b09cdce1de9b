"""A sweep's grid: each combination of values, its command and its folder."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadygpt.datasets.opening import DataSettings
from steadygpt.files import fingerprint, read_json
from steadygpt.runs.configs import read_command
from steadygpt.runs.naming import recorded_settings
from steadygpt.settings import build, marked
from steadygpt.studies.results import FREE_BUT_TELLING, is_run
from steadygpt.studies.values import in_order, name_of, place_of
from steadygpt.text.sources import anchored


@dataclass
class Cell:
    values: dict[str, Any]  # of the keys that vary, and the seed
    given: dict[str, Any]  # all that its configs and flags set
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
    name = ",".join(f"{key}={texts[key]}" for key in in_order(texts)) or "run"
    safe = re.sub(r"[^\w=,.+-]", "_", name)
    return name if safe == name and len(name) < 120 else f"{safe[:100]}-{fingerprint(name)[:8]}"


def make_cells(configs: list[str], grid: Mapping[str, list[str]], root: Path, groups: Sequence[type]) -> list[Cell]:
    """In the order of their values. A fault in the settings of any is found here, before the first has run."""
    varied = [key for key, texts in grid.items() if len(texts) > 1 or key == "seed"]
    by_name: dict[str, Cell] = {}  # 0.01 and 1e-2 are one cell
    for combination in itertools.product(*grid.values()):
        texts = dict(zip(grid, combination, strict=True))
        arguments = [*configs, *(f"--{key}={text}" for key, text in texts.items())]
        given = read_command(arguments, groups, None)
        for group in groups:
            build(group, given)
        values = {key: given.get(key, "auto") for key in varied}
        cell = Cell(values, given, arguments, root / folder_name({key: texts[key] for key in varied}))
        by_name.setdefault(cell.name, cell)
    cells = sorted(by_name.values(), key=lambda cell: place_of(cell.values))
    adopt_earlier_runs(cells, root, idle=marked(groups, "free") - FREE_BUT_TELLING - set(varied))
    return cells


def adopt_earlier_runs(cells: list[Cell], root: Path, idle: set[str]) -> None:
    """A folder's name holds only the keys that varied at the time, so a run is known by its settings."""
    runs = {folder: recorded_settings(folder) for folder in sorted(root.glob("*")) if is_run(folder)}
    set_in = {folder: set(read_json(folder / "run.json")["given"]) - idle for folder in runs}

    def is_its_run(cell: Cell, folder: Path) -> bool:
        wanted = {key: value for key, value in cell.given.items() if key not in idle}
        for key in wanted.keys() & {"dataset", "val_dataset"}:
            wanted[key] = anchored(wanted[key], cell.given.get("data_dir", DataSettings.data_dir))
        return set_in[folder] <= wanted.keys() and wanted.items() <= runs[folder].items()

    homeless = []
    for cell in cells:
        if cell.folder in runs and is_its_run(cell, cell.folder):
            del runs[cell.folder]
        else:
            homeless.append(cell)
    for cell in homeless:
        if earlier := next((folder for folder in runs if is_its_run(cell, folder)), None):
            cell.folder = earlier
            del runs[earlier]
