"""Any torch.optim.Optimizer, made to skip a step and to resume exactly."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from steadygpt.distributed import World, is_sharded
from steadygpt.training.optimizers import Group


class FromTorch:
    def __init__(self, optimizer: torch.optim.Optimizer, label: str, world: World) -> None:
        self.optimizer, self.label, self.world = optimizer, label, world
        self.params = [p for group in optimizer.param_groups for p in group["params"]]  # as torch numbers them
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
        groups = [changed(now, first) for now, first in zip(saved["param_groups"], self.first_groups, strict=True)]
        return {self.label: saved | {"state": state, "param_groups": groups}}

    def restore(self, saved: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        own, numbers = saved[self.label], {names[p]: number for number, p in enumerate(self.params)}
        state = {numbers[name]: value for name, value in own["state"].items()}
        groups = [first | now for first, now in zip(self.first_groups, own["param_groups"], strict=True)]
        self.optimizer.load_state_dict(own | {"state": state, "param_groups": groups})
        # That has cast each tensor to its parameter's type, and has sharded none.
        for number, values in state.items():
            p = self.params[number]
            for key, value in values.items():
                if isinstance(value, Tensor) and key != "step":
                    self.optimizer.state[p][key] = self.beside(p, value)

    def beside(self, p: Tensor, value: Tensor) -> Tensor:
        if is_sharded(p) and not is_sharded(value) and value.shape == p.shape:
            return self.world.fill(torch.empty_like(p, dtype=value.dtype), value)
        return value.to(p.device)


def changed(now: Group, first: Group) -> Group:
    """Some optimizers keep state in their groups. What they leave alone is a setting, which a resume may change."""
    return {
        key: value
        for key, value in now.items()
        if key != "lr" and (isinstance(value, Tensor) or key not in first or value != first[key])
    }
