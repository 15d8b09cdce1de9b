"""Tokenizers for anyone's text, and ids that come without one."""

import pickle
import random
import shutil
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
from chat_models import chat_folder
from helpers import CASES, PASSAGE, TINY, llama_server, needs_llama_cpp, ok, prose, refused, rows, state
from tokenizers import decoders, models, pre_tokenizers, trainers

from model import GPT
from steadygpt.convert.load import load_saved
from steadygpt.data.dataset import open_dataset
from steadygpt.data.tokenizer import gpt2_pattern
from steadygpt.data.vocabularies import PIECE, named_tokenizer
from steadygpt.keys import DataSettings

HINDI = f"--dataset={CASES}/hindi.txt"
MARKED = ["हिन्दी अच्छा है।\n\nपानी 123", "น้ำ ที่นี่", "مُحَمَّد", unicodedata.normalize("NFD", "Việt's CAFÉ!\n"), " \u0301a ❤️."]
SAMPLE = ["--num_samples=1", "--max_new_tokens=5", "--json"]


def training_ids(data):
    return data.train.read(0, data.train.length).tolist()


def test_a_bpe_keeps_combining_marks_in_their_words_and_gpt2s_rule_for_other_text(text):
    counts = ok("prepare", HINDI, "--tokenizer=bpe:4096").json
    assert counts["train_tokens"] + counts["val_tokens"] < 1900
    assert open_dataset(DataSettings("my.txt", tokenizer="bpe:300")).tokenizer.spec["pattern"] == gpt2_pattern()


@pytest.fixture
def marked():
    """The tokenizer of a run on text with combining marks."""
    Path("my.txt").write_text(" ".join(MARKED) * 99, encoding="utf-8")
    ok("train", *TINY, "--dataset=my.txt", "--tokenizer=bpe:400", "--max_iters=1", "--block_size=16")
    return load_saved("out/my").tokenizer


def test_transformers_splits_such_text_as_we_do(marked):
    from transformers import AutoTokenizer

    ok("export", "--to=hf")
    assert AutoTokenizer.from_pretrained("hf")(MARKED).input_ids == [marked.encode(text).tolist() for text in MARKED]


@needs_llama_cpp
def test_llama_cpp_splits_such_text_as_we_do(marked):
    ok("export", "--to=my.gguf")
    with llama_server("my.gguf") as ask:
        for text in [*MARKED, PASSAGE, (CASES / "hindi.txt").read_text("utf-8")]:
            assert ask("/tokenize", content=text)["tokens"] == marked.encode(text).tolist()


def test_a_bpe_learns_from_short_pieces_that_cut_no_ordinary_word():
    text = prose() + "ACGT" * 1000 + " " * 1000 + PASSAGE
    pieces = PIECE.findall(text)
    assert "".join(pieces) == text and max(map(len, pieces)) == 256
    assert [word for piece in PIECE.findall(prose()) for word in piece.split()] == prose().split()


def test_a_long_text_without_a_space_is_prepared():
    text = "".join(random.Random(0).choices("ACGT", k=600_000))
    Path("dna.txt").write_text(text)
    data = open_dataset(DataSettings("dna.txt", tokenizer="bpe:300"))
    assert data.tokenizer.decode(training_ids(data)) == text[:540_000] and data.train.length < 300_000


def test_a_tokenizer_json_trains_with_its_own_ids_and_the_run_outlives_it():
    shutil.copy(CASES / "own_tokenizer.json", "mine.json")
    theirs, text = tokenizers.Tokenizer.from_file("mine.json"), (CASES / "hindi.txt").read_text("utf-8")
    data = open_dataset(DataSettings(str(CASES / "hindi.txt"), tokenizer="mine.json"))
    assert training_ids(data) == theirs.encode(text[: int(len(text) * 0.9)]).ids
    command = ["train", *TINY, HINDI, "--tokenizer=mine.json"]
    assert ok(*command, "--dry_run").json["parameters"] and ok(*command, "--stop_at=4")
    Path("mine.json").unlink()
    with mock.patch("steadygpt.data.dataset.prepare", side_effect=AssertionError):
        ok(*command)
    assert named_tokenizer("out/hindi").pieces == data.tokenizer.pieces
    assert "is unknown" in refused(*command, "--out_dir=new")
    Path("mine.json").write_text("{}")
    assert "Pass a Hugging Face tokenizer.json" in refused(*command, "--out_dir=new")


