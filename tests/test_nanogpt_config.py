import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import ok, recorded, refused, rows, stock_folder
from hypothesis import assume, given
from hypothesis import strategies as st

import train
from steadygpt.settings import read_command

SMALL = """n_layer = 1
n_head, n_embd = 2, 16
block_size = 4 * 4
batch_size = 2
gradient_accumulation_steps = 1
max_iters = 3
eval_iters = 1
"""


def read(text, *flags):
    Path("config.py").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_command(["config.py", *flags], train.GROUPS, None)


def tokens_in(folder):
    Path(folder).mkdir(parents=True)
    for name in ("train.bin", "val.bin"):
        (np.arange(900, dtype="<u2") % 3).tofile(Path(folder, name))
    Path(folder, "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("abc"))}))


def test_the_cpu_recipe_is_the_baseline():
    """What it leaves unsaid comes from nanoGPT's defaults, and in the YAML is written out."""
    flags = "--block_size=64 --n_layer=4 --n_head=4 --n_embd=128 --eval_iters=20 --compile=False"
    recipe = "dataset = 'shakespeare_char'\ngradient_accumulation_steps = 1\nlearning_rate = 1e-3\nbeta2 = 0.99\n"
    recipe += "max_iters = 2000\nwarmup_iters = 100\nmin_lr = learning_rate / 10\neval_interval = 250"
    baseline = read_command(["shakespeare_char_baseline"], train.GROUPS, None)
    found = read(recipe, *flags.split())
    assert {key for key in baseline if found.get(key) != baseline[key]} == {"out_dir", "dtype", "plain_path"}


NUMBERS = st.integers(0, 99).map(str) | st.sampled_from(["1e-3", "0.5", "1_000", "batch_size"])
SUMS = st.recursive(
    NUMBERS,
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner).map(" ".join)
        | st.builds(str.format, st.sampled_from(["({})", "-{}", "({}) ** 2", "int({})", "max({}, 3)"]), inner)
    ),
    max_leaves=6,
)


@given(SUMS)
def test_arithmetic_is_pythons(expression):
    try:
        expected = eval(expression, {"batch_size": 12})
    except ZeroDivisionError:
        expected = -1
    assume(expected >= 0)
    assert read(f"weight_decay = {expression}")["weight_decay"] == float(expected)


def test_a_file_as_people_write_it(capsys):
    text = '''"""Notes, with café."""
import time
from math import ceil
stamp = time.time()
tokens: int = 2**19
wandb_run_name = f"run-{ceil(stamp)}"
n_layer = 2
n_layer *= 3  # the last word counts
out_dir = 'out-' + f'{dataset}-{learning_rate:.0e}-' + str(round(n_layer / 4))
print(out_dir)
max_iters = lr_decay_iters = 1e3; _scratch = 1
gradient_accumulation_steps = tokens // (
    batch_size * block_size)
'''
    found = read(text.replace("\n", "\r\n").encode("utf-8-sig"), "--batch_size=3")
    keys = "n_layer max_iters lr_decay_iters gradient_accumulation_steps batch_size wandb_run_name"
    assert [found.get(key) for key in keys.split()] == [6, 1000, 1000, 42, 3, None]
    assert found["out_dir"] == "out-openwebtext-6e-04-2"
    said = capsys.readouterr().err
    assert "line 6 is skipped" in said and "set nothing: tokens." in said


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("open('ran', 'w')", "line 2 would have to be executed"),
        ("n_layer = open('ran', 'w').write('1')", "line 2"),
        ("if n_layer:\n    n_head = 2", "line 2 would have to be executed"),
        ("from base import *", "would have to be executed"),
        ("from base import n_layer", "would have to be executed"),
        ("n = len('ab')\nn_layer = n", "line 3 would have to be executed"),
        ("n_layer = 9**9**9", "line 2"),
        ("dataset = 'a' * 10**12", "would have to be executed"),
        ("n_layer = 1 / 0", "division by zero"),
        ("n_layer = 7 / 2", "n_layer must be a whole number"),
        ("n_layers = 2", "Did you mean n_layer?"),
        ("seed = 2", "takes only nanoGPT's keys"),
        ("n_layer = = 2", "not valid Python"),
        ("n_layer = " + "1+" * 5000 + "1", "config.py"),
    ],
    ids=lambda text: text[:20],
)
def test_nothing_is_run_and_nothing_that_counts_is_skipped(line, said):
    Path("config.py").write_text(f"dropout = 0\n{line}\n")
    assert said in refused("train", "config.py") and not Path("ran").exists()


