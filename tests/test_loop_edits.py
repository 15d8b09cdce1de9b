"""Edits to train.py as a nanoGPT user writes them. None may give a wrong number."""

import json
import math
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, fork, ok, on_two_processes, prose, refused, rows, scripts_of, state
from safetensors.torch import load_file

import steadygpt
from steadygpt.data.loader import Data

pytestmark = pytest.mark.slow

BATCH = "    x, y, positions = data.batch(rows)\n"
ROWS = "run.cursor + cfg.batch_size * cfg.gradient_accumulation_steps)"
GRADIENTS = '    stats["grad_norm"] ='
GROUP_LR = '        group["lr"] = lr * group["lr_scale"]\n'
METRICS = "    return metrics\n"
LOSS = "                loss = model(x, y, positions) / n_targets\n"


def train_fork(*flags, **edits):
    with scripts_of(fork(**edits)):
        return ok("train", *TINY, *flags)


def resumes_exactly(*flags):
    with scripts_of(Path("fork")):
        for stop in (["--stop_at=5"], []):
            ok("train", *TINY, *flags, "--out_dir=broken", *stop)
    return state("broken") == state("out/my") and rows("broken", "step") == rows("out/my", "step")


def test_a_batch_warm_up_reads_each_row_once_and_resumes_exactly(text, monkeypatch):
    read, batch = [], Data.batch
    monkeypatch.setattr(Data, "batch", lambda data, numbers: read.extend(numbers) or batch(data, numbers))
    train_fork(text, train=[(ROWS, "run.cursor + cfg.batch_size * min(3, 1 + step // 3))")])
    assert read == list(range(4 * (3 + 6 + 18))) and resumes_exactly(text)
    assert rows("out/my")[-1]["tokens"] == 32 * 4 * 27


def test_micro_batches_that_are_dropped_in_the_loop_arent_counted(text):
    keep = "            batches = batches[: 1 + step // 6]\n            lr = get_lr("
    train_fork(text, "--gradient_accumulation_steps=2", train=[("            lr = get_lr(", keep)])
    assert rows("out/my")[-1]["tokens"] == 4 * 32 * (6 + 12) and resumes_exactly(
        text, "--gradient_accumulation_steps=2"
    )


@pytest.mark.parametrize(
    "draw", ["torch.randint(9, ())", "__import__('numpy').random.randint(9)", "random.randrange(9)"]
)
def test_random_numbers_in_get_batch_resume_exactly(text, draw):
    edits = [("import math\n", "import math\nimport random\n"), (BATCH, f"{BATCH}    y[:, : {draw}] = IGNORE\n")]
    train_fork(text, "--dropout=0.1", train=edits)
    assert resumes_exactly(text, "--dropout=0.1")


