"""What a run shows as it goes: its rows of metrics, its progress bar, its speed and a profiler's trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from steadygpt.data.loader import Step
from steadygpt.errors import BadInput, notice
from steadygpt.evaluation import Score
from steadygpt.plan.dry_run import flops_per_token
from steadygpt.progress_bar import Bar
from steadygpt.run.metrics import Metrics, Speedometer, profiler
from steadygpt.run.progress import Progress
from steadygpt.run.run import Run

if TYPE_CHECKING:
    from model import GPT


@dataclass
class Monitor:
    run: Run[Any]
    metrics: Metrics
    speed: Speedometer
    bar: Bar
    mark_step: Callable[[], None]  # for the profiler
    has_loss: bool = True  # the last step had something to predict

    def count(self, step: Step) -> None:
        self.has_loss = step.targets > 0
        self.speed.count(step.tokens, step.positions)
        self.bar.advance(1, quiet=True)
        self.mark_step()

    def log(self, row: Mapping[str, Any]) -> None:
        """A training row, of numbers or one-element tensors. The host waits for the device here."""
        progress = self.run.progress
        numbers = {name: float(value.detach() if hasattr(value, "detach") else value) for name, value in row.items()}
        if not self.has_loss:
            numbers["loss"] = math.nan
        where, speed = {"step": progress.step, "tokens": progress.tokens}, self.speed.read()
        if taken := sorted(numbers.keys() & {*where, *speed, "val_loss", "val_bpb"}):
            raise BadInput(f"metrics.jsonl has a field called {taken[0]} already. Give yours another name.")
        self.metrics.log(**where, **numbers, **speed)
        steps_left = self.run.settings.schedule.max_iters - progress.step
        self.bar.show(f"loss {numbers['loss']:.4f}, {self.speed}", self.speed.step_seconds * steps_left)

    def log_validation(self, usual: Score, final: Score | None = None) -> None:
        """A run's last row holds its `final` score, and beside it the one that continues the curve."""
        step, score = self.run.progress.step, final or usual
        scores = {"val_loss": score.loss, "val_bpb": score.bpb}
        if final:
            scores |= {"curve_loss": usual.loss, "curve_bpb": usual.bpb}
        self.metrics.log(step=step, tokens=self.run.progress.tokens, **scores, elapsed=self.speed.elapsed())
        self.run.progress.history.validated = step
        notice(f"step {step}: val_loss {score.loss:.4f}, {score.bpb:.4f} bits a byte, on {score.tokens:,} tokens")

    def progress(self) -> Progress:
        """As it stands, with the time spent."""
        return replace(self.run.progress, elapsed=self.speed.elapsed())


@contextlib.contextmanager
def monitoring(run: Run[Any], model: GPT) -> Iterator[Monitor]:
    s, folder = run.settings, run.folder
    with (
        contextlib.closing(Metrics(folder.path, s.report, run.record, folder.writes)) as metrics,
        Bar("training", s.schedule.max_iters, "step", run.progress.step) as bar,
        profiler(folder.path / "trace.json" if s.run.profile and folder.writes else None) as mark_step,
    ):
        speed = Speedometer(run.progress.elapsed, flops_per_token(model, s.model.block_size), s.device, run.world.size)
        try:
            yield Monitor(run, metrics, speed, bar, mark_step)
        finally:
            run.progress.elapsed = speed.elapsed()
