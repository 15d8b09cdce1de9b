import csv
import json
import random
import re
from pathlib import Path

import pytest
from helpers import TINY, ok, prose, refused, rows
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex

from compare import csv_cell, ranking, table
from steadygpt.run.progress import Metric
from steadygpt.studies import plots
from steadygpt.studies.plots import lines_along
from steadygpt.studies.results import Result, make_groups, read_results


def made_up(finals, **settings):
    """A group's runs. Each curve falls by 1 an evaluation, and lies 0.5 below its final score."""
    runs = []
    for seed, final in enumerate(finals):
        length = settings.get("max_iters", 2)
        curve = [
            {"step": i, "val_loss": final + 1.5 - i, "tokens": 250 * length * i, "elapsed": 4 * i} for i in range(3)
        ]
        curve[-1] |= {"val_loss": final, "curve_loss": final - 0.5}
        record = {"asked": settings, "settings": {"max_iters": 2, "seed": seed} | settings, "free": [], "changes": []}
        record |= {"data": "", "code": {"hashes": {}, "package": ""}, "parameters": settings.get("n_embd", 1) ** 2}
        record["flops_per_token"] = 6 * record["parameters"]
        curve[-1]["step"] = length
        runs.append(Result(Path(str(settings), str(seed)), record, curve))
    return runs


def arrange(groups):
    return make_groups([run for runs in groups for run in runs])


def cells_of(text):
    return [re.split(r"\s\s+", line) for line in text.splitlines()[1:]]


def test_the_table_and_the_ranking():
    finals = [(2.0, 2.1, 2.2), (0.9, 1.0, 1.1), (2.1, 2.2, 2.3), (3.0,), (1.0, 1.1, 1.2)]
    groups = arrange([made_up(losses, k=k) for k, losses in enumerate(finals)])
    a, b, c, d, _ = cells_of(table(groups, Metric()))
    assert a[:4] == ["k=0", "3", "2.1000 ± 0.2484", "2.1000 ± 0.2484"]  # 4.303 × 0.1 / √3
    assert b[3:] == ["-1.1000 ± 0.2267", "better", "1.0000 ± 0.2484", "500", "4.0"]
    assert c[4] == "within noise" and d[4:] == ["can't tell: only one seed", "3.0000", "never", "never"]
    assert [(row[1], row[-1]) for row in cells_of(ranking(groups, Metric()))] == [
        ("k=1", "the best"),
        ("k=4", "within noise of the best"),
        ("k=0", "worse"),
        ("k=2", "worse"),
        ("k=3", "can't tell: only one seed"),
    ]


def test_an_earlier_score_is_the_best_only_if_the_curve_has_risen():
    (run,) = made_up([2.0])
    run.evaluations[1]["val_loss"] = 1.6  # below the final score, since its windows are easier
    assert run.best(Metric()) == 2.0
    run.evaluations[1]["val_loss"] = 1.4
    assert run.best(Metric()) == 1.4


@given(st.permutations([(cap, name) for cap in (None, 5, 30.5) for name in ("bpe:512", "bpe:1024")]))
def test_groups_are_named_and_ordered_by_their_values_whatever_ran_first(order):
    names = [group.name for group in arrange([made_up([1], tokenizer=name, cap=cap, same=1) for cap, name in order])]
    assert names == [f"cap={cap} tokenizer=bpe:{size}" for cap in ("none", 5, 30.5) for size in (512, 1024)]


def test_runs_are_grouped_by_what_was_asked_and_not_by_what_minutes_chose():
    runs = made_up([1, 2, 3, 4], minutes=1)
    for run, tokenizer in zip(runs, ["bpe:512", "bpe:1024", "bpe:512", "bpe:512"], strict=True):
        run.record["plan"] = {"tokenizer": tokenizer, "n_layer": run.settings["seed"]}
        run.record |= {"data": tokenizer, "text": "the same"}
        run.settings.update(run.record["plan"])
    assert [len(group.runs) for group in make_groups(runs)] == [4]
    runs[2].record["asked"] = {"minutes": 1, "n_layer": 2}
    runs[3].record["text"] = "edited"
    assert {group.name: len(group.runs) for group in make_groups(runs)} == {
        "n_layer=2 text_version=1": 1,
        "n_layer=auto text_version=1": 2,
        "n_layer=auto text_version=2": 1,
    }


