"""Prepared data is trusted only as far as it is checked."""

import contextlib
import ctypes
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, call, needs_posix, ok, prose, refused, saved_steps, state

from steadygpt.data.readers import Reader

LINES = [*TINY, "--dataset=my.txt", "--documents=line", "--max_iters=2"]
RELEASED = {"text": Path("data/prepared/prose-ef4f87018b61"), "lines": Path("data/prepared/prose-ef3980736178")}


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 32 * 16] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, path.stat().st_size // 112 * 16)


def empty(path):
    path.write_bytes(b"")


@pytest.fixture(params=["ours", "released"])
def prepared(request, text):
    """A command that has been run, and the folder of its tokens."""
    if request.param == "released":
        shutil.copytree(ROOT / "tests/fixtures/1478ab1", ".", dirs_exist_ok=True)
        flags, folder = ["tiny.yaml", f"--dataset={RELEASED['lines']}", "--max_iters=2"], RELEASED["lines"]
    else:
        flags, folder = LINES, Path(ok("prepare", text, "--documents=line").json["folder"])
    ok("train", *flags, "--out_dir=whole")
    return flags, folder


def test_any_harm_to_the_tokens_is_refused(prepared):
    flags, folder = prepared
    for name in ("train.bin", "val.bin", "train.ends", "val.ends", "tokenizer.json"):
        whole = (folder / name).read_bytes()
        for harm in (zero, flip, cut, os.remove):
            harm(folder / name)
            assert "is damaged" in refused("train", *flags, "--out_dir=new")
            (folder / name).write_bytes(whole)


@pytest.mark.slow
def test_a_harmed_plan_is_made_again(prepared):
    flags, folder = prepared
    for number, (kind, harm) in enumerate([("rows", cut), ("rows", empty), ("pieces", empty), ("pieces", flip)]):
        harm(next(folder.glob(f"train.*.{kind}")))
        said = ok("train", *flags, f"--out_dir={number}").err
        assert state(str(number)) == state("whole") and "made again" in said


def test_a_harmed_meta_json_is_named(text):
    path = Path(ok("prepare", text).json["folder"], "meta.json")
    meta = json.loads(path.read_bytes())
    lacking = [
        {key: value for key, value in meta.items() if key != gone} for gone in ("sizes", "version", "fingerprint")
    ]
    for content in [*map(json.dumps, [*lacking, meta | {"sizes": {}}, meta | {"sizes": 1}, []]), ""]:
        path.write_text(content)
        assert "meta.json is damaged" in refused("prepare", text)
    path.unlink()
    assert "meta.json is damaged" in refused("prepare", f"--dataset={path.parent}")


def test_a_flip_that_the_start_doesnt_see_is_never_trained_on():
    Path("my.txt").write_text(prose() * 160, encoding="utf-8")
    tokens = Path(ok("prepare", "--dataset=my.txt").json["folder"], "train.bin")
    data, block = bytearray(tokens.read_bytes()), 1 << 14
    data[((len(data) - 1) // block - 1) * block] ^= 1  # in the last block but one
    tokens.write_bytes(data)
    ok("prepare", "--dataset=my.txt")
    result = call("train", *TINY, "--dataset=my.txt", "--batch_size=32", "--max_iters=200", "--eval_interval=99")
    assert result.status == 2 and "train.bin is damaged" in result.err and saved_steps("out/my")


@pytest.mark.parametrize("kind", ["nanoGPT's", "released, and large"])
def test_tokens_without_checksums_are_sampled_for_zeros(kind, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/1478ab1", ".", dirs_exist_ok=True)
    folder = RELEASED["text"]
    if kind == "nanoGPT's":
        (folder / "meta.json").unlink()
        (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": {i: chr(65 + i) for i in range(99)}}))
    else:
        monkeypatch.setattr("steadygpt.data.token_files.HASHED_BYTES", 0)
    ok("prepare", f"--dataset={folder}")
    zero(folder / "train.bin")
    assert "is zero" in refused("prepare", f"--dataset={folder}")


@pytest.mark.parametrize("new", [prose().replace("king", "gnik"), prose(500)], ids=["edited", "longer"])
def test_a_source_that_changes_while_it_is_read_leaves_nothing(text, monkeypatch, new):
    spans = Reader.spans

    def changing(self, path):
        yield from spans(self, path)
        Path("my.txt").write_text(new, encoding="utf-8")

    monkeypatch.setattr(Reader, "spans", changing)
    assert "changed while it was being read" in refused("prepare", text, "--documents=line")
    assert not list(Path("data/prepared").glob("my-*"))


@contextlib.contextmanager
def read_only(folder):
    """For root too, which gives up its right to ignore permissions meanwhile."""
    paths, is_root = [folder, *folder.rglob("*")], os.geteuid() == 0
    header, rights = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if is_root:
        ctypes.CDLL(None).capget(header, rights)
        ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)(rights[0] & ~2, *rights[1:]))
    for path in paths:
        path.chmod(0o555)
    try:
        with pytest.raises(PermissionError):
            (folder / "new").touch()
        yield
    finally:
        for path in paths:
            path.chmod(0o755)
        if is_root:
            ctypes.CDLL(None).capset(header, rights)


@needs_posix
def test_a_read_only_data_dir_serves_once_it_is_prepared(text):
    ok("prepare", text, "--documents=line")
    with read_only(Path("data")):
        assert "is read-only" in ok("train", *LINES).err
        ok("eval")
        assert "Choose another --data_dir" in refused("train", *TINY, text, "--out_dir=other")
    ok("train", *LINES, "--out_dir=writing")
    assert state("out/my") == state("writing")
