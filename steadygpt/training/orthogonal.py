"""Muon's orthogonalisation, batched over matrices of one shape and shared out between ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Push the singular values of each matrix in (n, rows, columns) towards 1: five Newton-Schulz steps.
    Their products are in `dtype`. Even fp16 will do, since after the division no number is far above 1."""
    a, b, c = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients, with the steepest rise from zero
    tall = matrices.size(1) > matrices.size(2)
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.to(dtype or x.dtype)
    x = x.mT.contiguous() if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).type_as(matrices)


def orthogonalize_replicas(matrices: Tensor, rank: int, ranks: int, dtype: torch.dtype | None = None) -> Tensor:
    """Under DDP every rank holds every matrix. Each does its share, and all gather the results."""
    share = math.ceil(len(matrices) / ranks)
    padded = F.pad(matrices, (0, 0, 0, 0, 0, share * ranks - len(matrices)))
    mine = orthogonalize(padded[rank * share : (rank + 1) * share], dtype).contiguous()
    dist.all_gather(list(padded.split(share)), mine)
    return padded[: len(matrices)]


def orthogonalize_shards(shards: Tensor, rows: int, ranks: int, dtype: torch.dtype | None = None) -> Tensor:
    """Under FSDP every rank holds some rows of every matrix. Trade them for whole matrices, and back."""
    n, my_rows, columns = shards.shape
    share, height = math.ceil(n / ranks), math.ceil(rows / ranks)
    outgoing = F.pad(shards, (0, 0, 0, height - my_rows, 0, share * ranks - n))  # zero rows stay zero
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    whole = incoming.view(ranks, share, height, columns).transpose(0, 1).flatten(1, 2)  # (share, rows, columns)
    done = orthogonalize(whole, dtype).unflatten(1, (ranks, height)).transpose(0, 1).flatten(0, 1)
    dist.all_to_all_single(incoming, done.contiguous())
    return incoming[:n, :my_rows]