def test_naming_a_default_or_moving_the_data_makes_no_new_group():
    first, second = made_up([1, 2], dataset="/a/my.txt", dropout=0.0)
    second.record["asked"], second.settings["dataset"] = {"dataset": "/b/my.txt"}, "/b/my.txt"
    assert len(make_groups([first, second])) == 1
    second.record["code"] = {"hashes": {"model.py": "edited"}, "package": ""}
    assert [group.name for group in make_groups([first, second])] == ["model.py=none", "model.py=edited"]


def shape_of(key, *settings):
    groups = arrange([made_up([1], **values) for values in settings])
    return {line.name: [point.x for point in line.points] for line in lines_along(key, groups, Metric())}


def test_which_groups_lie_on_one_line():
    ladder = [{"lr": lr, "n_embd": width, "n_head": width // 2} for lr in (1, 2) for width in (8, 4)]
    assert shape_of("lr", *ladder) == {"n_embd=4 n_head=2": [1, 2], "n_embd=8 n_head=4": [1, 2]}
    assert shape_of("n_embd", *ladder) == {"lr=1": [4, 8], "lr=2": [4, 8]}
    assert shape_of("parameters", *ladder) == {"lr=1": [16, 64], "lr=2": [16, 64]}
    lengths = [{"n_embd": width, "max_iters": steps} for width in (1, 3) for steps in (2, 4)]
    assert shape_of("flops", *lengths) == {"n_embd=1": [6000, 12000], "n_embd=3": [54000, 108000]}
    designs = [{"arch": arch, "n_embd": width + i} for i, arch in enumerate("ab") for width in (2, 4)]
    assert shape_of("parameters", *designs) == {"arch=a": [4, 16], "arch=b": [9, 25]}
    assert shape_of("lr", {"lr": 1, "n_embd": 4}, {"lr": 2, "n_embd": 8}) == {"n_embd=4": [1], "n_embd=8": [2]}
    ragged = [{"lr": lr, "n_embd": width} for lr, width in ((1, 4), (3, 4), (2, 8), (4, 8))]
    assert shape_of("lr", *ragged) == {"n_embd=4": [1, 3], "n_embd=8": [2, 4]}


@pytest.mark.parametrize(
    ("xs", "scale"),
    [([0.01, 0.03, 0.1], "log"), ([1, 2, 3, 4], "linear"), ([0, 0.1, 1], "linear"), ([None, 5, 50], "linear")],
)
def test_the_plot_against_a_key(xs, scale):
    groups = arrange([made_up([2 + abs(i - 1), 2.2 + abs(i - 1)], k=x) for i, x in enumerate(xs)])
    (line,) = lines_along("k", groups, Metric())
    assert line.describe_best("k") == f"best at k={xs[1]}: 2.1000 ± 1.2706"
    (panel,) = plots.plot_lines([line], "k", Metric()).axes
    bars, star, _ = panel.collections
    assert panel.get_xscale() == scale and [label.get_text() for label in panel.get_xticklabels()][1] == str(xs[1])
    assert star.get_offsets().tolist() == [pytest.approx([panel.get_xticks()[1], 2.1])]
    assert bars.get_segments()[1][:, 1] == pytest.approx([2.1 - 1.2706, 2.1 + 1.2706], abs=1e-3)


def test_no_colour_repeats_and_the_final_score_is_off_the_line():
    groups = arrange([made_up([k + 1], k=k) for k in range(24)])
    del groups[0].runs[0].evaluations[-1]["curve_loss"]  # as release 0.1 logged it
    curves = plots.plot_curves(groups, Metric()).axes[0].lines
    assert len({to_hex(curve.get_color()) for curve in curves}) == 24
    assert [list(curve.get_ydata()) for curve in curves[:2]] == [[2.5, 1.5], [2.5, 1.5]]
    assert [list(curve.get_xdata()) for curve in curves[:2]] == [[0, 500], [500, 1000]]


@given(st.text())
def test_no_text_in_a_csv_is_a_formula(text):
    assert not re.match(r"\s*[=+@-]", csv_cell(text)) and csv_cell(text).endswith(text) and csv_cell(-1.5) == -1.5


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("my.txt").write_text(prose(), encoding="utf-8")
        runs = [(rate, seed) for rate in (0.001, 0.03) for seed in (1, 2)]
        for rate, seed in random.Random(0).sample(runs, 4):
            ok(
                "train",
                *TINY,
                "--dataset=my.txt",
                "--optimizer=muon",
                f"--learning_rate={rate}",
                f"--seed={seed}",
                f"--out_dir=out/{rate}-{seed}",
            )
        ok("train", *TINY, "--dataset=my.txt", "--learning_rate=0.03", "--stop_at=1", "--out_dir=out/unfinished")
    return folder / "out"


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text("utf-8").splitlines()))


