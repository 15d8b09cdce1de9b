"""AdamW on torch's fused kernel, which can skip a step without a GPU sync."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from steadygpt.distributed import local
from steadygpt.optim.step import DeviceOptimizer, Group


class AdamW(DeviceOptimizer):
    def __init__(self, groups: Iterable[Group], betas: tuple[float, float], fused: bool = True) -> None:
        super().__init__(groups, betas=betas, eps=1e-8)
        self.fused = fused and not any(p.is_mps for p in self.state)

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        # `updates` is a float32 and stops counting at 2^24. It is only used for bias correction, which is 1 by then.
        return {"mean": torch.zeros_like(p), "square": torch.zeros_like(p), "updates": torch.zeros((), device=p.device)}

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        if not (self.fused or ok):  # only the fused kernel can skip a step without a GPU sync
            return
        adamw(
            params=[local(p) for p in params],
            grads=[local(p.grad) for p in params],
            exp_avgs=[local(self.state[p]["mean"]) for p in params],
            exp_avg_sqs=[local(self.state[p]["square"]) for p in params],
            max_exp_avg_sqs=[],
            state_steps=[self.state[p]["updates"] for p in params],
            fused=self.fused,
            foreach=False,
            found_inf=(~ok).float() if self.fused else None,
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
