"""LoRA (https://arxiv.org/abs/2106.09685): a linear layer becomes W x + B A x, and only A and B are trained.

Some tokens' rows of the embedding and the head can be trained too, for tokens that the base model has never seen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from model import GPT

LEARNT_IDS = "embed.lora_ids"  # the state dict's key for the ids of those tokens


class LoRALinear(nn.Module):
    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias
        self.lora_a = nn.Parameter(torch.randn(rank, linear.in_features) / linear.in_features**0.5)
        self.lora_b = nn.Parameter(torch.zeros(linear.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_a), self.lora_b)


def add_adapters(model: GPT, rank: int, token_ids: Sequence[int] = ()) -> None:
    """Freeze the model, and adapt every linear layer in its blocks. The rows of `token_ids` are trained too."""
    model.requires_grad_(False)
    for name, module in list(model.blocks.named_modules()):
        if isinstance(module, nn.Linear):
            model.blocks.set_submodule(name, LoRALinear(module, rank))
    if token_ids:
        adapt_rows(model, torch.tensor(token_ids, device=model.embed.weight.device))


def adapt_rows(model: GPT, ids: Tensor) -> None:
    """Learn an offset for each of these tokens' rows. Training the whole tables would take far more memory."""
    embed, head = model.embed, model.head
    embed.lora_rows = nn.Parameter(embed.weight.new_zeros(len(ids), embed.weight.size(1)))
    head.lora_rows = embed.lora_rows if head.weight is embed.weight else nn.Parameter(torch.zeros_like(embed.lora_rows))
    for table, hook in ((embed, add_to_embeddings), (head, add_to_logits)):
        table.register_buffer("lora_ids", ids.clone())
        table.register_forward_hook(hook)


def add_to_embeddings(embed: Any, inputs: tuple[Tensor], x: Tensor) -> Tensor:
    one_hot = inputs[0][..., None] == embed.lora_ids  # (B, T, ids)
    return x + one_hot.to(embed.lora_rows.dtype) @ embed.lora_rows


def add_to_logits(head: Any, inputs: tuple[Tensor], logits: Tensor) -> Tensor:
    return logits.index_add(-1, head.lora_ids, F.linear(inputs[0], head.lora_rows).to(logits.dtype))


def merge_adapters(weights: dict[str, Tensor]) -> None:
    """Fold the adapters into a state dict's weights. It makes new tensors, since layers may share the old ones."""
    for layer in [name.removesuffix(".lora_a") for name in weights if name.endswith(".lora_a")]:
        b, a = weights.pop(f"{layer}.lora_b"), weights.pop(f"{layer}.lora_a")
        weights[f"{layer}.weight"] = weights[f"{layer}.weight"].addmm(b, a)
    for table in ("embed", "head") if LEARNT_IDS in weights else ():
        ids, rows = weights.pop(f"{table}.lora_ids"), weights.pop(f"{table}.lora_rows")
        weights[f"{table}.weight"] = weights[f"{table}.weight"].index_add(0, ids, rows)
