"""Flat, typed settings from YAML files and flags.

A setting is a dataclass field. Its type says how its text is read, `Annotated[int, ">= 1"]` bounds it, a mark such
as `Free[int]` says whether it may change inside a run, and the comment on its line is its help. Every value arrives as
text and is read by that type alone, so YAML's guesses (`no` is false, `010` is 8, `6e-4` is a string) never apply.
"""

import dataclasses
import difflib
import functools
import inspect
import math
import operator
import re
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import yaml

from steadygpt.errors import BadInput, notice

AUTO: Any = None  # a default that is worked out from the other settings
Count = Annotated[int, ">= 1"]
Natural = Annotated[int, ">= 0"]
NonNegative = Annotated[float, ">= 0"]
Fraction = Annotated[float, ">= 0", "< 1"]
T = TypeVar("T")

# What may happen to a key inside a run. An unmarked one changes only with --init_from=resume.
Free = Annotated[T, "free"]  # changes at will, since it doesn't shape what is learnt
Follows = Annotated[T, "follows"]  # is worked out again at each start, unless the user has set it
OneOff = Annotated[T, "free", "one-off"]  # is an order for one command, which the run doesn't remember
Remembered = Annotated[T, "free", "remembered"]  # stays as it was when a later command leaves it out
Fixed = Annotated[T, "fixed"]  # never changes

# The scripts, configs/ and data/ lie beside this package in a clone, and inside it in a wheel.
HOME = next(p for p in (Path(__file__).parent / "bundled", Path(__file__).parent.parent) if p.is_dir())
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
BOUNDS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
RIVALS = {"epochs": "max_iters", "max_iters": "epochs"}  # the one set later replaces the other


class Key(NamedTuple):
    """A field, with its type taken apart."""

    name: str
    default: Any
    kind: Any  # of its value, or of each of its items
    container: type | None  # list or tuple, if it has items
    optional: bool  # None is one of its values
    notes: tuple[Any, ...]  # its bounds and marks


@functools.cache
def keys_of(group: type) -> list[Key]:
    hints = typing.get_type_hints(group, include_extras=True)
    keys = []
    for field in dataclasses.fields(group):
        if field.metadata.get("setting", True):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            keys.append(unwrap(Key(field.name, default, hints[field.name], None, False, ())))
    return keys


def unwrap(key: Key) -> Key:
    """Peel Annotated, `| None`, list and tuple off a key's kind, in whatever order they come."""
    origin, arguments = typing.get_origin(key.kind), typing.get_args(key.kind)
    inner = {argument for argument in arguments if argument not in (type(None), ...)}
    if origin is Annotated:
        return unwrap(key._replace(kind=arguments[0], notes=key.notes + arguments[1:]))
    if origin in (typing.Union, types.UnionType) and len(inner) == 1:
        return unwrap(key._replace(kind=inner.pop(), optional=True))
    if origin in (list, tuple) and len(inner) == 1 and not key.container:
        return unwrap(key._replace(kind=inner.pop(), container=origin))
    return key


def fields_of(groups: Iterable[type]) -> dict[str, Key]:
    return {key.name: key for group in groups for key in keys_of(group)}


def marked(groups: Iterable[type], mark: str) -> set[str]:
    return {name for name, key in fields_of(groups).items() if mark in key.notes}


def parse(argv: Sequence[str] | None, groups: Sequence[type], usage: str | None) -> dict[str, Any]:
    """The keys that the user set, with typed values: config files left to right, then flags."""
    files, flags = split_arguments(argv, groups, usage)
    return combine([*(read_config(name) for name in files), ("the command line", flags)], groups)


