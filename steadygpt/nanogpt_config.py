"""nanoGPT's .py configs, which are parsed and never run, and the defaults that they rely on."""

import ast
import glob
import operator
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

from steadygpt.data.dataset import DataSettings
from steadygpt.errors import BadInput, notice

OPERATIONS: dict[type, Callable[..., Any]] = {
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
RUN_NAME = "wandb_run_name"  # the one key that a run can do without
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


class NeedsRunning(Exception):
    pass


def read_assignments(path: Path, keys: Container[str], earlier: Mapping[str, Any]) -> dict[str, Any]:
    """What the file assigns, less its own variables: names that aren't `keys`, and that it reads itself.
    Its lines may also read the `earlier` values."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{path} is not valid Python in UTF-8: {error}. Write one `key = value` a line.") from None
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    variables = {name for name in read if name not in keys}
    values: dict[str, Any] = {}
    for statement in tree.body:
        try:
            values |= assigned_by(statement, {**earlier, **values})
        except NeedsRunning:
            line = f"{path}, line {statement.lineno}: `{ast.unparse(statement).splitlines()[0]}`"
            names = names_set_by(statement)
            if names is None or not names <= {RUN_NAME, *variables}:
                raise BadInput(f"{line} needs running, and a config is only read. Write the value itself.") from None
            notice(f"note: {line} is skipped, since a config is never run.")
            values = {name: value for name, value in values.items() if name not in names}
        except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {statement.lineno}: {error}. Write the value itself.") from None
    if own := [name for name in values if name in variables]:
        notice(f"note: in {path}, these are no settings, and only serve its other lines: {', '.join(own)}.")
    return {name: value for name, value in values.items() if name not in variables and not name.startswith("_")}


def names_set_by(statement: ast.stmt) -> set[str] | None:
    """Nothing, where only running it would tell. A module's own name sets nothing."""
    match statement:
        case ast.Import() | ast.Expr(ast.Call(ast.Name("print"))):
            return set()
        case ast.ImportFrom(names=imported):
            return {alias.asname or alias.name for alias in imported}
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)):
            return {name}
    return None


def assigned_by(statement: ast.stmt, known: Mapping[str, Any]) -> dict[str, Any]:
    match statement:
        case ast.Expr(ast.Constant()) | ast.Pass():  # as a docstring is
            return {}
        case ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
            return {name: value_of(value, known)}
        case ast.AugAssign(ast.Name(name), operation, value):
            return {name: value_of(ast.BinOp(ast.Name(name), operation, value), known)}
        case ast.Assign(targets, value):
            values: dict[str, Any] = {}
            for target in targets:
                values |= unpacked(target, value_of(value, known))
            return values
    raise NeedsRunning


def unpacked(target: ast.expr, value: Any) -> dict[str, Any]:
    """For `a = ...` and for `a, b = ...`."""
    if isinstance(target, ast.Name):
        return {target.id: value}
    if not isinstance(target, ast.Tuple):
        raise NeedsRunning
    values: dict[str, Any] = {}
    for part, item in zip(target.elts, value, strict=True):
        values |= unpacked(part, item)
    return values


def value_of(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(str() | int() | float() | None):
            return node.value
        case ast.Name(name) if name in known:
            return known[name]
        case ast.List(items) | ast.Tuple(items):
            return [value_of(item, known) for item in items]
        case ast.JoinedStr(parts):  # an f-string
            return "".join(value_of(part, known) for part in parts)
        case ast.FormattedValue(value, conversion=-1, format_spec=spec):
            return format(value_of(value, known), value_of(spec, known) if spec else "")
        case ast.Call(ast.Name("str"), [argument], keywords=[]):
            return str(value_of(argument, known))
        case ast.UnaryOp(operation, operand) if type(operation) in OPERATIONS:
            return calculate(OPERATIONS[type(operation)], [value_of(operand, known)])
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return calculate(OPERATIONS[type(operation)], [value_of(left, known), value_of(right, known)])
        case ast.Call(ast.Name(name), arguments, keywords=[]) if name in FUNCTIONS:
            return calculate(FUNCTIONS[name], [value_of(argument, known) for argument in arguments])
    raise NeedsRunning


def calculate(operation: Callable[..., Any], operands: list[Any]) -> Any:
    """On numbers. Text can only be joined."""
    if operation is not operator.add and not all(isinstance(operand, int | float) for operand in operands):
        raise NeedsRunning
    if operation is operator.pow:
        operation(*map(float, operands))  # overflows at once, where integers such as 9**9**9 would take hours
    return operation(*operands)


def defaults_under(given: Mapping[str, Any]) -> dict[str, Any]:
    """Less those that the user's own keys overrule, so that no warning or refusal names a key that nobody wrote."""
    origin = given.get("init_from", "scratch")
    rules = [
        (origin != "scratch", MODEL),
        (not origin.startswith(("scratch", "gpt2")), ["block_size"]),
        (given.get("arch") == "modern", ["exact_gelu"]),
        (given.get("optimizer", "adamw") != "adamw", ADAMW),
        ("minutes" in given, LENGTH),
        (not given.get("decay_lr", True), ["schedule", "warmup_iters", "lr_decay_iters", "min_lr"]),
    ]
    overruled = {key for applies, keys in rules if applies for key in keys}
    return {key: value for key, value in DEFAULTS.items() if key not in overruled}


def with_own_tokens(given: Mapping[str, Any], config: Path) -> dict[str, Any]:
    """In nanoGPT a dataset's name means data/NAME/train.bin, so that file outranks our download of the same name.
    It may lie here, or in the checkout that holds the config."""
    checkouts = config.resolve().parents[:3]
    for data in (Path(given.get("data_dir", DataSettings.data_dir)), *(checkout / "data" for checkout in checkouts)):
        folder = (data / given.get("dataset", "")).absolute()
        if (folder / "train.bin").is_file():
            is_described = (folder / "dataset.yaml").exists()  # then the folder itself would mean the download
            dataset = Path(glob.escape(str(folder)), "*.bin") if is_described else folder
            return {**given, "dataset": str(dataset)}
    return dict(given)
