import json
import random
import re
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, TINY, call, fork, ok, refused, rows, run
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from steadygpt.runs.intervals import difference_interval, mean_interval
from steadygpt.runs.results import Result

from compare import table, verdict

LOSSES = st.lists(st.integers(1000, 3000).map(lambda n: n / 1000), min_size=2, max_size=12, unique=True)


@given(LOSSES, LOSSES)
def test_intervals_are_scipys(a, b):
    for (centre, half), theirs in [
        (mean_interval(a), stats.ttest_1samp(a, 0)),
        (difference_interval(a, b), stats.ttest_ind(b, a, equal_var=False)),
    ]:
        assert (centre - half, centre + half) == pytest.approx(tuple(theirs.confidence_interval()), abs=1e-4 * half)


@pytest.mark.parametrize(("seeds", "least"), [(3, 0.025), (8, 0.035)])  # Welch's method is cautious with three
def test_groups_drawn_alike_are_called_different_about_one_time_in_twenty(seeds, least):
    chance, different, covered = random.Random(0), 0, 0
    for _ in range(2000):
        a, b = ([chance.gauss(2, 0.01) for _ in range(seeds)] for _ in "ab")
        mean, half = mean_interval(a)
        different += verdict(*difference_interval(a, b)) != "within noise"
        covered += abs(mean - 2) <= half
    assert least < different / 2000 < 0.065 and 0.935 < covered / 2000 < 0.965


def test_the_table_on_synthetic_runs():
    def group(*finals):
        curves = [[{"val_loss": x + 2 - i, "tokens": 500 * i, "elapsed": 4.0 * i} for i in range(3)] for x in finals]
        return [Result(Path(), 0, {}, set(), curve) for curve in curves]

    found = table([group(2.0, 2.1, 2.2), group(0.9, 1.0, 1.1), group(2.1, 2.2, 2.3), group(3.0)], "val_loss")
    a, b, c, d = (re.split(r"\s\s+", line) for line in found.splitlines()[1:])
    assert a[2] == "2.1000 ± 0.2484"  # 4.303 × 0.1 / √3
    assert b[4:] == ["-1.1000 ± 0.2267", "better", "500", "4.0"]
    assert c[5] == "within noise" and d[5:] == ["can't tell: only one seed", "never", "never"]


def test_a_sweep_runs_its_grid_picks_up_and_compares(text):
    flags = [*TINY, text, "--out_dir=grid", "--max_iters=4"]
    ok(
        "train",
        *TINY,
        text,
        "--max_iters=4",
        "--seed=1",
        "--tokenizer=byte",
        "--stop_at=2",
        "--out_dir=grid/tokenizer=byte,seed=1",
    )
    result = ok("sweep", *flags, "--seed=1", "--tokenizer=char,byte")
    assert [len(rows(folder)) for folder in Path("grid").iterdir()] == [4, 4]
    assert "A: tokenizer=char" in result.out and "bits per byte" in result.out and "only one seed" in result.out
    assert "n_layer must be" in refused("sweep", *flags, "--n_layer=1,x")
    assert len(list(Path("grid").iterdir())) == 2


def test_compare_groups_by_all_but_the_seed_and_plots(text):
    for rate, seed in [(0.0001, 1), (0.0001, 2), (0.03, 1), (0.03, 2)]:
        ok("train", *TINY, text, f"--learning_rate={rate}", f"--seed={seed}", f"--out_dir=out/{rate}-{seed}")
    ok("train", *TINY, text, "--stop_at=1", "--out_dir=out/unfinished")
    result = call("compare", "out", "--plot=plots/a.png")
    assert result.out.startswith("A: learning_rate=0.0001\nB: learning_rate=0.03\n")
    assert re.search(r"^B +2 .* better", result.out, re.MULTILINE) and "unfinished is left out" in result.err
    assert Path("plots/a.png").read_bytes().startswith(b"\x89PNG")
    assert "no run" in refused("compare", "nowhere")


