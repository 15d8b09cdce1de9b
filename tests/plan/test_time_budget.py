"""--minutes. The clock is made up wherever a length is checked: `make bench` times the real one."""

import gzip
import json
import os
import random
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import CPU as CPU_DEVICE
from helpers import ROOT, ok, on_two_processes, prose, recorded, refused, rows, saved_steps, state
from hypothesis import given
from hypothesis import strategies as st

import train
from bench.training import resolve_without_data
from model import GPTConfig
from steadygpt.data.vocabularies import check_name
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.evaluation import score_rows
from steadygpt.keys import BatchSettings
from steadygpt.plan import time_budget
from steadygpt.plan.clock import Clock
from steadygpt.plan.time_budget import MAX_BATCH_TOKENS, plan
from steadygpt.settings import Facts, resolve

CPU = ["--device=cpu", "--dtype=float32"]
COMMAND = ["--dataset=my.txt", *CPU, "--compile=false", "--minutes=24.9"]
RUN = Path("out/my")


@pytest.fixture
def machine(monkeypatch):
    """One on which a step takes a minute, so that the real seconds of starting up and evaluating don't count."""
    machine, real_step = SimpleNamespace(now=0, step=60, speed=10**7), train.train_step

    def start():
        machine.now = 0
        return 0

    def step(*arguments):
        machine.now += machine.step
        return real_step(*arguments)

    clock = SimpleNamespace(perf_counter=lambda: machine.now)
    monkeypatch.setattr("steadygpt.plan.clock.time", clock)
    monkeypatch.setattr("steadygpt.run.metrics.Monitor.elapsed", lambda self: self.progress.step * machine.step)
    monkeypatch.setattr("steadygpt.run.start.command_start", start)
    monkeypatch.setattr("steadygpt.plan.estimates.FORWARD_SHARE", 0)
    monkeypatch.setattr("steadygpt.run.start.measure_speed", lambda _: machine.speed)
    monkeypatch.setattr(train, "train_step", step)
    Path("my.txt").write_text(prose(4000), encoding="utf-8")
    return machine


def planned(*flags, dataset="my.txt"):
    return ok("train", f"--dataset={dataset}", *CPU, "--dry_run", *flags).json


def test_the_steps_fill_the_time_and_the_run_is_one_of_that_length(machine):
    result = ok("train", *COMMAND)
    assert recorded(RUN)["max_iters"] == rows(RUN)[-1]["step"] == 24 and "fixed, at --max_iters=24" in result.err
    chosen = json.loads((RUN / "run.json").read_text())["plan"]
    ok("train", *COMMAND[:-1], *(f"--{key}={value}" for key, value in chosen.items()), "--out_dir=by_hand")
    ok("train", RUN / "config.yaml", "--out_dir=repeated")
    for folder in ("by_hand", "repeated"):
        assert state(folder) == state(RUN) and rows(folder) == rows(RUN)


def simulate(seconds_of_step, budget, final_eval_steps=0, **values):
    """A run's learning rates, its final settings and the moment at which it ends."""
    cfg = resolve_without_data({"vocab_size": 64, "minutes": budget / 60} | values, CPU_DEVICE)
    clock, now, rates = Clock(budget, final_eval_steps, 10**9, "lr_decay_iters" not in values, World()), 0, []
    with mock.patch("steadygpt.plan.clock.time", SimpleNamespace(perf_counter=lambda: now)):
        while len(rates) < cfg.max_iters:
            now += seconds_of_step(now, len(rates))
            rates.append(train.get_lr(len(rates), cfg))
            if clock:
                cfg = clock.adjust(cfg, len(rates))
                clock = None if clock.is_fixed(cfg, len(rates)) else clock
    return rates, cfg, now


@given(st.floats(1, 100), st.floats(0.05, 0.2), st.sampled_from([4, 171, 10**6]), st.sampled_from([0, 2, 10]))
def test_a_run_ends_on_time_though_the_first_quarter_is_busy(slowdown, seconds, first_guess, warmup):
    def seconds_of_step(now, step):
        return 5 if step == 0 else seconds * (slowdown if now < 30 else 1)

    values = {"max_iters": first_guess, "warmup_iters": warmup, "decay_fraction": time_budget.DECAY_FRACTION}
    end = simulate(seconds_of_step, 120, final_eval_steps=25, **values)[2] + 25 * seconds
    assert end == pytest.approx(120, rel=0.02)


SCHEDULES = [{}, {"schedule": "cosine"}, {"decay_lr": False}, {"lr_decay_iters": 30}]