def test_a_groups_learning_rate_has_effect(text):
    freeze = """        if group["name"] == "embedding" and lr < cfg.learning_rate:
            group["lr"] = 0.0
"""
    train_fork(text, "--keep_checkpoints=9", "--decay_fraction=0.8", train=[(GROUP_LR, GROUP_LR + freeze)])
    early, late = (load_file(f"out/my/checkpoints/step_{step}/model.safetensors") for step in (4, 12))
    assert [name for name in early if torch.equal(early[name], late[name])] == ["embed.weight"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_gradients_that_are_read_in_the_step_are_the_true_ones(text, dtype):
    probe = """    for name, module in model.named_children():
        stats[f"square_{name}"] = sum(p.grad.square().sum() for p in module.parameters())
"""
    train_fork(text, f"--dtype={dtype}", "--grad_clip=0.01", "--max_iters=4", train=[(GRADIENTS, probe + GRADIENTS)])
    last = rows("out/my")[-1]
    parts = [last[f"square_{name}"] for name in ("embed", "blocks", "norm", "head")]
    assert min(parts) > 0 and math.sqrt(sum(parts)) == pytest.approx(last["grad_norm"], rel=1e-4)


def test_a_teachers_probabilities_kept_on_the_model_give_the_plain_paths_run():
    """The chunked loss would set each row against all of the batch's probabilities."""
    Path("my.txt").write_text(prose(300) + "".join(map(chr, range(0x4E00, 0x5E10))) + prose(150, 1), encoding="utf-8")
    stash = "                model.soft = torch.nn.functional.one_hot(x.roll(2, 1), cfg.model.vocab_size).float()\n"
    term = '        add_loss(self, "kd", -(self.soft * logits.log_softmax(-1)).sum(-1).mean())\n'
    edits = {
        "train": [(LOSS, stash + LOSS)],
        "model": [("        return cross_entropy + ", term + "        return cross_entropy + ")],
    }
    flags = ["--dataset=my.txt", "--block_size=512", "--batch_size=3", "--max_iters=3", "--optimizer=adamw"]
    said = train_fork(*flags, **edits).err
    train_fork(*flags, "--plain_path=true", "--out_dir=plain", **edits)
    assert said.count("falls back") == said.count("the chunked loss falls back") == 1
    for found, expected in zip(rows("out/my"), rows("plain"), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)


def test_under_ddp_there_is_one_model_for_attributes_and_calls(text):
    stash = "                model.gain = 2.0\n                assert model.blocks\n"
    edits = {
        "train": [(LOSS, stash + LOSS)],
        "model": [("return cross_entropy + ", "return self.gain * cross_entropy + ")],
    }
    train_fork(text, "--max_iters=3", **edits)
    on_two_processes(Path("fork/train.py"), *TINY, text, "--max_iters=3", "--out_dir=two")
    for found, expected in zip(rows("two"), rows("out/my"), strict=True):
        assert found == pytest.approx(expected, rel=1e-3)


def test_noise_that_makes_the_processes_weights_differ_stops_the_run_unsaved(text):
    noise = "    for p in model.parameters():\n        p.grad += 0.003 * torch.randn_like(p.grad)\n"
    with pytest.raises(AssertionError, match="By step 1, the processes' weights differ"):
        on_two_processes(fork(train=[(GRADIENTS, noise + GRADIENTS)]) / "train.py", *TINY, text)
    assert not list(Path("out/my").glob("checkpoints/*"))


@pytest.mark.parametrize("ending", ["", " + model.added_loss(y)"])
def test_a_loss_from_the_logits_warns_if_it_leaves_out_an_added_term(text, ending):
    own = f"(nn.functional.cross_entropy(model(x, positions=positions).mT, y, reduction='sum'){ending})"
    term = "return self.norm(x)", "add_loss(self, 'size', x.square().mean(-1))\n        return self.norm(x)"
    said = train_fork(text, "--max_iters=2", train=[("model(x, y, positions)", own)], model=[term]).err
    assert ("size was given to add_loss" in said) == (not ending) == ("size" not in rows("out/my")[0])


def test_a_step_that_never_calls_the_model_gets_a_warning(text):
    edit = "model(x, y, positions)", "model.loss(model.features(x, positions), y)"
    assert "never called model(...)" in train_fork(text, "--max_iters=1", train=[edit]).err


def test_a_metric_that_never_moves_gets_a_warning_and_the_last_checkpoint(text):
    with scripts_of(fork(train=[(METRICS, '    return {"exact": 0}\n')])):
        result = ok("train", *TINY, text, "--best_by=exact:max")
        assert "best checkpoint is step 12." in result.out and "no better than at the start" in result.err
        assert "warning" not in ok("train", *TINY, text, "--best_by=auto", "--out_dir=no_metric").err


def test_a_loss_that_is_a_mean_gets_a_warning(text):
    assert "returns a mean" in train_fork(text, "--max_iters=1", model=[('reduction="sum"', "label_smoothing=0.1")]).err


def test_a_second_pass_over_each_batch_doubles_the_flops(text):
    ok("train", *TINY, text, "--max_iters=2", "--out_dir=stock")
    train_fork(text, "--max_iters=2", train=[("model(x, y, positions)", "(model(x, y) + model(x, y)) / 2")])
    twice, once = (json.loads(Path(run, "run.json").read_bytes())["flops_per_token"] for run in ("out/my", "stock"))
    assert twice == 2 * once


def test_what_evaluate_returns_is_in_each_evaluations_row_and_is_measured_without_dropout(text):
    more = '    metrics |= {"note": "=é", "size": model.head.weight.norm(), "training": model.training}\n'
    train_fork(text, "--log_interval=5", "--stop_at=9", train=[(METRICS, more + METRICS)])
    found = [(row["step"], row["note"], row["size"] > 0, row["training"]) for row in rows("out/my", "val_loss")]
    assert found == [(0, "=é", False, 0), (4, "=é", True, 0), (8, "=é", True, 0)]


@pytest.mark.parametrize(
    ("added", "flag", "said"),
    [
        ('{"step": 1}', "", "field called step"),
        ('{"some": [1, 2]}', "", "some can't be logged"),
        ('{"note": "text"}', "--best_by=note:max", "no number called note. Add it there, or use one of: val_loss"),
        ("{}", "--best_by=val_loss", "KEY:min or KEY:max"),
    ],
)
def test_a_metric_that_cant_be_used_is_refused_before_the_first_step(text, added, flag, said):
    with scripts_of(fork(train=[(METRICS, f"    return metrics | {added}\n")])):
        assert said in refused("train", *TINY, text, *flag.split())
    assert not list(Path("out").glob("*/checkpoints/*"))


def test_best_by_chooses_the_checkpoint_and_drives_the_warning_and_the_comparison(text):
    score = "    metrics['score'] = run.cfg.beta2 * {0: 0.1, 4: 0.5, 8: 0.9, 12: 0.6, 16: 0.3}[run.progress.step]\n"
    with scripts_of(fork(train=[(METRICS, score + METRICS)])):
        for beta2, seed in ((0.5, 1), (0.5, 2), (0.9, 1), (0.9, 2)):
            flags = [f"--beta2={beta2}", f"--seed={seed}", f"--out_dir=runs/{beta2}-{seed}"]
            result = ok("train", *TINY, text, "--best_by=score:max", *flags)
        assert "best checkpoint is step 8." in result.out and "step_8" in ok("sample", "--out_dir=runs/0.9-2").err
        assert "far worse than its best, with score 0.5400 against 0.8100 at step 8" in result.err
        table = ok("compare", "runs", "--csv=runs.csv", "--x=beta2").out
        assert "better" in table.splitlines()[3] and "0.8100" in table and "best at beta2=0.9" in table
        assert "worse" in ok("compare", "runs", "--best_by=score:min", "--plot=curves.png").out.splitlines()[3]
        assert "best_score" in Path("runs.csv").read_text() and "no final other" in refused(
            "compare", "runs", "--best_by=other:max"
        )

        # Another metric starts afresh, and the former best stays.
        resumed = ok("train", "--init_from=resume", "--out_dir=runs/0.9-2", "--max_iters=16", "--best_by=val_loss:min")
    assert "best checkpoint is step 16." in resumed.out and Path("runs/0.9-2/checkpoints/step_8").exists()
    assert "Choose one with --best_by" in refused("compare", "runs")


@pytest.mark.parametrize(("eval_iters", "best"), [(7, "step_12"), (8, "step_4")])
def test_under_1000_validation_tokens_the_best_checkpoint_is_the_last(text, eval_iters, best):
    rising = "    metrics |= dict.fromkeys(('val_loss', 'curve_loss'), 1 + run.progress.step / 1000)\n"
    flags = ["--best_by=auto", "--val_fraction=0.5", f"--eval_iters={eval_iters}"]
    said = train_fork(text, *flags, train=[(METRICS, rising + METRICS)]).err
    assert f"scores {128 * eval_iters:,} tokens" in said and ("last checkpoint counts" in said) == (eval_iters == 7)
    assert best in ok("sample", "--max_new_tokens=1").err


def test_twenty_records_give_a_model_that_answers_most_of_them():
    """Their 16 validation tokens are likeliest at step 10, where it answers none."""
    source = ROOT / "tests/fixtures/cases/caps.jsonl"
    flags = ["--n_layer=1", "--n_embd=64", "--n_head=2", "--max_iters=120", "--batch_size=16", "--device=cpu"]
    ok("train", f"--dataset={source}", *flags, "--dtype=float32")
    records = [json.loads(line) for line in source.read_text("utf-8").splitlines()]
    answers = steadygpt.load().generate([record["prompt"] for record in records], temperature=0, max_new_tokens=20)
    assert sum(answer == record["response"] for answer, record in zip(answers, records, strict=True)) >= 17


def test_samples_during_training_dont_change_the_run(text):
    ok("train", *TINY, text, "--dropout=0.1", "--out_dir=quiet")
    result = ok("train", *TINY, text, "--dropout=0.1", "--sample_interval=6")
    assert state("out/my") == state("quiet") and rows("out/my", "step") == rows("quiet", "step")
    closing_sample = result.out.rpartition("out/my finished")[0]
    assert closing_sample.strip() and result.err.endswith(f"{closing_sample}a sample:\n")  # that of step 12


def test_own_batches_need_no_dataset_and_no_metric_and_the_stock_ones_are_refused_without_one():
    for flags in ([], ["--minutes=1"], ["--dry_run"], ["--tokenizer=char"]):
        assert "No dataset was given" in refused("train", *flags)
    assert not Path("out").exists()
    copying = "    x = torch.randint(9, (len(rows), 1)).repeat(1, 4)\n    y, positions = x, None\n"
    result = train_fork("--best_by=auto", "--out_dir=out/my", train=[(BATCH, copying)])
    assert "warning" not in result.err and rows("out/my")[-1]["tokens"] == 12 * 4 * 4
    assert resumes_exactly("--best_by=auto") and json.loads(Path("out/my/run.json").read_bytes())["data"] == "none"
