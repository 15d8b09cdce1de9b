from dataclasses import FrozenInstanceError, dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Literal

import pytest
import yaml
from helpers import CPU, ROOT, TINY, fork, ok, recorded, refused, scripts_of
from hypothesis import given
from hypothesis import strategies as st

import eval as evaluation
import export
import sample
import train
from bench.training import resolve_without_data
from steadygpt.cli import build, describe, keys_of, parse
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
        (["nested.yaml"], "line 1: settings can't be nested"),
        (["none.yaml"], "quickstart"),
        (["config.py"], "config.py, line 1 would have to be executed"),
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


def test_an_adamw_learning_rate_is_refused_unless_the_optimizer_is_named(text):
    said = refused("train", *TINY, text, "--learning_rate=3e-4")
    assert "--optimizer=adamw" in said and "--learning_rate=auto, which is 0.03" in said and not Path("out").exists()
    flags = [*TINY, text, "--stop_at=1"]
    assert "suits AdamW" not in ok("train", *flags, "--learning_rate=3e-4", "--optimizer=adamw", "--out_dir=a").err
    assert "suits AdamW" in ok("train", *flags, "--learning_rate=3e-4", "--optimizer=muon", "--out_dir=b").err
    assert "suits AdamW" not in ok("train", *flags, "--learning_rate=0.01").err
    assert "--optimizer=adamw" in refused("train", "out/my/config.yaml", "--learning_rate=3e-4", "--out_dir=c")
    ok("train", "--init_from=resume", "--out_dir=out/my", "--learning_rate=3e-4")  # where it is deliberate
    ok("train", "out/my/config.yaml", "--out_dir=d", "--stop_at=1")


@pytest.mark.parametrize("script", [train, sample, evaluation, export])
def test_every_key_takes_the_default_that_help_shows(script):
    for _, keys in describe(script.GROUPS):
        for name, shown, _ in keys:
            if name not in ("start", "stop"):  # text, whose default is to have none
                default = keys_of(*script.GROUPS)[name].default
                assert parsed(f"--{name}={shown}", script=script).get(name) == default


def test_auto_undoes_a_config_and_a_runs_earlier_command(text):
    Path("c.yaml").write_text("device: cuda:7\ntokenizer: byte\nout_dir: elsewhere")
    flags = [flag for flag in TINY if "device" not in flag]
    ok("train", "c.yaml", *flags, text, "--device=auto", "--tokenizer=auto", "--out_dir=auto", "--stop_at=4")
    assert recorded("out/my")["tokenizer"] == "char" and not Path("auto").exists()
    ok("train", "--init_from=resume", "--eval_interval=auto")
    assert recorded("out/my")["eval_interval"] == 10


LAUGHS = "[&a0 [x,x], " + ", ".join(f"&a{i + 1} [{f'*a{i},' * 9}]" for i in range(12)) + "]"


def test_no_comment_in_a_config_has_any_effect():
    Path("c.yaml").write_text(f"max_iters: 5  # auto: 5\nseed: 1  # auto: {LAUGHS}\n# n_layer: 3")
    assert read_command(["c.yaml"], train.GROUPS, None) == {"max_iters": 5, "seed": 1}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"encoding: {LAUGHS}", "settings can't be nested"),
        (f"bytes: {LAUGHS}", "settings can't be nested"),
        ("encoding: " + "[" * 5000, "not valid YAML"),
        ("val_fraction: " + "9" * 9000, "must be a number"),
        ("encoding: a\nencoding: b", "set twice"),
        ("# " + "x" * 70_000, "limit of 65,536 bytes"),
    ],
    ids=lambda text: text[:20],
)
def test_a_config_and_a_dataset_yaml_have_the_same_limits(line, said):
    Path("data/mine").mkdir(parents=True)
    Path("data/mine/dataset.yaml").write_text(f"source: my.txt\n{line}")
    Path("c.yaml").write_text(line)
    for message in (refused("train", "--dataset=mine"), refused("train", "c.yaml")):
        assert said in message and len(message) < 300


def test_settings_are_frozen_and_resolve_changes_nothing():
    asked = {"max_iters": 100, "schedule": "cosine", "optimizer": "adamw", "vocab_size": 9}
    cfg = resolve_without_data(dict(asked), CPU)
    assert (cfg.warmup_iters, cfg.lr_decay_iters, cfg.min_lr, cfg.model.n_embd) == (5, 100, 2e-4, 128)
    assert resolve_without_data(MappingProxyType(asked), CPU) == cfg
    with pytest.raises(FrozenInstanceError):
        cfg.max_iters = 1
