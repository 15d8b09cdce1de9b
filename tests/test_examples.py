"""Every patch in examples/ resumes exactly and runs on two processes. test_forks.py tests some further."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, fork, ok, on_two_processes, prose, refused, rows, scripts_of, state
from torch.nn import functional as F

import steadygpt
from steadygpt.data.loader import Data

TEXT = "--dataset=my.txt"
FLAGS = {
    "addition": "--best_by=exact_match:max",
    "distillation": f"{TEXT} --teacher={{trained}}",
    "experts": TEXT,
    "length_warmup": f"{TEXT} --documents=line --length_warmup=6",
    "mixture": f"{TEXT} --documents=line --dataset2=other.txt --tokenizer=byte",
    "reward": f"{TEXT} --init_from={{trained}}",
    "rmsprop": f"{TEXT} --optimizer=rmsprop --learning_rate=1e-3",
    "sliding_window": f"{TEXT} --window=4",
    "soft_cap": f"{TEXT} --cap=2",
    "weight_average": TEXT,
    "z_loss": TEXT,
}
SAME_ON_TWO = FLAGS.keys() - {"addition", "reward", "experts"}  # which draw or average in each process


@pytest.fixture(autouse=True)
def texts(text):
    Path("other.txt").write_text(prose(seed=1).upper(), encoding="utf-8")


def test_each_example_is_tried_and_listed_and_imports_nothing_internal():
    assert {path.stem for path in ROOT.glob("examples/*.patch")} == FLAGS.keys()
    for name in FLAGS:
        added = re.findall(r"^\+(?!\+)(.+)", (ROOT / f"examples/{name}.patch").read_text("utf-8"), re.MULTILINE)
        assert added and not [line for line in added if "steadygpt." in line]
        assert f"(../examples/{name}.patch)" in (ROOT / "docs/hacking.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAGS)
def test_an_example_resumes_bit_for_bit_and_runs_on_two_processes(name, trained):
    flags = [*TINY, *FLAGS[name].format(trained=trained).split(), "--max_iters=5"]
    clone = fork(name)
    with scripts_of(clone):
        said = ok("train", *flags, "--dropout=0.1", "--out_dir=whole").err
        for stop in (["--stop_at=2"], []):
            ok("train", *flags, "--dropout=0.1", "--out_dir=broken", *stop)
        ok("train", *flags, "--out_dir=one")
    assert state("broken") == state("whole") and rows("broken", "step") == rows("whole", "step")

    said += on_two_processes(clone / "train.py", *flags, "--out_dir=two").err
    assert not re.search("falls back|can't be checked|can't be trusted", said) and rows("two")[-1]["step"] == 5
    if name in SAME_ON_TWO:
        for found, expected in zip(rows("two", "step"), rows("one", "step"), strict=True):
            assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_addition_is_learnt_with_no_dataset_and_its_best_is_by_exact_match():
    flags = ["--n_layer=2", "--n_embd=64", "--block_size=8", "--batch_size=64", "--max_iters=350", "--device=cpu"]
    with scripts_of(fork("addition")):
        result = ok("train", *flags, "--dtype=float32", "--eval_interval=70", "--out_dir=sums")
        answer = ok("sample", "--out_dir=sums", "--start=17+25=", "--max_new_tokens=3", "--temperature=0", "--json")
        assert ok("train", "--init_from=resume", "--out_dir=sums", "--eval_only").json["exact_match"] > 0.9
        assert ok("train", *flags, "--dry_run").json["passes"] == 0
        assert "No dataset was given" in refused("train", "--init_from=resume", "--out_dir=sums", "--epochs=2")
    evaluations = rows("sums", "exact_match")
    best = max(reversed(evaluations), key=lambda row: row["exact_match"])
    assert [row["step"] for row in evaluations] == list(range(0, 351, 70)) and evaluations[0]["exact_match"] < 0.1
    assert f"best checkpoint is step {best['step']}." in result.out and "warning" not in result.err
    assert json.loads(answer.out.splitlines()[0])["completion"] == "240" and evaluations[-1]["tokens"] == 350 * 64 * 8
    assert "exact_match (higher is better)" in ok("compare", "sums").out and not Path("data").exists()


def test_the_mixture_has_its_share_reads_each_row_once_and_validates_both_at_every_evaluation(monkeypatch):
    read, batch = {"my.txt": [], "other.txt": []}, Data.batch

    def watched(data, numbers):
        read[Path(data.dataset.settings.dataset).name] += numbers
        return batch(data, numbers)

    monkeypatch.setattr(Data, "batch", watched)
    with scripts_of(fork("mixture")):
        flags = ["--dataset2=other.txt", "--share2=0.2", "--tokenizer=byte", "--log_interval=5", "--eval_iters=99"]
        ok("train", *TINY, TEXT, *flags, "--max_iters=10")
    assert read == {"my.txt": list(range(32)), "other.txt": list(range(8))}
    evaluations = rows("out/my", "val_loss_2")
    assert [row["step"] for row in evaluations] == [0, 4, 8, 10]
    expected = ok("eval", "--dataset=other.txt", "--checkpoint=last").json["loss"]
    assert evaluations[-1]["val_loss_2"] == pytest.approx(expected, abs=1e-5)


def test_a_length_warm_up_counts_the_tokens_targets_and_flops_that_ran():
    with scripts_of(fork("length_warmup")):
        ok("train", *TINY, TEXT, "--length_warmup=8", "--max_iters=8")
    ok("train", *TINY, TEXT, "--max_iters=1", "--out_dir=stock")
    lengths = [8, 12, 16, 20, 24, 28, 32, 32]
    assert [row["tokens"] for row in rows("out/my")] == [4 * sum(lengths[: i + 1]) for i in range(8)]
    assert rows("out/my")[0]["loss"] == pytest.approx(rows("stock")[0]["loss"])  # a uniform guess
    flops, full = (json.loads(Path(run, "run.json").read_bytes())["flops_per_token"] for run in ("out/my", "stock"))
    spared = 12 * 2 * 32 * sum(n * (32 - n) for n in lengths) / sum(lengths)  # attention's, for 2 layers of width 32
    assert flops == pytest.approx(full - spared, abs=1)


def test_distillation_optimises_its_loss_and_refuses_another_vocabulary(trained, monkeypatch):
    seen, batch = [], Data.batch
    monkeypatch.setattr(Data, "batch", lambda *arguments: seen.append(batch(*arguments)) or seen[-1])
    with scripts_of(fork("distillation")):
        for stop in (3, 4):
            ok("train", *TINY, TEXT, f"--teacher={trained}", f"--stop_at={stop}")
        assert "another vocabulary" in refused(
            "train", *TINY, TEXT, f"--teacher={trained}", "--tokenizer=byte", "--out_dir=b"
        )
    (x, y, _), student = seen[3], steadygpt.load("out/my", checkpoint=3).model
    p, q = torch.softmax(steadygpt.load(trained).model(x), -1), torch.softmax(student(x), -1)
    expected = ((p * (p / q).log()).sum(-1).mean() + F.cross_entropy(student(x).mT, y)) / 2
    assert rows("out/my")[-1]["loss"] == pytest.approx(expected.item(), rel=1e-5)
