"""Saving nested dicts and lists of tensors, numbers and strings, without pickle.

The tensors go into a safetensors file under their paths. The structure goes into its metadata, as a JSON `outline`.
"""

import json
from collections.abc import Callable, Container, Mapping
from typing import Any

from torch import Tensor, nn

from steadygpt.errors import BadInput, notice

OUTLINE = "outline"
State = dict[str, Any]  # by name: modules, anything else with state_dict() and load_state_dict(), or plain data


def read_state(holder: Any) -> Any:
    """The current state of a module, an optimizer or plain data. The tensors aren't copied."""
    if isinstance(holder, nn.Module):
        return holder.state_dict(keep_vars=True)
    return holder.state_dict() if hasattr(holder, "state_dict") else holder


def write_state(holder: Any, saved: Any) -> Any:
    """Load `saved` into the holder, in place if possible, and return the result."""
    if hasattr(holder, "load_state_dict"):
        holder.load_state_dict(saved)
    elif isinstance(holder, dict):
        holder.clear()
        holder.update(saved)
    elif isinstance(holder, list):
        holder[:] = saved
    else:
        return saved
    return holder


class Extras:
    """The entries of a run's state besides those that have files of their own."""

    def __init__(self, state: State, others: Container[str]) -> None:
        self.state, self.names = state, [name for name in state if name not in others]

    def state_dict(self) -> dict[str, Any]:
        return {name: read_state(self.state[name]) for name in self.names}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if lacking := [name for name in self.names if name not in saved]:
            raise ValueError(f"it has no state called {lacking[0]}")
        for name, value in saved.items():
            if name not in self.names:
                notice(f"warning: the checkpoint has state called {name}, which train.py didn't ask for.")
            self.state[name] = write_state(self.state.get(name), value)


def flatten_state(state: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors by path, and the metadata that describes the structure. A shared tensor is stored once."""
    tensors: dict[str, Tensor] = {}
    paths: dict[Tensor, str] = {}

    def outline(node: Any, path: tuple[str, ...]) -> Any:
        if isinstance(node, Tensor):
            name = paths.setdefault(node, "/".join(path))
            if tensors.setdefault(name, node) is not node:
                raise BadInput(f"Two tensors of the state are both called {name}. Rename one.")
            return {"tensor": name}
        if isinstance(node, Mapping):
            return {"dict": [[outline(key, path), outline(value, (*path, str(key)))] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            items = [outline(item, (*path, str(i))) for i, item in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": items}
        if isinstance(node, int | float | str | None):
            return node
        raise BadInput(
            f"The state {'/'.join(path)} is a {type(node).__name__}, which a checkpoint can't hold. "
            "Keep it as tensors, numbers or text, in dicts and lists."
        )

    return tensors, {OUTLINE: json.dumps(outline(state, ()))}


def unflatten_state(file: Any, tensor_at: Callable[[str], Tensor]) -> Any:
    """Rebuild the structure from an open safetensors file. Without an outline, it is a dict of the tensors."""
    tensors = {name: tensor_at(name) for name in file.keys()}  # noqa: SIM118 (it isn't a dict)
    outline = (file.metadata() or {}).get(OUTLINE)

    def build(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"dict": pairs}:
                return {build(key): build(value) for key, value in pairs}
            case {"list": items}:
                return [build(item) for item in items]
            case {"tuple": items}:
                return tuple(build(item) for item in items)
        return node

    return build(json.loads(outline)) if outline else tensors
