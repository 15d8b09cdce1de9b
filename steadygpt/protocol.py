"""What the package needs of a model. It never imports model.py, so any model that has these parts will do."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

IGNORE = -1  # a target that the loss leaves out, as in model.py


class Config(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]
    arch: Any
    n_head: int
    head_dim: int
    n_embd: int
    block_size: int
    vocab_size: int
    tie_embeddings: bool
    plain_path: bool


class Model(Protocol):
    embed: nn.Embedding
    blocks: nn.ModuleList
    head: nn.Linear

    def __init__(self, config: Any) -> None: ...
    @property
    def config(self) -> Config: ...
    @classmethod
    def from_weights(cls, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self: ...
    def new_cache(self, rows: int, slots: int, dtype: torch.dtype) -> Tensor: ...
    def features(self, tokens: Tensor, positions: Tensor | None = None, cache: Tensor | None = None) -> Tensor: ...
    def logits(self, x: Tensor) -> Tensor: ...
    def loss(self, x: Tensor, targets: Tensor) -> Tensor: ...
    def __call__(self, tokens: Tensor, targets: Tensor | None = None, positions: Tensor | None = None) -> Tensor: ...

    # As in any nn.Module:
    training: bool

    def train(self, mode: bool = True) -> Self: ...
    def to(self, device: torch.device) -> Self: ...
    def modules(self) -> Iterator[nn.Module]: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def state_dict(self) -> dict[str, Any]: ...


M = TypeVar("M", bound=Model)

# A model needn't offer add_loss, and the first release's doesn't.


def added_loss(model: Model, targets: Tensor) -> Tensor | float:
    return model.added_loss(targets) if hasattr(model, "added_loss") else 0.0


def loss_terms(model: Model) -> dict[str, Tensor]:
    return getattr(model, "loss_terms", {})
