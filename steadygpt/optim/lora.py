"""Low-rank adapters: W x + B A x, in which only A and B learn."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from model import GPT


class Adapted(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_a = nn.Parameter(torch.randn(rank, linear.in_features) / linear.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(linear.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def add_adapters(model: GPT, rank: int, trains_tables: bool = False) -> None:
    """Freeze the model, and adapt every linear layer in its blocks. New tokens need the embedding and the head."""
    for p in model.parameters():
        p.requires_grad_(trains_tables and (p is model.embed.weight or p is model.head.weight))
    for name, module in list(model.blocks.named_modules()):
        if isinstance(module, nn.Linear):
            model.blocks.set_submodule(name, Adapted(module, rank))


def merge_adapters(weights: dict[str, Tensor]) -> None:
    for layer in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        b, a = weights.pop(f"{layer}.lora_b"), weights.pop(f"{layer}.lora_a")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"].addmm(b, a)  # not in place: layers may share it
