"""Timing this machine: at a stock layer, before there is a model, and then in a warm-up run that is thrown away."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from steadygpt.data.loader import Data
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.evaluation import score_rows
from steadygpt.fast.training import speed_up
from steadygpt.keys import Settings

YARDSTICKS = {"cpu": (2048, 128), "mps": (8192, 512), "cuda": (32768, 768)}  # tokens and width
YARDSTICK_SECONDS = 0.2
WARM_UPS = 2  # repetitions that allocate, compile and choose their kernels
# train.py's: from a model, its data and the settings, a function that takes one step on the rows that it is given.
Stepper = Callable[[Any, Data, Any, Device, World], Callable[[range], object]]
SAVING = 0.02  # seconds by which a checkpoint holds the loop up
ENDING = 0.3  # seconds for the last save, the sample and the exit
ENDING_PER_PARAMETER = 4e-8  # and how those grow
QUICK_STEP = 1e11  # FLOPs. A dry run takes no step that is larger.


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


@dataclass
class Costs:
    step: float
    row: float  # of validation
    held_out: int  # rows that there are to validate on
    parameters: int
    check: float = 0.0  # of the first batch

    def validation(self, cfg: Settings) -> float:
        return self.row * min(self.held_out, cfg.eval_iters * cfg.batch_size) + SAVING

    def last_rows(self, cfg: Settings) -> int:
        return min(self.held_out, max(1, cfg.final_eval_tokens // cfg.model.block_size))

    def besides_steps(self, cfg: Settings, validations: int) -> float:
        """`validations` leaves out the one at step 0."""
        ending = ENDING + ENDING_PER_PARAMETER * self.parameters
        return self.check + (1 + validations) * self.validation(cfg) + self.row * self.last_rows(cfg) + ending

    def total(self, cfg: Settings, steps: int) -> float:
        return steps * self.step + self.besides_steps(cfg, math.ceil(steps / cfg.eval_interval))


@dataclass
class WarmUpRun:
    """Times the real step and the real validation, on a model that is then thrown away."""

    make_model: Callable[[Settings], Any]
    stepper: Stepper
    dataset: Dataset
    scratch: Path | None
    device: Device
    world: World
    pretrained: bool

    def measure(self, cfg: Settings, seconds: float) -> Costs:
        costs = self.time_a_model(replace(cfg, dry_run=False), seconds)
        gc.collect()  # the model, which the fast paths' wrappers hold in cycles
        return costs

    def time_a_model(self, cfg: Settings, seconds: float) -> Costs:
        device, world, data = self.device, self.world, Data(self.dataset, cfg, self.scratch)
        model = self.make_model(cfg)
        parameters = sum(p.numel() for p in model.parameters())
        findings = speed_up(model, cfg, device, self.pretrained)
        world.parallelize(model, cfg.parallel, device.where)
        take_step = self.stepper(model, data, cfg, device, world)
        rows = (range(first, first + cfg.rows_per_step) for first in itertools.count(0, cfg.rows_per_step))
        step = typical_seconds(lambda: take_step(next(rows)), seconds, device, world)
        if not data.has_text:
            return Costs(step, 0, 0, parameters)

        some = list(data.val.spread(cfg.batch_size * world.size))
        batch = typical_seconds(
            lambda: score_rows(model, data.val, some, cfg.batch_size, data.tokenizer, device, world),
            seconds / 10,
            device,
            world,
        )
        return Costs(step, batch / len(some), data.val.count, parameters, slowest(findings.seconds, world))

    def estimate(self, cfg: Settings, size: dict[str, Any]) -> Costs:
        """For a dry run, which compiles nothing and joins no other rank, and whose model may not fit here."""
        flops = size["total_flops"] / size["steps"]
        if flops <= QUICK_STEP and size["estimated_gb_per_device"] < 1 and self.world.size == 1:
            return self.measure(replace(cfg, compile=False), seconds=0.3)
        step = flops / self.world.size / layer_flops(self.device, World(), cfg.model.n_embd)
        row = step / cfg.rows_per_step / 3  # the backward pass is two thirds
        data = Data(self.dataset, cfg)
        return Costs(step, row, data.val.count if data.has_text else 0, size["parameters"])
