"""--format=hf_code takes any fork to transformers."""

import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, fork, ok, refused, scripts_of
from torch.testing import assert_close

import steadygpt
from steadygpt.convert.load import load_saved

# Tokens meet outside attention, through a buffer that isn't among the weights.
TOKEN_SHIFT = [
    ("self.initialize()", "self.initialize(), self.register_buffer('mix', torch.tensor(0.3), persistent=False)"),
    ("x = self.drop(x)", "x = x + self.mix * F.pad(x, (0, 0, 1, -1))"),
]


@pytest.fixture(autouse=True)
def modules_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:  # an earlier test's
        monkeypatch.delitem(sys.modules, name)


def test_speedrun_exports_only_with_its_code(text):
    from transformers import AutoModelForCausalLM

    ok("train", *TINY, text, "--arch=speedrun", "--ngram_rows=997")
    for to in ("stock", "stock.gguf"):
        assert "--format=hf_code" in refused("export", f"--to={to}") and not Path(to).exists()
    ok("export", "--to=own", "--format=hf_code")
    theirs, tokens = AutoModelForCausalLM.from_pretrained("own", trust_remote_code=True), torch.arange(20)[None]
    assert_close(theirs(tokens).logits, steadygpt.load("out/my").model(tokens))
    assert_close(steadygpt.load("own").model(tokens), steadygpt.load("out/my").model(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--tie_embeddings=true", "--arch=gpt2 --documents=line --tokenizer=byte"])
def test_transformers_runs_a_forks_own_model(text, flags):
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    prompts, greedy = ["the king and ", "a"], ["--temperature=0", "--num_samples=1", "--max_new_tokens=12", "--json"]
    with scripts_of(fork("soft_cap", "experts", model=TOKEN_SHIFT)):
        ok("train", *TINY, text, "--cap=3", "--max_iters=30", "--eval_interval=30", *flags.split())
        expected = [ok("sample", f"--start={prompt}", *greedy).json["completion"] for prompt in prompts]
        advice = re.search(r"--format=\S+", refused("export", "--to=stock"))[0]
        ours = load_saved("out/my").build(importlib.import_module("model").GPT)
    ok("export", advice, "--to=hf")  # the model.py here is the stock one again

    theirs = AutoModelForCausalLM.from_pretrained("hf", trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained("hf", trust_remote_code=True)
    ids = tokenizer(prompts[0], return_tensors="pt").input_ids
    assert_close(theirs(ids).logits, ours(ids))
    assert_close(theirs(ids, labels=ids).loss, torch.nn.functional.cross_entropy(ours(ids)[0, :-1], ids[0, 1:]))
    write = pipeline("text-generation", theirs, tokenizer=tokenizer, device="cpu")
    found = write(prompts, batch_size=2, do_sample=False, max_new_tokens=12, return_full_text=False)
    assert [texts[0]["generated_text"] for texts in found] == expected
    assert "hf/model.py" in refused("sample", "--init_from=hf").replace("\\", "/")


def test_a_folders_code_is_never_run_and_goes_when_the_export_is_replaced(trained):
    ok("export", f"--out_dir={trained}", "--format=hf_code", "--to=hf", "--dtype=bfloat16")
    for name in ("model.py", "modeling_steadygpt.py"):
        Path("hf", name).write_text("open('ran', 'w')")
    assert "another model.py" in ok("sample", "--init_from=hf", "--max_new_tokens=1").err
    ok("export", "--init_from=hf", "--format=hf_code", "--to=again")
    assert steadygpt.load("hf").model.head.weight.dtype == torch.float32 and not Path("ran").exists()
    ok("export", f"--out_dir={trained}", "--to=hf", "--overwrite=true")
    assert not list(Path("hf").glob("*.py"))


def test_a_model_py_that_needs_another_file_is_refused(text):
    clone = fork(model=[("import math\n", "import math\nimport my_layers\n")])
    (clone / "my_layers.py").touch()
    with scripts_of(clone):
        ok("train", *TINY, text, "--max_iters=1")
    assert "imports my_layers" in refused("export", "--format=hf_code", "--to=hf")
