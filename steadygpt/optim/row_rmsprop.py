"""RMSprop for the n-gram table. Each step uses only a few of the table's rows.

It has no momentum, and one squared-gradient average for each row. So a row without a gradient only gets weight
decay. A sparse gradient then gives the same update as a dense one, and only the decay of the weights and of the
averages touches the whole table.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from steadygpt.distributed import local
from steadygpt.optim.step import DeviceOptimizer, Group


class RowRMSprop(DeviceOptimizer):
    def __init__(self, groups: Iterable[Group], beta: float) -> None:
        super().__init__(groups, beta=beta, eps=1e-8)

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        return {"square": torch.zeros_like(p[:, :1]), "updates": torch.zeros((), device=p.device)}

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        for p in params:
            table, grad, square = local(p), local(p.grad), local(self.state[p]["square"])
            rows, grad = (grad.indices()[0], grad.values()) if grad.is_sparse else (slice(None), grad)
            grad = grad.nan_to_num_(0, 0, 0).mul_(ok)  # zero on a skipped step
            square.mul_(1 - ok * (1 - group["beta"]))
            square[rows] += (1 - group["beta"]) * grad.square().mean(1, keepdim=True)
            updates = self.state[p]["updates"].add_(ok).clamp(min=1)
            size = (square[rows] / (1 - group["beta"] ** updates)).sqrt()  # with Adam's bias correction
            if group["weight_decay"]:
                table.mul_(1 - ok * (group["lr"] * group["weight_decay"]))
            table[rows] -= grad * (group["lr"] / (size + group["eps"]))
