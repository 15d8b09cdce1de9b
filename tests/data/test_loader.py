import json
import random
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, needs_posix, ok, prose
from hypothesis import given
from hypothesis import strategies as st

from steadygpt.data.dataset import open_dataset
from steadygpt.data.loader import IGNORE, Rows, row_lengths, shuffled
from steadygpt.data.packing import pack
from steadygpt.data.token_files import DiskArray, Split
from steadygpt.distributed import World
from steadygpt.keys import DataSettings

MODES = ["stream", "packed", "bucketed", "padded"]


def numbered(lengths):
    """A split of documents in which each token's id is its place."""
    folder, total = Path(tempfile.mkdtemp(dir=".")), sum(lengths) + 1
    np.arange(total, dtype="<u4").tofile(folder / "train.bin")
    np.cumsum(lengths).astype("<i8").tofile(folder / "train.ends")
    return Split(DiskArray([folder / "train.bin"], "<u4"), 0, total, DiskArray([folder / "train.ends"], "<i8"))


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_the_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled(i, count, key) for i in range(count)) == list(range(count))


@given(st.lists(st.integers(1, 20), max_size=80))
def test_the_packer_places_each_piece_once_and_leaves_no_room_for_a_later_one(lengths):
    rows = list(pack(lengths, 20))
    assert sorted(sum(rows, [])) == list(range(len(lengths)))
    for i, row in enumerate(rows):
        room = 20 - sum(lengths[j] for j in row)
        assert 0 <= room < min((lengths[j] for j in sum(rows[i + 1 :], [])), default=20)


@pytest.mark.parametrize("mode", MODES)
@given(st.lists(st.integers(1, 30), min_size=9, max_size=30), st.integers(0, 99), st.integers(0, 2**40))
def test_each_pass_covers_every_target_once(mode, lengths, seed, epoch):
    split = numbered(lengths)
    rows = Rows(split, mode, 8, split.length)
    count = rows.per_epoch(4)
    batch = rows.assemble([rows.training_row(epoch * count + n, seed, 4) for n in range(count)])
    real = batch.targets != IGNORE
    assert sorted(batch.targets[real].tolist()) == list(range(mode != "stream", split.length))
    assert ((batch.inputs[real] + 1) % split.length == batch.targets[real]).all()
    if mode == "packed":  # positions restart at each document, and at each piece of a long one
        starts = {at for end, n in zip(np.cumsum(lengths), lengths, strict=True) for at in range(end - n, end, 8)}
        assert set(batch.inputs[real & (batch.positions == 0)].tolist()) == starts


@pytest.mark.parametrize("mode", MODES)
@given(st.lists(st.integers(1, 30), min_size=2, max_size=9), st.integers(1, 8))
def test_evaluation_scores_every_target_once(mode, lengths, stride):
    split = numbered(lengths)
    rows = Rows(split, mode, 8, split.length)
    for windows in (rows.spread(10**9), rows.sliding(stride)):
        targets = rows.assemble(list(windows)).targets
        assert sorted(targets[targets != IGNORE].tolist()) == list(range(1, split.length))


def batch_of(rows, numbers, rows_per_step):
    return rows.assemble([rows.training_row(n, 1, rows_per_step) for n in numbers])


@given(st.integers(0, 2**60), st.integers(1, 9), st.integers(1, 4), st.integers(1, 9))
def test_the_processes_share_a_steps_rows_evenly_and_each_row_once(cursor, each, processes, batch_size):
    rows = range(cursor, cursor + each * processes)
    shares = [World(rank, processes).share(rows, batch_size) for rank in range(processes)]
    assert [n for share in shares for part in share for n in part] == list(rows)
    assert len({tuple(map(len, share)) for share in shares}) == 1 and max(map(len, shares[0])) <= batch_size


@pytest.mark.parametrize("mode", MODES)
@given(st.lists(st.integers(1, 30), min_size=9, max_size=30))
def test_the_tokens_counted_from_targets_are_those_that_were_read(mode, lengths):
    rows = Rows(numbered(lengths), mode, 8, 999)
    pieces = [rows.training_row(n, 1, 4) for n in range(rows.per_epoch(4))]
    assert row_lengths(rows.assemble(pieces).targets).tolist() == [sum(piece[1] for piece in row) for row in pieces]


@pytest.mark.parametrize(("mode", "least", "most"), [("padded", 0.65, 0.75), ("bucketed", 0, 0.1), ("packed", 0, 0.03)])
def test_padding_on_lengths_like_gsm8ks(mode, least, most):
    chance = random.Random(0)
    rows = Rows(numbered([int(chance.lognormvariate(4.95, 0.38)) for _ in range(1200)]), mode, 512, 10**6)
    steps = [batch_of(rows, range(first, first + 16), 16).targets for first in range(0, rows.per_epoch(16) - 15, 16)]
    tokens, positions = np.sum([(int((y != IGNORE).sum()), y.numel()) for y in steps], axis=0)
    assert least <= 1 - tokens / positions <= most


@needs_posix
def test_memory_and_resuming_dont_grow_with_the_dataset():
    with open("train.bin", "wb") as file:
        file.truncate(2**36)  # sparse: it takes no room
    tracemalloc.start()
    rows = Rows(Split(DiskArray([Path("train.bin")], "<u2"), 0, 2**35), "stream", 64, 10)
    batch = batch_of(rows, range(2**50, 2**50 + 4), 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.inputs.numel() == 256 and peak < 1 << 20


def test_the_loss_counts_only_responses_and_their_end_tokens():
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Yo"), ("user", "Bye"), ("assistant", "Ciao")]
    Path("a.jsonl").write_text(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}))
    Path("b.csv").write_text("ask,tell\nWhy,Because")
    for settings, expected in [
        (DataSettings("a.jsonl"), "Yo|Ciao|"),
        (DataSettings("b.csv", prompt_key="ask", response_key="tell"), "Because|"),
    ]:
        data = open_dataset(settings, whole=True)
        rows = Rows(data.val, "packed", 128, 999)
        targets = rows.assemble(list(rows.spread(9))).targets
        assert "".join(data.tokenizer.decode([i]) or "|" for i in targets[targets != IGNORE]) == expected


def test_sampling_applies_the_stored_template():
    records = [{"prompt": f"{i} {word}", "response": word.upper()} for i in range(60) for word in ("cat", "dog")]
    Path("qa.json").write_text(json.dumps(records))
    ok("train", *TINY, "--dataset=qa.json", "--block_size=48", "--max_iters=120", "--eval_interval=120")
    for word in ("cat", "dog"):
        found = ok("sample", f"--start=77 {word}", "--temperature=0", "--num_samples=1", "--json").json
        assert (found["completion"], found["finish"]) == (word.upper(), "end_of_text")


def test_lines_as_documents_give_samples_that_end_by_themselves():
    Path("names.txt").write_text("\n".join(f"{word}{i}" for i, word in enumerate(prose(40).split())), encoding="utf-8")
    ok("train", *TINY, "--dataset=names.txt", "--documents=line", "--max_iters=40")
    found = [json.loads(line) for line in ok("sample", "--json").out.splitlines()]
    assert all(s["finish"] == "end_of_text" and s["prompt"] == "" and len(s["completion"]) < 25 for s in found)
