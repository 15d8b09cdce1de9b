"""Nothing that is printed or saved holds a URL's password or token."""

import base64
import shutil
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import pytest
from helpers import TINY, call, fork, ok, prose, recorded, refused, run, serving, state
from hypothesis import given
from hypothesis import strategies as st

from steadygpt.urls import download_id, redact

SECRET = "hunter2hunter2"
URLS = ["http://{host}/my.txt?token={secret}", "http://me:{secret}@{host}/my.txt", "http://{host}/my.txt?a=b/{secret}"]


class Guarded(BaseHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        if not (self.path.endswith(SECRET) or self.headers["Authorization"] == login):
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(prose().encode())


@pytest.fixture
def host():
    with serving(Guarded) as address:
        yield address.removeprefix("http://")


def assert_no_leak(*results, under="."):
    assert not [result for result in results if SECRET in result.out + result.err]
    paths = list(Path(under).rglob("*"))
    assert not [
        path for path in paths if SECRET in str(path) or (path.is_file() and SECRET.encode() in path.read_bytes())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", URLS)
def test_a_run_on_a_secret_url_trains_resumes_and_leaks_nothing(host, form):
    dataset = "--dataset=" + form.format(host=host, secret=SECRET)
    results = [ok("train", *TINY, dataset, "--stop_at=4"), ok("train", *TINY, dataset, "--stop_at=8")]
    results += [ok("train", "--init_from=resume"), ok("eval"), ok("compare", "--csv=runs.csv")]
    results.append(ok("train", "out/my/config.yaml", "--out_dir=again"))
    assert state("again") == state("out/my") and recorded("out/my")["dataset"].startswith(f"http://{host}/my.txt?")
    wrong = call("train", *TINY, dataset + "wrong" * ("@" not in form), "--val_dataset=" + dataset[10:] + ".gone")
    shutil.rmtree("data")
    assert "Pass the whole URL again" in refused("train", "--init_from=resume", "--out_dir=out/my")
    assert_no_leak(*results, wrong, ok("eval", "--out_dir=out/my", dataset))


@pytest.mark.slow
def test_mistakes_and_sweeps_leak_nothing(host):
    url, other = (form.format(host=host, secret=SECRET) for form in URLS[:2])
    mistakes = [
        [url],
        [f"--init_from={url}"],
        [f"--datset={url}"],
        [f"--dataset={url}x"],
        [f"--tokenizer={url}", "--dataset=a"],
    ]
    mistakes += [
        [f"--dataset=http://me:{SECRET}/{SECRET}@{host}/my.txt"],
        [f"--dataset=http://{host}/a b.txt?t={SECRET}x"],
    ]
    mistakes += [[f"--dataset={scheme}://me:{SECRET}@{host}/x"] for scheme in ("ftp", "HTTP")]
    mistakes.append([f"--dataset=http://{host}/x#token={SECRET}"])
    results = [call("train", *flags) for flags in mistakes]
    results += [call("eval", "--task=lambada", f"--task_file={file}") for file in (url, other)]
    assert {result.status for result in results} == {2}
    assert_no_leak(*results, ok("sweep", *TINY, f"--dataset={url},{other}", "--max_iters=1", "--out_dir=grid"))


@pytest.mark.slow
def test_the_code_snapshot_and_wandb_leak_nothing(host):
    url, clone = URLS[0].format(host=host, secret=SECRET), fork()
    (clone / "configs/mine.yaml").write_text(f"dataset: '{url}'")
    (clone / "mine.py").write_text(f"dataset = '{url}'")
    result = run(clone / "train.py", *TINY, f"--dataset={url}", "--wandb_log=true", cold=True)
    assert result.status == 0 and list(Path("out/my/wandb").rglob("*.wandb")), result.err
    assert_no_leak(result, under="out")


@given(st.text(min_size=1), st.sampled_from(URLS), st.sampled_from(["a.org", "a.org:8080"]))
def test_any_secret_is_hidden_and_the_download_is_still_found(text, form, host):
    url = form.format(host=host, secret=quote(text + SECRET, safe=""))
    hidden = redact(url)
    assert hidden == f"http://{host}/my.txt?redacted-{download_id(url)}" == redact(hidden)
    assert download_id(hidden) == download_id(url) and SECRET not in redact(f"from {url} to {url}.")


@pytest.mark.parametrize(
    "text",
    ["https://a.org:80/@me/a b.txt", "hf://datasets/a/b@main/?.bin", "Did you mean https://a.org/x?", "C:/notes/?.txt"],
)
def test_text_without_a_secret_is_left_alone(text):
    assert redact(text) == text
