"""Datasets as they are published. The files in fixtures/cases each stand for a kind."""

import json
import re
import shutil
from pathlib import Path

import pytest
from chat_models import INSTRUCT, chat
from helpers import ROOT, TINY, documents_of, ok, prose, recorded, refused, rows, stock_folder, write_records
from hypothesis import given, settings
from hypothesis import strategies as st

from steadygpt.convert.load import load_saved
from steadygpt.data.dataset import open_dataset
from steadygpt.data.loader import Rows
from steadygpt.data.splits import find_splits
from steadygpt.data.token_files import open_prepared
from steadygpt.keys import DataSettings

CASES = ROOT / "tests/fixtures/cases"
ASKED, TOLD = "Where did the otter go on day 0?", "The otter went to the mill."
USER, ASSISTANT = "### User\n{}\n\n", "### Assistant\n{}"


class Read:
    """What data/prepare.py makes of a dataset: each side's documents, what the loss counts of them, and its notices."""

    def __init__(self, dataset, *flags):
        result = ok("prepare", f"--dataset={dataset}", *flags)
        self.data, self.said = open_prepared(Path(result.json["folder"])), result.err
        decode = self.data.tokenizer.decode
        sides = [documents_of(split) for split in (self.data.train, self.data.val)]
        self.train, self.val = ([decode(ids) for ids, _ in side] for side in sides)
        self.all = self.train + self.val
        self.scored = {decode(ids): decode(targets) for side in sides for ids, targets in side}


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
    assert "left out, as held-out data: test.jsonl" in read.said and "val_fraction has no effect" in read.said
    assert "test.jsonl" in Read(CASES / "splits/*.jsonl").said
    assert all("TEST" in text for text in Read(CASES / "splits", f"--val_dataset={CASES}/splits/test.jsonl").val)


def test_a_card_and_side_files_arent_data():
    read = Read(CASES / "with_card")
    assert len(read.all) == 40 and all(text.startswith("### User") for text in read.all)
    assert "skipped, as no part of the data: README.md, report.json" in read.said


@pytest.mark.parametrize(
    "layout",  # T trains, V validates, X is held out and S is skipped
    [
        "T:data/train-00000-of-00002.parquet T:data/train-00001-of-00002.parquet X:data/test-00000.parquet S:README.md",
        "T:train/a.jsonl.zst V:validation/a.jsonl.zst X:test/a.jsonl.zst S:load.py S:LICENSE",
        "T:train_sft.json V:dev-v1.1.json X:test_hard.json S:all.json S:dataset_infos.json S:train.txt",
        "T:data.csv X:test.csv S:README.md",
        "T:a.jsonl T:b.csv S:README.md",
        "T:wiki.train.raw V:wiki.valid.raw X:wiki.test.raw S:vocab.txt",
        "T:Stories-Train.txt V:Stories-Valid.txt S:README.md",
        "T:train/1.txt T:train/2.txt X:test/1.txt",
        "T:test-0.jsonl T:test-1.jsonl",
        "T:train/a.md V:val/a.md X:test/a.md",
        "T:Tales-train.txt V:Tales-valid.txt T:TalesV2-train.txt V:TalesV2-valid.txt S:README.md",
        "T:self_eval_train.jsonl X:self_eval_test.jsonl S:train_results.json",
        "T:TrainData.csv V:devset.csv X:test(1).csv",
        "T:train/math_test.jsonl X:test/train_times.jsonl",
        "T:data.jsonl X:test.jsonl S:load.py S:a.png S:b.png S:c.png S:d.png",
        "T:train.txt V:val.txt S:input.txt S:train_stats.json",
        # Folders of notes, and of code:
        "T:README.md T:train.md T:test.md",
        "T:train.txt T:test.txt T:shopping.txt",
        "T:train_trip.txt T:test_drive.txt",
        "T:constraints.txt T:protest.txt T:README.md",
        "T:train_times.csv T:bus_times.csv",
        "T:train.csv T:monday.md T:tuesday.md T:README.md",
        "T:cooking.jsonl T:dog_training.jsonl T:unit_testing.jsonl T:web_dev.jsonl",
        "T:a.py T:b.py T:c.py T:d.py T:e.py T:fixtures/train.jsonl T:fixtures/test.jsonl",
        "T:train.py T:test_model.py T:config.json",
    ],
)
def test_which_files_are_splits(layout, capsys):
    parts = {Path("test/set", name): part for part, name in (word.split(":") for word in layout.split())}
    for path in parts:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("words")
    found = find_splits(list(parts), published=False)
    assert {path: part for part, paths in zip("TVXS", found, strict=True) for path in paths} == parts
    trains_on_a_test = re.search(r"T:(fixtures/|unit_)?test[^-\s]*(txt|jsonl)", layout)
    assert ("not held out" in capsys.readouterr().err) == bool(trains_on_a_test)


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
    assert Read("a.jsonl").scored == {exchange("a", "b") + exchange("c", "d"): "d"}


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
        ({"version": "v", "data": [{"text": "ab"}, {"text": "ab"}]}, "", "ab", "ab", "field version is not used"),
        ({"instruction": "", "output": "", "text": "ab"}, "--val_dataset=a.jsonl", "ab", "ab", "from text"),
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
def test_a_field_is_used_or_named(record, flags, text, scored, said):
    read = Read(write_records("a.jsonl", [record]), *flags.split())
    assert read.scored == {text: scored} and said in read.said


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
    assert list(Read("a.csv").scored.values()) == [" Me"]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("open_quote.tsv", "open_quote.tsv, line 2"),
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
    assert "block_size=64, for the records' lengths" in said
    assert (recorded("out/a")["block_size"], recorded("out/a")["batching"]) == (64, "packed")
    assert all(row["loss"] is not None for row in rows("out/a"))