def split_arguments(
    argv: Sequence[str] | None, groups: Sequence[type], usage: str | None
) -> tuple[list[str], list[tuple[str, Any]]]:
    """Positional arguments, and (key, text) for each flag."""
    rest = list(sys.argv[1:] if argv is None else argv)
    fields = fields_of(groups)
    positional, flags = [], []
    while rest:
        argument = rest.pop(0)
        if argument in ("-h", "--help"):
            print(inspect.cleandoc(usage or ""))
            for group in groups:
                print(f"\n{group.__doc__}")
                for key, default, meaning in describe(group):
                    print(f"  {f'--{key}={default}':<34} {meaning}")
            raise SystemExit(0)
        if not argument.startswith("--"):
            positional.append(argument)
            continue
        key, equals, text = argument[2:].partition("=")
        key = key.replace("-", "_")
        if not equals:
            has_value = bool(rest) and not rest[0].startswith("--")
            if key in fields and fields[key].kind is bool and not (has_value and rest[0].lower() in BOOLEANS):
                text = "true"
            elif has_value:
                text = rest.pop(0)
            elif key in fields:
                raise BadInput(f"--{key} needs a value. Write --{key}=VALUE.")
        flags.append((key, text))
    return positional, flags


def read_config(name: str) -> tuple[str, list[tuple[str, Any]]]:
    """A YAML file's (key, text) pairs. A bundled config may be named without its folder and ending."""
    bundled = {path.stem: path for path in sorted((HOME / "configs").glob("*.yaml"))}
    path = Path(name).expanduser()
    if not path.is_file():
        if name.removeprefix("configs/").removesuffix(".yaml") not in bundled:
            hint = f"Did you mean --{name}?" if "=" in name else f"The bundled ones are: {', '.join(bundled)}."
            raise BadInput(f"There is no config file {name}. {hint}")
        path = bundled[path.stem]
    if path.suffix == ".py":
        raise BadInput(f"Only train.py and sweep.py read a .py config. In place of {path}, write YAML or flags.")
    try:
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{path} is not valid YAML in UTF-8. Write one `key: value` a line.\n{error}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise BadInput(f"{path} is not a config: write YAML, one `key: value` a line. Pass data as --dataset=PATH.")
    pairs = []
    for key, node in root.value if root else []:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in [key, *items]):
            raise BadInput(f"{path}, line {key.start_mark.line + 1}: settings are flat. Write `key: value`, unnested.")
        value = [item.value for item in items] if isinstance(node, yaml.SequenceNode) else node.value
        pairs.append((key.value, None if node.tag.endswith(":null") else value))
    return str(path), pairs


def combine(layers: Iterable[tuple[str, list[tuple[str, Any]]]], groups: Sequence[type]) -> dict[str, Any]:
    fields = fields_of(groups)
    given: dict[str, Any] = {}
    for source, pairs in layers:
        layer: dict[str, Any] = {}
        for key, text in pairs:
            if key not in fields:
                near = difflib.get_close_matches(key.lower(), fields, n=1)
                hint = f"Did you mean {near[0]}?" if near else "--help lists the keys."
                raise BadInput(f"Unknown key {key} in {source}. {hint}")
            value = convert(fields[key], text)
            if key in layer and not (fields[key].container and value and layer[key]):
                raise BadInput(f"{key} is set twice in {source}. Keep one.")
            if value and layer.get(RIVALS.get(key, "")):
                raise BadInput(f"{source} sets both epochs and max_iters. Keep one.")
            layer[key] = layer[key] + value if key in layer else value
        for key, value in layer.items():
            given[key] = value
            if value is AUTO and not fields[key].optional:  # as if it had never been set
                del given[key]
            if value and key in RIVALS:
                given.pop(RIVALS[key], None)
    return given


def convert(key: Key, text: str | list[str] | None) -> Any:
    if text is None or means_none(key, text):
        return None
    if key.container:
        if isinstance(text, str):  # a flag may part numbers with commas; text is never parted
            text = [text] if key.kind is str else re.findall(r"[^\s,\[\]()]+", text)
        return [convert_one(key, item) for item in text]
    if isinstance(text, list):
        raise BadInput(f"{key.name} takes one value, not the list {text}. sweep.py runs several.")
    return convert_one(key, text)


