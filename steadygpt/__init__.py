"""steadygpt's Python API is `load`, what it returns, and `BadInput`: see docs/hacking.md. The rest is internal."""

from typing import TYPE_CHECKING, Any

from steadygpt.errors import BadInput

if TYPE_CHECKING:
    from steadygpt.api import LanguageModel, load

__version__ = "0.3.0"
__all__ = ["BadInput", "LanguageModel", "load"]


def __getattr__(name: str) -> Any:
    """The API imports torch, so it is imported at its first use."""
    if name not in __all__:
        raise AttributeError(f"module 'steadygpt' has no attribute {name!r}")
    from steadygpt import api

    return getattr(api, name)
