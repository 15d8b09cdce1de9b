"""What earlier releases wrote: see fixtures/README.md."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, fork, ok, refused, rows, run, scripts_of

import sample
from steadygpt import old_names
from steadygpt.studies.sizes import size_of
from steadygpt.text.tokenizer import char_tokenizer

FIXTURES = ROOT / "tests/fixtures/1478ab1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
CODE = Path("out/modern/code/c2cb09d9d424")
SAMPLE = ["--start=the k", "--num_samples=1", "--max_new_tokens=30", "--json"]


@pytest.fixture(autouse=True)
def released(in_empty_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def succeeds(*arguments):
    result = run(*arguments)
    assert result.status == 0, result.err
    return result


def assert_on_its_curve(folder, name):
    for key in ("loss", "val_loss"):
        assert [row[key] for row in rows(folder, key)] == pytest.approx(EXPECTED[name][key], abs=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_opens_and_goes_on_along_its_curve(name):
    prepared, folder = sorted(Path("data/prepared").glob("prose-*")), f"--out_dir=out/{name}"
    assert ok("sample", folder, *SAMPLE).json["completion"] == EXPECTED[name]["sample"]
    assert ok("eval", folder).json == pytest.approx(EXPECTED[name]["eval"], rel=1e-5)
    ok("export", folder, "--to=hf")
    ok("train", "--init_from=resume", folder)
    assert_on_its_curve(f"out/{name}", name)
    assert sorted(Path("data/prepared").glob("prose-*")) == prepared  # the released tokens served


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_command_gives_the_released_curve(name):
    ok("train", "tiny.yaml", *EXPECTED[name]["flags"].split(), "--out_dir=again")
    assert_on_its_curve("again", name)


def test_released_tokens_open_without_their_text():
    shutil.rmtree("data/prose")
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("dataset: prose\n", ""))
    documents = next(Path("data/prepared").glob("*/train.ends")).parent
    ok("train", "tiny.yaml", f"--dataset={documents}", "--out_dir=again")
    assert_on_its_curve("again", "modern")


def test_the_released_model_py_trains_and_samples_here():
    clone = fork()
    shutil.copy(CODE / "model.py", clone)
    with scripts_of(clone):
        sampled = ok("sample", "--out_dir=out/modern", *SAMPLE)
        ok("train", "--init_from=resume", "--out_dir=out/modern")
    assert sampled.json["completion"] == EXPECTED["modern"]["sample"] and "note:" not in sampled.err
    assert_on_its_curve("out/modern", "modern")
    # Its cache can't hold prompts of two lengths, which the API must notice.
    (clone / "mine.py").write_text("""import steadygpt
lm, prompts, options = steadygpt.load("out/modern"), ["a", "the king"], {"temperature": 0, "max_new_tokens": 20}
assert lm.generate(prompts, **options) == [lm.generate(prompt, **options) for prompt in prompts]""")
    assert succeeds(clone / "mine.py").err.count("the KV cache steps aside") == 1


def test_the_released_model_py_trains_at_a_large_vocabulary():
    clone = fork()
    shutil.copy(CODE / "model.py", clone)
    Path("data/prose/prose.txt").write_text("".join(map(chr, range(0x4E00, 0x5E10))) * 2, encoding="utf-8")
    flags = ["tiny.yaml", "--batch_size=40", "--max_iters=3", "--optimizer=adamw"]
    with scripts_of(clone):
        ok("train", *flags, "--out_dir=old")
    ok("train", *flags, "--out_dir=new")
    for old, new in zip(rows("old", "step"), rows("new", "step"), strict=True):
        assert old == pytest.approx(new, rel=1e-4)


def test_what_the_released_sample_py_defined_can_still_be_imported():
    released = ast.parse((CODE / "sample.py").read_bytes()).body
    names = {node.name for node in released if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert names - set(vars(sample)) == set()
    Path("prompt.txt").write_text("cab")
    assert sample.read_prompt("FILE:prompt.txt", char_tokenizer("abc", eot=False)) == ("cab", [2, 0, 1])


def test_the_released_scripts_still_run():
    folder = "--out_dir=out/modern"
    assert succeeds(CODE / "sample.py", folder, *SAMPLE).json["completion"] == EXPECTED["modern"]["sample"]
    assert succeeds(CODE / "eval.py", folder).json == pytest.approx(EXPECTED["modern"]["eval"], rel=1e-5)
    succeeds(CODE / "export.py", folder, "--to=hf")
    assert ok("sample", "--init_from=hf", *SAMPLE).json["completion"] == EXPECTED["modern"]["sample"]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_released_train_py_continues_its_run_with_the_same_command(name):
    command = ["tiny.yaml", *EXPECTED[name]["flags"].split(), f"--out_dir=out/{name}"]
    assert "the code of model.py" in refused("train", *command)
    with scripts_of(CODE):
        ok("train", *command, "--stop_at=9")
    ok("train", "--init_from=resume", f"--out_dir=out/{name}")
    assert_on_its_curve(f"out/{name}", name)


def test_every_old_module_leads_somewhere():
    for places in old_names.MOVED.values():
        assert all((ROOT / "steadygpt" / f"{place.replace('.', '/')}.py").exists() for place in places)


def test_released_runs_are_compared_with_new_ones():
    succeeds(CODE / "train.py", "tiny.yaml", "--documents=line", "--out_dir=out/modern")
    ok("train", "tiny.yaml", "--documents=line", "--out_dir=new")
    record = FIXTURES / "out/modern/run.json"
    shutil.copy(record, "out/modern")
    lines = ok("compare", "out/modern", "new", "--plot=both.png").out.splitlines()[2:]
    assert [re.findall(r"(\S+)=", line) for line in lines] == [["model.py", "train.py"]] * 2


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_runs_parameters_and_flops_are_worked_out(name):
    size = ok("train", "--init_from=resume", f"--out_dir=out/{name}", "--dry_run").json
    flops = size["total_flops"] / size["steps"] / size["tokens_per_step"]
    assert size_of(Path("out", name)) == (size["parameters"], flops)


@pytest.fixture
def chats(released):
    """A run whose data today's release reads, splits and batches otherwise."""
    shutil.copytree(FIXTURES.with_name("1478ab1-chats"), ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_bytes())


