"""Counting a model's FLOPs from the operations that it really runs, so that a fork's edits are counted too.

For the unedited model, a token costs 6 × the matmul weights + 12 × n_layer × n_head × head_dim × the row's length.
Padding, evaluation, recomputation and a teacher outside the model don't count. The cost is measured once for each
command, so it misses layers that are frozen later, and hand-written attention counts at the first batch's length.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class Flops(NamedTuple):
    """The FLOPs of the forward and the backward pass, for one token."""

    in_layers: int
    per_key: int  # in attention, for each key in the row, including masked keys

    def per_token(self, row_length: int) -> int:
        return self.in_layers + self.per_key * row_length


class FlopCounter(TorchDispatchMode):
    """Counts the FLOPs of a forward pass, and adds the backward's: one more matmul for each input that needs a
    gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.in_layers = self.in_attention = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports the compiler, which takes two seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if "scaled_dot_product" in op.name():
            q, k, v = args[:3]
            forward = 2 * math.prod(q.shape[:-1]) * k.size(-2) * (q.size(-1) + v.size(-1))
            self.in_attention += forward * (3 if q.requires_grad or k.requires_grad or v.requires_grad else 1)
        elif op.overloadpacket in flop_registry:
            forward = flop_registry[op.overloadpacket](*args, **kwargs or {}, out_val=result)
            factors = args[1:3] if "add" in op.name() else args[:2]  # addmm and baddbmm take a bias first
            self.in_layers += forward * (1 + sum(factor.requires_grad for factor in factors))
        return result


def count_flops(model: nn.Module, arguments: Sequence[Any]) -> Flops:
    """`arguments` are those of the model's forward, and begin with the tokens."""
    tokens: Tensor = arguments[0]
    keep_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.tensor)  # no backward pass follows
    with torch.enable_grad(), keep_nothing, FlopCounter() as counter:
        model(*arguments)
    return Flops(counter.in_layers // tokens.numel(), counter.in_attention // tokens.numel() // tokens.size(1))
