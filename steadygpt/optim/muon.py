"""Muon, an optimizer for weight matrices: https://kellerjordan.github.io/posts/muon/.

It is SGD with Nesterov momentum, except that each matrix's update is orthogonalised first. A raw gradient is dominated
by a few directions, and setting all its singular values near 1 lets the others learn as fast.
Matrices of the same shape are processed as one batch, which is divided between the ranks.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from steadygpt.distributed import World, is_sharded, local
from steadygpt.errors import BadInput
from steadygpt.optim.step import DeviceOptimizer, Group


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Push the singular values of each matrix in (n, rows, columns) towards 1, with five Newton-Schulz iterations.
    The matmuls run in `dtype`. Even fp16 is safe, because no value is far above 1 after normalising."""
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, which raise small singular values fastest
    tall = matrices.size(1) > matrices.size(2)
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(dtype or x.dtype)
    x = x.mT.contiguous() if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).type_as(matrices)


def orthogonalize_replicas(matrices: Tensor, rank: int, ranks: int, dtype: torch.dtype | None = None) -> Tensor:
    """Under DDP every rank holds every matrix. Each orthogonalises some, and they all-gather the results."""
    share = math.ceil(len(matrices) / ranks)
    padded = F.pad(matrices, (0, 0, 0, 0, 0, share * ranks - len(matrices)))
    mine = orthogonalize(padded[rank * share : (rank + 1) * share], dtype).contiguous()
    dist.all_gather(list(padded.split(share)), mine)
    return padded[: len(matrices)]


def orthogonalize_shards(shards: Tensor, rows: int, ranks: int, dtype: torch.dtype | None = None) -> Tensor:
    """Under FSDP every rank holds some rows of every matrix. An all-to-all gives each rank some whole matrices
    to orthogonalise, and a second one returns the rows."""
    n, my_rows, columns = shards.shape
    share, height = math.ceil(n / ranks), math.ceil(rows / ranks)
    outgoing = F.pad(shards, (0, 0, 0, height - my_rows, 0, share * ranks - n))  # zero rows stay zero
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    whole = incoming.view(ranks, share, height, columns).transpose(0, 1).flatten(1, 2)  # (share, rows, columns)
    done = orthogonalize(whole, dtype).unflatten(1, (ranks, height)).transpose(0, 1).flatten(0, 1)
    dist.all_to_all_single(incoming, done.contiguous())
    return incoming[:n, :my_rows]


def is_matrix(module: nn.Module, p: Tensor) -> bool:
    """Whether a module's parameter multiplies vectors: a weight (out, in), or a stack of them (experts, out, in)."""
    table_or_filter = isinstance(module, nn.Embedding | nn.modules.conv._ConvNd)
    return p.ndim >= 2 and min(p.shape[-2:]) > 1 and not table_or_filter


def block_matrices(blocks: nn.Module) -> set[Tensor]:
    return {p for module in blocks.modules() for p in module.parameters(recurse=False) if is_matrix(module, p)}


class Muon(DeviceOptimizer):
    """`dtype` is the run's dtype, which the Newton-Schulz matmuls use."""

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
        for same_shape in by_shape.values():
            self.update_same_shape(group, same_shape, ok)

    def update_same_shape(self, group: Group, params: list[Tensor], ok: Tensor) -> None:
        first = params[0]
        rows, columns = first.shape[-2:]
        stack = local(first).new_empty((len(params), *local(first).shape), dtype=self.stack_dtype)
        share = ok * (1 - group["momentum"])  # zero on a skipped step, which leaves the momentum as it was
        for slot, p in zip(stack, params, strict=True):
            grad = local(p.grad).nan_to_num_(0, 0, 0)
            momentum = local(self.state[p]["momentum"]).lerp_(grad, share)
            slot.copy_(grad.lerp(momentum, group["momentum"]))  # Nesterov momentum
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
