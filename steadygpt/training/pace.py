"""How fast this machine is: at a stock layer, before there is a model, and then at the run's own steps."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional as F

from steadygpt.device import Device
from steadygpt.distributed import World

YARDSTICKS = {"cpu": (2048, 128), "mps": (8192, 512), "cuda": (32768, 768)}  # tokens and width
YARDSTICK_SECONDS = 0.2
WARM_UPS = 2  # repetitions that allocate, compile and choose their kernels


def seconds_of(work: Callable[[], object], device: Device) -> float:
    start = time.perf_counter()
    work()
    if device.device != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def slowest(seconds: float, world: World) -> float:
    """One figure for all ranks, so that whatever is worked out from it is agreed too."""
    return world.max(round(seconds * 1e9))[0] / 1e9


def layer_flops(device: Device, world: World, width: int = 0) -> float:
    """The best FLOP/s of all ranks together, through a norm and a gated MLP."""
    tokens, usual_width = YARDSTICKS[device.where.type]
    width = width or usual_width
    tokens = max(256, min(tokens, tokens * usual_width**2 // width**2))  # so that a wide one is no slower to time
    x = torch.ones(tokens, width, device=device.where)
    matrix = torch.ones(width, width, device=device.where)

    def layer() -> None:
        with device.autocast():
            normed = F.rms_norm(x, (width,))
            x + F.linear(F.silu(F.linear(normed, matrix)) * F.linear(normed, matrix), matrix)

    seconds = min(repeat(layer, YARDSTICK_SECONDS, device, world))  # a new process's first are up to ten times slower
    return world.size * 6 * tokens * width**2 / seconds


def typical_seconds(work: Callable[[], object], lasting: float, device: Device, world: World) -> float:
    return statistics.median(repeat(work, lasting, device, world))


def repeat(work: Callable[[], object], lasting: float, device: Device, world: World) -> list[float]:
    """The seconds of as many repetitions as fill `lasting`, which is as many on every rank."""
    for _ in range(WARM_UPS):
        work()
    times: list[float] = []
    while sum(times) < lasting:
        times.append(slowest(seconds_of(work, device), world))
    return times