@given(st.integers(), st.integers(4, 500), st.integers(0, 40), st.integers(1, 20), st.sampled_from(SCHEDULES))
def test_whatever_the_clock_does_the_learning_rates_are_those_of_the_final_length(seed, guess, warmup, share, keys):
    chance = random.Random(seed)
    values = {"max_iters": guess, "warmup_iters": warmup, "decay_fraction": share / 20} | keys
    rates, cfg, _ = simulate(lambda *_: chance.paretovariate(1) / 2, 100, **values)
    assert rates == [train.get_lr(step, cfg) for step in range(cfg.max_iters)]


def test_evaluation_comes_out_of_the_time():
    _, cfg, end = simulate(
        lambda _, step: 1 + 30 * (step % 10 == 0), 1000, max_iters=99, eval_interval=10, decay_fraction=0.3
    )
    assert cfg.max_iters == pytest.approx(250, abs=8) and end == pytest.approx(1000, rel=0.03)


def test_the_final_evaluation_has_its_time_and_a_busy_first_one_doesnt_cut_the_run_short(machine, monkeypatch):
    def slowly(model, split, chosen, *others):
        chosen = list(chosen)
        machine.now += len(chosen) * machine.step / 3 * (9 if machine.now == 0 else 1)  # a step is one row
        return score_rows(model, split, chosen, *others)

    monkeypatch.setattr("steadygpt.run.run.score_rows", slowly)
    monkeypatch.setattr("steadygpt.plan.estimates.FORWARD_SHARE", 1 / 3)
    ok("train", *COMMAND, "--batch_size=1", "--block_size=64", "--eval_iters=1", "--final_eval_tokens=960")
    assert recorded(RUN)["max_iters"] == 16 and machine.now == pytest.approx(24.9 * 60, abs=60)


def test_once_the_length_is_fixed_it_is_saved_and_a_resume_is_exact(machine):
    ok("train", *COMMAND, "--out_dir=whole", "--always_save_checkpoint=false", "--eval_interval=100")
    fixed, _ = saved_steps("whole")
    assert fixed == pytest.approx(24 * (1 - time_budget.DECAY_FRACTION), abs=1)
    shutil.copytree("whole", RUN)
    shutil.rmtree(RUN / "checkpoints/step_24")
    shutil.copytree(RUN, "resumed")
    machine.step = 1  # the clock would now choose another length
    assert "the plan" not in ok("train", *COMMAND).err
    ok("train", "--init_from=resume", "--out_dir=resumed")
    for folder in (RUN, "resumed"):
        assert state(folder)[0] == state("whole")[0] and rows(folder) == rows("whole")


def test_a_run_that_stops_before_then_goes_on_with_the_time_that_it_has_left(machine):
    ok("train", *COMMAND, "--stop_at=5")
    machine.step = 40
    ok("train", *COMMAND)
    assert recorded(RUN)["max_iters"] == 5 + int(19.9 * 60 / 40)
    ok("train", RUN / "config.yaml", "--out_dir=repeated")
    assert state(RUN) == state("repeated")


def test_little_text_finishes_early_and_says_so(machine):
    Path("my.txt").write_text(prose(), encoding="utf-8")
    result = ok("train", "--dataset=my.txt", *CPU, "--minutes=10000")
    assert "finish early" in result.err
    assert result.out.splitlines()[-1].startswith("The model is limited by its text")
    assert recorded(RUN)["weight_decay"] > 0.1 and recorded(RUN)["max_iters"] < 200


def test_a_run_that_cant_be_on_time_says_so(machine):
    assert "s late" in ok("train", "--dataset=my.txt", *CPU, "--minutes=0.5").err
    assert recorded(RUN)["max_iters"] <= 3


@pytest.mark.parametrize(
    "flag", ["n_head=3", "n_kv_head=3", "n_embd=40", "n_layer=3", "tokenizer=byte", "batch_size=3", "weight_decay=0.7"]
)
def test_a_set_key_wins(machine, flag):
    key, value = flag.split("=")
    ok("train", *COMMAND, f"--{flag}", "--stop_at=1")
    assert str(recorded(RUN)[key]) == value
    assert key not in json.loads((RUN / "run.json").read_text())["plan"]


def test_a_set_length_wins_with_a_warning(machine):
    result = ok("train", *COMMAND, "--max_iters=7")
    assert rows(RUN)[-1]["step"] == 7 and "max_iters is set" in result.err
    assert result.out.endswith("a larger --max_iters, in a new --out_dir.\n")


def test_a_cosine_still_decays_throughout_and_is_timed_in_its_warm_up(machine):
    ok("train", *COMMAND, "--schedule=cosine", "--batch_size=1")
    assert (recorded(RUN)["max_iters"], recorded(RUN)["decay_fraction"]) == (24, 1)


