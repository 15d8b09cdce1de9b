"""Nothing is deleted until what replaces it is safe, and what goes beyond routine pruning is announced."""

from pathlib import Path
from unittest import mock

import pytest
from helpers import (
    ROOT,
    TINY,
    call,
    needs_posix,
    ok,
    prose,
    recorded,
    refused,
    rows,
    run,
    saved_steps,
    state,
    weights_under,
)

from steadygpt.run import run_dir

RUN = Path("out/my")


@pytest.mark.parametrize("rate", ["3e4", "30", "1e3"], ids=["diverges", "finishes worse", "learns nothing"])
def test_an_overwritten_run_stays_until_its_successor_has_finished_well(text, rate):
    ok("train", *TINY, text)
    before, weights, curve = state(RUN), weights_under(RUN), rows(RUN)
    result = call("train", *TINY, text, "--overwrite=true", f"--learning_rate={rate}")
    assert weights <= weights_under(RUN) and "out/my/replaced/1" in result.err
    assert state(RUN / "replaced/1") == before and rows(RUN / "replaced/1") == curve
    assert ok("sample", "--out_dir=out/my/replaced/1", "--max_new_tokens=2").out
    assert "Move it elsewhere" in refused("train", "--init_from=resume", "--out_dir=out/my/replaced/1")
    assert "deleting" not in ok("train", *TINY, text, "--overwrite=true", "--seed=2", "--stop_at=5").err
    assert "None of these runs has finished" in refused("compare", "out") and weights <= weights_under(RUN)
    assert "deleting out/my/replaced/1" in ok("train", "--init_from=resume").err
    assert not (RUN / "replaced").exists() and not weights & weights_under(RUN)


def move_one(source, to, move=run_dir.move_checkpoint):
    if list(RUN.glob("replaced/1/checkpoints/*")):
        raise OSError("No space left on device")
    move(source, to)


def test_a_run_that_was_half_moved_aside_goes_on_whole(text):
    ok("train", *TINY, text, "--stop_at=8")
    with mock.patch.object(run_dir, "move_checkpoint", move_one):
        assert call("train", *TINY, text, "--overwrite=true").status == 1
    assert saved_steps(RUN) == [8]
    ok("train", *TINY, text)
    assert saved_steps(RUN) == [4, 8, 12]


def test_records_left_behind_are_repaired_after_a_half_move_too(text):
    ok("train", *TINY, text, "--stop_at=4")
    with mock.patch.object(run_dir, "write_text", side_effect=OSError("No space left on device")):
        assert call("train", "--init_from=resume", "--max_iters=8").status == 1
    with mock.patch.object(run_dir, "move_checkpoint", move_one):
        assert call("train", *TINY, text, "--overwrite=true").status == 1
    assert saved_steps(RUN) == [8] and recorded(RUN)["max_iters"] == 12
    ok("train", "--init_from=resume")
    assert recorded(RUN)["max_iters"] == 8
    ok("train", "--init_from=resume", "--max_iters=12")
    assert saved_steps(RUN) == [4, 8, 12]


def test_other_data_doesnt_make_a_ruined_run_a_good_one(text):
    ok("train", *TINY, text)
    ok("train", *TINY, text, "--overwrite=true", "--learning_rate=30")
    Path("my.txt").write_text(prose(seed=1), encoding="utf-8")
    assert "no better than guessing" in ok("train", "--init_from=resume", "--max_iters=13").err
    assert saved_steps(RUN / "replaced/1")


def test_each_dataset_gets_a_folder_of_its_own():
    Path("other").mkdir()
    for seed, name in enumerate(["corpus.v1.txt", "corpus.v2.txt", "other/corpus.v1.txt"]):
        Path(name).write_text(prose(seed=seed), encoding="utf-8")
    for name in ("corpus.v1.txt", "corpus.v2.txt"):
        ok("train", *TINY, f"--dataset={name}", "--overwrite=true", "--stop_at=4")
    assert "on other data" in refused("train", *TINY, "--dataset=other/corpus.v1.txt", "--overwrite=true")
    for name, folder in (("corpus.v1.txt", "out/corpus"), ("corpus.v2.txt", "out/corpus.v2.txt")):
        assert f"continuing from {folder}/" in ok("train", *TINY, f"--dataset={name}").err
        assert recorded(folder)["dataset"].endswith(name)


@pytest.mark.slow
@needs_posix
def test_the_advice_on_a_full_disk_goes_on_and_doesnt_overwrite(text):
    # The metrics are the first file to outgrow the limit, after some checkpoints.
    flags = [
        *TINY,
        text,
        "--overwrite=true",
        "--n_layer=1",
        "--n_embd=4",
        "--mlp_width=4",
        "--max_iters=200",
        "--eval_interval=20",
    ]
    fits_the_code = max(path.stat().st_size for path in [*ROOT.glob("*.py"), *ROOT.glob("steadygpt/**/*.py")])
    full = run(ROOT / "train.py", *flags, largest_file=fits_the_code)
    assert full.status == 1 and saved_steps(RUN) and "same command" not in full.err, full.err
    advice = full.err.partition("To resume: ")[2].split()
    assert "continuing from" in ok("train", *advice).err
    assert saved_steps(RUN)[-1] == 200


@pytest.mark.slow
@pytest.mark.parametrize("change", ["eval_iters", "data"])
def test_a_former_best_stays_on_the_disk_and_the_best_is_chosen_among_later_steps(text, change):
    Path("val.txt").write_text("éê" * 200, encoding="utf-8")  # training only makes this worse
    ok("train", *TINY, text, "--val_dataset=val.txt", "--max_iters=60", "--stop_at=20")
    best = state(RUN)[1]["best_step"]
    if change == "data":
        Path("my.txt").write_text(prose() + "the king.\n", encoding="utf-8")
    ok("train", "--init_from=resume", *(["--eval_iters=1"] if change == "eval_iters" else []))
    assert best < 20 and best in saved_steps(RUN) and state(RUN)[1]["best_step"] > 20
    assert f"step_{best}\n" in ok("sample", f"--checkpoint={best}", "--max_new_tokens=1").err


def test_a_former_best_and_a_finished_result_outlast_better_ones(text):
    ok("train", *TINY, text, "--stop_at=4")
    ok("train", "--init_from=resume", "--eval_iters=1")
    ok("train", "--init_from=resume", "--max_iters=40")
    assert state(RUN)[1]["best_step"] > 30 and saved_steps(RUN) == [4, 12, 32, 36, 40]


def test_keep_checkpoints_is_remembered_and_lowering_it_is_announced(text):
    flags = [*TINY, text, "--max_iters=24"]
    ok("train", *flags, "--keep_checkpoints=100", "--stop_at=16")
    ok("train", *flags, "--stop_at=20")
    assert saved_steps(RUN) == [4, 8, 12, 16, 20] and recorded(RUN)["keep_checkpoints"] == 100
    said = ok("train", *flags, "--keep_checkpoints=2").err
    assert saved_steps(RUN) == [20, 24] and said.count("since keep_checkpoints is now 2") == 4
