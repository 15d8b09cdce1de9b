import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    TINY,
    call,
    finish,
    fork,
    needs_posix,
    ok,
    prose,
    recorded,
    refused,
    rows,
    run,
    saved_steps,
    scripts_of,
    start,
    state,
    wait_for,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from bench import soak

RUN = Path("out/my")
ENDLESS = ["--max_iters=1000000", "--compile=false"]
# A model whose loss is NaN in some of its process's training steps.
LOSS = "        return self.logits(x) if targets is None else self.loss(x, targets)"
POISON = """        self.calls = getattr(self, "calls", 0) + self.training
        x = x * math.nan if self.training and self.calls in {} else x
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--dropout=0.2 --gradient_accumulation_steps=2",
        "--arch=gpt2 --optimizer=adamw --schedule=cosine --dropout=0.1 --dtype=bfloat16",
        "--dtype=float16",
        "--documents=line --dropout=0.1",
        "--documents=line --batching=bucketed",
        "--documents=line --batching=padded",
    ],
)
def test_a_resumed_run_is_bit_identical(text, flags):
    command = [*TINY, text, *flags.split()]
    ok("train", *command, "--out_dir=whole")
    ok("train", *command, "--stop_at=3")
    ok("train", *command, "--stop_at=8")
    ok("train", "--init_from=resume", f"--out_dir={RUN}")
    assert state(RUN) == state("whole") and rows(RUN, "step") == rows("whole", "step")
    assert "has already finished" in ok("train", *command).out


def test_intervals_change_freely_and_dont_alter_training(text):
    ok("train", *TINY, text, "--dropout=0.1", "--out_dir=whole")
    ok("train", *TINY, text, "--dropout=0.1", "--stop_at=5")
    ok("train", *TINY, text, "--dropout=0.1", "--log_interval=5", "--eval_interval=1", "--checkpoint_interval=7")
    assert state(RUN)[0] == state("whole")[0]


def test_batch_size_trades_against_accumulation(text):
    ok("train", *TINY, text, "--out_dir=whole")
    ok("train", *TINY, text, "--stop_at=5")
    ok("train", *TINY, text, "--batch_size=2", "--gradient_accumulation_steps=2")
    assert rows(RUN, "val_loss")[-1] == pytest.approx(rows("whole", "val_loss")[-1], rel=1e-3)


def test_changes_are_refused_by_name_and_nothing_is_lost(text):
    ok("train", *TINY, text, "--learning_rate=0.02", "--stop_at=5")
    before = state(RUN)
    said = refused("train", *TINY, text, "--learning_rate=0.01", "--batch_size=8")
    for part in ("learning_rate: 0.02 -> 0.01", "4 -> 8", "--out_dir", "--overwrite=true", "--init_from=resume"):
        assert part in said
    assert "learning_rate: 0.02 -> 0.03" in refused("train", *TINY, text)  # left out is changed too
    assert "can't change during a run" in refused("train", "--init_from=resume", "--n_layer=3")
    edited = run(fork(model=[("F.silu", "F.relu")]) / "train.py", *TINY, text, "--learning_rate=0.02")
    assert edited.status == 2 and "the code of model.py" in edited.err
    Path("my.txt").write_text(prose(seed=1), encoding="utf-8")
    assert "the data's fingerprint" in refused("train", *TINY, text, "--learning_rate=0.02")
    assert state(RUN) == before


def test_a_change_that_clashes_with_the_runs_other_settings_is_named_as_the_change(text):
    command = ["train", text, "--n_layer=1", "--max_iters=2", "--compile=false", "--final_eval_tokens=512"]
    shape = ["--n_head=3", "--n_embd=48"]  # which the run's n_kv_head, 3, was worked out from
    ok(*command, *shape)
    before = state(RUN)
    assert "n_head: 3 -> 4\n" in refused(*command, "--n_head=4", "--n_embd=48")
    assert "n_head: 3 -> 4\n  n_embd: 48 -> 128" in refused(*command)
    assert "lora_rank: 0 -> 4" in refused(*command, *shape, "--lora_rank=4")
    assert "can't change during a run:\n  n_head: 3 -> 4" in refused(*command, "--init_from=resume", "--n_head=4")
    assert "learning_rate must be a number > 0" in refused(*command, *shape, "--learning_rate=-1")
    assert state(RUN) == before


def test_a_run_is_extended_on_request(text):
    ok("train", *TINY, text)
    said = ok("train", "--init_from=resume", f"--out_dir={RUN}", "--max_iters=40").err
    assert "max_iters: 12 -> 40" in said and "the learning rate at step 12 from 0 to 0.03" in said
    assert [row["step"] for row in rows(RUN)] == list(range(1, 41))


def test_a_finished_run_on_changed_data_is_refused_until_it_is_made_longer(text):
    ok("train", *TINY, text)
    Path("my.txt").write_text(prose(seed=1), encoding="utf-8")
    said = refused("train", "--init_from=resume")
    assert "the data's fingerprint" in said and "Set --max_iters above 12" in said and "resuming with" not in said
    ok("train", "--init_from=resume", "--max_iters=13")


def test_more_data_leaves_a_default_length_alone_and_a_new_length_takes_its_schedule_along(text):
    ok("train", *TINY, text, "--max_iters=auto", "--batch_size=64", "--stop_at=1")
    first = recorded(RUN)
    Path("my.txt").write_text(prose(800), encoding="utf-8")
    longer = ok("train", "out/my/config.yaml", "--out_dir=none", "--dry_run").json["steps"]
    ok("train", "--init_from=resume", "--stop_at=2")
    assert recorded(RUN) == first and longer > first["max_iters"]
    assert ok("train", "out/my/config.yaml", "--out_dir=none", "--dry_run").json["steps"] == first["max_iters"]
    ok("train", "--init_from=resume", "--stop_at=3", f"--max_iters={longer}")
    assert recorded(RUN)["max_iters"] == recorded(RUN)["lr_decay_iters"] == longer


def test_epochs_and_batching_follow_new_data(text):
    flags = [*TINY, "--max_iters=auto", "--epochs=2", "--tokenizer=byte"]
    Path("docs").mkdir()
    for seed in range(3):
        Path(f"docs/{seed}.txt").write_text(prose(seed=seed), encoding="utf-8")
    ok("train", *flags, text, "--stop_at=1")
    ok("train", "--init_from=resume", "--dataset=docs", f"--out_dir={RUN}", "--stop_at=2")
    ok("train", *flags, "--dataset=docs", "--stop_at=1")
    assert recorded(RUN) == recorded("out/docs") | {"out_dir": str(RUN)} and recorded(RUN)["batching"] == "packed"


def test_a_default_that_has_changed_since_doesnt_change_the_run(text):
    ok("train", *TINY, text, "--out_dir=whole")
    ok("train", *TINY, text, "--stop_at=4")
    with scripts_of(fork(train=[("    optimizer: Fixed", "    beta2: float = 0.5\n    optimizer: Fixed")])):
        ok("train", "--init_from=resume", f"--out_dir={RUN}")
        ok("train", RUN / "config.yaml", "--out_dir=again")
    assert state(RUN) == state("again") == state("whole")


def test_a_named_datasets_keys_stay_with_the_run_when_its_text_moves(text):
    Path("data/mine").mkdir(parents=True)
    Path("data/mine/dataset.yaml").write_text("source: ../../my.txt\ntokenizer: byte\nval_fraction: 0.3")
    ok("train", *TINY, "--dataset=mine", "--stop_at=4")
    ok("train", "--init_from=resume", text, "--out_dir=out/mine")
    ok("train", "out/mine/config.yaml", "--out_dir=again")
    assert state("again") == state("out/mine")


FLAGS = {"max_iters": [20, 40], "learning_rate": [0.01, 0.02], "schedule": ["cosine"], "block_size": [16]}
FLAGS |= {"warmup_iters": [2], "min_lr": [0.001], "batch_size": [2], "decay_fraction": [0.5], "epochs": [1, 2]}
SOME_FLAGS = st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in FLAGS.items()})


@pytest.mark.slow
@settings(max_examples=10)
@given(SOME_FLAGS, SOME_FLAGS)
def test_a_resume_has_the_settings_of_a_new_run_with_both_commands(text, first, second):
    assume(not any({"epochs", "max_iters"} <= flags.keys() for flags in (first, second)))
    shutil.rmtree("out", ignore_errors=True)
    base = {"n_layer": 1, "n_embd": 16, "block_size": 32, "batch_size": 4, "eval_iters": 1, "dataset": "my.txt"}
    Path("first.yaml").write_text(json.dumps(base | first))
    Path("second.yaml").write_text(json.dumps(second))
    ok("train", "first.yaml", "--stop_at=1")
    ok("train", "second.yaml", "--init_from=resume", "--stop_at=2")
    ok("train", "first.yaml", "second.yaml", "--stop_at=1", "--out_dir=out/new")
    assert recorded(RUN) == recorded("out/new") | {"out_dir": str(RUN)}


def test_another_runs_weights_start_at_step_0(text, trained):
    ok("train", text, f"--init_from={trained}", "--max_iters=2", "--checkpoint=last", "--eval_iters=99")
    first = rows(RUN, "val_loss")[0]
    assert (first["step"], first["tokens"]) == (0, 0)
    assert first["val_loss"] == pytest.approx(
        ok("eval", f"--out_dir={trained}", "--checkpoint=last").json["loss"], 0.01
    )


def test_a_branch_takes_the_whole_state(text):
    ok("train", *TINY, text, "--dropout=0.1")
    ok("train", f"--init_from={RUN}", "--checkpoint=4", "--out_dir=same")
    ok("train", f"--init_from={RUN}", "--checkpoint=4", "--out_dir=slower", "--learning_rate=0.001")
    assert state("same")[0] == state(RUN)[0] != state("slower")[0]
    assert rows("same") == rows(RUN) and rows("slower")[:4] == rows(RUN)[:4]


def test_metrics_end_with_each_step_once_after_a_torn_line(text):
    ok("train", *TINY, text, "--stop_at=6")
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "loss": 1}\n{"step": 8, "lo')
    ok("train", *TINY, text)
    assert [row["step"] for row in rows(RUN)] == list(range(1, 13))


def test_pruning_keeps_the_newest_the_best_and_milestones(text):
    Path("val.txt").write_text("éê" * 200, encoding="utf-8")  # training only makes this worse
    ok("train", *TINY, text, "--val_dataset=val.txt", "--max_iters=25", "--keep_checkpoints=2", "--keep_every=10")
    best = min(rows(RUN, "val_loss")[1:], key=lambda row: row["val_loss"])["step"]
    assert best < 20 and saved_steps(RUN) == sorted({best, 10, 20, 24, 25})
    assert f"step_{best}" in ok("sample", "--max_new_tokens=1").err


def test_checkpoints_are_written_by_time_too(text):
    flags = ["--eval_interval=99", "--checkpoint_interval=0", "--keep_checkpoints=99", "--max_iters=3"]
    ok("train", *TINY, text, *flags, "--checkpoint_minutes=1e-9")
    assert saved_steps(RUN) == [1, 2, 3]


def test_only_steadygpts_own_files_are_deleted(text):
    ok("train", *TINY, text, "--stop_at=4")
    mine = [RUN / "notes.txt", RUN / "checkpoints/step_4/notes.txt", RUN / "checkpoints/step_77/notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    ok("train", *TINY, text, "--keep_checkpoints=1")
    ok("train", *TINY, text, "--overwrite=true", "--max_iters=3")
    assert all(path.exists() for path in mine) and saved_steps(RUN) == [3] and len(rows(RUN)) == 3
    Path("theirs").mkdir()
    Path("theirs/config.yaml").write_text("mine")
    assert "isn't steadygpt's" in refused("train", *TINY, text, "--out_dir=theirs", "--overwrite=true")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "manifest.json", "tokenizer.json"])
@pytest.mark.parametrize("harm", [flip, os.remove, lambda path: os.truncate(path, 20)], ids=["flip", "remove", "cut"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(text, file, harm):
    flags = [*TINY, text, "--max_iters=4", "--eval_interval=2"]
    ok("train", *flags)
    whole = state(RUN)
    harm(RUN / "checkpoints/step_4" / file)
    said = ok("train", *flags).err
    assert "step_4" in said and "continuing from out/my/checkpoints/step_2" in said
    assert state(RUN) == whole


def test_with_no_whole_checkpoint_it_never_starts_afresh(text):
    ok("train", *TINY, text, "--stop_at=2")
    flip(RUN / "checkpoints/step_2/model.safetensors")
    assert "no intact checkpoint" in refused("train", *TINY, text)
    shutil.rmtree(RUN / "checkpoints")
    assert "no intact checkpoint" in refused("train", *TINY, text)


def test_a_newer_format_is_refused(text):
    ok("train", *TINY, text, "--stop_at=6")
    path = RUN / "checkpoints/step_6/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 4}))
    assert "Upgrade steadygpt" in refused("train", *TINY, text) and "format 4" in refused("sample")


def test_a_checkpoint_is_enough_on_its_own(trained):
    shutil.copytree(trained / "checkpoints/step_80", "alone")
    flags = ["--checkpoint=last", "--max_new_tokens=20"]
    assert ok("sample", "--out_dir=alone", *flags).out == ok("sample", f"--out_dir={trained}", *flags).out


@needs_posix
def test_a_second_ctrl_c_exits_at_once(text):
    stuck = "        if self.training:\n            print('stuck', file=__import__('sys').stderr)\n"
    stuck += "            __import__('time').sleep(999)\n"
    trainer = start(fork(model=[(LOSS, stuck + LOSS)]) / "train.py", *TINY, text)
    for said in ("stuck", "another Ctrl-C"):
        wait_for(lambda said=said: said in trainer.log.read_text(), trainer)
        trainer.send_signal(signal.SIGINT)
    assert finish(trainer, 30).status == 130


def test_a_live_run_can_be_sampled_but_not_trained_and_a_kill_leaves_no_lock(text):
    flags = [*TINY, text, *ENDLESS, "--checkpoint_interval=1", "--keep_checkpoints=1"]
    trainer = start(ROOT / "train.py", *flags)
    try:
        wait_for(lambda: saved_steps(RUN), trainer)
        assert "Another trainer" in refused("train", *flags)
        assert "Another trainer" in refused("train", *flags, "--overwrite=true")
        for which in ("best", "last") * 10:
            assert ok("sample", f"--checkpoint={which}", "--max_new_tokens=2").out
    finally:
        trainer.kill()
        finish(trainer)
    assert "continuing" in ok("train", *flags, f"--stop_at={saved_steps(RUN)[-1] + 1}").err


@needs_posix
def test_a_full_disk_leaves_the_earlier_checkpoints_whole(text):
    ok("train", *TINY, text, "--out_dir=whole")
    ok("train", *TINY, text, "--stop_at=4")
    full = run(ROOT / "train.py", *TINY, text, largest_file=50_000)
    assert full.status == 1 and "Free some disk space" in full.err and "Traceback" not in full.err
    assert os.listdir(RUN / "checkpoints") == ["step_4"]
    ok("train", *TINY, text)
    assert state(RUN) == state("whole")


def test_one_nan_is_skipped_and_several_in_a_row_end_the_run(text):
    result = run(fork(model=[(LOSS, POISON.format([2, *range(6, 99)]) + LOSS)]) / "train.py", *TINY, text)
    assert result.status == 1 and "1 updates were skipped" in result.err
    assert "diverged by step 10" in result.err and "--checkpoint=STEP" in result.err
    for path in RUN.glob("checkpoints/*/*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(path).values())
    assert saved_steps(RUN) == [4, 8]


def test_out_of_memory_says_what_to_lower(text):
    result = run(
        fork(model=[(LOSS, "        torch.empty(1 << 60, dtype=torch.int8)\n" + LOSS)]) / "train.py", *TINY, text
    )
    assert result.status == 1 and "lower batch_size" in result.err and "Traceback" not in result.err


def test_a_relaunch_doesnt_overwrite_twice(text, monkeypatch):
    ok("train", *TINY, text, "--overwrite=true", "--stop_at=5")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "continuing" in call("train", *TINY, text, "--overwrite=true").err


@pytest.mark.slow
@needs_posix
def test_a_short_soak(capsys):
    soak.main(["--kills=4", "--seed=1"])
    assert json.loads(capsys.readouterr().out)["identical"]
