"""One guarded update, whatever the optimizers: the schedule's rate, clipping, and a skip if anything isn't finite.

Every decision is made on the device, so with Muon and AdamW a step never waits for the host.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from steadygpt.distributed import World, local
from steadygpt.errors import BadInput, Diverged, notice
from steadygpt.training.optimizers import OnDevice
from steadygpt.training.rates import OptimizerSettings
from steadygpt.training.torch_optimizers import FromTorch

if TYPE_CHECKING:
    from model import GPT

MAX_SKIPS = 5  # non-finite steps in a row that end a run
GROWTH_INTERVAL = 1000  # good fp16 steps before the loss scale doubles

Optimizer = OnDevice | torch.optim.Optimizer


class GuardedUpdate:
    def __init__(
        self,
        model: GPT,
        optimizers: Optimizer | Iterable[Optimizer],
        settings: OptimizerSettings,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        self.world, self.grad_clip = world, settings.grad_clip
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.optimizers: list[OnDevice | FromTorch] = []
        self.kinds: list[str] = []  # the optimizer of each group
        for number, optimizer in enumerate([optimizers] if isinstance(optimizers, Optimizer) else optimizers):
            kind = type(optimizer).__name__
            self.kinds += [kind] * len(optimizer.param_groups)
            if isinstance(optimizer, OnDevice):
                self.optimizers.append(optimizer)
            else:
                self.optimizers.append(FromTorch(optimizer, f"{kind}.{number}", world))
        self.multiples = [float(group["lr"]) / settings.learning_rate for group in self.groups]
        self.params = [p for group in self.groups for p in group["params"]]
        self.refuse_strays()
        self.frozen = self.names.keys() - set(self.params)
        self.scales_loss = dtype == torch.float16
        device = self.params[0].device
        self.counts = {key: torch.zeros((), dtype=torch.int64, device=device) for key in ("skipped", "streak", "clean")}
        self.counts["loss_scale"] = torch.ones((), device=device)
        self.reset_scale()
        self.reported = 0  # skips that the user has been told of
        self.begun = 0  # updates that this process has begun

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def refuse_strays(self) -> None:
        uses = Counter(self.params)
        if uses.keys() - self.names.keys():
            raise BadInput("An optimizer has a parameter that the model lacks. Make it part of the model, in model.py.")
        for p, name in self.names.items():
            if p.requires_grad and uses[p] != 1:
                raise BadInput(
                    f"{name} is in {uses[p]} of the optimizers' groups. Put it in one, or freeze it with "
                    "requires_grad_(False)."
                )

    def describe(self) -> str:
        """A line for each parameter group, as the optimizers have it."""
        lines = []
        for kind, group in zip(self.kinds, self.groups, strict=True):
            if count := sum(p.numel() for p in group["params"]):
                rates = f"peak rate {float(group['lr']):.3g}, decay {group.get('weight_decay', 0):.3g}"
                lines.append(f"  {group.get('name', 'group'):<9} {count:>13,} parameters: {kind}, {rates}")
        return "\n".join(lines)

    def reset_scale(self) -> None:
        self.counts["loss_scale"].fill_(2.0**16 if self.scales_loss else 1.0)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call backward() on: magnified in fp16, so that small gradients survive."""
        return loss * self.counts["loss_scale"] if self.scales_loss else loss

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, wanted: bool = True) -> Tensor:
        """Update the weights, unless the loss or a gradient isn't finite. Returns the gradient norm.
        A step without targets isn't `wanted`: momentum and decay alone must not move the weights."""
        if thawed := [self.names[p] for p in self.frozen if p.grad is not None]:
            raise BadInput(f"{thawed[0]} was frozen when the groups were made, so nothing trains it. Freeze it later.")
        self.begun += 1
        grads = [local(p.grad) for p in self.names if p.grad is not None]
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        if self.world.sharded:
            norm = self.world.sum_on_device(norm.square()).sqrt()
        scale = self.counts["loss_scale"] if self.scales_loss else 1.0  # a run may have left fp16 on a resume
        norm = norm / scale
        ok = (norm + loss).isfinite()
        clip = (self.grad_clip / (norm + 1e-6)).clamp(max=1) if self.grad_clip else 1.0
        torch._foreach_mul_(grads, torch.where(ok, clip / scale, 0.0))
        for group, multiple in zip(self.groups, self.multiples, strict=True):
            group["lr"] = lr * multiple
        if wanted:
            for optimizer in self.optimizers:
                optimizer.step(ok)
        self.count(ok, loss.isfinite())
        for p in self.names:
            p.grad = None
        return norm

    def count(self, ok: Tensor, loss_ok: Tensor) -> None:
        counts, diverged = self.counts, ~ok
        if self.scales_loss:  # an overflow that a lower scale may cure is routine, and no divergence
            diverged &= ~loss_ok | (counts["loss_scale"] <= 1)
            counts["clean"].add_(1).mul_(ok)
            change = torch.where(ok, 1.0 + (counts["clean"] % GROWTH_INTERVAL == 0), 0.5)
            counts["loss_scale"].mul_(change).clamp_(1, 2.0**24)
        counts["skipped"].add_(diverged)
        # A streak that reaches the limit stays there until the host comes to read it.
        counts["streak"].add_(diverged).mul_(diverged | (counts["streak"] >= MAX_SKIPS))

    def check(self, step: int) -> None:
        """Read the count of skipped updates on the host, and end a run that has diverged."""
        skipped, streak = torch.stack([self.counts["skipped"], self.counts["streak"]]).tolist()
        if streak >= MAX_SKIPS:
            raise Diverged(
                f"The run diverged by step {step}: the loss or its gradient wasn't finite {MAX_SKIPS} steps in a row. "
                "No such update reached the weights."
            )
        if skipped > self.reported:
            notice(
                f"warning: by step {step}, {skipped} updates were skipped for a loss or gradient that wasn't finite."
            )
            self.reported = skipped

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(self.counts)
        for optimizer in self.optimizers:
            state |= optimizer.saved(self.names)
        return state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if odd := sorted(saved.keys() ^ self.state_dict().keys()):
            raise ValueError(f"only one of them has optimizer state for {', '.join(odd[:5])}")
        self.counts = {key: saved[key] for key in self.counts}
        for optimizer in self.optimizers:
            optimizer.restore(saved, self.names)
