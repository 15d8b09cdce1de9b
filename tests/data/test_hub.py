"""Datasets and models on a loopback server that stands in for the Hugging Face hub."""

import hashlib
import json
import shutil
import urllib.parse
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import TINY, ok, prose, refused, rows, serving, shard, state, stock_folder
from huggingface_hub import constants, hf_api, hf_hub_url
from hypothesis import example, given, settings
from hypothesis import strategies as st

from steadygpt.data import sources
from steadygpt.data.hub import is_under
from steadygpt.keys import DataSettings

pytestmark = pytest.mark.slow


class Hub:
    """One repository. `downloads` has the names of the files that were fetched."""

    def __init__(self):
        self.commits, self.branches, self.downloads = {}, {}, []
        self.is_gated = False

    def push(self, files, branch="main"):
        self.branches[branch] = commit = hashlib.sha1(repr((files, len(self.commits))).encode()).hexdigest()
        self.commits[commit] = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        return commit

    def answer(self, method, path):
        """The commit and the body."""
        kind = next((word for word in ("/resolve/", "/tree/", "/revision/") if word in path), "")
        revision, _, name = path.partition(kind)[2].partition("/") if kind else ("main", "", "")
        commit = self.branches.get(revision, revision)
        files = self.commits[commit]
        if kind == "/resolve/":
            self.downloads += [name] if method == "GET" else []
            return commit, files[name]
        if kind == "/tree/":
            oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files]
            return commit, json.dumps(tree).encode()
        return commit, json.dumps({"id": "a/b", "sha": commit}).encode()


@pytest.fixture
def hub(monkeypatch):
    repository = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                commit, body = repository.answer(self.command, urllib.parse.unquote(self.path.partition("?")[0]))
                status, headers = 200, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
            except KeyError:
                status, headers, body = 404, {"X-Error-Code": "RevisionNotFound"}, b""
            if repository.is_gated and "/resolve/" in self.path:
                status, headers, body = 401, {"X-Error-Code": "GatedRepo"}, b""
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with serving(Handler) as url:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hf").absolute()))
        assert hf_hub_url("a/b", "c").startswith(url) and hf_api.HfApi().endpoint == url
        repository.url = url
        yield repository


def test_a_gated_model_gets_advice(hub):
    hub.push({"config.json": "{}"})
    hub.is_gated = True
    said = refused("sample", "--init_from=a/b")
    assert "Accept its licence at https://huggingface.co/a/b" in said and "hf auth login" in said


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("name", "repo", "files"),
    [
        (
            "tinystories",
            "roneneldan/TinyStories",
            ["data/train-00000-of-00004.parquet", "data/validation-00000.parquet"],
        ),
        ("openwebtext", "Skylion007/openwebtext", [f"plain_text/train-0000{i}-of-00080.parquet" for i in (0, 1)]),
        ("fineweb", "HuggingFaceFW/fineweb", [f"sample/10BT/00{i}_00000.parquet" for i in (0, 1)]),
        ("fineweb_gpt2", "kjj0/fineweb10B-gpt2", ["fineweb_train_000001.bin", "fineweb_val_000000.bin"]),
    ],
)
def test_named_datasets_load(hub, name, repo, files):
    texts, contents = [prose(), prose().replace(".", "!")], {"README.md": "not data"}
    for file, text in zip(files, texts, strict=True):
        pyarrow.parquet.write_table(pyarrow.table({"text": text.splitlines(), "url": ["x"] * 400}), "a.parquet")
        contents[file] = shard(list(text.encode())) if name == "fineweb_gpt2" else Path("a.parquet").read_bytes()
    hub.push(contents)
    counts = ok("prepare", f"--dataset={name}", "--tokenizer=byte").json
    openings = 0 if name == "fineweb_gpt2" else 2  # an end-of-text token opens each side
    assert counts["train_tokens"] + counts["val_tokens"] == pytest.approx(2 * len(prose().encode()) + openings, abs=1)
    assert [path.name for path in Path("hf").glob("datasets--*")] == [f"datasets--{repo.replace('/', '--')}"]
    assert "README.md" not in hub.downloads


