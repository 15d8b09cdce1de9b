"""GuardedOptimizer runs several optimizers as one. It adds fp16 loss scaling and gradient clipping, and skips any step
whose loss or gradient isn't finite.

The decision to skip is made on the device, so a step with our own optimizers needs no GPU sync. They don't subclass
torch.optim.Optimizer, because constructing one imports the compiler, which adds two seconds to every start.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from steadygpt.distributed import World, is_sharded, local
from steadygpt.errors import BadInput, Diverged, RunFailed, notice
from steadygpt.keys import Settings

if TYPE_CHECKING:
    from model import GPT

Group = dict[str, Any]  # as in torch.optim: params, lr and weight_decay; and a name
MAX_SKIPS = 5  # non-finite steps in a row that end a run
GROWTH_INTERVAL = 1000  # good fp16 steps before the loss scale doubles


class DeviceOptimizer:
    """The base class of our own optimizers."""

    def __init__(self, groups: Iterable[Group], **defaults: Any) -> None:
        self.param_groups = [defaults | group for group in groups]
        # Under FSDP each tensor is sharded like its parameter.
        self.state = {p: self.new_state(p) for group in self.param_groups for p in group["params"]}

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        raise NotImplementedError

    def step(self, ok: Tensor) -> None:
        """`ok` is a boolean on the device. If it is false, neither the weights nor the state may change."""
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self.update(group, params, ok)

    def saved(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {f"{names[p]}/{key}": value for p, state in self.state.items() for key, value in state.items()}

    def restore(self, saved: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        for p, state in self.state.items():
            state.update({key: saved[f"{names[p]}/{key}"] for key in state})


Optimizer = DeviceOptimizer | torch.optim.Optimizer


class TorchOptimizer:
    """Adapts a fork's torch.optim.Optimizer. It syncs with the GPU once a step, and can't take a closure, as LBFGS
    would need."""

    def __init__(self, optimizer: torch.optim.Optimizer, label: str, world: World) -> None:
        self.optimizer, self.label, self.world = optimizer, label, world
        self.params = [p for group in optimizer.param_groups for p in group["params"]]  # in torch's order
        self.first_groups = copy.deepcopy(optimizer.state_dict()["param_groups"])

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    def step(self, ok: Tensor) -> None:
        if ok:  # the host waits for the device here
            self.optimizer.step()

    def saved(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        saved = self.optimizer.state_dict()
        state = {names[self.params[number]]: value for number, value in saved["state"].items()}
        groups = [changed_keys(now, first) for now, first in zip(saved["param_groups"], self.first_groups, strict=True)]
        return {self.label: saved | {"state": state, "param_groups": groups}}

    def restore(self, saved: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        own, numbers = saved[self.label], {names[p]: number for number, p in enumerate(self.params)}
        state = {numbers[name]: value for name, value in own["state"].items()}
        groups = [first | now for first, now in zip(self.first_groups, own["param_groups"], strict=True)]
        self.optimizer.load_state_dict(own | {"state": state, "param_groups": groups})
        # load_state_dict casts each tensor to its parameter's dtype, and doesn't shard it. So set them again.
        for number, values in state.items():
            p = self.params[number]
            for key, value in values.items():
                if isinstance(value, Tensor) and key != "step":
                    self.optimizer.state[p][key] = self.place_like(p, value)

    def place_like(self, p: Tensor, value: Tensor) -> Tensor:
        if is_sharded(p) and not is_sharded(value) and value.shape == p.shape:
            return self.world.fill(torch.empty_like(p, dtype=value.dtype), value)
        return value.to(p.device)


def changed_keys(now: Group, first: Group) -> Group:
    """The entries that an optimizer has changed in its group are state. The rest are settings, and aren't saved."""
    return {
        key: value
        for key, value in now.items()
        if key != "lr" and (isinstance(value, Tensor) or key not in first or value != first[key])
    }


