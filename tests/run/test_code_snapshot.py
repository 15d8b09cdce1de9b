import json
import re
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, TINY, fork, ok, prose, refused, rows, run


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
        train=[('{"lr": lr}', '{"lr": lr, "gain": model.gain}')],
    )
    assert "first value of a learnt gain" in run(scripts / "train.py", "--help").out
    ok("train", *TINY, text, "--out_dir=out/a")
    assert run(scripts / "train.py", *TINY, text, "--gain=2", "--out_dir=out/b").status == 0
    assert yaml.safe_load(Path("out/b/config.yaml").read_bytes())["gain"] == 2 != rows("out/b")[-1]["gain"]
    assert re.search(r"\ngain=2.0 model.py=\w+ train.py=\w+ ", ok("compare", "out").out)
    copy = Path(re.search(r"wrote it are in (\S+)\. ", refused("sample", "--out_dir=out/b"))[1])
    assert (copy / "model.py").read_text() == (scripts / "model.py").read_text()
    assert run(copy / "sample.py", "--out_dir=out/b", "--max_new_tokens=5").status == 0


@pytest.mark.slow
def test_the_users_modules_stop_the_same_command_and_a_changed_package_gets_a_notice(text):
    def edit(name, old, new):
        (clone / name).write_text((clone / name).read_text("utf-8").replace(old, new), "utf-8")

    def train(name, *flags):
        return run("fork/../fork/train.py", *TINY, text, f"--out_dir=out/{name}", *flags)

    late = ("        return self.norm(x)", "        import late\n\n        return self.norm(x)")
    clone = fork(model=[("import math\n", "import math\n\nfrom layers.gain import GAIN\n"), late])
    (clone / "layers").mkdir()
    for name in ("layers/gain.py", "late.py", "scratch.py"):
        (clone / name).write_text("GAIN = 1\n")
    assert train("a").status == train("paused", "--stop_at=4").status == 0
    edit("sample.py", '"-" * 15', '"=" * 15')
    edit("scratch.py", "1", "22")
    assert "changes" not in train("paused", "--stop_at=6").err
    edit("steadygpt/optim/muon.py", "momentum: float = 0.9", "momentum: float = 0.50")
    resumed = train("paused", "--stop_at=8")
    assert resumed.status == 0 and "the steadygpt package: " in resumed.err and train("b").status == 0
    edit("layers/gain.py", "1", "22")
    edit("late.py", "1", "22")
    said = train("paused").err
    assert "the code of layers/gain.py" in said and "the code of late.py" in said and train("c").status == 0
    result = ok("compare", "out/a", "out/b", "out/c")
    assert "repeats" not in result.err
    a, b, c = re.findall(r"layers/gain.py=(\w+) steadygpt/\*.py=(\w+)", result.out)[:3]
    assert a[0] == b[0] != c[0] and a[1] != b[1] == c[1]


def test_a_dataset_folder_with_a_scripts_name_is_not_code():
    clone = fork()
    (clone / "train").mkdir()
    for name in ("a.py", "b.py"):
        (clone / "train" / name).write_text(prose(seed=name), encoding="utf-8")
    assert run(clone / "train.py", *TINY, "--dataset=fork/train", "--stop_at=1").status == 0
    (code,) = Path("out/train/code").iterdir()
    assert (code / "train.py").exists() and not (code / "train").exists()
    assert json.loads(Path("out/train/run.json").read_text())["code"]["hashes"].keys() == {"model.py", "train.py"}


@pytest.mark.slow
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
