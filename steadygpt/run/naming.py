"""Which folder a command is about."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from steadygpt.atomic import MARKER
from steadygpt.data import sources
from steadygpt.errors import BadInput, notice


def recorded_settings(run: Path) -> dict[str, Any]:
    """Its config.yaml, or nothing."""
    with contextlib.suppress(OSError, yaml.YAMLError):
        found = yaml.safe_load((run / "config.yaml").read_bytes())
        if isinstance(found, dict):
            return found
    return {}


def default_folder(dataset: str, data_dir: str, resumes: bool, overwrites: bool) -> Path:
    """out/my for my.txt. If that holds a run on a file of another name, such as my.csv, out/my.txt."""
    place = sources.anchored(dataset, data_dir)
    folder, by_whole_name = Path("out", sources.short_name(dataset)), Path("out", sources.file_name(place)[:100])
    if (by_whole_name / MARKER).exists():
        folder = by_whole_name
    other = str(recorded_settings(folder).get("dataset", place))
    if other == place or resumes or not dataset:
        return folder
    if folder != by_whole_name and sources.file_name(other) != sources.file_name(place):
        notice(f"{folder} holds a run on {other}, so this one is {by_whole_name}")
        return by_whole_name
    if overwrites and sources.matches(other):
        raise BadInput(
            f"{folder} holds a run on other data, {other}. To replace it all the same, add --out_dir={folder}; "
            "or choose a new --out_dir."
        )
    return folder
