"""The messages that a run prints when it starts, after an error and when it ends."""

from __future__ import annotations

from typing import TYPE_CHECKING

from steadygpt.cli import as_flags
from steadygpt.errors import notice
from steadygpt.plan.time_budget import max_epochs, plans_length
from steadygpt.run.checkpoint import checkpoint_folders
from steadygpt.run.resume import is_branch
from steadygpt.settings import count_table_weights

if TYPE_CHECKING:
    from steadygpt.run.run import Run

SPEEDRUN_HINT = "(--arch=speedrun often learns faster, but exports only with --format=hf_code.)"


def count_epochs(run: Run, rows: int) -> float:
    return rows / run.data.train.per_epoch(run.cfg.rows_per_step)


def describe(run: Run) -> str:
    cfg = run.cfg
    lines = [f"{run.record['parameters']:,} parameters, {'about ' if run.clock else ''}{cfg.max_iters:,} steps"]
    if run.data.has_text:
        epochs = count_epochs(run, cfg.max_iters * cfg.rows_per_step)
        lines[0] += f", {epochs:.2f} epochs of {run.data.dataset.train.length:,} tokens"
        lines.append(f"each evaluation scores {run.validation_tokens:,} tokens")
        if run.last_is_best:
            lines[1] += ", too few to compare checkpoints, so the last checkpoint counts as the best"
    lines.append(
        f"device {cfg.device}, dtype {cfg.dtype}, compile {str(cfg.compile).lower()}, batching {cfg.batching}, "
        f"processes {run.world.size}"
    )
    return "\n".join(lines)


def recovery_advice(run: Run, diverged: bool) -> str:
    """How to resume after an error, given the checkpoints that exist."""
    path, progress = run.dir.path, run.progress
    steps = sorted(checkpoint_folders(path))
    if diverged and progress.best_step is not None and progress.best_value is not None:
        has_learnt = progress.has_learnt(progress.best_value, run.metric, run.cfg.model.vocab_size)
        steps = [step for step in steps if has_learnt and step <= progress.best_step]  # later ones may be ruined
    if diverged and steps:
        advice = f"Branch from one of the steps {steps}, with a lower learning rate: "
        advice += f"--init_from={path} --checkpoint=STEP --out_dir=NEW --learning_rate=..."
    elif diverged:
        advice = "It has no usable checkpoint. Start it again with a lower --learning_rate and --overwrite=true."
    elif steps:
        advice = f"The run is saved up to step {steps[-1]}. To resume: --init_from=resume --out_dir={path}"
    else:
        advice = "The run has no checkpoint yet, so the same command starts it again."
    if replaced := run.dir.replaced_runs():
        advice += f"\nThe previous run is intact in {', '.join(map(str, replaced))}."
    return advice


def closing_warning(run: Run) -> str:
    if run.progress.history.leak:
        return f"its losses can't be trusted: {run.progress.history.leak}"
    return run.progress.metric_warning(run.metric, run.cfg.model.vocab_size)


def summarize(run: Run, trained: bool) -> str:
    """`trained` is false if this command had no step to take."""
    path, progress = run.dir.path, run.progress
    if (run.finished or progress.history.leak) and (warning := closing_warning(run)):
        notice(f"warning: {path} has {'finished' if run.finished else 'stopped'}, but {warning}")
    state = ("" if trained else "has already ") + ("finished" if run.finished else "stopped")
    summary = f"{path} {state} at step {progress.step}, after {progress.tokens:,} tokens."
    if progress.best_step is not None:
        summary += f" Its best checkpoint is step {progress.best_step}."
    if not run.finished:
        return f"{summary} To resume: --init_from=resume --out_dir={path}"
    if not trained:
        summary += " To train further, add --init_from=resume and a larger --max_iters."
    return f"{summary}\n{advise_next_run(run)}" if run.cfg.minutes else summary


def advise_next_run(run: Run) -> str:
    limit, remedy = find_limit(run)
    if run.cfg.model.arch == "modern" and not run.record["pretrained"]:
        return f"{limit} {SPEEDRUN_HINT} {remedy}"
    return f"{limit} {remedy}"


def find_limit(run: Run) -> tuple[str, str]:
    """What limits a --minutes run (its text, its size or its time), and what to try next."""
    asked, epochs = run.record["asked"], count_epochs(run, run.progress.rows)
    if epochs >= 0.75 * max_epochs(run.cfg, run.record["pretrained"]):
        limit = f"The model is limited by its text, which it has read {epochs:.1f} times."
        return limit, "Train on more text, in a new --out_dir."
    tokens_per_parameter = run.progress.tokens / (run.record["parameters"] - count_table_weights(run.cfg.model))
    if tokens_per_parameter > 20 and not run.record["plan"].keys() & {"n_layer", "n_embd"}:
        limit = f"The model is limited by its size: it has seen {tokens_per_parameter:,.0f} tokens per parameter."
        return limit, "Train a larger model, in a new --out_dir."
    limit = f"The model is limited by its training time, which allowed {epochs:.2g} epochs."
    if not plans_length(asked):
        return limit, f"Train with a larger {'--epochs' if 'epochs' in asked else '--max_iters'}, in a new --out_dir."
    if is_branch(run.cfg):
        return limit, "Start the run that it branched from again, with more --minutes and a new --out_dir."
    minutes = 2 * run.cfg.minutes
    longer = asked | {"minutes": minutes, "out_dir": f"{run.dir.path}-{minutes:g}min"}
    return limit, f"For a new run with twice the time: {as_flags(longer)}"
