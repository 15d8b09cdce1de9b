"""What the parts of a run cost in seconds, timed on a model that is then thrown away."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from steadygpt.datasets.batching import Rows, Step, validation_rows
from steadygpt.datasets.token_files import Dataset
from steadygpt.distributed import World
from steadygpt.runs import planning
from steadygpt.runs.origin import Origin
from steadygpt.runs.planning import Settings
from steadygpt.scoring.loss import evaluate
from steadygpt.training import pace

# train.py's: readies a model as the run would, and returns a function that takes one step. The bool is `pretrained`.
Stepper = Callable[[Any, Settings[Any], World, bool], Callable[[Step], object]]
SAVING = 0.02  # seconds by which a checkpoint holds the loop up
ENDING = 0.3  # seconds for the last save, the sample and the exit
ENDING_PER_PARAMETER = 4e-8  # and how those grow
QUICK_STEP = 1e11  # FLOPs. A dry run takes no step that is larger.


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
class Rehearsal:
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
        step = pace.typical_seconds(lambda: take(Step.of(next(batches), 0, world)), seconds, s.device, world)

        some = list(held_out.spread(s.batch.batch_size * world.size))
        batch = pace.typical_seconds(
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
        step = flops / self.world.size / pace.layer_flops(s.device, World(), s.model.n_embd)
        row = step / s.batch.rows / 3  # the backward pass is two thirds
        return Costs(step, row, self.held_out(s).count, size["parameters"])