def test_with_a_size_or_a_model_the_shape_is_not_chosen(machine, trained):
    for flag in ("--size=tiny", f"--init_from={trained}"):
        chosen = planned("--minutes=25", flag)["plan"].keys()
        assert "max_iters" in chosen and not chosen & {"tokenizer", "n_layer", "n_embd", "block_size", "weight_decay"}


def test_the_plan_follows_the_text_and_not_the_files(machine):
    machine.speed, text = 10**12, prose(8000).encode()
    Path("my.txt").write_bytes(text)
    Path("my.txt.gz").write_bytes(gzip.compress(text))
    Path("padded.jsonl").write_text(json.dumps({"text": text.decode(), "id": "0" * 10**6}))
    Path("folder").mkdir()
    Path("folder/my.txt").write_bytes(text)
    Path("folder/photo.jpg").write_bytes(b"\xff\xd8\xff\xe0\0" + random.Random(0).randbytes(10**7))
    Path("tokens").symlink_to(Path(ok("prepare", "--dataset=my.txt", "--tokenizer=byte").json["folder"]).absolute())
    shapes = []
    for name in ("my.txt", "my.txt.gz", "padded.jsonl", "folder", "tokens"):
        ok("train", f"--dataset={name}", *CPU, "--minutes=99", "--stop_at=1", f"--out_dir=out/{name}")
        settings, chosen = recorded(f"out/{name}"), planned("--minutes=99", dataset=name)["plan"]
        assert all(settings[key] == value for key, value in chosen.items())  # as the dry run says
        assert settings["tokenizer"] == (None if name == "tokens" else "bpe:1024")
        shapes.append([settings[key] for key in ("n_layer", "n_embd", "mlp_width", "block_size", "batch_size")])
    assert shapes == [shapes[0]] * 5


def test_a_tokenizer_that_a_dataset_names_is_kept_and_the_quickstarts_is_chosen(machine):
    Path("data/mine").mkdir(parents=True)
    Path("data/mine/dataset.yaml").write_text("source: ../../my.txt\ntokenizer: byte")
    ok("train", "--dataset=mine", *CPU, "--minutes=24", "--compile=false", "--stop_at=1")
    assert (
        recorded("out/mine")["tokenizer"] == "byte"
        and "tokenizer" not in planned("--minutes=24", dataset="mine")["plan"]
    )
    with mock.patch("steadygpt.run.dry_run.QUICK_BYTES", 0):
        assert planned("--minutes=1", dataset="python_stdlib")["plan"]["tokenizer"].startswith("bpe:")
    assert not os.path.exists("out/python_stdlib")


def test_the_closing_advice_works_and_no_refusal_suggests_what_is_refused(machine):
    Path("my.txt").rename("my text.txt")
    command = ["--dataset=my text.txt", *CPU, "--minutes=6.9", "--out_dir=run"]
    advice = ok("train", *command).out.splitlines()[-1]
    assert advice.startswith("The model is limited by its training time")
    ok("train", *shlex.split(advice[advice.index("'--") :]))
    assert (recorded("run")["max_iters"], recorded("run-13.8min")["max_iters"]) == (6, 13)

    longer = [flag.replace("6.9", "9.9") for flag in command]
    refusal = refused("train", *longer)
    assert "--overwrite=true" in refusal and "resume" not in refusal
    ok("train", *longer, "--overwrite=true")
    assert "a larger --max_iters" in ok("train", *longer).out
    ok("train", *longer, "--init_from=resume", "--max_iters=11")


def test_the_closing_line_names_speedrun_unless_the_run_has_it(machine):
    assert "arch=speedrun" in ok("train", *COMMAND, "--out_dir=modern").out.splitlines()[-1]
    assert "learns faster" not in ok("train", *COMMAND, "--arch=speedrun").out
    first, *_, last = rows(RUN, "val_loss")
    assert last["step"] == 24 and last["val_loss"] < first["val_loss"] / 2


def test_the_limit_is_the_size_only_if_the_user_set_it(machine):
    Path("my.txt").write_text(prose(8000), encoding="utf-8")
    assert (
        "The model is limited by its size" in ok("train", *COMMAND, "--n_layer=1", "--n_embd=2", "--batch_size=32").out
    )


@pytest.mark.parametrize("flag", ["--epochs=2", "--max_iters=40"])
def test_a_length_that_replaced_the_plans_stays(machine, flag):
    ok("train", *COMMAND, "--stop_at=1")
    ok("train", "--init_from=resume", flag, "--stop_at=2")
    changed = recorded(RUN)
    ok("train", "--init_from=resume", "--stop_at=5")
    assert recorded(RUN) == changed and changed["max_iters"] == changed["lr_decay_iters"] > 24


