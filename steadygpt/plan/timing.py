"""Timing this machine: at a stock layer, before there is a model, and then in a warm-up run that is thrown away."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional as F

from steadygpt.data.loader import Rows, Step, validation_rows
from steadygpt.data.token_files import Dataset
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.evaluation import evaluate
from steadygpt.run import planning
from steadygpt.run.origin import Origin
from steadygpt.run.planning import Settings

YARDSTICKS = {"cpu": (2048, 128), "mps": (8192, 512), "cuda": (32768, 768)}  # tokens and width
YARDSTICK_SECONDS = 0.2
WARM_UPS = 2  # repetitions that allocate, compile and choose their kernels
# train.py's: readies a model as the run would, and returns a function that takes one step. The bool is `pretrained`.
Stepper = Callable[[Any, Settings[Any], World, bool], Callable[[Step], object]]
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

    def validation(self, s: Settings[Any]) -> float:
        return self.row * min(self.held_out, s.report.eval_iters * s.batch.batch_size) + SAVING

    def last_rows(self, s: Settings[Any]) -> int:
        return min(self.held_out, max(1, s.report.final_eval_tokens // s.model.block_size))

    def besides_steps(self, s: Settings[Any], validations: int) -> float:
        """`validations` leaves out the one at step 0."""
        ending = ENDING + ENDING_PER_PARAMETER * self.parameters
        return (1 + validations) * self.validation(s) + self.row * self.last_rows(s) + ending

    def total(self, s: Settings[Any], steps: int) -> float:
        return steps * self.step + self.besides_steps(s, math.ceil(steps / s.report.eval_interval))


@dataclass
class WarmUpRun:
    model_class: type[Any]
    stepper: Stepper
    origin: Origin
    data: Dataset
    rows: Rows
    world: World

    def held_out(self, s: Settings[Any]) -> Rows:
        return validation_rows(self.data, s.batch.batching, s.model.block_size)

    def measure(self, s: Settings[Any], seconds: float) -> Costs:
        costs = self.time_a_model(replace(s, run=replace(s.run, dry_run=False)), seconds)
        gc.collect()  # the model, which the fast paths' wrappers hold in cycles
        return costs

    def time_a_model(self, s: Settings[Any], seconds: float) -> Costs:
        world, held_out = self.world, self.held_out(s)
        model = planning.make_model(self.model_class, s, self.origin)
        take = self.stepper(model, s, world, self.origin.pretrained)
        batches = self.rows.training_steps(0, s.train.seed, s.batch, world)
        step = typical_seconds(lambda: take(Step.of(next(batches), 0, world)), seconds, s.device, world)

        some = list(held_out.spread(s.batch.batch_size * world.size))
        batch = typical_seconds(
            lambda: evaluate(model, held_out, some, s.batch.batch_size, self.data.tokenizer, s.device, world),
            seconds / 10,
            s.device,
            world,
        )
        return Costs(step, batch / len(some), held_out.count, sum(p.numel() for p in model.parameters()))

    def estimate(self, s: Settings[Any], size: dict[str, Any]) -> Costs:
        """For a dry run, which compiles nothing and joins no other rank, and whose model may not fit here."""
        flops = size["total_flops"] / size["steps"]
        if flops <= QUICK_STEP and size["estimated_gb_per_device"] < 1 and self.world.size == 1:
            return self.measure(replace(s, train=replace(s.train, compile=False)), seconds=0.3)
        step = flops / self.world.size / layer_flops(s.device, World(), s.model.n_embd)
        row = step / s.batch.rows / 3  # the backward pass is two thirds
        return Costs(step, row, self.held_out(s).count, size["parameters"])