def test_rows_never_outgrow_a_pretrained_models_context():
    stock_folder("gpt2")
    write_records("a.jsonl", [{"prompt": "a" * i, "response": "b"} for i in [*range(1, 20), 40]])
    assert "longer than block_size=48" in ok("train", "--dataset=a.jsonl", "--init_from=stock", "--max_iters=1").err


def test_few_records_stay_whole():
    read = Read(CASES / "few.jsonl")
    assert sorted(read.all) == sorted(exchange(r["prompt"], r["completion"]) for r in records_in("few.jsonl"))
    assert read.train and read.val


@settings(max_examples=25)
@given(st.lists(st.integers(2, 12), min_size=1, max_size=4), st.sampled_from([0.001, 0.1, 0.9]), st.integers(0, 99))
def test_validation_draws_whole_records_from_every_file(counts, fraction, salt):
    shutil.rmtree("set", ignore_errors=True)
    texts = [[f"{file} {i} {salt}" for i in range(count)] for file, count in enumerate(counts)]
    for file, lines in enumerate(texts):
        write_records(f"set/{file}.jsonl", [{"text": line} for line in lines * 2])
    read = Read("set", f"--val_fraction={fraction}")
    assert sorted(read.all) == sorted(sum(texts, []) * 2) and not set(read.train) & set(read.val)
    assert all(set(lines) & set(side) for lines in texts for side in (read.train, read.val))


@pytest.mark.parametrize("notes", [0, 30])
def test_validation_takes_the_tail_of_every_long_text(notes):
    Path("set").mkdir()
    books = [prose(90, seed) for seed in (1, 2)]
    for i, text in enumerate([*books, *(f"note {i}" for i in range(notes))]):
        Path(f"set/{i:02}.txt").write_text(text, encoding="utf-8")
    read, cuts = Read("set"), [int(len(book) * 0.9) for book in books]
    assert read.train[:2] == [book[:cut] for book, cut in zip(books, cuts, strict=True)]
    assert read.val[:2] == [book[cut:] for book, cut in zip(books, cuts, strict=True)]
    assert sorted(read.train[2:] + read.val[2:]) == sorted(f"note {i}" for i in range(notes))


def test_short_texts_stay_whole_and_a_validation_file_among_them_isnt_trained_on():
    Path("set").mkdir()
    for i in range(12):
        Path(f"set/{i}.txt").write_text(f"poem {i}")
    shutil.copy(CASES / "lfs_pointer.txt", "set/logo.png")
    assert sorted(Read("set").all) == sorted(f"poem {i}" for i in range(12))
    read = Read("set", "--val_dataset=set/3.txt")
    assert read.val == ["poem 3"] and len(read.train) == 11


def test_one_chat_alone_is_repeated_with_a_warning():
    read = Read(write_records("a.jsonl", [{"prompt": "a", "response": "b"}]))
    assert read.train == read.val == [exchange("a", "b")] and "only one distinct" in read.said
