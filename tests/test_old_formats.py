"""What earlier releases wrote: see fixtures/README.md."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, ok, refused, rows

from steadygpt.studies.sizes import size_of

FIXTURES = ROOT / "tests/fixtures/1478ab1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
SAMPLE = ["--start=the k", "--num_samples=1", "--max_new_tokens=30", "--json"]


@pytest.fixture(autouse=True)
def released(in_empty_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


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