def test_a_planned_run_goes_on_by_its_config_and_then_by_its_command(machine):
    for step, flags in enumerate([COMMAND, [RUN / "config.yaml"], COMMAND], start=1):
        ok("train", *flags, f"--stop_at={step}")
    assert state(RUN)[1]["step"] == 3


def test_a_run_with_no_checkpoint_is_planned_again(machine):
    ok("train", *COMMAND, "--log_interval=1", "--stop_at=2")
    shutil.rmtree(RUN / "checkpoints")
    (RUN / ".saved").unlink()
    machine.step = 120
    assert "starts again" in ok("train", *COMMAND).err
    assert recorded(RUN)["max_iters"] == 12


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_all_processes_follow_one_plan(text, parallel):
    result = on_two_processes(ROOT / "train.py", text, *CPU, "--minutes=0.2", f"--parallel={parallel}")
    assert rows(RUN)[-1]["step"] == recorded(RUN)["max_iters"] and result.err.count("is now fixed") == 1


def facts_for(device, speed, text_bytes):
    facts = Facts(GPTConfig, train.Recipe, Device(device, "float32"), 1, 1e15, {}, speed, vocab_size=512)
    return replace(facts, text_bytes=text_bytes, rows_per_epoch=lambda _, block, rows: 1 + text_bytes // (3 * block))


def test_it_compiles_only_if_the_run_will_really_be_long():
    assert plan({"minutes": 30}, facts_for("cpu", 1e11, 10**9))["compile"]
    assert not plan({"minutes": 10}, facts_for("cpu", 1e11, 10**9))["compile"]
    assert not plan({"minutes": 30}, facts_for("cpu", 1e11, 10**5))["compile"]  # the text runs out in seconds


def test_speedrun_is_planned_deeper_and_narrower_with_a_smaller_bpe_and_fewer_epochs():
    facts, commands = facts_for("cpu", 1e11, 10**7), [{"minutes": 1, "arch": arch} for arch in ("modern", "speedrun")]
    modern, speedrun = (plan(asked, facts) for asked in commands)
    assert speedrun["n_layer"] == modern["n_layer"] + 1 and (modern["n_embd"], speedrun["n_embd"]) == (128, 96)
    assert speedrun.keys() - modern.keys() == {"ngram_rows", "ngram_dropout"}
    assert [time_budget.choose_tokenizer(asked, facts, 10**7) for asked in commands] == ["bpe:2048", "bpe:1024"]
    assert [time_budget.max_epochs(resolve(asked, facts), pretrained=False) for asked in commands] == [9, 6]


SPEEDS, BYTES = st.floats(6, 20).map(lambda e: 10**e), st.floats(0, 13).map(lambda e: int(10**e))
ARCHS = [{"arch": "gpt2"}, {"arch": "speedrun"}]
SHAPES = st.sampled_from([{}, {"n_head": 5}, {"n_kv_head": 3}, {"n_embd": 50}, {"n_embd": 416}, *ARCHS])


@given(SPEEDS, BYTES, SHAPES, st.sampled_from(["cpu", "cuda", "mps"]))
def test_the_rules_give_a_valid_model_that_grows_with_time_and_suits_a_gpu(speed, text_bytes, keys, device):
    facts = facts_for(device, speed, text_bytes)
    commands = [keys | {"minutes": minutes} for minutes in (1, 10)]
    less, more = (resolve(plan(asked, facts) | asked, facts).model for asked in commands)
    assert less.n_layer <= more.n_layer and less.n_embd <= more.n_embd and less.block_size <= more.block_size
    assert device == "cpu" or keys == {"n_embd": 50} or less.head_dim % 32 == more.head_dim % 32 == 0
    tokenizer = time_budget.choose_tokenizer(commands[0], facts, text_bytes)
    check_name(tokenizer)
    counted = min(text_bytes, time_budget.enough_text(commands[0], facts) + 1)
    assert time_budget.choose_tokenizer(commands[0], facts, counted) == tokenizer


@given(st.integers(512, 1 << 20), st.sampled_from([64, 200, 1024]), st.integers(1, 16), st.sampled_from([0, 1, 3]))
def test_the_processes_can_share_a_planned_batch(tokens, block_size, processes, accumulation):
    batch = BatchSettings(**time_budget.choose_batch(tokens, block_size, processes, accumulation))
    assert batch.rows_per_step % processes == 0
    assert abs(batch.rows_per_step * block_size - tokens) <= block_size * batch.gradient_accumulation_steps * processes
    assert accumulation or batch.batch_size * block_size <= MAX_BATCH_TOKENS + block_size