class GuardedOptimizer:
    def __init__(self, model: GPT, optimizers: Optimizer | Iterable[Optimizer], cfg: Settings, world: World) -> None:
        self.model, self.world = model, world
        self.names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self.optimizers: list[DeviceOptimizer | TorchOptimizer] = []
        self.kinds: list[str] = []  # the optimizer's class name, for each parameter group
        for number, optimizer in enumerate([optimizers] if isinstance(optimizers, Optimizer) else optimizers):
            kind = type(optimizer).__name__
            self.kinds += [kind] * len(optimizer.param_groups)
            for group in optimizer.param_groups:
                group.setdefault("lr_scale", float(group.get("lr", cfg.learning_rate)) / cfg.learning_rate)
                group["lr"] = cfg.learning_rate * group["lr_scale"]
            if isinstance(optimizer, DeviceOptimizer):
                self.optimizers.append(optimizer)
            else:
                self.optimizers.append(TorchOptimizer(optimizer, f"{kind}.{number}", world))
        self.params = [p for group in self.param_groups for p in group["params"]]
        self.check_param_groups()
        self.frozen = self.names.keys() - set(self.params)
        self.scales_loss = cfg.dtype == "float16"
        device = self.params[0].device
        self.counts = {key: torch.zeros((), dtype=torch.int64, device=device) for key in ("skipped", "streak", "clean")}
        self.counts["loss_scale"] = torch.ones((), device=device)
        self.reset_scale()
        self.reported = 0  # skipped steps that the user has been warned about
        self.steps_started = 0  # calls of step() in this process, even one that raised an error

    @property
    def param_groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def check_param_groups(self) -> None:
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
        """One line for each parameter group, with its size, optimizer and learning rate."""
        lines = []
        for kind, group in zip(self.kinds, self.param_groups, strict=True):
            if count := sum(p.numel() for p in group["params"]):
                rates = f"peak learning rate {group['lr']:.3g}, weight decay {group.get('weight_decay', 0):.3g}"
                lines.append(f"  {group.get('name', 'group'):<9} {count:>13,} parameters: {kind}, {rates}")
        return "\n".join(lines)

    def reset_scale(self) -> None:
        self.counts["loss_scale"].fill_(2.0**16 if self.scales_loss else 1.0)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call backward() on. In fp16 it is scaled up, so that small gradients don't underflow."""
        return loss * self.counts["loss_scale"] if self.scales_loss else loss

    def gradients(self) -> list[Tensor]:
        """All gradients as dense tensors: this process's shards under FSDP, and the values of a sparse gradient."""
        gradients = []
        for p in self.names:
            if p.grad is not None and p.grad.is_sparse:
                p.grad = p.grad.coalesce()  # adds up the entries of each row
                gradients.append(p.grad.values())
            elif p.grad is not None:
                gradients.append(local(p.grad))
        return gradients

    def unscale_gradients(self) -> None:
        if self.scales_loss:
            torch._foreach_div_(self.gradients(), self.counts["loss_scale"])

    def clip_gradients(self, max_norm: float) -> Tensor:
        """Return the gradient norm before clipping. A `max_norm` of 0 only measures it."""
        gradients = self.gradients()
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        if self.world.sharded:
            norm = self.world.sum_on_device(norm.square()).sqrt()
        if max_norm:
            torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    @torch.no_grad()
    def step(self, loss: Tensor, grad_norm: Tensor, has_targets: Tensor | bool = True) -> None:
        """Update the weights, unless the loss or the gradient isn't finite. A step without targets is skipped too:
        momentum and weight decay alone must not move the weights."""
        if thawed := [self.names[p] for p in self.frozen if p.grad is not None]:
            raise BadInput(
                f"{thawed[0]} was frozen when the optimizers were made, so none of them trains it. "
                "Freeze it after make_optimizers."
            )
        if not self.steps_started:
            self.warn_about_unused_terms()
        self.steps_started += 1
        is_finite = (loss + grad_norm).isfinite()
        for optimizer in self.optimizers:
            optimizer.step(is_finite & has_targets)
        self.count(is_finite, loss.isfinite())

    def warn_about_unused_terms(self) -> None:
        waiting = [term for module in self.model.modules() for term in getattr(module, "added_losses", [])]
        if unused := [name for name, value in waiting if value.requires_grad]:
            notice(
                f"warning: {unused[0]} was given to add_loss, but never reached the loss. Where train.py works out its "
                "own loss from the logits, add model.added_loss(y) to it."
            )

    def zero_grad(self) -> None:
        for p in self.names:
            p.grad = None

    def count(self, ok: Tensor, loss_ok: Tensor) -> None:
        counts, diverged = self.counts, ~ok
        if self.scales_loss:  # an fp16 overflow is routine while the loss scale can still be lowered
            diverged &= ~loss_ok | (counts["loss_scale"] <= 1)
            counts["clean"].add_(1).mul_(ok)
            change = torch.where(ok, 1.0 + (counts["clean"] % GROWTH_INTERVAL == 0), 0.5)
            counts["loss_scale"].mul_(change).clamp_(1, 2.0**24)
        counts["skipped"].add_(diverged)
        # A good step resets the streak, unless it has reached the limit, which check() must still see.
        counts["streak"].add_(diverged).mul_(diverged | (counts["streak"] >= MAX_SKIPS))

    def check(self, step: int) -> None:
        """Read the count of skipped updates on the host, and end a run that has diverged."""
        if self.world.is_parallel and not self.world.sharded:
            self.check_replicas(step)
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

    @torch.no_grad()
    def check_replicas(self, step: int) -> None:
        """DDP relies on every process making the same update. The tolerance allows for rounding differences."""
        sums = torch.stack([p.sum() for p in self.params]).cpu()
        tolerance = 1e-4 * torch.stack(torch._foreach_norm(self.params)).cpu()
        differs = ((sums - self.world.gather(sums)[0]).abs() > tolerance).any()
        if self.world.max(int(differs))[0]:
            raise RunFailed(
                f"By step {step}, the processes' weights differ. An edit changes gradients or weights differently in "
                "each. If it draws random numbers, draw them from a torch.Generator that is seeded with the step."
            )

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
