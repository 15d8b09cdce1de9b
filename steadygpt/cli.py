"""Reading flags and YAML configs into typed values.

A key is a dataclass field. Its type says how its value is parsed, `Annotated[int, ">= 1"]` bounds it, and the comment
on its line is its help. Values are parsed from text by that type alone, so YAML's own guesses (`no` is false, `010` is
8, `6e-4` is a string) never apply. A type may be int, float, bool, str or a Literal, or a list or tuple of one of them,
optionally with `| None`. A list of numbers is given as `--key=8,16`, and a list of strings by repeating the flag.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import operator
import re
import shlex
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import yaml

from steadygpt.errors import BadInput, notice

# The scripts, configs/ and data/ are next to this package in a clone, and inside it in a wheel.
HOME = next(p for p in (Path(__file__).parent / "bundled", Path(__file__).parent.parent) if p.is_dir())
MAX_CONFIG_BYTES = 1 << 16
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
BOUNDS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
Verbatim = Annotated[str, "verbatim"]  # a string for which "auto" has no special meaning
Pairs = list[tuple[str, Any]]  # each key with its unparsed value: a string, a list of strings or None
T = TypeVar("T")


class Key(NamedTuple):
    """A dataclass field, with its type annotation unpacked."""

    name: str
    default: Any
    kind: Any  # the type of its value, or of each of its items
    container: type | None = None  # list or tuple, if it has items
    optional: bool = False  # None is one of its values
    annotations: tuple[Any, ...] = ()  # from Annotated: bounds such as ">= 1", and tags such as "free"

    @property
    def is_auto(self) -> bool:
        return self.default is None and not self.optional and "verbatim" not in self.annotations


def keys_of(*groups: type) -> dict[str, Key]:
    return {key.name: key for group in groups for key in read_fields(group)}


@functools.cache
def read_fields(group: type) -> list[Key]:
    hints = typing.get_type_hints(group, include_extras=True)
    keys = []
    for field in dataclasses.fields(group):
        if field.metadata.get("setting", True):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            keys.append(unwrap(Key(field.name, default, hints[field.name])))
    return keys


def unwrap(key: Key) -> Key:
    """Strip Annotated, `| None`, list and tuple from a key's type, in whatever order they come."""
    origin, arguments = typing.get_origin(key.kind), typing.get_args(key.kind)
    inner = {argument for argument in arguments if argument not in (type(None), ...)}
    if origin is Annotated:
        return unwrap(key._replace(kind=arguments[0], annotations=key.annotations + arguments[1:]))
    if origin in (typing.Union, types.UnionType) and len(inner) == 1:
        return unwrap(key._replace(kind=inner.pop(), optional=True))
    if origin in (list, tuple) and len(inner) == 1 and not key.container:
        return unwrap(key._replace(kind=inner.pop(), container=origin))
    return key


def keys_marked(mark: str, groups: Sequence[type]) -> set[str]:
    return {name for name, key in keys_of(*groups).items() if mark in key.annotations}


def parse(argv: Sequence[str] | None, groups: Sequence[type], usage: str | None) -> dict[str, Any]:
    """The keys that the user set, with typed values: config files from left to right, then flags."""
    files, flags = split_arguments(argv, groups, usage)
    asked: dict[str, Any] = {}
    for name in files:
        asked |= read_yaml(find_config(name), groups)
    return drop_auto(asked | convert_all(flags, groups), groups)


def split_arguments(argv: Sequence[str] | None, groups: Sequence[type], usage: str | None) -> tuple[list[str], Pairs]:
    """Split argv into positional arguments and flags. argparse would mistake a config's name for a boolean's value."""
    rest = list(sys.argv[1:] if argv is None else argv)
    keys = keys_of(*groups)
    positional, flags = [], []
    while rest:
        argument = rest.pop(0)
        if argument in ("-h", "--help"):
            print_help(groups, usage)
            raise SystemExit(0)
        if not argument.startswith("--"):
            positional.append(argument)
            continue
        name, equals, text = argument[2:].partition("=")
        name = name.replace("-", "_")
        if not equals and name in keys:
            has_value = bool(rest) and not rest[0].startswith("--")
            if keys[name].kind is bool and not (has_value and rest[0].lower() in (*BOOLEANS, "auto")):
                text = "true"
            elif has_value:
                text = rest.pop(0)
            else:
                raise BadInput(f"--{name} needs a value. Write --{name}=VALUE.")
        elif not equals:
            raise unknown_key(name, keys, "the command line")
        flags.append((name, text))
    return positional, flags


