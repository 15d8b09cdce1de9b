"""Muon and AdamW. They have param_groups and state as torch's do, but can skip a step without asking the host.

They are no torch.optim.Optimizer, because building one imports the compiler: two seconds of every start.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from steadygpt.distributed import World, is_sharded, local
from steadygpt.errors import BadInput
from steadygpt.training.orthogonal import orthogonalize, orthogonalize_replicas, orthogonalize_shards

Group = dict[str, Any]  # as in torch.optim: params, lr and weight_decay; and a name


def is_matrix(module: nn.Module, p: Tensor) -> bool:
    """Whether a module's parameter multiplies vectors: a weight (out, in), or a stack of them (experts, out, in)."""
    table_or_filter = isinstance(module, nn.Embedding | nn.modules.conv._ConvNd)
    return p.ndim >= 2 and min(p.shape[-2:]) > 1 and not table_or_filter


def block_matrices(blocks: nn.Module) -> set[Tensor]:
    return {p for module in blocks.modules() for p in module.parameters(recurse=False) if is_matrix(module, p)}


class OnDevice:
    def __init__(self, groups: Iterable[Group], **defaults: Any) -> None:
        self.param_groups = [defaults | group for group in groups]
        # Under FSDP each tensor is sharded like its parameter.
        self.state = {p: self.new_state(p) for group in self.param_groups for p in group["params"]}

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        raise NotImplementedError

    def step(self, ok: Tensor) -> None:
        """Unless `ok`, a boolean on the device, neither the weights nor the state may change."""
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self.update(group, params, ok)

    def saved(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        return {f"{names[p]}/{key}": value for p, state in self.state.items() for key, value in state.items()}

    def restore(self, saved: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        for p, state in self.state.items():
            state.update({key: saved[f"{names[p]}/{key}"] for key in state})


class AdamW(OnDevice):
    def __init__(self, groups: Iterable[Group], betas: tuple[float, float], fused: bool = True) -> None:
        super().__init__(groups, betas=betas, eps=1e-8)
        self.fused = fused and not any(p.is_mps for p in self.state)

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        # `updates` is for bias correction alone: a float32 stops counting at 2^24, long after that has reached 1.
        return {"mean": torch.zeros_like(p), "square": torch.zeros_like(p), "updates": torch.zeros((), device=p.device)}

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        if not (self.fused or ok):  # only the fused kernel can skip without asking the host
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


class Muon(OnDevice):
    """Momentum, orthogonalised. `dtype` is the run's, and that of the matmuls."""

    def __init__(self, groups: Iterable[Group], world: World, dtype: torch.dtype, momentum: float = 0.9) -> None:
        super().__init__(groups, momentum=momentum)
        self.world, self.dtype = world, dtype
        self.stack_dtype = torch.float32 if dtype == torch.float16 else dtype  # in fp16 a momentum would underflow

    def new_state(self, p: Tensor) -> dict[str, Tensor]:
        if p.ndim < 2:
            raise BadInput(f"Muon takes matrices, and not a parameter of shape {tuple(p.shape)}. Give that to AdamW.")
        return {"momentum": torch.zeros_like(p)}

    def update(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        by_shape = defaultdict(list)
        for p in params:
            by_shape[p.shape].append(p)
        for alike in by_shape.values():
            self.update_alike(group, alike, ok)

    def update_alike(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        first = params[0]
        rows, columns = first.shape[-2:]
        stack = local(first).new_empty((len(params), *local(first).shape), dtype=self.stack_dtype)
        share = ok * (1 - group["momentum"])  # zero on a skipped step, which leaves the momentum as it was
        for slot, p in zip(stack, params, strict=True):
            grad = local(p.grad).nan_to_num_()
            momentum = local(self.state[p]["momentum"]).lerp_(grad, share)
            slot.copy_(grad.lerp_(momentum, group["momentum"]))  # Nesterov's look ahead
        matrices = stack.flatten(0, -3)  # each expert of a stack counts as a matrix
        if is_sharded(first) and first.ndim == 2:
            updates = orthogonalize_shards(matrices, rows, self.world.size, self.dtype)
        elif self.world.is_parallel and not is_sharded(first):
            updates = orthogonalize_replicas(matrices, self.world.rank, self.world.size, self.dtype)
        else:  # one process, or shards that hold whole experts
            updates = orthogonalize(matrices, self.dtype)
        keep = 1 - ok * (group["lr"] * group["weight_decay"])
        rate = ok * (group["lr"] * max(1, rows / columns) ** 0.5)
        for p, update in zip(params, updates.unflatten(0, stack.shape[:-2]), strict=True):
            local(p).mul_(keep).addcmul_(update, rate, value=-1)
