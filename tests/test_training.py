import copy
import json
import math
import os
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from helpers import (
    ROOT,
    TINY,
    NoReads,
    NoValueDependentOps,
    call,
    ok,
    optimizer_for,
    prose,
    random_model,
    rewrite_checkpoint,
    rows,
    run,
    saved_steps,
    state,
    step_on,
    with_fast_paths,
)
from torch import nn
from torch.testing import assert_close

import train
from model import MLP
from steadygpt.device import Device


@pytest.mark.slow
def test_a_text_file_alone_trains_and_samples(text):
    result = run(ROOT / "train.py", text, "--max_iters=20", cold=True)
    assert result.status == 0, result.err
    assert "tokens/s" in result.err and "\r" not in result.err and "MFU" not in result.err
    logged = [json.loads(line) for line in Path("out/my/metrics.jsonl").read_text().splitlines()]
    assert {*logged[1]} == {"step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "pad_fraction", "elapsed"}
    assert {*logged[-1]} == {"step", "tokens", "val_loss", "val_bpb", "curve_loss", "curve_bpb", "elapsed"}
    assert logged[0]["val_loss"] == pytest.approx(math.log(len(set(prose()))))
    assert logged[-1]["val_loss"] < 1.0 and logged[-1]["tokens"] == pytest.approx(20 * 2048, rel=0.01)
    assert "queen" in run(ROOT / "sample.py", "--max_new_tokens=80").out


@pytest.mark.parametrize("flags", [[], ["--arch=gpt2", "--optimizer=adamw"], ["--dtype=bfloat16", "--documents=line"]])
def test_int32_and_int64_runs_are_identical(text, flags):
    for kind in ("int32", "int64"):
        seen = set()

        def spy(module, inputs, seen=seen):
            if isinstance(module, nn.Embedding) and module.num_embeddings == 64:
                seen.add(inputs[0].dtype)

        with nn.modules.module.register_module_forward_pre_hook(spy):
            ok("train", *TINY, text, *flags, f"--index_dtype={kind}", f"--out_dir={kind}")
        assert seen == {getattr(torch, kind)}
    assert state("int32") == state("int64") and rows("int32") == rows("int64")


@pytest.mark.parametrize(("step", "tokens"), [(2**31 - 2, 5), (7, 2**32 - 200), (2**53 - 1, 2**60 + 1)])
def test_a_run_crosses_the_limits_of_narrow_types(text, step, tokens):
    last = step + 4
    flags = [*TINY, text, f"--max_iters={last}", "--compile=false", "--learning_rate=0.02", "--decay_fraction=1"]
    flags += ["--batch_size=1", "--val_fraction=0.5"]
    Path("my.txt").write_text(prose()[:6400], encoding="utf-8")  # a whole number of windows
    ok("train", *flags, "--stop_at=1")
    rewrite_checkpoint("out/my", step=step, tokens=tokens, rows=step)
    ok("train", *flags)
    crossed = rows("out/my")[1:]
    assert [(row["step"], row["tokens"]) for row in crossed] == [(step + i, tokens + 32 * i) for i in (1, 2, 3, 4)]
    assert [row["lr"] for row in crossed] == pytest.approx([0.02 * i / last for i in (4, 3, 2, 1)], rel=1e-12, abs=0)
    assert state("out/my")[1].items() >= {"step": last, "tokens": tokens + 128, "rows": last}.items()


def test_new_parameters_land_in_sensible_groups():
    model = random_model()
    block = model.blocks[0]
    block.extra, block.table, block.filter = nn.Linear(32, 8), nn.Embedding(9, 32), nn.Conv1d(4, 4, 3)
    block.experts, model.gate = nn.Parameter(torch.ones(4, 16, 32)), nn.Parameter(torch.ones(()))
    optimizer = optimizer_for(model)
    group_of = {
        optimizer.names[p].removeprefix("blocks.0."): group["name"]
        for group in optimizer.param_groups
        for p in group["params"]
    }
    assert group_of["extra.weight"] == group_of["experts"] == "matrices"
    assert (group_of["table.weight"], group_of["filter.weight"]) == ("embedding", "head")
    assert group_of["extra.bias"] == group_of["gate"] == "vectors"


def test_the_groups_are_printed_once(text):
    said = ok("train", *TINY, text, "--learning_rate=0.02").err
    assert re.findall(r"(\w+) +[\d,]+ parameters: (\w+), peak learning rate (\S+), weight decay (\S+)", said) == [
        ("matrices", "Muon", "0.02", "0.1"),
        ("embedding", "AdamW", "0.16", "0"),
        ("head", "AdamW", "0.005", "0"),
        ("vectors", "AdamW", "0.005", "0"),
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_training_step_reads_no_value_on_the_host(dtype):
    model, tokens, device = (
        random_model(4200, block_size=260).train(),
        torch.randint(70, (2, 260)),
        Device("cpu", dtype),
    )
    with_fast_paths(model, device)
    step = step_on(model, optimizer_for(model, dtype), tokens, tokens, device)
    step()  # the first, in which the model is checked
    with NoReads(), NoValueDependentOps():
        stats, _ = step()
    assert stats["loss"] > 0


@pytest.mark.parametrize("batching", ["stream", "packed", "bucketed", "padded"])
def test_gradients_dont_depend_on_how_a_step_is_cut(text, batching):
    flags = [*TINY, text, "--documents=line", f"--batching={batching}", "--max_iters=4", "--optimizer=adamw"]
    for size in (6, 2):
        ok("train", *flags, f"--batch_size={size}", f"--gradient_accumulation_steps={6 // size}", f"--out_dir={size}")
    for whole, cut in zip(rows("6"), rows("2"), strict=True):
        assert whole | {"pad_fraction": 0} == pytest.approx(cut | {"pad_fraction": 0}, rel=1e-5)


def test_a_step_without_targets_is_harmless():
    model, tokens = random_model().train(), torch.zeros(2, 8, dtype=torch.int64)
    before = copy.deepcopy(model.state_dict())
    assert step_on(model, optimizer_for(model), tokens, tokens - 1)() == ({"loss": 0, "grad_norm": 0}, {})
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_activation_checkpointing_runs_each_block_twice_and_changes_nothing(text):
    passes = Counter()
    for on in ("true", "false"):

        def spy(module, inputs, on=on):
            passes[on] += isinstance(module, MLP) and module.training and len(inputs[0]) == 4  # not the check's rows

        with nn.modules.module.register_module_forward_pre_hook(spy):
            ok("train", *TINY, text, "--dropout=0.2", f"--activation_checkpointing={on}", f"--out_dir={on}")
    assert passes == {"false": 12 * 2, "true": 12 * 2 * 2}
    assert state("true") == state("false")


@pytest.mark.slow
def test_a_failed_compilation_warns_once_and_goes_on(text):
    no_compiler = {"CXX": "/none/c++", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    result = run(ROOT / "train.py", *TINY, text, "--compile=true", env=no_compiler)
    assert (result.status, result.err.count("compilation failed")) == (0, 1), result.err
    ok("train", *TINY, text, "--out_dir=eager")
    assert state("out/my") == state("eager")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_run_follows_the_eager_one(text):
    flags = [*TINY, text, "--optimizer=adamw", "--arch=gpt2", "--max_iters=4"]
    result = run(ROOT / "train.py", *flags, "--compile=true", env={"TORCH_LOGS": "graph_code"})
    assert result.status == 0 and "compilation failed" not in result.err, result.err
    assert result.err.count("TRACED GRAPH") == 1  # the blocks were compiled, and share it
    ok("train", *flags, "--out_dir=eager")
    for compiled, eager in zip(rows("out/my"), rows("eager"), strict=True):
        assert compiled == pytest.approx(eager, rel=1e-4)


def test_dry_run_and_eval_only_write_nothing(text):
    plan = ok("train", *TINY, text, "--dry_run=true").json
    assert os.listdir() == ["my.txt"]
    ok("train", *TINY, text)
    assert plan["parameters"] == sum(p.numel() for p in random_model(30).parameters())
    assert plan["tokens_per_step"] == 128 and plan["passes"] == pytest.approx(12 * 128 / 0.9 / len(prose()), rel=0.01)
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    found = ok("train", "--init_from=resume", "--eval_only=true").json
    assert found["val_loss"] == rows("out/my", "val_loss")[-1]["val_loss"]
    assert before == {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}


def test_a_runs_config_repeats_it(text):
    ok("train", *TINY, text, "--epochs=0.2", "--max_iters=auto")
    assert yaml.safe_load(Path("out/my/config.yaml").read_bytes())["epochs"] == 0.2
    assert "warning" not in ok("train", "out/my/config.yaml", "--out_dir=again").err
    assert state("again") == state("out/my")


def test_profile_writes_a_trace(text):
    ok("train", *TINY, text, "--profile=true")
    assert any(
        event["name"] == "aten::mm" for event in json.loads(Path("out/my/trace.json").read_text())["traceEvents"]
    )


@pytest.mark.slow
def test_wandb_holds_the_logged_rows_across_a_resume(text):
    for flags in (["--stop_at=6"], []):
        result = run(ROOT / "train.py", *TINY, text, "--wandb_log=true", *flags, cold=True)
        assert result.status == 0 and "wandb failed" not in result.err, result.err
    records, logged = sorted(Path("out/my/wandb").glob("offline-run-*/*.wandb")), []
    assert len(records) == 2 and records[0].name == records[1].name  # one run's id
    for path in records:
        entries = map(json.loads, run("-m", "wandb", "leet", "inspect", "--json", path).out.splitlines())
        logged += [entry["history"]["item"] for entry in entries if entry["type"] == "history"]
    found = [(row["step"], row["loss"]) for row in logged if "loss" in row]
    assert found == [(row["step"], row["loss"]) for row in rows("out/my")]


def test_a_wandb_failure_never_stops_training(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "wandb failed" in ok("train", *TINY, text, "--wandb_log=true").err
    assert saved_steps("out/my")[-1] == 12


@pytest.mark.parametrize(("ending", "exit_code"), [("finished", 0), ("an error", 1), ("a signal", 128 + signal.SIGINT)])
def test_wandb_is_closed_after_the_last_save_with_a_time_limit_and_the_exit_code(text, monkeypatch, ending, exit_code):
    wandb, closed = mock.Mock(), []
    wandb.init().finish = lambda exit_code: closed.append((exit_code, saved_steps("out/my")))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    finish_step = train.Run.finish_step

    def end_at_step_3(run, batches, cursor):
        finish_step(run, batches, cursor)
        if run.progress.step == 3 and ending == "an error":
            raise MemoryError
        if run.progress.step == 3 and ending == "a signal":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(train.Run, "finish_step", end_at_step_3)
    assert call("train", *TINY, text, "--wandb_log=true").status == exit_code
    assert closed == [(exit_code, [3] if exit_code else [4, 8, 12])]
    assert wandb.Settings.call_args.kwargs["finish_timeout"] == 30
