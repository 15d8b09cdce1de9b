import copy
import json
import math
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, TINY, merged, ok, prose, random_model, rewrite_checkpoint, rows, run, saved_steps, state
from test_sampling import NoReads, NoValueDependentOps
from torch import nn
from torch.testing import assert_close

import train
from steadygpt.datasets.batching import Batch
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.training.schedule import Schedule
from steadygpt.training.update import Optimizer, OptimizerSettings


def optimizer_for(model, dtype=torch.float32, fused=True, **settings):
    s = OptimizerSettings(**settings)
    s.resolve(32, model.config.arch, pretrained=False, adapters=False)
    return Optimizer(model, s, World(), dtype, fused)


def test_a_text_file_alone_trains_and_samples(text):
    result = run(ROOT / "train.py", text, "--max_iters=20")
    assert result.status == 0, result.err
    assert "tokens/s" in result.err and "\r" not in result.err and "MFU" not in result.err
    logged = [json.loads(line) for line in Path("out/my/metrics.jsonl").read_text().splitlines()]
    assert {*logged[1]} == {"step", "tokens", "loss", "lr", "grad_norm", "tokens_per_s", "pad_fraction", "elapsed"}
    assert {*logged[-1]} == {"step", "tokens", "val_loss", "val_bpb", "elapsed"}
    assert logged[0]["val_loss"] == pytest.approx(math.log(len(set(prose()))))
    assert logged[-1]["val_loss"] < 1.0 and logged[-1]["tokens"] == pytest.approx(20 * 2048, rel=0.01)
    assert "queen" in run(ROOT / "sample.py", "--max_new_tokens=80").out


def test_a_terminal_gets_a_progress_bar(text):
    ours, theirs = pty.openpty()
    __import__("termios").tcsetwinsize(theirs, (24, 150))
    command = [sys.executable, ROOT / "train.py", *merged([*TINY, text, "--max_iters=60"])]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        shown = b""
        while b"step 60:" not in shown:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert b"training:" in shown and b"tokens/s" in shown and b"/60: loss" not in shown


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


def test_the_cosine_schedule_is_torchs():
    s = Schedule(max_iters=110, schedule="cosine", warmup_iters=10, min_lr=0.1)
    s.resolve(1.0, 1, False, True)
    sgd = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 100, 0.1)
    for step in range(10, 111):
        assert s.rate(1.0, step) == pytest.approx(theirs.get_last_lr()[0])
        sgd.step()
        theirs.step()
    assert [s.rate(1.0, step) for step in (0, 9)] == [1 / 11, 10 / 11]


