"""A number that is reported is the number that it claims to be, and a message names the cause and the fix."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, call, needs_posix, ok, prose, refused, rows, run, saved_steps, shard
from torch.nn import functional as F

import eval as evaluation
import sample
import train
from model import GPT
from steadygpt.cli import keys_of
from steadygpt.convert.load import load_saved

pytestmark = pytest.mark.slow

RUN = Path("out/my")


def test_eval_only_scores_a_run_or_the_model_named_and_never_random_weights(text, trained):
    assert "holds no run" in refused("train", *TINY, text, "--eval_only=true", "--out_dir=out/mistyped")
    ok("train", *TINY, text, "--val_fraction=0.02")
    own = rows(RUN, "val_loss")[-1]["val_loss"]
    assert ok("train", *TINY, text, "--eval_only=true", "--overwrite=true").json["val_loss"] == own
    other = ok("train", text, "--eval_only=true", "--dtype=float32", f"--init_from={trained}").json["val_loss"]
    assert other == pytest.approx(ok("eval", f"--out_dir={trained}").json["loss"], rel=1e-5)


def test_eval_splits_the_runs_own_data_as_training_did_wherever_it_lies(text):
    ok("train", *TINY, text, "--val_fraction=0.02")
    own = ok("eval").json
    shutil.copy("my.txt", "moved.txt")
    for name in ("my.txt", "moved.txt"):
        result = ok("eval", f"--dataset={name}")
        assert result.json == own and "warning" not in result.err
    assert len(list(Path("data/prepared").glob("my-*"))) == 1  # training's own tokens served
    Path("other.txt").write_text(prose(seed=1), encoding="utf-8")
    assert ok("eval", "--dataset=other.txt").json["tokens"] == pytest.approx(0.1 * len(prose(seed=1)), abs=2)


def test_eval_says_when_the_data_or_its_split_has_changed(text):
    ok("train", *TINY, text)
    assert "has changed since training" in ok("eval", text, "--val_fraction=0.5").err
    assert "has changed since" in ok("train", text, f"--init_from={RUN}", "--val_fraction=0.5", "--eval_only=true").err
    assert "the data has changed" in ok("train", f"--out_dir={RUN}", "--val_fraction=0.5", "--eval_only=true").err
    Path("my.txt").write_text(prose()[::-1], encoding="utf-8")
    assert "has changed since training" in ok("eval", text).err and "changed" not in ok("eval").err


def test_evals_own_keys_oust_the_runs():
    for name, keys in (("my", "qa"), ("val", "qa"), ("other", "xy")):
        records = [dict.fromkeys(keys, f"{name} {i}") for i in range(40)]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--dataset=my.jsonl", "--val_dataset=val.jsonl", "--prompt_key=q", "--response_key=a", "--tokenizer=byte"]
    ok("train", *TINY, *flags, "--stop_at=1", "--block_size=64")
    assert "val.jsonl" in ok("eval", "--dataset=my.jsonl").err
    assert "val.jsonl" not in ok("eval", "--dataset=my.jsonl", "--val_fraction=0.3").err
    other = ok("eval", "--dataset=other.jsonl", "--text_key=x")
    assert other.json["tokens"] and "had its own val_dataset" in other.err


def with_cut_prompts():
    """Flags for the one kind of tokens in which a row can be all prompt."""
    shutil.copytree(ROOT / "tests/fixtures/1478ab1-chats/data/prepared/qa-7930e7e2a312", "my")
    return [*TINY, "--dataset=my", "--block_size=8"]


def test_a_validation_with_nothing_to_predict_is_refused():
    flags = [*with_cut_prompts(), "--batching=stream", "--batch_size=1"]
    assert "nothing to predict" in refused("train", *flags, "--eval_iters=1")
    ok("train", *flags, "--eval_iters=99", "--final_eval_tokens=9999", "--out_dir=all")
    assert "nothing to predict" in refused("eval", "--out_dir=all", "--limit=1")


def test_a_step_with_nothing_to_predict_logs_no_loss():
    ok("train", *with_cut_prompts(), "--batch_size=1", "--eval_iters=99", "--final_eval_tokens=9999")
    losses = [row["loss"] for row in rows(RUN)]
    assert None in losses and 0 not in losses


def test_a_run_that_ends_worse_than_it_began_says_so_and_eval_prints_json(text):
    assert "worse than it began" in ok("train", *TINY, text, "--learning_rate=300", "--weight_decay=0").err
    result = ok("eval", "--checkpoint=last")
    assert result.json["loss"] > 710 and result.json["perplexity"] is None and "isn't finite" in result.err


def test_a_run_that_ends_far_above_its_best_says_so_and_a_good_one_doesnt(text):
    assert "warning" not in ok("train", *TINY, text, "--out_dir=good").err
    Path("my.txt").write_text(prose(6), encoding="utf-8")  # which is soon learnt by heart
    assert "far worse than its best" in ok("train", *TINY, text, "--max_iters=60", "--val_fraction=0.5").err


def test_compare_keeps_a_changed_run_apart(text):
    ok("train", *TINY, text, "--learning_rate=0.01", "--seed=1", "--out_dir=out/plain")
    ok("train", *TINY, text, "--seed=2", "--stop_at=6", "--out_dir=out/changed")
    ok("train", "--init_from=resume", "--learning_rate=0.01", "--out_dir=out/changed")
    shown = ok("compare", "out").out
    assert "changed=no" in shown and re.search(r"changed=\(.*step 6", shown)


def test_compare_keeps_runs_apart_that_were_measured_on_different_text(text):
    for seed, tokens in ((1, 64), (2, 512)):
        ok("train", *TINY, text, f"--seed={seed}", f"--final_eval_tokens={tokens}", f"--out_dir=out/{seed}")
    shown = ok("compare", "out").out
    assert "\nfinal_eval_tokens=512" in shown and "measured on different text" in shown


@pytest.mark.parametrize("out_dir", ["notes", "notes/more"])
def test_a_run_never_hides_its_data(out_dir):
    Path("notes/more").mkdir(parents=True)
    for name in ("notes/a.txt", "notes/more/b.txt"):
        Path(name).write_text(prose(), encoding="utf-8")
    assert "part of the dataset" in refused("train", *TINY, "--dataset=notes", f"--out_dir={out_dir}")
    ok("train", *TINY, "--dataset=notes", "--out_dir=notes/run", "--stop_at=2")
    assert "continuing" in ok("train", *TINY, "--dataset=notes", "--out_dir=notes/run").err


def test_moved_data_gets_a_hint_that_works(text):
    ok("train", *TINY, text, "--stop_at=4")
    os.rename("my.txt", "new.txt")
    assert "--dataset=NEW" in refused("train", "--init_from=resume")
    for script, flags in (("eval", []), ("train", ["--init_from=resume"])):
        assert "warning" not in ok(script, *flags, "--dataset=new.txt", f"--out_dir={RUN}").err


def test_a_divergence_before_any_sound_checkpoint_gets_advice_that_works(text):
    ruined = call("train", *TINY, text, "--learning_rate=3e4", "--max_iters=60", "--out_dir=ruined")
    assert saved_steps("ruined") and "--checkpoint" not in ruined.err
    result = call("train", *TINY, text, "--learning_rate=1e30", "--eval_interval=99")
    assert result.status == 1 and not saved_steps(RUN)
    assert "--checkpoint" not in result.err and "--overwrite=true" in result.err
    assert "resume" not in refused("train", *TINY, text)
    ok("train", *TINY, text, "--overwrite=true")


@pytest.mark.parametrize("to", ["hf", "model.gguf"])
@needs_posix
def test_an_export_to_a_full_disk(text, to):
    ok("train", *TINY, text, "--tokenizer=byte", "--stop_at=1")
    result = run(ROOT / "export.py", f"--to={to}", largest_file=50_000)
    assert result.status == 1 and "Free some disk space" in result.err and "Traceback" not in result.err
    assert not [*Path().glob(".export*"), *Path().glob(to)]


def huge(script):
    keys = [key for key in keys_of(*script.GROUPS).values() if key.kind in (int, float)]
    return [f"--{key.name}={2**63 - 1 if key.kind is int else 1e308}" for key in keys]


@pytest.mark.parametrize("flag", huge(train))
def test_a_huge_number_trains_or_gets_a_message(text, flag):
    flags = [other for other in TINY if "max_iters" not in other]
    result = call(
        "train", *flags, text, "--compile=false", "--max_iters=1" if "stop_at" in flag else "--stop_at=1", flag
    )
    assert result.status == 0 or flag[2:].partition("=")[0] in result.err or "diverged" in result.err


@pytest.mark.parametrize("script", [sample, evaluation], ids=["sample", "eval"])
def test_a_huge_number_samples_and_scores_or_gets_a_message(trained, script):
    for flag in huge(script):
        result = call(script.__name__, f"--out_dir={trained}", *(["--stop= "] if script is sample else []), flag)
        assert result.status == 0 or "error: " in result.err


def test_the_last_validation_can_be_on_the_splits_first_tokens():
    """As the public mark is measured: windows side by side from the start of the validation shard."""
    ids = list(prose().encode())
    for side in ("train", "val"):
        Path(f"fineweb_{side}.bin").write_bytes(shard(ids))
    flags = [*TINY, "--dataset=fineweb_*.bin", "--tokenizer=byte", "--final_eval_tokens=640"]
    ok("train", "gpt2_124m", *flags, "--gradient_accumulation_steps=1", "--out_dir=out/start")
    ok("train", "gpt2_124m", *flags, "--gradient_accumulation_steps=1", "--final_eval_from=spread", "--out_dir=out/all")
    model, first = load_saved("out/start", "last").build(GPT), torch.tensor(ids[:641])
    expected = F.cross_entropy(model(first[:-1].view(20, 32)).flatten(0, 1), first[1:]).item()
    found, spread = (rows(run, "val_loss")[-1]["val_loss"] for run in ("out/start", "out/all"))
    assert found == pytest.approx(expected, abs=1e-5) and abs(spread - expected) > 1e-3
    assert "measured on different text" in ok("compare", "out").out
