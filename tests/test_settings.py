from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pytest
import yaml
from helpers import ROOT, TINY, fork, ok, refused, scripts_of
from hypothesis import given
from hypothesis import strategies as st

import sample
import train
from steadygpt.cli import build, keys_of, parse
from steadygpt.errors import BadInput
from steadygpt.settings import read_command


def parsed(*argv, script=train):
    return parse(argv, script.GROUPS, None)


def test_values_mean_what_they_look_like():
    found = parsed("--learning_rate=3e-4", "--dropout=0", "--compile=False", "--max_iters", "1e5", "--dry_run")
    assert found == {"learning_rate": 0.0003, "dropout": 0.0, "compile": False, "max_iters": 100_000, "dry_run": True}
    assert (type(found["dropout"]), type(found["max_iters"])) == (float, int)
    Path("c.yaml").write_text("learning_rate: 6e-4\nseed: 010\nwandb_run_name: no\ncompile: off\n", encoding="utf-16")
    assert parsed("c.yaml") == {"learning_rate": 0.0006, "seed": 10, "wandb_run_name": "no", "compile": False}


@given(st.text() | st.sampled_from(["a=b", "123", "None", "auto", "--x", "__import__('os')"]))
def test_text_stays_text(text):
    assert parsed(f"--start={text}", script=sample) == {"start": text}


@dataclass
class Mine:
    """Mine"""

    cap: float | None = 30.0
    floor: Annotated[float, "> 0"] | None = None
    name: "str | None" = None
    windows: list[int] = field(default_factory=list)
    betas: tuple[float, float] = (0.9, 0.95)
    heads: Literal[1, 2] = 1
    shift: Literal["none", "one"] = "one"
    table: dict[str, int] = None


def mine(*argv):
    return build(Mine, parse(argv, [Mine], None))


def test_a_forks_own_types_are_read():
    assert mine("--cap=15", "--floor=1e-2", "--name=auto") == Mine(cap=15.0, floor=0.01, name="auto")
    assert mine("--cap=none", "--heads=2", "--shift=none") == Mine(cap=None, heads=2, shift="none")
    assert mine("--windows=8", "--windows=16,32", "--betas=(0.5, 1)") == Mine(windows=[8, 16, 32], betas=(0.5, 1.0))
    Path("c.yaml").write_text("cap: null\nwindows: [8, 010]")
    assert mine("c.yaml") == Mine(cap=None, windows=[8, 10]) and type(mine("c.yaml").windows[0]) is int
    for flag, said in [("--windows=1,x", "a whole number"), ("--floor=0", "> 0"), ("--table=a", "can't be set")]:
        with pytest.raises(BadInput, match=said):
            mine(flag)


def test_a_forks_own_types_survive_a_resume_and_a_runs_config(text):
    fields = "    cap: Annotated[float | None, ADJUSTABLE] = 30.0  # a\n    pair: tuple[int, int] = (1, 2)  # b\n"
    with scripts_of(fork(model=[("    exact_gelu: bool", fields + "    exact_gelu: bool")])):
        ok("train", *TINY, text, "--cap=none", "--pair=3,4", "--stop_at=2")
        assert "continuing" in ok("train", "out/my/config.yaml", "--stop_at=3").err
        assert "cap: None -> 5.0" in ok("train", "--init_from=resume", "--cap=5").err


def test_later_sources_win():
    Path("a.yaml").write_text("seed: 1\nn_layer: 1\nn_head: 1\nmax_iters: 5")
    Path("b.yaml").write_text("seed: 2\nn_layer: 2")
    asked = read_command(["--seed=3", "a.yaml", "b.yaml", "--epochs=2"], train.GROUPS, None)
    assert asked == {"seed": 3, "n_layer": 2, "n_head": 1, "epochs": 2}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--learing_rate=1"], "Did you mean learning_rate?"),
        (["--seed=1", "--seed=2"], "seed is set twice"),
        (["twice.yaml"], "seed is set twice in twice.yaml"),
        (["nested.yaml"], "line 1: settings are flat"),
        (["none.yaml"], "quickstart"),
        (["config.py"], "config.py, line 1 needs running"),
        (["--n_layer=two"], "n_layer must be a whole number >= 1, not 'two'"),
        (["--n_layer=2.5"], "whole number"),
        (["--dropout=1"], "< 1"),
        (["--learning_rate=nan"], "must be a number"),
        (["--optimizer=sgd"], "one of muon, adamw"),
        (["--n_head=5"], "n_head=5 doesn't divide n_embd=128"),
        (["--n_kv_head=3"], "must divide"),
        (["--size=huge"], "gpt2-xl"),
        (["--device=tpu"], "not on this machine"),
        (["--tokenizer=words"], "bpe:N"),
        (["--lora_rank=4"], "--init_from"),
        (["--batching=packed"], "--documents=line"),
        (["--block_size=100000"], "too short"),
    ],
)
def test_bad_settings_exit_2_before_any_work(text, flags, said):
    Path("twice.yaml").write_text("seed: 1\nseed: 2")
    Path("nested.yaml").write_text("model:\n  n_layer: 2")
    Path("config.py").write_text("seed = input()")
    assert said in refused("train", text, *flags)
    assert not Path("out").exists()


@pytest.mark.parametrize(("content", "said"), [(None, "Nothing is at"), ("", "no text"), ("hi", "too short")])
def test_bad_text(content, said):
    if content is not None:
        Path("my.txt").write_text(content)
    assert said in refused("train", "--dataset=my.txt")


def test_a_key_set_in_vain_gets_a_warning(text):
    said = ok("train", *TINY, text, "--arch=gpt2", "--rope_theta=5", "--text_key=x", "--dry_run").err
    assert "rope_theta has no effect" in said and "text_key has no effect" in said


@pytest.mark.parametrize("script", [train, sample])
def test_help_gives_every_key_a_meaning(capsys, script):
    with pytest.raises(SystemExit):
        parsed("--help", script=script)
    lines = {line.split("=")[0].strip(): line for line in capsys.readouterr().out.splitlines()}
    assert all(len(lines[f"--{key}"].split()) > 2 for key in keys_of(*script.GROUPS))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_bundled_configs_are_valid_and_found_by_name(path):
    found = parsed(path.stem)
    assert found.keys() == yaml.safe_load(path.read_bytes()).keys()
    for group in train.GROUPS:
        build(group, found)