@pytest.mark.parametrize(("name", "fused"), [("adamw", True), ("adamw", False), ("muon", True)])
def test_the_optimizer_moves_weights_as_torchs_do(name, fused):
    ours = random_model()
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    optimizer = optimizer_for(ours, fused=fused, optimizer=name, beta1=0.8, embedding_lr_scale=3, head_lr_scale=0.5)
    oracles = []
    for key, p in theirs.named_parameters():
        matrix = key.startswith("blocks.") and p.ndim == 2
        if matrix and name == "muon":
            oracles.append(torch.optim.Muon([p], 0.01, 0.1, momentum=0.9))
        else:
            lr = 0.01 * (1 if matrix else 3 if key == "embed.weight" else 0.5)
            oracles.append(
                torch.optim.AdamW([p], lr, (0.8, 0.95), weight_decay=0.1 * (p.ndim == 2 and name == "adamw"))
            )
    for _ in range(3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            b.grad = torch.randn_like(a)
            a.grad = b.grad.clone()
        assert_close(optimizer.step(0.01, torch.ones(())), nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
        for oracle in oracles:
            oracle.step()
    for a, b, c in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (a - b).norm() < (0.05 if name == "muon" else 1e-3) * (b - c).norm()  # torch's Muon works in bf16


def test_a_new_parameter_lands_in_a_sensible_group():
    model = random_model()
    model.blocks[0].extra, model.blocks[0].table = nn.Linear(32, 8), nn.Embedding(9, 32)
    model.gate = nn.Parameter(torch.ones(()))
    optimizer = optimizer_for(model)
    muon, adam = (sum(groups.values(), []) for groups in (optimizer.muon_groups, optimizer.adam_groups))
    assert "blocks.0.extra.weight" in muon and {"blocks.0.extra.bias", "blocks.0.table.weight", "gate"} <= {*adam}
    assert sorted(muon + adam) == sorted(dict(model.named_parameters()))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_training_step_reads_no_value_on_the_host(dtype):
    model, tokens, device = random_model(4200).train(), torch.randint(70, (2, 8)), Device("cpu", dtype)
    optimizer = optimizer_for(model, device.floats)
    with NoReads(), NoValueDependentOps():
        loss, _ = train.train_step(model, optimizer, [Batch(tokens, tokens, None, 16, 16)], 16, 0.01, 0, device)
    assert loss > 0


@pytest.mark.parametrize("name", ["muon", "adamw"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_changes_nothing_but_the_counts(name, poison):
    model, tokens = random_model(), torch.randint(70, (2, 8))
    optimizer = optimizer_for(model, optimizer=name)
    for step in range(2):
        before = copy.deepcopy(model.state_dict() | optimizer.state)
        model(tokens, tokens).backward()
        model.blocks[0].mlp.up.weight.grad[0, 0] += poison if step else 0
        optimizer.step(0.01, torch.ones(()))
    after = model.state_dict() | optimizer.state
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"skipped", "streak"}


def test_fp16_overflows_lower_the_scale_and_are_no_divergence():
    model = random_model()
    optimizer = optimizer_for(model, torch.float16)
    for step in range(8):
        model.norm.weight.grad = torch.full((32,), math.inf)
        optimizer.step(0.01, torch.ones(()))
        optimizer.check(step)
    assert (optimizer.state["loss_scale"], optimizer.state["skipped"]) == (2**8, 0)


@pytest.mark.parametrize("batching", ["stream", "packed", "bucketed", "padded"])
def test_gradients_dont_depend_on_how_a_step_is_cut(text, batching):
    flags = [*TINY, text, "--documents=line", f"--batching={batching}", "--max_iters=4", "--optimizer=adamw"]
    for size in (6, 2):
        ok("train", *flags, f"--batch_size={size}", f"--gradient_accumulation_steps={6 // size}", f"--out_dir={size}")
    for whole, cut in zip(rows("6"), rows("2"), strict=True):
        assert whole | {"pad_fraction": 0} == pytest.approx(cut | {"pad_fraction": 0}, rel=1e-5)


def test_a_step_without_targets_is_harmless():
    model, tokens = random_model().train(), torch.zeros(2, 8, dtype=torch.int64)
    optimizer, before = optimizer_for(model), copy.deepcopy(model.state_dict())
    batch = Batch(tokens, tokens - 1, None, 16, 0)
    assert train.train_step(model, optimizer, [batch], 0, 0.1, 0, Device("cpu", "float32")) == (0, 0)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_activation_checkpointing_changes_nothing(text):
    for on in ("true", "false"):
        ok("train", *TINY, text, "--dropout=0.2", f"--activation_checkpointing={on}", f"--out_dir={on}")
    assert state("true") == state("false")


def test_a_failed_compilation_warns_once_and_goes_on(text):
    no_compiler = {"CXX": "/none/c++", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").absolute())}
    result = run(ROOT / "train.py", *TINY, text, "--compile=true", env=no_compiler)
    assert (result.status, result.err.count("compilation failed")) == (0, 1), result.err
    ok("train", *TINY, text, "--out_dir=eager")
    assert state("out/my") == state("eager")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_run_follows_the_eager_one(text):
    Path("my.txt").write_text(prose() + "".join(map(chr, range(0x4E00, 0x5E10))), encoding="utf-8")  # for LeanLoss
    flags = [*TINY, text, "--optimizer=adamw", "--arch=gpt2", "--max_iters=4"]
    result = run(ROOT / "train.py", *flags, "--compile=true")
    assert result.status == 0 and "compilation failed" not in result.err, result.err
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


def test_wandb_holds_the_logged_rows_across_a_resume(text):
    for flags in (["--stop_at=6"], []):
        result = run(ROOT / "train.py", *TINY, text, "--wandb_log=true", *flags)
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
