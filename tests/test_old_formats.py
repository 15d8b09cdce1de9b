"""What earlier releases wrote: see fixtures/README.md."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, ok, prose, recorded, refused, rows

FIXTURES = ROOT / "tests/fixtures"
SAMPLE = ["--start=the k", "--num_samples=1", "--max_new_tokens=30", "--json"]
RUNS = [(release, name) for release in ("1478ab1", "94b8cf7") for name in ("modern", "gpt2", "lora")]
ALL_RUNS = [*RUNS, ("94b8cf7", "minutes"), ("94b8cf7", "changed")]


def unpack(fixture):
    """Returns what the release itself gave."""
    shutil.copytree(FIXTURES / fixture, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_bytes())


def assert_on_its_curve(folder, expected):
    for key in ("loss", "val_loss"):
        assert [row[key] for row in rows(folder, key)] == pytest.approx(expected[key], abs=1e-4)


def prepared_folders():
    return sorted(Path("data/prepared").glob("[!.]*"))


def tokens_of(name):
    wanted = json.loads(Path(f"out/{name}/checkpoints/step_6/manifest.json").read_bytes())["data"]
    return next(folder for folder in prepared_folders() if wanted in (folder / "meta.json").read_text())


@pytest.mark.parametrize(("release", "name"), ALL_RUNS)
def test_a_stopped_run_samples_exports_and_resumes_on_its_curve(release, name):
    expected, folder = unpack(release)[name], f"--out_dir=out/{name}"
    prepared = prepared_folders()
    assert ok("sample", folder, *SAMPLE).json["completion"] == expected["sample"]
    assert ok("eval", folder).json == pytest.approx(expected["eval"], rel=1e-5)
    ok("export", folder, "--to=hf")
    assert ok("sample", "--init_from=hf", *SAMPLE).json["completion"] == expected["sample"]
    ok("train", "--init_from=resume", folder, "--stop_at=9")
    ok("train", "--init_from=resume", folder)  # now from a checkpoint of today's format
    assert_on_its_curve(f"out/{name}", expected)
    assert prepared_folders() == prepared  # the release's own tokens served


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
@pytest.mark.parametrize("by", ["command", "config"])
def test_a_released_command_or_config_gives_the_released_curve(release, name, by):
    expected = unpack(release)[name]
    command = ["tiny.yaml", *expected["flags"].split()] if by == "command" else [f"out/{name}/config.yaml"]
    own_tokens = [] if name == "gpt2" else [f"--dataset={tokens_of(name)}"]  # its lines are split otherwise now
    ok("train", *command, *own_tokens, "--out_dir=again")
    assert_on_its_curve("again", expected)


@pytest.mark.parametrize("release", ["1478ab1", "94b8cf7"])
def test_tokens_that_are_gone_are_made_again_unless_the_split_would_differ(release):
    expected = unpack(release)["gpt2"]
    shutil.rmtree("data/prepared")
    assert "data has changed" not in ok("train", "--init_from=resume", "--out_dir=out/gpt2").err
    assert_on_its_curve("out/gpt2", expected)
    assert "are gone" in refused("train", "--init_from=resume", "--out_dir=out/modern")


def test_a_run_keeps_its_tokens_where_other_files_are_chosen_now_until_one_is_edited():
    expected = unpack("94b8cf7")["modern"]
    own = tokens_of("modern")
    own = own.rename(own.with_name("prose-000000000000"))  # as if the release had made it from another choice of files
    for path in Path("data/prose").iterdir():
        os.utime(path, (0, 0))
    ok("train", "--init_from=resume", "--out_dir=out/modern")
    assert_on_its_curve("out/modern", expected)
    Path("data/prose/prose.txt").write_text(prose(), encoding="utf-8")
    assert "the data has changed" in ok("train", "--init_from=resume", "--out_dir=out/modern", "--max_iters=13").err


@pytest.mark.parametrize("release", ["1478ab1", "94b8cf7"])
def test_an_extended_run_gets_a_longer_schedule_and_a_config_that_gives_its_settings(release):
    unpack(release)
    ok("train", "--init_from=resume", "--out_dir=out/modern", "--max_iters=20")
    assert recorded("out/modern")["lr_decay_iters"] == 20
    ok("train", "out/modern/config.yaml", "--out_dir=again", "--stop_at=1")
    assert recorded("again") == recorded("out/modern") | {"out_dir": "again"}


def test_released_tokens_open_without_their_text():
    expected = unpack("1478ab1")["modern"]
    shutil.rmtree("data/prose")
    documents = next(Path("data/prepared").glob("*/train.ends")).parent
    ok("train", "tiny.yaml", f"--dataset={documents}", "--out_dir=again")
    assert_on_its_curve("again", expected)


def compared(*folders):
    """The CSV's rows. Old runs that haven't finished need one beside them that has."""
    if not Path("new").exists():
        ok("train", "tiny.yaml", "--out_dir=new")
    said = ok("compare", *folders, "new", "--csv=runs.csv").err
    with open("runs.csv", encoding="utf-8") as file:
        return {row["out_dir"]: row for row in csv.DictReader(file)}, said


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_an_old_run_json_is_compared_with_its_size(release, name):
    unpack(release)
    folder = Path("out", name)
    size = ok("train", "--init_from=resume", f"--out_dir={folder}", "--dry_run").json
    ok("train", "--init_from=resume", f"--out_dir={folder}")
    for record in ("run.json", "config.yaml"):  # as if the release itself had finished it
        shutil.copy(FIXTURES / release / folder / record, folder)
    if name == "lora" and release == "1478ab1":  # whose checkpoints hold all the weights in one file
        shutil.rmtree(folder / "checkpoints/step_12")
    row = compared(folder)[0][folder.as_posix()]
    assert "final_eval_from" not in row
    assert int(row["parameters"]) == size["parameters"] and row.get("changed", "no") == "no"
    then, now = int(row["flops"]) / int(row["tokens"]), size["total_flops"] / size["steps"] / size["tokens_per_step"]
    assert then > now if name == "lora" else then == now  # the releases counted gradients of frozen weights too


def test_a_first_format_run_with_no_checkpoint_has_no_size_and_its_rows_show_a_changed_learning_rate():
    unpack("1478ab1")
    shutil.rmtree("out/modern/checkpoints")
    config = Path("out/modern/config.yaml")
    config.write_text(config.read_text().replace("learning_rate: 0.03", "learning_rate: 0.01"))
    found, said = compared("out/modern")
    assert "didn't record" in said and found["out/modern"]["parameters"] == ""
    assert re.fullmatch(r"\(lr from .* at step 6\)", found["out/modern"]["changed"])


def test_a_first_format_chat_run_keeps_its_format_and_its_tokens():
    """Later releases read, split and batch its data in other ways."""
    expected, folder, asked = unpack("1478ab1-chats"), "--out_dir=out/qa", ["--start=what is it", *SAMPLE[1:]]
    for flags in ([], ["--chat"]):
        assert ok("sample", folder, *asked, *flags).json["completion"] == expected["sample"]
    assert ok("eval", folder).json == pytest.approx(expected["eval"], rel=1e-5)
    assert "even between a prompt and its response" in ok("train", "--init_from=resume", folder, "--stop_at=9").err
    ok("train", "--init_from=resume", folder)
    assert_on_its_curve("out/qa", expected)


def test_a_first_format_run_whose_text_has_changed_says_so():
    unpack("1478ab1-chats")
    Path("data/qa/parts/test.jsonl").write_text('{"prompt": "what", "response": "it"}')
    said = ok("train", "--init_from=resume", "--out_dir=out/qa", "--block_size=99").err
    assert "the data has changed" in said


def test_a_first_format_run_never_goes_on_with_other_tokens_unasked():
    unpack("1478ab1-chats")
    shutil.rmtree("data/prepared")
    assert "are gone" in refused("train", "--init_from=resume", "--out_dir=out/qa")
    said = ok("train", "--init_from=resume", "--out_dir=out/qa", "--dataset=qa", "--block_size=99").err
    assert "the data has changed" in said


def test_a_second_format_lora_run_on_chats_opens():
    expected = unpack("format2")
    prepared = prepared_folders()
    assert ok("sample", "--out_dir=out/talk", "--chat", *SAMPLE).json["completion"] == expected["sample"]
    ok("export", "--out_dir=out/talk", "--to=hf")
    ok("train", "--init_from=resume", "--out_dir=out/talk")
    assert [row["loss"] for row in rows("out/talk")] == pytest.approx(expected["loss"], abs=1e-4)
    assert prepared_folders() == prepared
