"""Multi-process training under torchrun: ranks, collective operations, DDP and FSDP2."""

from __future__ import annotations

import contextlib
import math
import os
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from steadygpt.errors import BadInput, RunFailed

if TYPE_CHECKING:
    from model import GPT

TIMEOUT = timedelta(minutes=20)  # a rank that is silent for this long ends the job


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # detects a DTensor without importing it, which is slow


def local(tensor: Any) -> Tensor:
    """This rank's shard of a tensor, as a view. A tensor that isn't sharded is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def gather_full(tensor: Any) -> Tensor:
    """Gather a tensor's shards. Under FSDP every rank must call this."""
    tensor = tensor.detach()
    if not is_sharded(tensor):
        return tensor
    if tensor.placements[0].is_shard(dim=0):  # FSDP shards parameters and optimizer state by rows
        return gather_rows(local(tensor), len(tensor))
    return tensor.full_tensor()


def gather_rows(mine: Tensor, rows: int) -> Tensor:
    """This avoids DTensor.full_tensor. In torch 2.13 its coalesced all-gather has a race between gloo's threads, which
    sometimes corrupts the heap and kills the process."""
    ranks = dist.get_world_size()
    height = math.ceil(rows / ranks)
    padded = mine.new_zeros(height, *mine.shape[1:])  # the last ranks may hold fewer rows, or none
    padded[: len(mine)] = mine
    gathered = mine.new_empty(ranks * height, *mine.shape[1:])
    dist.all_gather(list(gathered.split(height)), padded)
    return gathered[:rows]


def fresh_store(store: Any, rank: int, size: int) -> Any:
    """Return an unused namespace in torchrun's store, which still holds the dead workers' addresses after a restart.

    The restart count can't be the prefix, because it can differ between nodes. So rank 0 picks a random prefix. Each
    other rank posts a random key, and rank 0 writes the prefix under that key.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(name).decode()
        store.set(f"{name}/has/{rank}", "yes")
        return dist.PrefixStore(name, store)
    waiting, deadline = list(range(1, size)), time.monotonic() + TIMEOUT.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"{name}/has/{other}"])]:
        if time.monotonic() > deadline:
            raise RunFailed(f"Ranks {waiting} never started. Look at their nodes' logs.")
        for other in waiting:
            store.set(store.get(f"asks/{other}").decode(), name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


class OwnForward(nn.Module):
    """The module that DDP wraps. It calls the class's forward, because call_through_ddp replaces the instance's."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).forward(self.model, *args, **kwargs)


def call_through_ddp(model: nn.Module) -> None:
    """Make model(...) go through DDP in training, so that train.py needs no separate wrapper object."""
    # A step may leave parameters unused, such as an expert that no token chose. torch warns once if it finds none.
    ddp = nn.parallel.DistributedDataParallel(
        OwnForward(model), gradient_as_bucket_view=True, find_unused_parameters=True
    )

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self is model and self.training and torch.is_grad_enabled():  # a copy of the model has this method too
            return ddp(*args, **kwargs)
        return type(self).forward(self, *args, **kwargs)

    vars(model).update(forward=MethodType(forward, model), no_sync=lambda: ddp.no_sync())


