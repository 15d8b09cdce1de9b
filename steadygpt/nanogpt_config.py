"""nanoGPT's .py configs, which are parsed and never run, and the defaults that they rely on."""

import ast
import glob
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from steadygpt.cli import convert_values, keys_of, read_config_bytes
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings

# The defaults of nanoGPT's train.py, under our key names. The device, dtype, compile, out_dir, checkpointing and wandb
# keep steadygpt's defaults.
MODEL = {"arch": "gpt2", "exact_gelu": True, "bias": False, "n_layer": 12, "n_head": 12, "n_embd": 768}
ADAMW = {"optimizer": "adamw", "learning_rate": 6e-4, "min_lr": 6e-5, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95}
LENGTH = {"max_iters": 600_000, "lr_decay_iters": 600_000, "warmup_iters": 2000}
OTHERS = {
    "dataset": "openwebtext",
    "batching": "stream",
    "block_size": 1024,
    "batch_size": 12,
    "gradient_accumulation_steps": 40,
    "dropout": 0.0,
    "grad_clip": 1.0,
    "schedule": "cosine",
    "eval_interval": 2000,
    "eval_iters": 200,
    "log_interval": 1,
}
DEFAULTS: dict[str, Any] = MODEL | ADAMW | LENGTH | OTHERS

# nanoGPT's own keys. Any other name in a config is a variable.
KEYS = DEFAULTS.keys() - {"arch", "exact_gelu", "optimizer", "batching", "schedule"}
KEYS |= {"out_dir", "init_from", "eval_only", "always_save_checkpoint", "decay_lr"}
KEYS |= {"wandb_log", "wandb_project", "wandb_run_name", "backend", "device", "dtype", "compile"}

MAX_NUMBER, MAX_TEXT = 1e100, 4096  # limits on any computed value, so that no line can take long
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {"int": int, "float": float, "round": round, "min": min, "max": max}


class NeedsRunning(Exception):
    pass


def read_config(name: str, earlier: Mapping[str, Any], groups: Sequence[type]) -> dict[str, Any]:
    """The keys that the file sets. Its lines may read nanoGPT's defaults, and the keys of `earlier` configs."""
    path = Path(name).expanduser()
    if not path.is_file():
        raise BadInput(f"There is no config file {name}. For a nanoGPT config, give its path in your nanoGPT folder.")
    try:
        tree = ast.parse(read_config_bytes(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{path} is not valid Python in UTF-8: {error}. Write one `key = value` per line.") from None
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    variables = read - KEYS
    values: dict[str, Any] = {}
    for statement in tree.body:
        try:
            values |= assigned_by(statement, {**DEFAULTS, **earlier, **values})
        except NeedsRunning:
            for skipped in skip_line(path, statement, variables):
                values.pop(skipped, None)
        except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {statement.lineno}: {error}. Write the value itself.") from None
    if helpers := ", ".join(key for key in values if key in variables):
        notice(
            f"warning: in {path}, these are not nanoGPT's keys. "
            f"They are treated as variables, and set nothing: {helpers}."
        )
    values = {key: value for key, value in values.items() if key not in variables and not key.startswith("_")}
    if ours := [key for key in values if key in keys_of(*groups) and key not in KEYS]:
        raise BadInput(
            f"A .py config takes only nanoGPT's keys. Move {ours[0]} from {path} to a flag or a YAML config."
        )
    return convert_values(values, groups, name)


def skip_line(path: Path, statement: ast.stmt, variables: set[str]) -> set[str]:
    """Skip a line that would have to be executed, or raise if it could set a key other than wandb_run_name. Return the
    names that it would have set."""
    match statement:
        case ast.Import() | ast.Expr(ast.Call(ast.Name("print"))):
            names = set()
        case ast.ImportFrom(names=imported):
            names = {alias.asname or alias.name for alias in imported}
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)):
            names = {name}
        case _:
            names = KEYS
    line = f"{path}, line {statement.lineno}"
    if not names <= {"wandb_run_name", *variables}:
        raise BadInput(
            f"{line} would have to be executed, and a config is never run. Write the value itself."
        ) from None
    notice(f"note: {line} is skipped, since a config is never run.")
    return names


