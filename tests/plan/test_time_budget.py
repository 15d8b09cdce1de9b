"""--minutes. The clock is made up wherever a length is checked: `make bench` times the real one."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, free_port, ok, prose, recorded, refused, rows, run, state
from hypothesis import given
from hypothesis import strategies as st

from model import GPTConfig
from steadygpt.data.tokenizer import check_name
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.keys import BatchSettings
from steadygpt.plan import scaling, timing
from steadygpt.plan.scaling import MAX_BATCH_TOKENS
from steadygpt.plan.timing import Costs, WarmUpRun

CPU = ["--device=cpu", "--dtype=float32"]
RUN = Path("out/my")


@pytest.fixture
def machine(monkeypatch):
    """One on which a step takes a minute, so that the real seconds of starting up don't count."""
    costs = Costs(step=60, row=0.001, held_out=5, parameters=1000)
    monkeypatch.setattr(timing, "layer_flops", lambda *_: 1e7)
    monkeypatch.setattr(WarmUpRun, "measure", lambda *_: costs)
    monkeypatch.setattr(scaling, "WORTH_COMPILING", {})
    Path("my.txt").write_text(prose(4000), encoding="utf-8")
    return costs


def planned(*flags):
    return ok("train", "--dataset=my.txt", *CPU, "--dry_run", *flags).json


def test_the_steps_fill_the_time(machine):
    found = planned("--minutes=30.9")
    assert found["steps"] == found["plan"]["max_iters"] == 30
    assert 1800 < found["estimated_seconds"] < 1854
    assert found["plan"]["tokenizer"].startswith("bpe:")
    assert os.listdir() == ["my.txt"]
    machine.step = 30
    assert planned("--minutes=30.9")["steps"] == 61


def test_validation_that_the_user_asks_for_comes_out_of_the_time(machine):
    machine.row = 12  # so the five rows take a minute, as a step does
    found = planned("--minutes=100", "--eval_interval=1", "--eval_iters=1")
    assert found["steps"] == 48 and 5800 < found["estimated_seconds"] <= 6000


def test_little_text_finishes_early_and_says_so(machine):
    Path("my.txt").write_text(prose(), encoding="utf-8")
    result = ok("train", "--dataset=my.txt", *CPU, "--minutes=10000")
    assert "finish early" in result.err
    assert result.out.splitlines()[-1].startswith("The limit is the text")
    assert recorded(RUN)["weight_decay"] > 0.1 and recorded(RUN)["max_iters"] < 200


@pytest.mark.parametrize(
    "flag", ["n_head=3", "n_kv_head=3", "n_embd=40", "n_layer=3", "tokenizer=byte", "batch_size=3", "weight_decay=0.7"]
)
def test_a_set_key_wins(machine, flag):
    key, value = flag.split("=")
    ok("train", "--dataset=my.txt", *CPU, "--minutes=30", f"--{flag}", "--stop_at=1")
    assert str(recorded(RUN)[key]) == value
    assert key not in json.loads((RUN / "run.json").read_text())["plan"]


def test_it_compiles_only_if_the_run_will_really_be_long(machine, monkeypatch):
    monkeypatch.setattr(scaling, "WORTH_COMPILING", {"cpu": 900})
    assert planned("--minutes=30")["plan"]["compile"]
    machine.step = 0.01  # the text runs out in seconds
    assert not planned("--minutes=30")["plan"]["compile"]


def test_a_set_length_wins_with_a_warning(machine):
    result = ok("train", "--dataset=my.txt", *CPU, "--minutes=30", "--max_iters=7", "--dry_run")
    assert result.json["steps"] == 7 and "max_iters is set" in result.err


def test_with_a_size_or_a_model_only_the_length_is_chosen(machine, trained):
    for flag in ("--size=tiny", f"--init_from={trained}"):
        found = planned("--minutes=25.9", flag, "--batch_size=2")
        assert found["plan"].keys() == {"max_iters", "eval_interval", "eval_iters", "final_eval_tokens", "compile"}
        assert found["steps"] == 25


def test_a_resume_keeps_the_plan_and_is_exact(machine):
    command = ["--dataset=my.txt", *CPU, "--minutes=24.9"]
    whole = ok("train", *command, "--out_dir=whole")
    assert "the plan" in whole.err and whole.out.splitlines()[-1].startswith("The limit is the time")
    ok("train", *command, "--stop_at=9")
    shutil.copytree(RUN, "resumed")
    machine.step = 1  # a new plan would be another
    assert "the plan" not in ok("train", *command).err
    ok("train", "--init_from=resume", "--out_dir=resumed")
    ok("train", "whole/config.yaml", "--out_dir=repeated")
    for folder in (RUN, "resumed", "repeated"):
        assert state(folder) == state("whole") and rows(folder) == rows("whole")
    assert "minutes: 24.9 -> 50" in refused("train", "--init_from=resume", f"--out_dir={RUN}", "--minutes=50")