def find_config(name: str) -> Path:
    """A bundled config may be named without its folder and its extension."""
    path = Path(name).expanduser()
    if path.suffix == ".py":
        raise BadInput(f"Only train.py and sweep.py read a .py config. Use YAML or flags instead of {path}.")
    if "://" not in name and path.is_file():
        return path
    bundled = {config.stem: config for config in sorted((HOME / "configs").glob("*.yaml"))}
    if name.removeprefix("configs/").removesuffix(".yaml") not in bundled:
        hint = f"Did you mean --{name}?" if "=" in name else f"The bundled ones are: {', '.join(bundled)}."
        raise BadInput(f"There is no config file {name}. {hint}")
    return bundled[path.stem]


def read_config_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise BadInput(f"{path} is over a config's limit of {MAX_CONFIG_BYTES:,} bytes. Pass data as --dataset=PATH.")
    return path.read_bytes()


def read_yaml(path: Path, groups: Sequence[type]) -> dict[str, Any]:
    """This reads YAML's node tree and builds no objects, so it sees repeated keys and never expands nested aliases."""
    try:
        root = yaml.compose(read_config_bytes(path), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # the error's own text quotes the line, which may hold a secret
        place = f"{path}, line {mark.line + 1}" if mark else path
        raise BadInput(f"{place}: this is not valid YAML in UTF-8. Write one `key: value` per line.") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} is not a config: write YAML, one `key: value` per line. Pass data as --dataset=PATH.")
    pairs: Pairs = []
    for key, node in root.value if root else []:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in [key, *items]):
            raise BadInput(f"{path}, line {key.start_mark.line + 1}: settings can't be nested. Write `key: value`.")
        text = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
        pairs.append((key.value, None if node.tag.endswith(":null") else text))
    return convert_all(pairs, groups, str(path))


def convert_values(values: Mapping[str, Any], groups: Sequence[type], source: str) -> dict[str, Any]:
    """Validate Python values in the same way as flags."""
    pairs: Pairs = []
    for name, value in values.items():
        if isinstance(value, list | tuple):
            pairs.append((name, [str(item) for item in value]))
        else:
            pairs.append((name, None if value is None else str(value)))
    return convert_all(pairs, groups, source)


def convert_all(pairs: Pairs, groups: Sequence[type], source: str = "the command line") -> dict[str, Any]:
    """Parse each key's value. A key that is set to auto gets None, so that it can undo an earlier config."""
    keys = keys_of(*groups)
    values: dict[str, Any] = {}
    for name, text in pairs:
        if name not in keys:
            raise unknown_key(name, keys, source)
        value = convert(keys[name], text)
        if name not in values:
            values[name] = value
        elif keys[name].container and value and values[name]:
            values[name] += value
        else:
            raise BadInput(f"{name} is set twice in {source}. Keep one.")
    return values


def unknown_key(name: str, known: Iterable[str], source: str) -> BadInput:
    near = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"Did you mean {near[0]}?" if near else "--help lists the keys."
    return BadInput(f"Unknown key {name[:80]} in {source}. {hint}")


def drop_auto(values: Mapping[str, Any], groups: Sequence[type]) -> dict[str, Any]:
    keys = keys_of(*groups)
    return {name: value for name, value in values.items() if value is not None or keys[name].optional}


def convert(key: Key, text: str | list[str] | None) -> Any:
    if text is None or (isinstance(text, str) and text.strip().lower() in words_for_none(key)):
        return None
    if key.container:
        if isinstance(text, str):  # a flag may separate numbers with commas, but text is never split
            text = [text] if key.kind is str else re.findall(r"[^\s,\[\]()]+", text)
        return [convert_item(key, item) for item in text]
    if isinstance(text, list):
        raise BadInput(f"{key.name} takes one value, not a list. To try several, use sweep.py.")
    return convert_item(key, text)


def words_for_none(key: Key) -> set[str]:
    """The words that unset a key. They include whichever of auto and none --help shows as its default."""
    words = {"auto"} if key.is_auto else {"none"} if key.optional else set()
    if words and key.kind is not str:
        words |= {"none", "null"}
    return words - choices_of(key).keys()