def test_gpt2_124m_fetches_the_shards_that_it_needs_and_a_dry_run_none(hub, monkeypatch):
    names = [*(f"fineweb_train_{number:06}.bin" for number in range(1, 104)), "fineweb_val_000000.bin"]
    hub.push({name: shard([number] * 99) for number, name in enumerate(names)})
    with monkeypatch.context() as patch:
        go_offline(patch)
        plan = ok("train", "gpt2_124m", "--dry_run", "--device=cpu").json
    assert plan["parameters"] == 162_223_872 and not list(Path().iterdir())
    ok("prepare", "--dataset=fineweb_gpt2_2b", "--tokenizer=byte")
    assert sorted(hub.downloads) == [*names[:19], names[-1]]
    needed = plan["steps"] * plan["tokens_per_step"] / 1e8  # in shards
    assert 18 < needed <= 19 == plan["estimated_tokens"] / 1e8


def test_a_run_keeps_to_the_commit_that_it_began_on(hub, monkeypatch):
    monkeypatch.setattr("steadygpt.data.dataset.HASHED_BYTES", 0)  # as for a large dataset
    first, flags = hub.push({"a.txt": prose(), "README.md": "one"}), [*TINY, "--dataset=hf://datasets/a/b"]
    ok("train", *flags, "--out_dir=whole")
    ok("train", *flags, "--stop_at=4")
    hub.push({"a.txt": prose(seed=1), "README.md": "two"})
    ok("train", *flags, "--stop_at=8")
    scored = ok("eval", "--out_dir=whole", "--checkpoint=last")
    go_offline(monkeypatch)
    ok("train", *flags)
    assert state("out/b") == state("whole") and "changed" not in scored.err
    assert sorted(hub.downloads) == ["README.md", "a.txt"] and len(list(Path("data/prepared").glob("b-*"))) == 1
    assert json.loads(Path("out/b/run.json").read_text())["commits"] == {"a/b": first}


def test_an_edit_to_the_card_makes_a_new_run_tokenize_nothing(hub, monkeypatch):
    monkeypatch.setattr("steadygpt.data.dataset.HASHED_BYTES", 0)
    folders = []
    for text, card in ((prose(), "one"), (prose(), "two"), (prose(seed=1), "two")):
        hub.push({"a.txt": text, "README.md": card})
        folders.append(ok("prepare", "--dataset=hf://datasets/a/b").json["folder"])
    if not next(Path("hf").rglob("a.txt")).is_symlink():
        pytest.skip("without links, the cache has a copy for each commit")
    assert folders[0] == folders[1] != folders[2]


def test_a_revision_is_a_commit_or_a_branch(hub):
    old = hub.push({"a.txt": "ab" * 500})
    hub.push({"a.txt": "abc" * 500}, branch="other")
    hub.push({"a.txt": "abcd" * 500})
    for revision, letters in ((f"@{old}", 2), ("@other", 3), ("", 4)):
        assert ok("prepare", f"--dataset=hf://datasets/a/b{revision}/*.txt").json["vocab_size"] == letters
    assert "Can't fetch a/b" in refused("prepare", "--dataset=hf://datasets/a/b@none")
    assert "has: a.txt" in refused("prepare", "--dataset=hf://datasets/a/b/*.csv")
    for source in ("hf://datasets/a", "hf://a/b", "hf://datasets/a/b@"):
        assert "@REVISION" in refused("prepare", f"--dataset={source}")


TREE = ["top.txt", "data/a.txt", "data/b.csv", "data/x/c.txt", "data/x/y/d[1].txt", "other/e.txt"]


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [("data/**/*.txt", [1, 3, 4]), ("*.txt", [0]), ("data/*.txt", [1]), ("data/x/", [3, 4]), ("*/x", [3, 4])],
)
def test_what_is_downloaded_is_what_is_read(hub, pattern, chosen):
    hub.push({name: name for name in TREE})
    found = sources.find_files("dataset", DataSettings(f"hf://datasets/a/b/{pattern}"), [], {})
    assert sorted(path.read_text() for path in found) == sorted(hub.downloads) == [TREE[i] for i in chosen]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["*", "**", "*.txt", "data", "x", "?", "[a-d]*", "a.txt", "y"]), min_size=1, max_size=4)
)
@example(["*", "a.txt", "**"])
def test_a_pattern_means_on_the_hub_what_it_means_on_a_disk(pattern):
    for name in TREE:
        Path("tree", name).parent.mkdir(parents=True, exist_ok=True)
        Path("tree", name).touch()
    matched = sources.expand_glob("/".join(["tree", *pattern]))
    on_disk = {file for match in matched for file in sources.walk(match, [], set())}
    assert {Path("tree", name) for name in TREE if is_under(name.split("/"), pattern)} == on_disk


