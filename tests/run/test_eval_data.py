"""A checkpoint may be someone else's, so it never chooses the text that eval.py reads, or where tokens are written."""

import json
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, ok, prose, refused, serving

from steadygpt.atomic import fingerprint

CHECKPOINT = Path("out/my/checkpoints/step_1")


def edit_settings(**changes):
    manifest = json.loads((CHECKPOINT / "manifest.json").read_bytes())
    del manifest["checksum"]
    manifest["settings"] |= changes
    (CHECKPOINT / "manifest.json").write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}))


@pytest.mark.parametrize("key", ["dataset", "val_dataset"])
def test_a_manifest_names_nothing_that_is_read_fetched_or_written(text, key):
    ok("train", *TINY, text, "--max_iters=1")
    expected, requests = ok("eval").json, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    Path("private.txt").write_text(prose(seed=1), encoding="utf-8")
    with serving(Handler) as url:
        for source in (str(Path("private.txt").absolute()), f"{url}/a.txt"):
            edit_settings(**{key: source}, data_dir="elsewhere")
            assert ok("eval").json == expected  # its own tokens are here
            shutil.rmtree("data")
            for flags in ([], ["--split=all"]):
                assert f"--{key}={source}" in refused("eval", *flags)
            assert not Path("data").exists()
            assert ok("eval", text, "--val_fraction=0.1").json == expected
    assert not requests and not Path("elsewhere").exists()


def test_ready_made_tokens_serve_while_they_match():
    Path("my").mkdir()
    (np.arange(3000, dtype="<u2") % 50).tofile("my/train.bin")
    ok("train", *TINY, "--dataset=my", "--vocab_size=50", "--max_iters=1")
    assert ok("eval").json == ok("eval", "--dataset=my").json
    (np.arange(3000, dtype="<u2") % 49).tofile("my/train.bin")
    assert "--dataset=" in refused("eval")
