import hashlib
import json
import os
import pickle
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY, finish, ok, prose, refused, rows, serving, shard, start, wait_for

from steadygpt.atomic import atomic_path
from steadygpt.data.dataset import open_dataset
from steadygpt.keys import DataSettings


def text_of(data, side):
    split = getattr(data, side)
    return "".join("|" if i == data.tokenizer.eot else data.tokenizer.decode([i]) for i in split.read(0, split.length))


def test_one_text_keeps_its_tail_for_validation(text):
    data, cut = open_dataset(DataSettings("my.txt")), int(len(prose()) * 0.9)
    assert (text_of(data, "train"), text_of(data, "val")) == (prose()[:cut], prose()[cut:])
    assert (data.folder / "train.bin").stat().st_size == 2 * cut


def test_tokens_are_reused_until_the_text_or_the_tokenizer_changes(text):
    first = ok("prepare", text).json["folder"]
    written = Path(first, "train.bin").stat().st_mtime_ns
    assert ok("prepare", text).json["folder"] == first != ok("prepare", text, "--tokenizer=byte").json["folder"]
    assert Path(first, "train.bin").stat().st_mtime_ns == written
    before = os.stat("my.txt")
    Path("my.txt").write_text(prose().replace("king", "gnik"), encoding="utf-8")
    os.utime("my.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (
        ok("prepare", text).json["folder"]
        != first
        == ok("prepare", f"--dataset={first}").json["folder"].removeprefix(os.getcwd() + os.sep)
    )


def test_documents_go_whole_and_identical_ones_to_one_side(text):
    data = open_dataset(DataSettings("my.txt", documents="line"))
    train, val = (text_of(data, side).strip("|").split("|") for side in ("train", "val"))
    assert sorted(train + val) == sorted(prose().splitlines())
    assert not set(train) & set(val) and 20 < len(val) < 80


def test_a_validation_set_of_its_own(text):
    Path("val.txt").write_text("other words")
    data = open_dataset(DataSettings("my.txt", val_dataset="val.txt"))
    assert (text_of(data, "train"), text_of(data, "val")) == (prose(), "other words")


@pytest.mark.slow
def test_an_interrupted_preparation_leaves_nothing_that_looks_complete_and_is_cleared():
    Path("my.txt").write_text(prose() * 1500, encoding="utf-8")
    process = start(ROOT / "data/prepare.py", "--dataset=my.txt")
    wait_for(lambda: list(Path().glob("data/prepared/*/train.bin")), process)
    process.kill()
    assert finish(process).status != 0 and not list(Path().glob("data/prepared/my*"))
    Path("other.txt").write_text(prose(), encoding="utf-8")
    with atomic_path(Path("data/prepared/live")) as live:
        live.mkdir()
        ok("prepare", "--dataset=other.txt")
        assert list(Path().glob("data/prepared/.*.tmp")) == [live]
    counts = ok("prepare", "--dataset=my.txt").json
    assert counts["train_tokens"] + counts["val_tokens"] == len(prose()) * 1500


@pytest.mark.parametrize(("change", "said"), [({"version": 4}, "Upgrade"), ({"sizes": {"val.bin": 1}}, "damaged")])
def test_newer_or_damaged_tokens_are_refused(text, change, said):
    meta = Path(ok("prepare", text).json["folder"], "meta.json")
    meta.write_text(json.dumps(json.loads(meta.read_text()) | change))
    assert said in refused("prepare", text)


def test_a_nanogpt_folder_is_read_in_place_and_runs_no_code():
    Path("data/poems").mkdir(parents=True)
    for side, count in (("train", 500), ("val", 50)):
        (np.arange(count) % 3).astype("<u2").tofile(f"data/poems/{side}.bin")
    Path("data/poems/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("xyz"))}))
    assert "xyzxyz" in ok("train", *TINY, "--dataset=poems").out
    assert os.listdir("data") == ["poems"] and rows("out/poems", "val_loss")[-1]["val_loss"] < 0.3
    Path("data/poems/meta.pkl").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    assert "only plain data" in refused("prepare", "--dataset=poems") and not Path("ran").exists()


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_llm_c_shards(magic, dtype):
    for name, content in {"train_1": b"one ", "train_2": b"two", "val_0": b"three"}.items():
        Path(f"web_{name}.bin").write_bytes(shard(list(content), magic, dtype))
    data = open_dataset(DataSettings("web_*.bin", tokenizer="byte"))
    assert (text_of(data, "train"), text_of(data, "val")) == ("one two", "three")
    Path("web_val_0.bin").write_bytes(shard([1, 999], magic, dtype))
    assert "token id 999" in refused("prepare", "--dataset=web_*.bin", "--tokenizer=byte")
    os.truncate("web_val_0.bin", 1026)
    assert "header states" in refused("prepare", "--dataset=web_*.bin", "--tokenizer=byte")


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        body = prose().encode()
        if self.path == "/silent.txt":
            return time.sleep(1)
        self.send_response(404 if self.path == "/none.txt" else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Encoding", "gzip")  # as some servers say of a .gz file, which must arrive as it is
        self.end_headers()
        self.wfile.write(body[:100] if self.path == "/cut.txt" else body)


def test_downloads(monkeypatch):
    monkeypatch.setattr("steadygpt.data.sources.TIMEOUT", 0.5)
    Path("data/mine").mkdir(parents=True)
    with serving(Files) as url:
        for name in ("silent", "none", "cut"):
            assert "--dataset=PATH" in refused("prepare", f"--dataset={url}/{name}.txt")
        Path("data/mine/dataset.yaml").write_text(f"source: {url}/a.txt\nsha256: 00")
        assert "SHA-256" in refused("prepare", "--dataset=mine")
        digest = hashlib.sha256(prose().encode()).hexdigest()
        Path("data/mine/dataset.yaml").write_text(f"source: {url}/a é.txt\nsha256: {digest}\ntokenizer: byte", "utf-8")
        first = ok("prepare", "--dataset=mine").json
    assert first["vocab_size"] == 257 and ok("prepare", "--dataset=mine").json == first  # the server has gone