def assigned_by(statement: ast.stmt, known: Mapping[str, Any]) -> dict[str, Any]:
    match statement:
        case ast.Expr(ast.Constant()) | ast.Pass():  # such as a docstring
            return {}
        case ast.AnnAssign(target, value=ast.expr() as value):
            return {name_of(target): evaluate(value, known)}
        case ast.AugAssign(target, operation, value):
            return {name_of(target): evaluate(ast.BinOp(target, operation, value), known)}
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):  # a, b = 1, 2
            return {name_of(target): evaluate(value, known) for target, value in zip(targets, values, strict=True)}
        case ast.Assign(targets, value):  # a = b = 1
            return dict.fromkeys(map(name_of, targets), evaluate(value, known))
    raise NeedsRunning


def name_of(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise NeedsRunning
    return target.id


def evaluate(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None):
            value = node.value
        case ast.Name(name) if name in known:
            value = known[name]
        case ast.JoinedStr(parts):  # an f-string
            value = "".join(evaluate(part, known) for part in parts)
        case ast.FormattedValue(inner, conversion=-1, format_spec=spec):
            value = calculate(format, [evaluate(inner, known), evaluate(spec, known) if spec else ""])
        case ast.Call(ast.Name("str"), [argument], keywords=[]):
            value = str(evaluate(argument, known))
        case ast.UnaryOp(operation, operand) if type(operation) in OPERATORS:
            value = calculate(OPERATORS[type(operation)], [evaluate(operand, known)])
        case ast.BinOp(left, operation, right) if type(operation) in OPERATORS:
            value = calculate(OPERATORS[type(operation)], [evaluate(left, known), evaluate(right, known)])
        case ast.Call(ast.Name(name), arguments, keywords=[]) if name in FUNCTIONS:
            value = calculate(FUNCTIONS[name], [evaluate(argument, known) for argument in arguments])
        case _:
            raise NeedsRunning
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise ValueError(f"text in a config may have up to {MAX_TEXT:,} characters")
    if isinstance(value, int | float) and abs(value) > MAX_NUMBER:
        raise ValueError(f"a number in a config may be up to {MAX_NUMBER:g}")
    return value


def calculate(function: Callable[..., Any], operands: list[Any]) -> Any:
    """Text can only be joined or formatted. pow, round and format can take hours, so they are checked first."""
    if function not in (operator.add, format) and not all(isinstance(operand, int | float) for operand in operands):
        raise NeedsRunning
    if function is operator.pow:
        function(*map(float, operands))  # with floats, a huge power raises OverflowError immediately
    has_many_digits = function is round and len(operands) == 2 and abs(operands[1]) > 99
    if has_many_digits or (function is format and re.search(r"\d{3}", operands[1])):
        raise ValueError("a number may be rounded or formatted to 99 digits at most")
    return function(*operands)


def add_defaults(asked: Mapping[str, Any], config: str) -> dict[str, Any]:
    """Add nanoGPT's defaults, except those that the user's keys override. Otherwise they would cause warnings about
    keys that the user never set."""
    init_from = asked.get("init_from") or "scratch"
    rules = [
        (init_from != "scratch", MODEL),
        (not init_from.startswith(("scratch", "gpt2")), ["block_size"]),
        (asked.get("size"), ["n_layer", "n_head", "n_embd", "block_size"]),
        (asked.get("arch") in ("modern", "speedrun"), ["exact_gelu"]),
        (asked.get("optimizer", "adamw") != "adamw", ADAMW),
        (asked.get("minutes"), LENGTH),
        (asked.get("epochs"), ["max_iters"]),
        (asked.get("decay_lr") is False, ["schedule", "warmup_iters", "lr_decay_iters", "min_lr"]),
    ]
    overruled = {key for applies, keys in rules if applies for key in keys}
    asked = {key: value for key, value in DEFAULTS.items() if key not in overruled} | dict(asked)
    return asked | {"dataset": find_tokens(asked, Path(config).expanduser())}


def find_tokens(asked: Mapping[str, Any], config: Path) -> str:
    """In nanoGPT a dataset's name means data/NAME/train.bin, so that file is preferred to our dataset of that name.
    It may be in data_dir, or in the nanoGPT checkout that holds the config."""
    name = asked["dataset"] or ""
    data_dirs = [Path(asked.get("data_dir") or DataSettings.data_dir)]
    data_dirs += [checkout / "data" for checkout in config.resolve().parents[:3]]
    for data_dir in data_dirs:
        folder = (data_dir / name).absolute()
        if "://" not in name and (folder / "train.bin").is_file():
            # If so, naming the folder would use the source in its dataset.yaml instead of train.bin.
            has_description = (folder / "dataset.yaml").exists()
            return str(Path(glob.escape(str(folder)), "*.bin") if has_description else folder)
    return name