@pytest.mark.parametrize("checkout", [".", "elsewhere"])
def test_a_dataset_is_its_own_tokens_and_not_our_download(checkout):
    tokens_in(f"{checkout}/data/shakespeare_char")
    if checkout == ".":  # copied into a clone
        Path("data/shakespeare_char/dataset.yaml").write_text("source: http://127.0.0.1:1/input.txt")
    config = Path(checkout, "config/mine.py")
    config.parent.mkdir()
    config.write_text(SMALL + "dataset = 'shakespeare_char'\nlog_interval = 1\n")
    assert "warning: learning" not in ok("train", config, "--stop_at=2").err
    assert "has no effect" not in ok("train", config).err
    settings = recorded("out/shakespeare_char")
    assert [settings[key] for key in ("arch", "bias", "optimizer", "schedule")] == ["gpt2", False, "adamw", "cosine"]
    assert [row["lr"] for row in rows("out/shakespeare_char")] == pytest.approx([6e-4 * n / 2001 for n in (1, 2, 3)])


def test_a_default_gives_way_to_the_keys_that_overrule_it():
    assert not {"learning_rate", "min_lr"} & read("", "--optimizer=muon").keys()
    assert not {"max_iters", "lr_decay_iters"} & read("", "--minutes=1").keys()
    assert not {"n_layer", "block_size"} & read("", "--init_from=out/ckpt.pt").keys()
    assert read("init_from = 'gpt2-xl'")["block_size"] == 1024


def test_fine_tuning_warns_of_no_key_that_the_file_lacks(text):
    stock_folder("gpt2")
    Path("config.py").write_text("init_from = 'stock'\ndecay_lr = False\n" + SMALL.split("\n", 2)[2])
    assert "has no effect" not in ok("train", "config.py", text).err
    assert (recorded("out/my")["bias"], rows("out/my")[-1]["lr"]) == (True, 6e-4)


def test_a_variable_with_the_name_of_one_of_our_keys_is_only_a_variable(capsys):
    found = read("minutes = 2\nmax_iters = minutes * 10")
    assert found["max_iters"] == 20 and "minutes" not in found and "set nothing: minutes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a = 10**99\n" + "a = a * a\n" * 40 + "max_iters = a", "line 2: a number in a config may be up to 1e+100"),
        ("a = 'xxxxxxxx'\n" + "a = a + a\n" * 40 + "out_dir = a", "up to 4,096 characters"),
        ("a = 'xxxxxxxx'\n" + "a = f'{a}{a}'\n" * 40 + "out_dir = a", "up to 4,096 characters"),
        ("a = [1]\n" + "a = [a, a]\n" * 60 + "out_dir = str(a)", "would have to be executed"),
        ("max_iters = round(1, -1000000000)", "99 digits"),
        ("out_dir = f'{1:9999999999}'", "99 digits"),
        ("out_dir = f'{1:.{9 * 10**8}f}'", "99 digits"),
        ("max_iters = 0x" + "f" * 9000, "up to 1e+100"),
        ("max_iters = int('9' * 10**9)", "would have to be executed"),
        ("n_layer = 1\n" * 9000, "limit of 65,536 bytes"),
    ],
    ids=lambda text: text[-20:],
)
def test_no_line_can_take_long_or_fill_the_memory(text, said):
    Path("config.py").write_text(text)
    assert said in refused("train", "config.py")