def test_real_runs_give_a_table_a_csv_and_a_plot(study):
    result = ok("compare", study, "--csv=new/runs.csv", "--x=learning_rate", "--plot=new/a.png")
    assert re.search(r"^learning_rate=0.001 +2 .*\nlearning_rate=0.03 +2 of 3 .* better", result.out, re.MULTILINE)
    assert "best at learning_rate=0.03" in result.out and "unfinished is left out" in result.err
    assert Path("new/a.png").read_bytes().startswith(b"\x89PNG")
    *found, unfinished = read_csv("new/runs.csv")
    assert [unfinished[key] for key in ("learning_rate", "seed", "val_loss", "flops")] == ["0.03", "1337", "", ""]
    assert ",".join(found[0]) == (
        "learning_rate,seed,parameters,tokens,flops,seconds,val_loss,val_bpb,best_val_loss,best_val_bpb,out_dir"
    )
    assert [(row["learning_rate"], row["seed"]) for row in found] == [(r, s) for r in ("0.001", "0.03") for s in "12"]
    size = ok("train", study / "0.03-1/config.yaml", "--out_dir=none", "--dry_run").json
    for row in found:
        last = rows(row["out_dir"], "val_loss")[-1]
        assert [float(row[key]) for key in ("tokens", "val_loss", "val_bpb", "best_val_loss")] == [
            last[key] for key in ("tokens", "val_loss", "val_bpb", "val_loss")
        ]
        assert (int(row["parameters"]), int(row["flops"])) == (size["parameters"], size["total_flops"])


def test_the_first_path_is_the_baseline(study):
    shown = ok("compare", *study.glob("0.03-*"), *study.glob("0.001-*")).out
    assert re.search(r"^learning_rate=0.03 .*\nlearning_rate=0.001 .* worse", shown, re.MULTILINE)


def test_one_runs_plot_has_its_training_loss_and_a_curve_on_one_text(study):
    run = study / "0.03-1"
    training, validation = plots.plot_curves(make_groups(read_results([run])), Metric()).axes[0].lines
    assert list(training.get_ydata()) == pytest.approx([row["loss"] for row in rows(run)])
    best_value = json.loads((run / "checkpoints/step_12/manifest.json").read_bytes())["progress"]["best_value"]
    assert validation.get_ydata()[-1] == best_value != rows(run, "val_loss")[-1]["val_loss"]


@pytest.mark.parametrize(
    ("flag", "said"),
    [("--x=lr", "one of: learning_rate, parameters"), ("--csv=run.json", "with .csv"), ("nowhere", "no run")],
)
def test_bad_input(study, flag, said):
    assert said in refused("compare", study, flag)