def test_a_partial_download_is_refused_offline(hub, monkeypatch):
    hub.push({"a.txt": prose(), "b.txt": prose(seed=1)})
    ok("prepare", "--dataset=hf://datasets/a/b/a.txt")
    go_offline(monkeypatch)
    ok("prepare", "--dataset=hf://datasets/a/b/a.txt")
    assert "Can't fetch a/b" in refused("prepare", "--dataset=hf://datasets/a/b/*.txt")


@pytest.mark.parametrize("flags", ["--epochs=2 --tokenizer=byte", "--minutes=0.05", "--batching=padded"])
def test_a_dry_run_asks_only_for_sizes_and_is_exact_once_the_data_is_here(hub, flags):
    hub.push({"a.txt": prose(), "b.txt": prose(seed=1), "c.md": "x" * 10**6})
    command = ["--dataset=hf://datasets/a/b/*.txt", "--device=cpu", "--dry_run", *flags.split()]
    guessed = ok("train", *command)
    assert not hub.downloads and "estimated from its" in guessed.err and not Path("data").exists()
    ok("prepare", command[0])
    exact = ok("train", *command).json
    assert "estimated_tokens" in guessed.json and "estimated_tokens" not in exact
    if "epochs" in flags:
        assert guessed.json["steps"] == pytest.approx(exact["steps"], rel=0.15)
        assert guessed.json["parameters"] == exact["parameters"]


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ("train.txt test.txt validation.txt README.md", ""),
        ("train.txt test.txt README.md", ""),
        ("a/b.txt c.txt", "/a --val_dataset=hf://datasets/a/b/c.txt"),
        ("x_train_1.bin x_train_2.bin x_val_0.bin", ""),
    ],
)
def test_a_dry_run_counts_only_what_is_trained_on(hub, files, flags):
    texts = {name: prose(seed=seed) for seed, name in enumerate(files.split())}
    hub.push({name: shard(list(text.encode())) if ".bin" in name else text for name, text in texts.items()})
    data = [*f"--dataset=hf://datasets/a/b{flags}".split(), "--tokenizer=byte"]
    guessed = ok("train", *TINY, *data, "--dry_run").json["estimated_tokens"]
    assert guessed == pytest.approx(ok("prepare", *data).json["train_tokens"], rel=0.06)  # headers count


def test_a_dry_run_downloads_no_url(hub):
    hub.push({"a.txt": prose()})
    plan = ok("train", *TINY, f"--dataset={hub.url}/a/b/resolve/main/a.txt", "--dry_run").json
    assert plan["estimated_tokens"] == round(0.9 * len(prose().encode())) and not hub.downloads


def test_a_dry_run_downloads_no_vocabulary(hub, text):
    hub.push({"vocab.json": "", "merges.txt": ""})
    for name, ids in (("gpt2", "50,257"), ("cl100k_base", "100,258")):
        assert f"with a vocabulary of {ids}" in ok("train", *TINY, text, f"--tokenizer={name}", "--dry_run").err
    assert ok("train", *TINY, "--tokenizer=gpt2", "--dry_run").json["passes"] == 0
    assert not hub.downloads


def test_a_dry_run_fetches_only_a_models_config(hub, text):
    stock_folder("llama")
    hub.push({path.name: path.read_bytes() for path in Path("stock").iterdir()})
    command = [text, "--init_from=a/b", "--lora_rank=2", "--max_iters=2", "--device=cpu"]
    guessed = ok("train", *command, "--dry_run").json
    assert hub.downloads == ["config.json"]
    ok("train", *command, "--out_dir=tuned")
    exact = ok("train", *command, "--dry_run").json
    assert "estimated_tokens" not in exact and rows("tuned")
    assert all(guessed[key] == exact[key] for key in ("parameters", "trained_parameters", "total_flops"))


def test_a_dry_run_of_a_run_whose_data_isnt_here(hub):
    hub.push({"a.txt": prose(), "b.txt": prose(seed=1)})
    ok("train", *TINY, "--dataset=hf://datasets/a/b", "--stop_at=4")
    for folder in ("hf", "data"):
        shutil.rmtree(folder)
    result = ok("train", "--init_from=resume", "--dry_run")
    assert result.json["steps"] == 12 and "change" not in result.err and len(hub.downloads) == 2
    other = ok("train", "--init_from=resume", "--out_dir=out/b", "--dataset=hf://datasets/a/b/*.txt", "--dry_run")
    assert "the data has changed" in other.err
