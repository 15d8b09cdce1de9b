"""A run's config.yaml, written and read back, and how train.py's configs and flags lie on top of each other.

The file holds every value, and marks those that were worked out. Read back, they are worked out again, so the
file with changes on top means what the first command would have meant with them.
"""

import contextlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from steadygpt import nanogpt_config
from steadygpt.atomic import read_json
from steadygpt.errors import BadInput, notice
from steadygpt.nanogpt_config import read_assignments
from steadygpt.run.planning import Settings, follow_settings
from steadygpt.run.progress import changes_in
from steadygpt.run.resume import Rules
from steadygpt.settings import AUTO, Key, combine, convert, fields_of, read_config, split_arguments

HEADER = """# Every setting of this run. train.py accepts this file as a config.
# A value that its `auto:` comment repeats was worked out, and will be again. Change it, or delete that, to set it.
"""
FIRST_HEADER = "# Every setting of this run, resolved."  # of release 0.1, which marked nothing
MARKED = re.compile(r"# auto: (.+)")
STANDING = {"out_dir", "device", "dtype"}  # not marked, so that a run repeats alike on another machine
PRESET = ("n_layer", "n_head", "n_embd", "block_size")  # what `size` names
SHAPE = (*PRESET, "n_kv_head", "head_dim", "mlp_width")
Layer = tuple[str, list[tuple[str, Any]]]  # where it comes from, and each key's text


def config_text(record: Mapping[str, Any], groups: Sequence[type]) -> str:
    """From a checkpoint's manifest, or the record that goes into one."""
    settings, keys, lines = record["settings"], fields_of(groups), []
    unset = keys.keys() - record["given"] - record.get("plan", {}).keys()
    if any(change["key"] in keys for change in changes_in(record)):
        # A resume leaves most values as they were, though what they followed has changed.
        unset &= {"size", *Rules.of(groups).following, *following_from_the_rest(settings, groups)}
    for name, value in settings.items():
        if name == "max_iters" and settings.get("epochs"):  # a config may set only one of the two
            value = None
        line = yaml.safe_dump({name: value}, allow_unicode=True, width=math.inf).rstrip("\n")
        if name in unset and may_be_worked_out(keys[name], value) and "\n" not in line:
            line += f"  # auto: {line.partition(': ')[2]}"
        lines.append(line + "\n")
    return HEADER + "".join(lines)


def may_be_worked_out(key: Key, value: Any) -> bool:
    """A plain default stands as it is, since a fork may change it later."""
    if key.name in STANDING or key.optional or key.container or value is None:
        return False
    return key.default is AUTO or value != key.default or key.name == "size"


def read_command(argv: Sequence[str] | None, groups: Sequence[type], usage: str | None) -> dict[str, Any]:
    """The keys that the user set, with typed values: config files left to right, then flags."""
    files, flags = split_arguments(argv, groups, usage)
    layers: list[Layer] = []
    for name in files:
        layers.append(
            read_python(name, combine(layers, groups), groups) if is_python(name) else read_yaml(name, groups)
        )
    layers.append(("the command line", flags))
    if python_files := [Path(name).expanduser() for name in files if is_python(name)]:
        defaults = nanogpt_config.defaults_under(combine(layers, groups))
        given = stack([as_layer("nanoGPT's defaults", defaults), *layers], groups)
        return nanogpt_config.with_own_tokens(given, python_files[-1])
    return stack(layers, groups)


def stack(layers: list[Layer], groups: Sequence[type]) -> dict[str, Any]:
    below: list[Layer] = []
    for layer in layers:
        displaced = displaced_by_size(combine(below, groups), combine([layer], groups))
        below += [(layer[0], [(key, None) for key in displaced]), layer]
    return combine(below, groups)


def displaced_by_size(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> list[str]:
    """A later `size` that would change neither the depth nor the width replaces the shape that was set before it."""
    resized = "size" in later and later["size"] != earlier.get("size")
    if not (resized and "n_layer" in earlier and "n_embd" in earlier):
        return []
    keys = [key for key in SHAPE if key in earlier and key not in later]
    if keys:
        notice(f"size={later['size']} replaces the earlier {', '.join(keys)}")
    return keys


def is_python(name: str) -> bool:
    return name.lower().endswith(".py")


def read_python(name: str, earlier: Mapping[str, Any], groups: Sequence[type]) -> Layer:
    path = Path(name).expanduser()
    if not path.is_file():
        raise BadInput(f"There is no config file {name}. For one of nanoGPT's, give its path in your copy of that.")
    return as_layer(name, read_assignments(path, fields_of(groups), nanogpt_config.DEFAULTS | dict(earlier)))


def as_layer(source: str, values: Mapping[str, Any]) -> Layer:
    """Values as text, which each key's type then reads and checks."""

    def as_text(value: Any) -> str | list[str] | None:
        if isinstance(value, list):
            return [str(item) for item in value]
        return None if value is None else str(value)

    return source, [(key, as_text(value)) for key, value in values.items()]


def read_yaml(name: str, groups: Sequence[type]) -> Layer:
    source, pairs = read_config(name)
    content = Path(source).read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    values = combine([(source, pairs)], groups)
    if FIRST_HEADER in text:
        worked_out = following_from_the_rest(values, groups)
        worked_out -= known_to_be_set(Path(source).with_name("run.json"), groups)
    else:
        worked_out = still_as_marked(text, values, groups)
    return source, [(key, None if key in worked_out else value) for key, value in pairs]


def still_as_marked(text: str, values: Mapping[str, Any], groups: Sequence[type]) -> set[str]:
    keys, found = fields_of(groups), set()
    for line in text.splitlines():
        name, mark = line.partition(":")[0].strip(), MARKED.search(line)
        with contextlib.suppress(BadInput, yaml.YAMLError):  # a comment of the user's own
            if mark and name in values and values[name] == convert(keys[name], str(yaml.safe_load(mark[1]))):
                found.add(name)
    return found


def known_to_be_set(record: Path, groups: Sequence[type]) -> set[str]:
    """Without a run's word for it, the shape counts as set: all of it, so that a later `size` replaces it whole."""
    given = read_json(record).get("given") if record.exists() else None
    return set(given) if given and not Rules.of(groups).took_a_whole_config(given) else set(PRESET)


def following_from_the_rest(values: Mapping[str, Any], groups: Sequence[type]) -> set[str]:
    """The keys that would get the same values again if they were left out."""
    pretrained = values.get("init_from", "scratch") != "scratch"
    values = {**values, "epochs": None, "max_iters": values.get("max_iters") or values.get("lr_decay_iters")}
    known = {"max_iters", "init_from", "size", *(("batch_size", *SHAPE) if pretrained else ())}
    found = set()
    for key in fields_of(groups).values():
        if key.name not in known and may_be_worked_out(key, values.get(key.name)):
            with contextlib.suppress(BadInput):  # without it, the others don't fit
                s = Settings.build(groups, {name: value for name, value in values.items() if name != key.name})
                follow_settings(s, pretrained, steps_per_epoch=1)
                if s.flat()[key.name] == values[key.name]:
                    found.add(key.name)
    return found