def test_a_new_setting_metric_and_parameter_are_a_line_each(text):
    field = "    gain: float = 1.0  # the first value of a learnt gain on the features\n"
    scripts = fork(
        model=[
            ("    exact_gelu: bool", field + "    exact_gelu: bool"),
            (
                "        self.initialize()",
                "        self.gain = nn.Parameter(torch.tensor(config.gain))\n        self.initialize()",
            ),
            ("return self.norm(x)", "return self.norm(x) * self.gain"),
        ],
        train=[('"grad_norm": grad_norm}', '"grad_norm": grad_norm, "gain": model.gain}')],
    )
    assert "first value of a learnt gain" in run(scripts / "train.py", "--help").out
    ok("train", *TINY, text, "--out_dir=out/a")
    assert run(scripts / "train.py", *TINY, text, "--gain=2", "--out_dir=out/b").status == 0
    assert yaml.safe_load(Path("out/b/config.yaml").read_bytes())["gain"] == 2 != rows("out/b")[-1]["gain"]
    assert re.search(r"B: model.py=\w+ train.py=\w+ gain=2.0", ok("compare", "out").out)
    copy = Path(re.search(r"wrote it are in (\S+)\. ", refused("sample", "--out_dir=out/b"))[1])
    assert (copy / "model.py").read_text() == (scripts / "model.py").read_text()
    assert run(copy / "sample.py", "--out_dir=out/b", "--max_new_tokens=5").status == 0


def test_an_edit_to_any_code_that_shapes_training_makes_another_run(text):
    def edit(name, old, new):
        (clone / name).write_text((clone / name).read_text("utf-8").replace(old, new), "utf-8")

    def train(name):
        return run(clone / "train.py", *TINY, text, f"--out_dir=out/{name}")

    clone = fork(model=[("import math\n", "import math\n\nfrom my_layers import GAIN\n")])
    (clone / "my_layers.py").write_text("GAIN = 1\n")
    assert train("a").status == 0
    edit("sample.py", '"-" * 15', '"=" * 15')
    assert "already finished" in train("a").out
    edit("steadygpt/training/optimizers.py", "momentum: float = 0.9", "momentum: float = 0.50")
    assert train("b").status == 0
    edit("my_layers.py", "1", "22")
    assert "the code of my_layers.py" in train("b").err and train("c").status == 0
    result = ok("compare", "out")
    assert "repeats" not in result.err
    assert re.search(r"^B: steadygpt/training/optimizers.py=\w+\nC: my_layers.py=", result.out, re.MULTILINE)


def test_a_runs_code_needs_no_later_release(text):
    ok("train", *TINY, text, "--stop_at=5")
    ok("train", *TINY, text, "--out_dir=whole")
    (code,) = Path("out/my/code").iterdir()
    Path("later/steadygpt").mkdir(parents=True)
    Path("later/steadygpt/__init__.py").write_text("raise SystemExit('a later release')")
    for script, *flags in (["train.py", *TINY, text], ["sample.py"], ["eval.py"], ["export.py", "--to=hf"]):
        result = run(code / script, *flags, env={"PYTHONPATH": str(Path("later").absolute())})
        assert result.status == 0, result.err
    assert rows("out/my") == rows("whole") and list(Path("out/my/code").iterdir()) == [code]


def test_a_run_records_what_made_it(trained):
    record = json.loads((trained / "run.json").read_text())
    assert record["packages"]["torch"] and record["hardware"]["device"]
    assert bool(record["code"]["commit"]) == (ROOT / ".git").exists()


def test_the_gpt2_124m_recipe_at_toy_size(text):
    toy = [*TINY, text, "--tokenizer=byte", "--gradient_accumulation_steps=2"]
    ok("train", "gpt2_124m", *toy)
    first, *_, last = rows("out/gpt2_124m", "val_loss")
    assert last["val_loss"] < first["val_loss"] - 1
