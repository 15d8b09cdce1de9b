"""Validation is about val_fraction of the text, and none of it is trained on."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
from chat_models import chat
from helpers import CASES, Read, ok, prose, refused, write_records
from hypothesis import given, settings
from hypothesis import strategies as st

SPACES = st.text(" \t\n\xa0\u3000", min_size=1, max_size=3)


def normalised(texts):
    return {" ".join(text.split()) for text in texts}


def share_of(data):
    return data["val_tokens"] / (data["train_tokens"] + data["val_tokens"])


def test_copies_that_differ_in_white_space_go_to_one_split():
    read = Read(CASES / "near.jsonl")
    assert len(read.all) == 120 and read.val and not normalised(read.train) & normalised(read.val)


def test_what_is_in_the_validation_split_is_left_out_of_training_and_counted():
    read = Read(CASES / "leaky")
    assert (len(read.train), len(read.val)) == (48, 12) and not set(read.train) & set(read.val)
    assert "also in validation: 12" in read.said


@settings(max_examples=15)
@given(st.lists(SPACES, min_size=4, max_size=4), st.integers(1, 9))
def test_white_space_doesnt_hide_a_copy_whatever_the_chunks(spaces, chunk):
    Path("set").mkdir(exist_ok=True)
    texts = {"set/1.txt": "{}to be{}or{}not{}".format(*spaces), "set/2.txt": "tobe or not", "val.txt": "to be or not"}
    for name, text in texts.items():
        Path(name).write_text(text, encoding="utf-8")
    with mock.patch("steadygpt.data.readers.CHUNK", chunk):
        assert Read("set", "--val_dataset=val.txt").train == ["tobe or not"]


def test_it_is_refused_if_nothing_is_left(text):
    Path("copy.txt").write_text(prose() + "\n", encoding="utf-8")
    for name in ("copy.txt", "my.txt"):
        assert "Every training document" in refused("prepare", text, f"--val_dataset={name}")
    write_records("a.jsonl", [{"prompt": "a", "response": "b"}] * 2)
    assert "only one distinct example" in refused("prepare", "--dataset=a.jsonl")


def test_books_give_a_tenth():
    assert share_of(ok("prepare", f"--dataset={CASES}/books.jsonl").json) == pytest.approx(0.1, abs=0.001)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([5, 120, 390, 1000, 20_000]), st.integers(1, 40)), min_size=1, max_size=3),
    st.sampled_from([0.02, 0.1, 0.5]),
    st.sampled_from([300, 20_000]),
)
def test_the_share_is_near_val_fraction_whatever_the_documents_sizes(kinds, fraction, first):
    chance, sizes = random.Random(0), [first, *(size for size, count in kinds for _ in range(count))]
    texts = ["".join(chance.choices("abcdefgh", k=size)) for size in sizes]
    data = ok("prepare", f"--dataset={write_records('a.jsonl', texts)}", f"--val_fraction={fraction}").json
    assert share_of(data) == pytest.approx(fraction, rel=0.22, abs=0.01)  # a split's end-of-text tokens count


def test_a_chat_that_is_too_large_or_too_common_doesnt_decide_the_share():
    records = [{"prompt": f"question {i}", "response": "yes"} for i in range(200)]
    for salt in range(5):
        odd = [{"prompt": f"{salt}" * 2000, "response": "no"}] + [{"prompt": f"{salt}", "response": "ok"}] * 99
        data = ok("prepare", f"--dataset={write_records('a.jsonl', records + odd)}").json
        assert share_of(data) == pytest.approx(0.1, rel=0.22)


def test_one_huge_chat_doesnt_send_the_others_to_validation():
    records = [{"prompt": f"question {i}", "response": "yes"} for i in range(200)] + [
        {"prompt": "a" * 99_999, "response": "no"}
    ]
    data = Read(write_records("a.jsonl", records), "--tokenizer=byte")
    assert 20 <= len(data.val) <= 42


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.99])
def test_a_few_chats_stay_whole_and_leave_neither_split_empty(fraction):
    read = Read(CASES / "few.jsonl", f"--val_fraction={fraction}")
    records = [json.loads(line) for line in (CASES / "few.jsonl").read_text().splitlines()]
    assert sorted(read.scored.values()) == sorted(record["completion"] for record in records)
    assert read.train and read.val


def test_a_few_long_chats_beside_a_tiny_one_give_a_long_one():
    records = [{"prompt": f"{i}", "response": prose(20, i)} for i in range(6)] + [{"prompt": "a", "response": "b"}]
    assert 0.1 < share_of(ok("prepare", f"--dataset={write_records('a.jsonl', records)}").json) < 0.25


def test_the_only_chat_gives_its_last_responses():
    messages = chat(*(text for i in range(20) for text in ("next", f"<{i}>")))
    read = Read(write_records("a.jsonl", [{"messages": messages}]))
    assert read.scored[read.train[0]] == "".join(f"<{i}>" for i in range(18))
    assert read.scored[read.val[0]] == "<18><19>"


@pytest.mark.parametrize("notes", [0, 30])
def test_validation_takes_the_tail_of_every_long_text(notes):
    Path("set").mkdir()
    books = [prose(120, seed) for seed in (1, 2)]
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


def test_more_data_moves_no_document_to_the_other_split():
    before, after = (Read(write_records("a.jsonl", [f"line {i}" for i in range(count)])) for count in (2000, 3000))
    assert set(before.val) < set(after.val) and set(before.train) < set(after.train)
