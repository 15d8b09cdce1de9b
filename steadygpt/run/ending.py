"""How a loop ends: a last save whatever stopped it, and what to tell the user."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from steadygpt.errors import Diverged, notice
from steadygpt.optim.step import GuardedUpdate
from steadygpt.run.checkpoint import checkpoint_folders
from steadygpt.run.progress import Progress
from steadygpt.run.replacing import replaced_runs
from steadygpt.run.saver import Saver


@contextlib.contextmanager
def saving_last(saver: Saver, progress: Progress, update: GuardedUpdate, alone: bool) -> Iterator[None]:
    """Save what the loop left unsaved. After an error, that needs a process that is `alone`: among several, the
    others may be gone, or half-way through an exchange."""
    first_step = progress.step
    saver.last_saved = progress.step, progress.history.validated

    def save() -> None:
        if progress.step == 0 or saver.last_saved == (progress.step, progress.history.validated):
            return
        update.check(progress.step)
        saver.save(progress)
        saver.wait()

    try:
        yield
    except BaseException as error:
        between_updates = update.begun == progress.step - first_step
        if alone and between_updates and not isinstance(error, Diverged):
            try:
                save()
            except Exception as second:  # the first error is the one to end with
                notice(f"warning: step {progress.step} couldn't be saved. {second}")
        raise
    save()


@contextlib.contextmanager
def advising(run: Path, progress: Progress, vocab_size: int) -> Iterator[None]:
    """Add to any error how to go on from what the folder holds by then."""
    try:
        yield
    except BaseException as error:
        diverged = isinstance(error, Diverged)
        error.add_note(advice_on_divergence(run, progress, vocab_size) if diverged else advice(run))
        if replaced := replaced_runs(run):
            error.add_note(f"What this run was to replace is whole, in {', '.join(map(str, replaced))}.")
        raise


def advice_on_divergence(run: Path, progress: Progress, vocab_size: int) -> str:
    steps = sorted(checkpoint_folders(run))
    if progress.best_step is not None and progress.best_loss is not None:  # later ones may be ruined already
        sound = progress.has_learnt(progress.best_loss, vocab_size)
        steps = [step for step in steps if sound and step <= progress.best_step]
    if not steps:
        return "It has no sound checkpoint. Start it again with a lower --learning_rate and --overwrite=true."
    return (
        f"Branch from one of the steps {steps}, with a lower rate: "
        f"--init_from={run} --checkpoint=STEP --out_dir=NEW --learning_rate=..."
    )


def advice(run: Path) -> str:
    steps = sorted(checkpoint_folders(run))
    if steps:
        return f"The run is saved up to step {steps[-1]}. To go on: --init_from=resume --out_dir={run}"
    return "The run has no checkpoint yet, so the same command starts it again."


def summarize(folder: Path, progress: Progress, finished: bool, already: bool) -> str:
    state = "finished" if finished else "stopped"
    if already:
        state = f"has already {state}"
    sentences = [f"{folder} {state} at step {progress.step}, after {progress.tokens:,} tokens."]
    if progress.best_step is not None:
        sentences.append(f"Its best checkpoint is step {progress.best_step}.")
    if not finished:
        sentences.append(f"To go on: --init_from=resume --out_dir={folder}")
    elif already:
        sentences.append("To train further, add --init_from=resume and a larger --max_iters.")
    return " ".join(sentences)