@pytest.mark.parametrize("flag", ["--epochs=2", "--max_iters=auto", "--max_iters=40"])
def test_a_length_that_replaced_the_plans_stays(machine, flag):
    ok("train", "--dataset=my.txt", *CPU, "--minutes=24.9", "--stop_at=1")
    ok("train", "--init_from=resume", flag, "--stop_at=2")
    changed = recorded(RUN)
    ok("train", "--init_from=resume", "--stop_at=3")
    assert recorded(RUN) == changed and changed["max_iters"] == changed["lr_decay_iters"] > 24


def test_a_planned_run_goes_on_by_its_config_and_then_by_its_command(machine):
    command = ["--dataset=my.txt", *CPU, "--minutes=24.9"]
    for step, flags in enumerate([command, [RUN / "config.yaml"], command], start=1):
        ok("train", *flags, f"--stop_at={step}")
    assert state(RUN)[1]["step"] == 3


def test_a_run_with_no_checkpoint_is_planned_again(machine):
    command = ["--dataset=my.txt", *CPU, "--minutes=24.9", "--log_interval=1", "--stop_at=2"]
    ok("train", *command)
    shutil.rmtree(RUN / "checkpoints")
    (RUN / ".saved").unlink()
    machine.step = 30
    assert "starts again" in ok("train", *command).err
    assert recorded(RUN)["max_iters"] == 49


def test_the_warm_up_run_leaves_no_trace_in_the_run(text):
    ok("train", text, *CPU, "--minutes=0.01", "--out_dir=planned")
    plan = json.loads(Path("planned/run.json").read_text())["plan"]
    ok("train", text, *CPU, *(f"--{key}={value}" for key, value in plan.items()), "--out_dir=by_hand")
    assert state("planned") == state("by_hand")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_all_ranks_follow_one_plan(text, parallel):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"]
    result = run(*launcher, ROOT / "train.py", text, *CPU, "--minutes=0.2", f"--parallel={parallel}")
    assert result.status == 0, result.err
    assert rows(RUN)[-1]["step"] == recorded(RUN)["max_iters"]


def test_a_dry_run_estimates_the_seconds_of_any_run(text):
    short, long = (ok("train", *TINY, text, "--dry_run", f"--max_iters={n}").json for n in (10, 10**7))
    assert 0 < 100 * short["estimated_seconds"] < long["estimated_seconds"]
    assert ok("train", text, *CPU, "--size=gpt2-xl", "--dry_run").json["estimated_seconds"] > 20


def test_the_limit_is_the_size_only_if_the_user_set_it():
    assert "the size" in scaling.limit(0.5, 100, is_sized_by_user=True, pretrained=False)
    assert "the time" in scaling.limit(0.5, 100, is_sized_by_user=False, pretrained=False)


FLOPS, BYTES = st.floats(6, 23).map(lambda e: 10**e), st.floats(0, 13).map(lambda e: int(10**e))


@given(FLOPS, BYTES, st.sampled_from([{}, {"n_head": 5}, {"n_kv_head": 3}, {"n_embd": 50}]))
def test_the_rules_give_a_valid_model_that_grows_with_time(flops, text_bytes, keys):
    scales = [scaling.scale(flops * factor, text_bytes) for factor in (1, 10)]
    less, more = (GPTConfig(**scaling.model(scale, keys) | keys) for scale in scales)
    assert less.n_layer <= more.n_layer and less.n_embd <= more.n_embd and less.block_size <= more.block_size
    check_name(f"bpe:{scaling.vocabulary(scales[0], text_bytes)}")


@given(st.integers(512, 1 << 20), st.sampled_from([64, 200, 1024]), st.integers(1, 16), st.sampled_from([0, 1, 3]))
def test_the_ranks_can_share_a_planned_batch(tokens, block_size, ranks, accumulation):
    batch = BatchSettings(**scaling.batch(tokens, block_size, ranks, accumulation))
    assert batch.rows_per_step % ranks == 0
    assert abs(batch.rows_per_step * block_size - tokens) <= block_size * batch.gradient_accumulation_steps * ranks
    assert accumulation or batch.batch_size * block_size <= MAX_BATCH_TOKENS + block_size


def test_a_slow_start_doesnt_make_the_machine_look_slow(monkeypatch):
    rates = []
    for first in ([], [0.02] * 8):
        times = itertools.chain(first, itertools.repeat(0.01))
        monkeypatch.setattr(timing, "seconds_of", lambda *_, times=times: next(times))
        rates.append(timing.layer_flops(Device("cpu", "float32"), World()))
    assert rates[0] == rates[1] == pytest.approx(6 * 2048 * 128**2 / 0.01)