def means_none(key: Key, text: str | list[str]) -> bool:
    word = text.strip().lower() if isinstance(text, str) else ""
    if key.kind is str or word in choices_of(key):
        return key.optional and key.kind is str and word == "none"
    return word in ("none", "null", "auto") and (key.default is AUTO or (key.optional and word != "auto"))


def choices_of(key: Key) -> dict[str, Any]:
    if typing.get_origin(key.kind) is Literal:
        return {str(choice).lower(): choice for choice in typing.get_args(key.kind)}
    return BOOLEANS if key.kind is bool else {}


def convert_one(key: Key, text: str) -> Any:
    if key.kind is str:
        return text
    word = text.strip().lower()
    if choices := choices_of(key):
        if word not in choices:
            allowed = "true or false" if key.kind is bool else f"one of {', '.join(choices)}"
            raise BadInput(f"{key.name} must be {allowed}, not {text!r}.")
        return choices[word]
    if key.kind not in (int, float):
        raise BadInput(
            f"{key.name} has a type that can't be set: {key.kind}. Declare it as int, float, bool, str or a Literal, "
            "or as a list or tuple of one of them, with `| None` if you like."
        )
    bounds = [note.split() for note in key.notes if str(note).startswith(tuple(BOUNDS))]
    try:
        value = int(word) if key.kind is int and re.fullmatch(r"[-+]?[\d_]+", word) else float(word)
        fits = math.isfinite(value) and (key.kind is float or (value == int(value) and abs(value) < 2**63))
    except (ValueError, OverflowError):
        fits = False
    broken = [f"{sign} {limit}" for sign, limit in bounds if not (fits and BOUNDS[sign](value, float(limit)))]
    if broken or not fits:
        wanted = ["a whole number" if key.kind is int else "a number", *broken[:1]]
        raise BadInput(f"{key.name} must be {' '.join(wanted)}, not {text!r}.")
    return key.kind(value)


def build(group: type[T], values: Mapping[str, Any]) -> T:
    """One dataclass, from those of the values that are its own."""
    names = {f.name for f in dataclasses.fields(group)}  # type: ignore[arg-type]
    own = {name: value for name, value in values.items() if name in names}
    for key in fields_of([group]).values():
        if key.container and own.get(key.name) is not None:  # YAML and JSON have only lists
            own[key.name] = key.container(own[key.name])
    try:
        return group(**own)
    except ValueError as error:
        raise BadInput(str(error)) from None


def fill(settings: object, **values: Any) -> None:
    """Set those of the fields that are still AUTO."""
    for key, value in values.items():
        if getattr(settings, key) is AUTO:
            setattr(settings, key, value)


def flatten(*settings: Any) -> dict[str, Any]:
    return {key: getattr(group, key) for group in settings for key in fields_of([type(group)])}


def warn_unused(given: Mapping[str, Any], groups: Iterable[type], rules: Iterable[tuple[Any, str, str]]) -> None:
    """Each rule is (whether it applies, the keys that it leaves without effect, why)."""
    fields = fields_of(groups)
    for applies, keys, reason in rules:
        for key in keys.split() if applies else []:
            if key in given and given[key] != fields[key].default:
                notice(f"warning: {key} has no effect {reason}.")


def describe(group: type) -> Iterator[tuple[str, str, str]]:
    """(key, default, meaning) for each setting."""
    source = "".join(inspect.getsource(base) for base in reversed(group.__mro__[:-1]))
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    for key in keys_of(group):
        if key.default is None:
            default = "none" if key.optional else "auto"
        elif key.container:
            default = ",".join(map(str, key.default))
        else:
            default = str(key.default).lower()
        meaning = comments.get(key.name, "")
        if typing.get_origin(key.kind) is Literal:
            meaning += f" [{'|'.join(choices_of(key))}]"
        yield key.name, default, meaning