def test_a_released_chat_run_keeps_its_format_and_its_tokens(chats):
    folder, asked = "--out_dir=out/qa", ["--start=what is it", *SAMPLE[1:]]
    for flags in ([], ["--chat"]):
        assert ok("sample", folder, *asked, *flags).json["completion"] == chats["sample"]
    assert ok("eval", folder).json == pytest.approx(chats["eval"], rel=1e-5)
    with scripts_of(CODE):
        assert ok("sample", folder, *asked).json["completion"] == chats["sample"]
        assert ok("eval", folder).json == pytest.approx(chats["eval"], rel=1e-5)
    assert "even between a prompt and its response" in ok("train", "--init_from=resume", folder, "--stop_at=9").err
    ok("train", "--init_from=resume", folder)  # now from a checkpoint of today's format
    for key in ("loss", "val_loss"):
        assert [row[key] for row in rows("out/qa", key)] == pytest.approx(chats[key], abs=1e-4)


def test_a_released_run_whose_text_has_changed_says_so(chats):
    Path("data/qa/parts/test.jsonl").unlink()
    said = ok("train", "--init_from=resume", "--out_dir=out/qa", "--block_size=99").err
    assert "the data has changed" in said


def test_a_released_run_never_goes_on_with_other_tokens_unasked(chats):
    shutil.rmtree("data/prepared")
    assert "are gone" in refused("train", "--init_from=resume", "--out_dir=out/qa")
    said = ok("train", "--init_from=resume", "--out_dir=out/qa", "--dataset=qa", "--block_size=99").err
    assert "the data has changed" in said


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_run_on_ordinary_text_makes_its_tokens_again(name):
    shutil.rmtree("data/prepared")
    assert "data has changed" not in ok("train", "--init_from=resume", f"--out_dir=out/{name}").err
    assert_on_its_curve(f"out/{name}", name)


@pytest.mark.parametrize("name", ["modern", "gpt2", "lora", "minutes", "changed"])
def test_a_run_of_94b8cf7_opens(name):
    shutil.rmtree("out")
    shutil.copytree(FIXTURES.with_name("94b8cf7"), ".", dirs_exist_ok=True)
    expected, folder = json.loads(Path("expected.json").read_bytes())[name], f"--out_dir=out/{name}"
    assert ok("sample", folder, *SAMPLE).json["completion"] == expected["sample"]
    ok("train", "--init_from=resume", folder)
    assert [row["loss"] for row in rows(f"out/{name}")] == pytest.approx(expected["loss"], abs=1e-4)


def test_the_second_formats_open():
    shutil.copytree(FIXTURES.with_name("format2"), ".", dirs_exist_ok=True)
    expected, prepared = json.loads(Path("expected.json").read_bytes()), sorted(Path("data/prepared").glob("talk-*"))
    assert ok("sample", "--out_dir=out/talk", "--chat", *SAMPLE).json["completion"] == expected["sample"]
    ok("export", "--out_dir=out/talk", "--to=hf")
    ok("train", "--init_from=resume", "--out_dir=out/talk")
    assert [row["loss"] for row in rows("out/talk")] == pytest.approx(expected["loss"], abs=1e-4)
    assert sorted(Path("data/prepared").glob("talk-*")) == prepared