KINDS = {
    "WordPiece": (models.WordPiece, trainers.WordPieceTrainer, pre_tokenizers.WhitespaceSplit, decoders.WordPiece),
    "Unigram": (models.Unigram, trainers.UnigramTrainer, pre_tokenizers.Metaspace, decoders.Metaspace),
    "WordLevel": (models.WordLevel, trainers.WordLevelTrainer, pre_tokenizers.WhitespaceSplit, lambda: None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_tokenizer_json_encode_decode_and_export(text, kind):
    from transformers import AutoTokenizer

    model, trainer, splitter, decoder = KINDS[kind]
    theirs, words = tokenizers.Tokenizer(model()), "the king went to sea."
    theirs.pre_tokenizer, theirs.decoder = splitter(), decoder()
    theirs.train_from_iterator(prose().splitlines(), trainer(vocab_size=50, show_progress=False))
    theirs.save("mine.json")
    ok("train", *TINY, text, "--tokenizer=mine.json", "--documents=line", "--max_iters=1")
    ours, ids = load_saved("out/my").tokenizer, theirs.encode(words).ids
    assert ours.encode(words).tolist() == ids and ours.decode(ids).strip() == words
    assert ours.eot == theirs.get_vocab_size()
    ok("export", "--to=hf")
    assert AutoTokenizer.from_pretrained("hf").encode(words) == [ours.eot, *ids]
    assert "--format=hf" in refused("export", "--to=my.gguf")


@pytest.mark.parametrize("name", ["chat", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.hub)])
def test_a_models_folder_or_hub_name_gives_its_tokenizer(text, name):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast.from_pretrained(chat_folder("qwen") if name == "chat" else name)
    data = open_dataset(DataSettings("my.txt", tokenizer=name))
    assert training_ids(data) == theirs.encode(prose()[: int(len(prose()) * 0.9)])


def test_an_edited_tokenizer_json_makes_new_tokens(text):
    sizes = []
    for kind in ("qwen", "zephyr"):
        shutil.copy(Path(chat_folder(kind), "tokenizer.json"), "mine.json")
        sizes.append(ok("prepare", text, "--tokenizer=mine.json").json["train_tokens"])
    assert sizes[0] != sizes[1]


@pytest.mark.parametrize("flags", ["own_ids_size", "own_ids --vocab_size=1500"])
def test_ids_with_no_vocabulary_train_and_sample_as_ids(flags):
    command = ["train", *TINY, *f"--dataset={CASES}/{flags}".split(), "--out_dir=out/ids"]
    ok(*command, "--stop_at=4")
    assert "1,600 ids" in refused(*command[: len(TINY) + 2], "--vocab_size=1600", "--out_dir=out/ids")
    assert "GPT-2" not in ok(*command).err and load_saved("out/ids").config["vocab_size"] == 1500
    sample = ok("sample", "--start=7 1499", *SAMPLE).json
    assert sample["completion"].split() == [str(i) for i in sample["tokens"]]
    assert "Write ids below 1500" in refused("sample", "--start=1500")
    scores = ok("eval").json
    assert scores["bpb"] == pytest.approx(scores["loss"] / np.log(2))


@pytest.mark.hub
def test_ids_are_taken_for_gpt2s_only_with_a_notice():
    result = ok("prepare", f"--dataset={CASES}/own_ids")
    assert result.json["vocab_size"] == 50257 and "assumed to be GPT-2's" in result.err and "--vocab_size" in result.err


def test_a_lone_bin_file_holds_ids_of_the_width_that_its_vocabulary_needs():
    ids = np.arange(1000) * 70
    ids.astype("<u4").tofile("tokens.bin")
    assert training_ids(open_dataset(DataSettings("tokens.bin", vocab_size=70_000))) == ids[:900].tolist()
    for dtype in ("<i4", "<i8"):
        (ids % 99).astype(dtype).tofile("tokens.bin")
        assert "aren't uint16" in refused("prepare", "--dataset=tokens.bin", "--vocab_size=99")
    assert "vocab_size must be" in refused("prepare", "--dataset=tokens.bin", f"--vocab_size={10**12}")


@pytest.mark.parametrize(
    ("meta", "text"),
    [
        ({"itos": ["to", "be", "or"]}, " to be or"),
        ({"stoi": {"be": 1, "to": 0, "or": 2}, "vocab_size": 3}, " to be or"),
        ({"itos": {0: "t", 1: "o ", 2: "be"}}, "to be"),
        ({"itos": {"0": "a", "1": "b", "2": "c", "4": "d", "5": "<eos>"}}, "abc"),
    ],
)
def test_a_meta_pkl_with_any_table_of_strings(meta, text):
    Path("mine").mkdir()
    (np.arange(999) % 3).astype("<u2").tofile("mine/ids.bin")
    Path("mine/prepare.py").write_text("# what made them")
    Path("mine/meta.pkl").write_bytes(pickle.dumps(meta))
    ok("train", *TINY, "--dataset=mine")
    assert ok("sample", f"--start={text}", "--temperature=0", *SAMPLE).json["completion"].startswith(text)
    assert "no ids for" in refused("sample", "--start=what")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "tuning"),
    [("", "--documents=line"), ("--documents=line --arch=gpt2", "--seed=1"), ("--documents=line", "--lora_rank=2")],
)
def test_fine_tuning_grows_a_char_vocabulary_and_old_ids_keep_their_meaning(text, base, tuning):
    ok("train", *TINY, text, *base.split())
    command = ["train", "--init_from=out/my", f"--dataset={CASES}/new_chapter.txt", "--device=cpu", tuning]
    command += ["--dtype=float32", "--max_iters=30", "--batch_size=8", "--learning_rate=0.02"]
    assert "the vocabulary grows" in ok(*command, "--stop_at=4", "--out_dir=new").err
    ok(*command, "--out_dir=new")
    ok(*command, "--out_dir=whole")
    old, new = load_saved("out/my"), load_saved("new")
    size, chapter = old.tokenizer.vocab_size, (CASES / "new_chapter.txt").read_text("utf-8")
    assert state("new") == state("whole") and rows("new", "val_loss")[-1]["val_loss"] < 2.5
    assert new.tokenizer.pieces[:size] == old.tokenizer.pieces and old.tokenizer.eot in (None, new.tokenizer.eot)
    assert new.tokenizer.decode(new.tokenizer.encode(chapter[:60]).tolist()) == chapter[:60]
    assert not torch.equal(*new.weights["head.weight"][size : size + 2])  # the new rows began alike, and have learnt

    ids = torch.arange(9)[None]
    torch.testing.assert_close(old.build(GPT, vocab_size=99)(ids)[..., :size], old.build(GPT)(ids))
    ok("export", "--out_dir=new", "--to=hf")
    theirs = tokenizers.Tokenizer.from_file("hf/tokenizer.json")
    assert theirs.encode(chapter[:60], add_special_tokens=False).ids == new.tokenizer.encode(chapter[:60]).tolist()