@dataclass
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    restarted: bool = False  # torchrun or Slurm is repeating the command after a failure
    store: Any = None  # the rendezvous store
    sharded: bool = False
    host_group: Any = None  # a gloo group for flags and counts, so that exchanging them never waits for a GPU

    @classmethod
    def from_environment(cls) -> World:
        get = os.environ.get
        world = cls(restarted=any(get(f"{by}_RESTART_COUNT", "0") != "0" for by in ("TORCHELASTIC", "SLURM")))
        if "MASTER_ADDR" in os.environ:
            world.rank, world.size = int(get("RANK", 0)), int(get("WORLD_SIZE", 1))
            world.local_rank = int(get("LOCAL_RANK", 0))
        if world.size > 1 and get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            agent_store, _, _ = next(dist.rendezvous("env://", timeout=TIMEOUT))
            world.store = fresh_store(agent_store, world.rank, world.size)
            if world.rank == 0:  # torchrun counts no restart on a node whose own workers didn't fail
                world.store.set("restarted", str(agent_store.add("attempts", 1) > 1 or world.restarted))
            world.restarted = world.store.get("restarted") == b"True"
        return world

    @property
    def is_parallel(self) -> bool:
        return self.size > 1

    def connect(self, backend: str) -> None:
        if self.is_parallel and not self.host_group:  # planning for --minutes may have connected already
            dist.init_process_group(backend, store=self.store, rank=self.rank, world_size=self.size, timeout=TIMEOUT)
            self.host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)

    def close(self) -> None:
        if self.host_group:
            dist.barrier(self.host_group)  # torchrun kills the other ranks when one exits, so wait for the last save
            dist.destroy_process_group()

    def sum(self, *counts: int) -> list[int]:
        return self._reduce(counts, dist.ReduceOp.SUM) if self.is_parallel else list(counts)

    def max(self, *counts: int) -> list[int]:
        return self._reduce(counts, dist.ReduceOp.MAX) if self.is_parallel else list(counts)

    def min(self, *counts: int) -> list[int]:
        return self._reduce(counts, dist.ReduceOp.MIN) if self.is_parallel else list(counts)

    def _reduce(self, counts: tuple[int, ...], operation: Any) -> list[int]:
        tensor = torch.tensor(counts, dtype=torch.int64)
        dist.all_reduce(tensor, operation, self.host_group)
        return tensor.tolist()

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        if self.is_parallel:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.is_parallel:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def sum_by_name(self, values: Mapping[str, Tensor | float]) -> dict[str, float]:
        """Sum each value over the processes. A name may be missing on some ranks."""
        parts = self.gather({name: float(value) for name, value in values.items()})
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in names}

    @torch.no_grad()
    def fill(self, tensor: Tensor, value: Tensor) -> Tensor:
        """Copy the full `value` into `tensor`. If the tensor is sharded, copy only this rank's rows."""
        if is_sharded(tensor):
            height = math.ceil(len(value) / self.size)
            value = value[self.rank * height : (self.rank + 1) * height]
        local(tensor).copy_(value)
        return tensor

    def place(self, model: GPT, parallel: str, device: torch.device) -> None:
        """Move the model to its device, or under FSDP only this rank's shard."""
        if not self.is_parallel or parallel == "ddp":
            model.to(device)
            return
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(device.type, (self.size,))
        for block in model.blocks:
            fully_shard(block, mesh=mesh)
        root = fully_shard(cast(nn.Module, model), mesh=mesh)  # holds embed and head, which may be tied
        if hasattr(root, "set_reduce_scatter_unused_params"):  # torch 2.11 lacks it
            root.set_reduce_scatter_unused_params(True)
        self.sharded = True

    def parallelize(self, model: GPT, parallel: str, device: torch.device) -> None:
        """Place the model, and make its backward pass average the gradients of all processes."""
        self.place(model, parallel, device)
        if self.is_parallel and not self.sharded:
            call_through_ddp(model)

    def share(self, rows: range, batch_size: int) -> list[range]:
        """This process's share of a step's rows, in micro-batches of at most batch_size."""
        count, left_over = divmod(len(rows), self.size)
        if left_over or not count:
            raise BadInput(f"A step has {len(rows)} rows. Make that a positive multiple of the {self.size} processes.")
        mine = rows[self.rank * count : (self.rank + 1) * count]
        return [mine[first : first + batch_size] for first in range(0, count, batch_size)]

    def reshard(self, model: Any) -> None:
        """After a forward pass with no backward pass, FSDP leaves the root's weights gathered."""
        if hasattr(model, "reshard"):
            model.reshard()

    def gradient_sync(self, model: Any, sync: bool) -> contextlib.AbstractContextManager[Any]:
        """Under DDP, skip the gradient exchange unless `sync`. FSDP exchanges gradients after every micro-batch,
        because delaying that would make each process hold full gradients instead of a shard."""
        if self.is_parallel and not self.sharded and not sync:
            return model.no_sync()
        return contextlib.nullcontext()
