"""Datasets as they are published. The files in fixtures/cases each stand for a kind."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from chat_models import INSTRUCT, chat
from helpers import (
    CASES,
    TINY,
    Read,
    documents_of,
    ok,
    read_whole,
    recorded,
    refused,
    rows,
    stock_folder,
    write_records,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from steadygpt.convert.load import load_saved
from steadygpt.data.dataset import open_dataset
from steadygpt.data.loader import Rows
from steadygpt.data.splits import group_by_name
from steadygpt.keys import DataSettings

ASKED, TOLD = "Where did the otter go on day 0?", "The otter went to the mill."
USER, ASSISTANT = "### User\n{}\n\n", "### Assistant\n{}"


def records_in(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def exchange(asked, told):
    return USER.format(asked) + ASSISTANT.format(told)


@pytest.fixture(scope="module")
def smol():
    from transformers import AutoTokenizer

    return load_saved(INSTRUCT).tokenizer, AutoTokenizer.from_pretrained(INSTRUCT)


@pytest.mark.hub
def test_chat_jsonl_is_in_the_models_own_template(smol):
    ours, theirs = smol
    data = open_dataset(DataSettings(str(CASES / "chat.jsonl")), ours)
    expected = [theirs.apply_chat_template(record["messages"])["input_ids"] for record in records_in("chat.jsonl")]
    assert sorted(ids for split in (data.train, data.val) for ids, _ in documents_of(split)) == sorted(expected)
    chats = [chat(ASKED, TOLD, "And on day 12?", "Home.\n\nIt slept."), chat(ASKED, TOLD, system="Be brief.")]
    data = open_dataset(DataSettings(write_records("a.jsonl", [{"messages": m} for m in chats])), ours, whole=True)
    assert [ids for ids, _ in documents_of(data.val)] == theirs.apply_chat_template(chats)["input_ids"]


@pytest.mark.hub
def test_already_templated_text_has_special_ids_or_a_notice(smol, capsys):
    (ours, theirs), path = smol, str(CASES / "already_templated.jsonl")
    as_text = open_dataset(DataSettings(path), ours, whole=True)
    assert "(--special_tokens=true reads them as tokens): 160" in capsys.readouterr().err
    assert all(1 not in ids for ids, _ in documents_of(as_text.val))
    data = open_dataset(DataSettings(path, special_tokens=True), ours, whole=True)
    expected = [theirs.encode(record["text"]) for record in records_in("already_templated.jsonl")]
    assert [[ids[0], *targets] for ids, targets in documents_of(data.val)] == expected


@pytest.mark.parametrize("tokenizer", ["char", "byte", "bpe:280", pytest.param("gpt2", marks=pytest.mark.hub)])
def test_end_of_text_lines_end_documents_or_get_a_notice(tokenizer):
    path, flag = CASES / "stories.txt", f"--tokenizer={tokenizer}"
    assert "(--special_tokens=true reads them as tokens): 40" in ok("prepare", f"--dataset={path}", flag).err
    read = Read(path, flag, "--special_tokens=true")
    assert sorted(read.all) == sorted(story.strip() for story in path.read_text().split("<|endoftext|>")[:-1])
    assert "no effect" not in read.said


def test_splits_are_read_as_splits():
    read = Read(CASES / "splits", "--val_fraction=0.5")
    assert len(read.train) == len(read.val) == 40
    assert all("TRAIN" in text for text in read.train) and all("VALID" in text for text in read.val)
    assert "validating on: valid.jsonl\nleft out: test.jsonl" in read.said and "val_fraction has no effect" in read.said
    assert "test.jsonl" in Read(CASES / "splits/*.jsonl").said
    assert all("TEST" in text for text in Read(CASES / "splits", f"--val_dataset={CASES}/splits/test.jsonl").val)


def test_a_card_and_side_files_arent_data():
    read = Read(CASES / "with_card")
    assert len(read.all) == 40 and all(text.startswith("### User") for text in read.all)
    assert "left out: README.md, report.json" in read.said


@pytest.mark.parametrize(
    "layout",  # T trains, V validates, X is a test and S is left out too
    [
        "T:data/train-00000-of-00002.parquet T:data/train-00001-of-00002.parquet X:data/test-00000.parquet S:README.md",
        "T:train/a.jsonl.zst V:validation/a.jsonl.zst X:test/a.jsonl.zst S:load.py S:LICENSE",
        "T:train_sft.json V:dev-v1.1.json X:test_hard.json S:all.json S:dataset_infos.json",
        "T:data.csv X:test.csv S:README.md",
        "T:a.jsonl T:b.csv S:README.md",
        "T:wiki.train.raw V:wiki.valid.raw X:wiki.test.raw S:vocab.txt",
        "T:Stories-Train.txt V:Stories-Valid.txt S:README.md",
        "T:train/1.txt T:train/2.txt X:test/1.txt",
        "T:test-0.jsonl T:test-1.jsonl",
        "T:train.fasta V:valid.fasta X:test.fasta",
        "T:train_val.jsonl X:test.jsonl",
        "T:training_data/train.jsonl V:training_data/valid.jsonl S:README.md",
        "T:cooking.jsonl T:dog_training.jsonl V:game_dev.jsonl T:music.jsonl T:news.jsonl",
        "T:0.jsonl T:1.jsonl T:2.jsonl X:test.jsonl",
        "T:web_train_1.bin T:web_train_2.bin V:web_val_0.bin X:web_test_0.bin",
        "T:train/a.md V:val/a.md X:test/a.md",
        "T:Tales-train.txt V:Tales-valid.txt T:TalesV2-train.txt V:TalesV2-valid.txt S:README.md",
        "T:self_eval_train.jsonl X:self_eval_test.jsonl S:train_results.json",
        "T:TrainData.csv V:devset.csv X:test(1).csv",
        "T:train/math_test.jsonl X:test/train_times.jsonl",
        "T:data.jsonl X:test.jsonl S:a.png S:b.png S:c.png S:d.png",
        "T:train.txt V:val.txt S:input.txt S:train_stats.json",
        # Folders of notes, and of code:
        "S:README.md T:train.md T:test.md T:docs/README.md",
        "T:train.txt T:test.txt T:shopping.txt T:monday.txt T:tuesday.txt",
        "T:train_trip.txt T:shopping.txt",
        "T:constraints.txt T:protest.txt",
        "T:train_times.csv T:bus_times.csv",
        "T:train.csv T:monday.md T:tuesday.md",
        "T:main.py T:license.py T:requirements-dev.txt",
        "T:a.py T:b.py T:c.py T:d.py T:e.py T:fixtures/train.jsonl T:fixtures/test.jsonl",
        "T:train.py T:test_model.py S:config.json",
    ],
)
def test_which_files_are_splits(layout):
    parts = {Path("test/set", name): part for part, name in (word.split(":") for word in layout.split())}
    found = {path: part for part, paths in zip("TVX", group_by_name(list(parts)), strict=True) for path in paths}
    assert dict.fromkeys(parts, "S") | found == parts


def test_every_start_says_what_is_read_and_what_is_not():
    write_records("set/train.jsonl", [{"text": f"line {i}", "id": i} for i in range(99)] + [{"text": ""}])
    write_records("set/valid.jsonl", [{"text": "line 1"}])
    for name in ("set/test.jsonl", "set/.notes"):
        Path(name).write_text("{}")
    said = "training on: train.jsonl|validating on: valid.jsonl|left out: test.jsonl, .notes|field id is not used: 99"
    said += "|without a text or a response skipped: 1|also in validation: 1"
    train = ["train", *TINY, "--dataset=set"]
    for command in (["prepare", "--dataset=set"], [*train, "--stop_at=4"], train, ["eval", "--dataset=set"]):
        err = ok(*command).err
        assert all(err.count(line) == 1 for line in said.split("|")), err


def test_many_fields_are_listed_briefly():
    fields = {f"field {i}": "some words" for i in range(500)}
    assert len(refused("prepare", f"--dataset={write_records('a.jsonl', [fields])}")) < 500
    assert len(ok("prepare", f"--dataset={write_records('a.jsonl', [fields | {'text': 'abc'}])}").err) < 1500


def test_the_passage_is_in_the_prompt():
    read = Read(CASES / "context.jsonl")
    assert read.scored[exchange(f"{ASKED}\n\nPASSAGE: a otter was seen at the mill.", "The mill.")] == "The mill."
    assert all("PASSAGE" in text for text in read.all)


def test_system_and_history_are_turns():
    system = "### System\nSYSTEM: be brief.\n\n"
    assert Read(CASES / "system.jsonl").scored[system + exchange(ASKED, TOLD)] == TOLD
    first, read = json.loads((CASES / "history.json").read_text())[0], Read(CASES / "history.json")
    text = system + exchange(*first["history"][0]) + exchange(first["instruction"], first["output"])
    assert read.scored[text] == first["history"][0][1] + first["output"] and "not used" not in read.said


def test_lists_of_messages_are_one_chat_whose_completion_alone_is_scored():
    assert Read(CASES / "message_lists.jsonl").scored[exchange(ASKED, TOLD)] == TOLD
    write_records("a.jsonl", [{"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]}])
    assert read_whole("a.jsonl") == [(exchange("a", "b") + exchange("c", "d"), "d")]


WEIGHTED = [message | {"weight": int(i == 3)} for i, message in enumerate(chat("a", "b", "c", "d"))]


@pytest.mark.parametrize(
    ("record", "flags", "text", "scored", "said"),
    [
        (
            {"instruction": "a", "input": "b", "output": "c", "text": "x"},
            "",
            exchange("a\n\nb", "c"),
            "c",
            "field text",
        ),
        ({"prompt": "a", "completion": "b", "label": False}, "", exchange("a", "b"), "b", "field label is not used"),
        ({"question": "a", "answer": "b", "context": {"x": 1}}, "", exchange("a", "b"), "b", "field context is not"),
        ({"messages": WEIGHTED}, "", exchange("a", "b") + exchange("c", "d"), "d", "of weight 0: 1"),
        ({"messages": chat("a", "b", "c")}, "", exchange("a", "b"), "b", "last response left out: 1"),
        ({"dialog": chat("a", "b"), "system": "s"}, "", "### System\ns\n\n" + exchange("a", "b"), "b", "from dialog"),
        ({"version": "v", "data": [{"text": "ab"}]}, "", "ab", "ab", "field version is not used"),
        ({"instruction": "", "output": "", "text": "ab"}, "", "ab", "ab", "from text"),
        ({"prompt": "a", "response": "b", "history": ["x"], "tools": "no"}, "", exchange("a", "b"), "b", "field tools"),
        ({"messages": json.dumps(chat("a", "b"))}, "", exchange("a", "b"), "b", "from messages"),
        (
            {"prompt": "a", "response": chat("a", "b", system="s")},
            "",
            "### System\ns\n\n" + exchange("a", "b"),
            "b",
            "from prompt",
        ),
        ({"text": "", "prompt": "a", "response": "b"}, "", exchange("a", "b"), "b", "from prompt and response"),
        (
            {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")},
            "--prompt_key=prompt --response_key=chosen",
            exchange("a", "b"),
            "b",
            "field rejected is not used",
        ),
    ],
)
def test_a_field_is_used_or_named(record, flags, text, scored, said, capsys):
    keys = dict(flag[2:].split("=") for flag in flags.split())
    assert read_whole(write_records("a.jsonl", [record]), **keys) == [(text, scored)]
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": 7, "kind": "text", "at": "2023-01-01 10:01", "post": "see you at eight"}, "see you at eight"),
        ({"review": "a fine film", "stars": "five", "tags": ["a", "b"]}, "a fine film"),
        ({"text": "a fine film", "label": "good", "title": "Some Film"}, "a fine film"),
        ({"text": "Q: why? A: because", "question": "why?", "answer": "because"}, "Q: why? A: because"),
        ({"prompt": "write a poem"}, "write a poem"),
        ({"id": "p1", "lines": ["one line", "and another"]}, "one line\nand another"),
        ({"lines": ["one", "two"]}, "one\ntwo"),
        (["one", "two"], "one\ntwo"),
        ({"prompt": ["a", "b"], "response": ["c", "d"]}, exchange("a\nb", "c\nd")),
        ({"prompt": "Reworded", "messages": chat("a", "b")}, exchange("a", "b")),
        ({"problem": "a", "solution": "b", "answer": "c"}, exchange("a", "b")),
    ],
)
def test_the_text_of_a_record(record, text):
    assert [found for found, _ in read_whole(write_records("a.jsonl", [record]))] == [text]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "What is 2 + 2?", "answer": 4},
        {"document": "a long story", "summary": "short"},
        {"query": "capital of Peru", "result": "Lima"},
        {"instruction": "Answer.", "question": "Why?", "output": "Because."},
        {"english": "good day", "french": "bon jour"},
        {"id": "row1", "moves": "1 3 7 11"},
        {"question": "Which one?", "choices": ["a b", "c d"], "answer": 0},
        {"country": "Peru", "capital": "Lima"},
        {"title": "A Poem", "poem": "山远雪行云，静听雪山听。"},
        {"name": "Sam Smith", "history": [{"at": 1, "said": "hello"}]},
    ],
    ids="-".join,
)
def test_a_record_is_refused_with_its_fields_unless_a_key_says_how_to_read_it(record):
    name, first = write_records("a.jsonl", [record]), next(iter(record))
    said = refused("prepare", f"--dataset={name}")
    assert ", ".join(record) in said and "--text_key" in said
    assert read_whole(name, text_key=first)[0][0] == record[first]


def test_a_word_in_the_data_is_never_the_header():
    with (CASES / "messages.csv").open(encoding="utf-8") as file:
        expected = [row["message"] for row in csv.DictReader(file)]
    assert sorted(Read(CASES / "messages.csv").all) == sorted(expected) and len(expected) == 60


def test_a_key_that_only_the_data_holds_is_no_column():
    assert "no field text" in refused("prepare", f"--dataset={CASES}/messages.csv", "--text_key=text")


def test_a_key_may_name_a_field_of_the_messages_in_an_export():
    export = {"name": "Sam", "messages": [{"from": "Sam", "text": "hello"}, {"from": "Al", "text": "bye"}]}
    assert "--text_key" in refused("prepare", f"--dataset={write_records('a.json', [export])}")
    assert [text for text, _ in read_whole("a.json", text_key="text")] == ["hello", "bye"]


def test_a_list_of_strings_is_lines():
    poems = json.loads((CASES / "poems_lines.json").read_bytes())
    found = Read(CASES / "poems_lines.json", "--text_key=paragraphs").all
    assert sorted(found) == sorted("\n".join(poem["paragraphs"]) for poem in poems) and len(found) == 60


def test_each_record_goes_by_its_own_layout():
    records = [{"text": "plain"}, {"messages": chat("a", "b")}, {"question": "c", "answer": "d", "text": None}]
    found = Read(write_records("a.jsonl", records)).scored
    assert found == {"plain": "plain", exchange("a", "b"): "b", exchange("c", "d"): "d"}


def test_the_field_doesnt_rest_on_the_first_record():
    assert sorted(Read(CASES / "first_empty.csv").all) == ["a real long text here", "another real long text"]
    records = [{"name": name, "note": "see also the others" * (name == "eve")} for name in ("ann", "bo", "eve")]
    assert "name, note" in refused("prepare", f"--dataset={write_records('a.jsonl', records)}")


def test_spaces_after_commas_arent_text_unless_the_header_has_none():
    assert Read(CASES / "spaced.csv").scored == {exchange("What is it?", "Blue"): "Blue", exchange("Who?", "Me"): "Me"}
    Path("a.csv").write_text("question,answer\nWho?, Me\n")
    assert read_whole("a.csv")[0][1] == " Me"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("open_quote.tsv", "open_quote.tsv, line 2"),
        ("posts_no_header.csv", "can't tell which row is the header. It starts: This weather"),
        ("instruction_text.jsonl", "would drop instruction"),
        ("question_label.jsonl", "would drop label"),
        ("telegram_account.json", "Its fields are: about, chats."),
        ("deep800.jsonl", "nested over 64 deep"),
        ("lfs_pointer.txt", "Git LFS pointer"),
        ("token_ids.jsonl", "these are token ids. Pass the text that they were made from, or .bin files"),
    ],
)
def test_what_isnt_text_is_refused_by_name(name, said):
    assert said in refused("prepare", f"--dataset={CASES / name}")


@pytest.mark.parametrize("name", ["train.parquet", "train.bin", "train.jsonl.gz"])
def test_a_pointer_is_refused_under_any_name_and_in_a_folder(name):
    write_records("set/train.jsonl", [{"text": "a"}])
    shutil.copy(CASES / "lfs_pointer.txt", f"set/{name}")
    assert "Git LFS pointer" in refused("prepare", "--dataset=set")


def test_zstd_opens():
    read = Read(CASES / "part.jsonl.zst")
    assert len(read.all) == 40 and any(TOLD in text for text in read.all)


def test_long_prompts_are_refused_with_the_length_that_fits_and_fit_if_it_is_unset():
    flags = [*TINY, f"--dataset={CASES}/long_prompts.jsonl", "--max_iters=2"]
    longest = max(len(exchange(r["prompt"], r["completion"])) for r in records_in("long_prompts.jsonl")) + 1
    assert f"--block_size={longest}." in refused("train", *flags, "--block_size=64")
    assert "left out" not in ok("train", *flags, f"--block_size={longest}", "--out_dir=set").err
    assert "left out" not in ok("train", *flags, "--block_size=auto", "--out_dir=unset").err
    assert longest <= recorded("unset")["block_size"] < longest + 64
    assert "already finished" in ok("train", *flags, "--block_size=auto", "--out_dir=unset").out
    assert "longer than block_size=64" in refused("eval", "--out_dir=set", "--block_size=64")


@pytest.mark.parametrize("batching", ["packed", "bucketed", "padded"])
@settings(max_examples=8)
@given(st.lists(st.integers(1, 60), min_size=3, max_size=20))
def test_a_row_holds_a_response_only_with_its_whole_prompt_and_text_is_still_split(batching, lengths):
    records = [{"prompt": "p" * length, "response": "R"} for length in lengths] + [{"text": "t" * 200}]
    data = open_dataset(DataSettings(write_records("a.jsonl", records)), whole=True)
    split = Rows(data.val, batching, 64, 999)
    batch = split.assemble(list(split.spread(999)))
    inputs, targets = (data.tokenizer.decode(ids[ids >= 0].tolist()) for ids in (batch.inputs, batch.targets))
    fitting = [length for length in lengths if len(exchange("p" * length, "R")) < 64]
    assert (targets.count("R"), inputs.count("p"), targets.count("t")) == (len(fitting), sum(fitting), 200)


def test_records_that_dont_fit_are_counted_and_a_stray_one_sets_no_length():
    records = [{"prompt": f"{i}?", "response": "yes"} for i in range(200)] + [{"prompt": "a" * 999, "response": "no"}]
    flags = [*TINY, f"--dataset={write_records('a.jsonl', records)}", "--block_size=auto", "--batching=stream"]
    said = ok("train", *flags).err
    assert "warning: 1 of " in said and "--block_size=1027" in said and "batching has no effect" in said
    assert "block_size=64, to fit the chats" in said
    assert (recorded("out/a")["block_size"], recorded("out/a")["batching"]) == (64, "packed")
    assert all(row["loss"] is not None for row in rows("out/a"))


def test_rows_never_outgrow_a_pretrained_models_context():
    stock_folder("gpt2")
    write_records("a.jsonl", [{"prompt": "a" * i, "response": "b"} for i in [*range(1, 20), 40]])
    assert "longer than block_size=48" in ok("train", "--dataset=a.jsonl", "--init_from=stock", "--max_iters=1").err
