"""Wrapping a module's method for training alone, so that evaluation and sampling stay plain and eager."""

from collections.abc import Callable
from types import MethodType
from typing import Any

Method = Callable[..., Any]  # takes the module as its first argument


def in_training(module: Any, name: str, wrap: Callable[[Method], Method]) -> None:
    """The weights keep their names. Nothing here holds the module itself, so a deep copy runs its own weights."""
    plain = getattr(module, name).__func__
    wrapped = wrap(plain)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if self.training else plain)(self, *args, **kwargs)

    setattr(module, name, MethodType(method, module))
