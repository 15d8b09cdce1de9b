"""The one name and the one order of a set of values, for a sweep's cells and a comparison's groups alike."""

import os
import re
from collections.abc import Mapping
from typing import Any

from steadygpt.urls import redact


def as_text(value: Any) -> str:
    """As a flag would give it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return redact(str(value)).removeprefix(os.getcwd() + os.sep)


def in_order(values: Mapping[str, Any]) -> list[str]:
    return sorted(values, key=lambda key: (key == "seed", key))


def name_of(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(values[key])}" for key in in_order(values))


def place_of(values: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """What to sort by."""
    return [rank_of(values[key]) for key in in_order(values)]


def rank_of(value: Any) -> tuple[Any, ...]:
    """None, then numbers, then text, in which bpe:512 comes before bpe:1024."""
    if value is None:
        return (0,)
    if isinstance(value, int | float):
        return (1, value)
    parts = re.split(r"(\d+)", as_text(value))  # the odd ones are digits
    return (2, *(int(part) if i % 2 else part for i, part in enumerate(parts)))