def choices_of(key: Key) -> dict[str, Any]:
    if typing.get_origin(key.kind) is Literal:
        return {str(choice).lower(): choice for choice in typing.get_args(key.kind)}
    return BOOLEANS if key.kind is bool else {}


def convert_item(key: Key, text: str) -> Any:
    if key.kind is str:
        return text
    if key.kind in (int, float):
        return convert_number(key, text)
    choices = choices_of(key)
    if not choices:
        raise BadInput(
            f"{key.name} has a type that can't be set: {key.kind}. Declare it as int, float, bool, str or a Literal, "
            "or as a list or tuple of one of them, with `| None` if you like."
        )
    if text.strip().lower() not in choices:
        allowed = "true or false" if key.kind is bool else f"one of {', '.join(choices)}"
        raise BadInput(f"{key.name} must be {allowed}, not {text[:80]!r}.")
    return choices[text.strip().lower()]


def convert_number(key: Key, text: str) -> int | float:
    try:
        value = int(text) if re.fullmatch(r"\s*[-+]?[\d_]+\s*", text) else float(text)  # 1e5 is a whole number too
        is_valid = math.isfinite(value) and (key.kind is float or (value == int(value) and abs(value) < 2**63))
    except (ValueError, OverflowError):
        is_valid = False
    wanted = "a whole number" if key.kind is int else "a number"
    for sign, limit in (note.split() for note in key.annotations if str(note).startswith(tuple(BOUNDS))):
        if not (is_valid and BOUNDS[sign](value, float(limit))):
            raise BadInput(f"{key.name} must be {wanted} {sign} {limit}, not {text[:80]!r}.")
    if not is_valid:
        raise BadInput(f"{key.name} must be {wanted}, not {text[:80]!r}.")
    return key.kind(value)


def build(group: type[T], values: Mapping[str, Any]) -> T:
    """Build one settings dataclass from `values`, ignoring the keys that aren't its fields."""
    names = {field.name for field in dataclasses.fields(group)}  # type: ignore[arg-type]
    own = {name: value for name, value in values.items() if name in names}
    for key in keys_of(group).values():
        if key.container and own.get(key.name) is not None:  # YAML and JSON have only lists
            own[key.name] = key.container(own[key.name])
    try:
        return group(**own)
    except ValueError as error:
        raise BadInput(str(error)) from None


def as_text(value: Any) -> str:
    """Format a value as it would be written in a flag."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return ",".join(map(as_text, value)) if isinstance(value, list | tuple) else str(value)


def as_flags(values: Mapping[str, Any]) -> str:
    """Format values as flags, quoted so that they can be pasted into a shell."""
    return shlex.join(f"--{key}={as_text(value)}" for key, value in values.items())


def warn_unused(asked: Mapping[str, Any], groups: Sequence[type], rules: Iterable[tuple[Any, str, str]]) -> None:
    """Warn about keys that are set but ignored. Each rule is (a condition, the keys, the reason to give)."""
    keys = keys_of(*groups)
    for applies, names, reason in rules:
        for name in names.split() if applies else []:
            if name in asked and asked[name] != keys[name].default:
                notice(f"warning: {name} has no effect {reason}.")


def describe(groups: Sequence[type]) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Each group's title, and the name, default and meaning of each key that no earlier group has."""
    classes = [base for group in groups for base in reversed(group.__mro__[:-1])]
    source = "".join(map(inspect.getsource, classes))
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    remaining = dict(keys_of(*groups))
    for group in groups:
        rows = []
        for key in [remaining.pop(name) for name in keys_of(group) if name in remaining]:
            meaning = comments.get(key.name, "")
            if typing.get_origin(key.kind) is Literal:
                meaning += f" [{'|'.join(choices_of(key))}]"
            rows.append((key.name, default_as_text(key), meaning))
        yield str(group.__doc__), rows


def default_as_text(key: Key) -> str:
    if key.default is None:
        return "auto" if key.is_auto else "none" if key.optional else ""
    return as_text(key.default)


def print_help(groups: Sequence[type], usage: str | None) -> None:
    print(inspect.cleandoc(usage or ""))
    for title, rows in describe(groups):
        print(f"\n{title}")
        for name, default, meaning in rows:
            print(f"  {f'--{name}={default}':<34} {meaning}")
