import contextlib
import json
import os
import shutil
import subprocess
from http.client import HTTPConnection
from pathlib import Path

import pytest
from helpers import TINY, fork, free_port, ok, refused, run, wait_for
from torch.testing import assert_close

from model import GPT
from steadygpt.errors import BadInput
from steadygpt.weights.loading import load_saved
from steadygpt.weights.to_gguf import splitter_name

PROMPT = "the king and café 42"
CASES = [
    "--tokenizer=char",
    "--tokenizer=bpe:290 --n_head=4 --n_kv_head=2 --documents=line",
    "--tokenizer=byte --documents=line --qk_norm=false --tie_embeddings=true --n_kv_head=1",
    "--tokenizer=char --arch=gpt2 --bias=false --documents=line",
    pytest.param("--tokenizer=gpt2 --arch=gpt2 --learning_rate=0.06", marks=pytest.mark.hub),
]


def train_and_sample(text, flags):
    ok("train", *TINY, text, "--epochs=2", "--max_iters=auto", "--eval_interval=99", "--block_size=64", *flags.split())
    return ok("sample", f"--start={PROMPT}", "--temperature=0", "--num_samples=1", "--max_new_tokens=30", "--json").json


@pytest.mark.parametrize("flags", CASES)
def test_transformers_loads_an_export_and_it_comes_back(text, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    train_and_sample(text, flags)
    ok("export", "--format=hf", "--to=hf")
    source, tokenizer = load_saved("out/my"), AutoTokenizer.from_pretrained("hf")
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    assert ids[0].tolist() == source.tokenizer.encode_prompt(PROMPT)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == PROMPT
    expected, back = source.build(GPT).eval()(ids), load_saved("hf")
    assert_close(AutoModelForCausalLM.from_pretrained("hf")(ids).logits, expected, atol=1e-4, rtol=0)
    assert_close(back.build(GPT).eval()(ids), expected, atol=1e-4, rtol=0)
    assert back.tokenizer.encode_prompt(PROMPT) == ids[0].tolist()


def llama_cpp_completion(model, prompt, length):
    """By its server on loopback: llama-completion can exit before it has printed all of its text."""
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -ctk f32 -ctv f32 -fa off"
    body = json.dumps({"prompt": prompt, "n_predict": length, "temperature": 0}).encode()

    def ask(method, path, body=None):
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request(method, path, body)
            return json.load(connection.getresponse())

    def ready():
        with contextlib.suppress(ConnectionError):
            return ask("GET", "/health").get("status") == "ok"

    with (
        open("llama.log", "w") as log,
        subprocess.Popen(["llama-server", "-m", model, *options.split()], stdout=log, stderr=log) as server,
    ):
        server.log = Path(log.name)
        try:
            wait_for(ready, server)
            return ask("POST", "/completion", body)["content"]
        finally:
            server.kill()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
@pytest.mark.parametrize("flags", CASES)
def test_llama_cpp_gives_the_same_greedy_text(text, flags):
    expected = train_and_sample(text, flags)["completion"]
    ok("export", "--format=gguf", "--to=my.gguf")
    assert expected.strip() and llama_cpp_completion("my.gguf", PROMPT, 30) == expected


def test_the_chat_template_travels():
    from transformers import AutoTokenizer

    Path("qa.json").write_text(json.dumps([{"prompt": f"say {i}", "response": str(i)} for i in range(99)]))
    ok("train", *TINY, "--dataset=qa.json", "--tokenizer=byte", "--max_iters=1")
    ok("export", "--to=hf")
    chat = [{"role": "user", "content": "say é"}]
    ids = AutoTokenizer.from_pretrained("hf").apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == load_saved("out/qa").tokenizer.encode_prompt("say é")


def test_a_tokenizer_that_gguf_cant_express_is_named():
    with pytest.raises(BadInput, match="--format=hf"):
        splitter_name({"pre_tokenizer": {"type": "Metaspace"}, "normalizer": None})


def test_an_export_replaces_only_an_export_and_only_on_request(trained):
    ok("export", f"--out_dir={trained}", "--to=hf")
    assert "--overwrite=true" in refused("export", f"--out_dir={trained}", "--to=hf")
    ok("export", f"--out_dir={trained}", "--to=hf", "--overwrite=true")
    assert "Choose another" in refused("export", f"--out_dir={trained}", "--to=.", "--overwrite=true")
    assert os.listdir() == ["hf"]


def test_an_edited_model_is_refused(trained):
    result = run(fork(model=[("F.silu(gate)", "F.gelu(gate)")]) / "export.py", f"--out_dir={trained}", "--to=hf")
    assert result.status == 2 and "no longer matches the stock class" in result.err and not Path("hf").exists()
