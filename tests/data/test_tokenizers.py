import json
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import ok, prose
from hypothesis import given
from hypothesis import strategies as st

from steadygpt.convert.hf_tokenizer import tokenizer_file
from steadygpt.convert.load import HUB_FILES
from steadygpt.data.dataset import open_dataset
from steadygpt.data.hub import hub_folder
from steadygpt.data.model_tokenizer import folder_tokenizer
from steadygpt.data.prepare import move_cuts
from steadygpt.data.readers import Span
from steadygpt.data.tokenizer import char_tokenizer, load_tokenizer
from steadygpt.data.vocabularies import named_tokenizer, train_bpe
from steadygpt.keys import DataSettings

PARTS = [
    "the",
    " king",
    "é",
    "'s",
    "'",
    " ",
    "  ",
    "\n",
    "\n\n",
    "42",
    "7",
    ".",
    "!?",
    "日本",
    "😀",
    "<|endoftext|>",
    "\t",
    "हिन्दी",
    "e\u0301",
    "\u0301",
]
AWKWARD = st.lists(st.sampled_from(PARTS), max_size=30).map("".join)
TEXTS = AWKWARD | st.text(st.characters(codec="utf-8"))
GPT2, SMOL = pytest.param("gpt2", marks=pytest.mark.hub), pytest.param("smol", marks=pytest.mark.hub)


@cache
def tokenizer_of(name):
    if name == "smol":
        folder = hub_folder("HuggingFaceTB/SmolLM2-135M", HUB_FILES, "model", "")
        return folder_tokenizer(folder, json.loads((folder / "config.json").read_text()))
    if name in ("bpe", "marks"):
        return train_bpe([prose(), "".join(PARTS) * 9], 350, alphabet="\u0301" if name == "marks" else "")
    return named_tokenizer(name)


@pytest.mark.parametrize("name", ["char", "byte", "bpe", "marks", GPT2])
@given(TEXTS)
def test_round_trip(name, text):
    tokenizer = char_tokenizer("".join(sorted(set(text))), True) if name == "char" else tokenizer_of(name)
    ids = tokenizer.encode(text).tolist()
    assert tokenizer.decode(ids) == text and tokenizer.eot not in ids
    if name != "gpt2":
        Path("t.json").write_text(tokenizer.to_json())
        assert load_tokenizer(Path("t.json")).encode(text).tolist() == ids


@pytest.mark.parametrize("name", ["bpe", "marks", GPT2, SMOL])
@given(AWKWARD, st.integers(1, 12))
def test_a_text_read_in_chunks_has_the_tokens_of_the_whole(name, text, size):
    tokenizer = tokenizer_of(name)
    spans = [(0, Span(text[i : i + size], True)) for i in range(0, len(text), size)] + [(0, Span(""))]
    found = [tokenizer.encode(span.text, not opens) for _, span, opens in move_cuts(spans, tokenizer)]
    assert np.concatenate(found).tolist() == tokenizer.encode(text).tolist()
    assert tokenizer.decode(tokenizer.encode(text).tolist()) == text


@cache
def their_engine(name):
    from tokenizers import Tokenizer

    engine = Tokenizer.from_str(json.dumps(tokenizer_file(tokenizer_of(name))))
    engine.encode_special_tokens = True
    return engine


@pytest.mark.parametrize("name", ["byte", "bpe", "marks", GPT2])
@given(TEXTS)
def test_the_tokenizers_library_gives_the_same_ids(name, text):
    assert their_engine(name).encode(text).ids == tokenizer_of(name).encode(text).tolist()


@pytest.mark.hub
def test_gpt2s_ids_are_openais():
    assert tokenizer_of("gpt2").encode_prompt("Hello world<|endoftext|>") == [15496, 995, 50256]


def test_a_bpe_learns_from_the_training_split_alone():
    Path("my.txt").write_text(prose() + "zq" * 200, encoding="utf-8")
    assert b"zq" not in open_dataset(DataSettings("my.txt", tokenizer="bpe:300")).tokenizer.pieces


def test_a_vocabulary_above_65535():
    text = "".join(map(chr, range(0x10000, 0x10000 + 70_000)))
    Path("my.txt").write_text(text, encoding="utf-8")
    data = open_dataset(DataSettings("my.txt"))
    assert data.val.read(0, 7000).tolist() == list(range(63_000, 70_000))
    flags = ["--n_embd=16", "--n_layer=1", "--batch_size=1", "--max_iters=1", "--eval_iters=1", "--final_eval_tokens=1"]
    assert any(char in text for char in ok("train", "--dataset=my.txt", *flags).out)


@pytest.mark.parametrize("documents", [None, "line"])
def test_any_number_of_workers_writes_the_same_bytes(text, documents):
    found = set()
    for workers, chunk in [(1, 1 << 18), (2, 50), (7, 333)]:
        with (
            mock.patch("steadygpt.data.prepare.cores", return_value=workers),
            mock.patch("steadygpt.data.prepare.CHUNK", chunk),
            mock.patch("steadygpt.data.readers.CHUNK", chunk),
        ):
            settings = DataSettings("my.txt", f"data{workers}", documents=documents)
            found.add(open_dataset(settings, tokenizer_of("bpe")).fingerprint)
    assert len(found) == 1
