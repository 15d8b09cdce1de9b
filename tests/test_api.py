import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import PASSAGE, ROOT, TINY, fork, ok, prose, run, stock_folder

import steadygpt
from model import GPT

PROMPTS = ["a", "the king and ", "a", "", prose(4)]  # the last is longer than the context


def test_a_loaded_model_is_plain_trainable_and_left_alone(trained):
    lm = steadygpt.load(trained, device=torch.device("cpu"), dtype=torch.bfloat16)
    before, tokens = repr(lm.model), torch.tensor(lm.tokenizer.encode("the king"))[None]
    assert type(lm.model) is GPT and not lm.model.training
    rough = lm.score("the king")
    assert lm.generate(["a"], max_new_tokens=3) and repr(lm.model) == before
    assert rough != steadygpt.load(trained).score("the king") == pytest.approx(rough, abs=0.1)
    lm.model(tokens, tokens).backward()
    assert all(p.dtype == torch.float32 and p.grad is not None for p in lm.model.parameters())
    assert lm.tokenizer.decode(tokens[0]) == "the king"


def test_generate_is_sample_py_in_a_batch(trained):
    lm, options = steadygpt.load(trained), {"max_new_tokens": 50, "temperature": 0, "stop": "sea"}
    flags = [f"--out_dir={trained}", "--num_samples=1", "--json", *(f"--{k}={v}" for k, v in options.items())]
    expected = [ok("sample", *flags, f"--start={prompt}").json["completion"] for prompt in PROMPTS]
    assert lm.generate(PROMPTS, **options) == expected and lm.generate("a", **options) == expected[0]
    assert lm.generate([]) == []


def test_each_call_sees_the_weights_as_they_are(trained):
    lm = steadygpt.load(trained, dtype="bfloat16")
    assert len(set(lm.generate("the ", max_new_tokens=9, temperature=0))) > 1
    lm.model.head.weight.data.zero_()
    assert lm.generate("the ", max_new_tokens=9, temperature=0) == lm.tokenizer.decode([0] * 9)


def test_the_prompts_are_decoded_together(trained):
    lm, rows = steadygpt.load(trained), []
    lm.model.embed.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    lm.generate(["a", "the ", "queen"], max_new_tokens=10)
    assert rows[-9:] == [3] * 9


def test_each_call_draws_afresh_unless_it_is_seeded(trained):
    lm = steadygpt.load(trained)

    def rollouts(**options):
        return lm.generate(["the "] * 4, max_new_tokens=30, **options)

    assert rollouts() != rollouts() and len(set(rollouts())) == 4
    assert rollouts(seed=1) == rollouts(seed=1) != rollouts(seed=2)


def test_score_is_transformers():
    theirs, texts = stock_folder("qwen3"), [PASSAGE[:40], "é!", "a", "", PASSAGE[:49]]
    for found, text in zip(steadygpt.load("stock").score(texts), texts, strict=True):
        ids = torch.tensor(list(text.encode()) or [0])
        log_p = theirs(ids[None, :48]).logits[0].log_softmax(-1)
        assert found == pytest.approx([log_p[i, token].item() for i, token in enumerate(ids[1:])], abs=1e-4)


def test_a_model_of_documents_scores_every_token(text):
    ok("train", *TINY, text, "--documents=line")
    lm = steadygpt.load()
    ids = torch.tensor(lm.tokenizer.encode_prompt("the sea"))
    expected = lm.model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
    short, long = lm.score(["the sea", "the sea" * 20])
    assert len(short) == 7 and len(long) == 140 and short == pytest.approx(expected, abs=1e-5) == long[:7]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda lm: lm.generate(["a"], temperature=-1), "temperature must be a number >= 0"),
        (lambda lm: lm.generate(["a"], max_tokens=1), "no option max_tokens"),
        (lambda lm: lm.generate([[1, 2]]), "list of strings"),
        (lambda lm: lm.score(["Ω"]), "not in the vocabulary"),
        (lambda lm: steadygpt.load("nowhere"), "nothing at nowhere"),
        (lambda lm: steadygpt.load("nowhere", device="tpu"), "not on this machine"),
    ],
)
def test_bad_input(trained, call, said):
    with pytest.raises(steadygpt.BadInput, match=said):
        call(steadygpt.load(trained))


def test_the_pages_program_learns_its_reward_with_a_clones_own_model(trained):
    clone = fork("soft_cap")
    shutil.copytree(trained, clone / "out/python_stdlib")
    first, loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL)
    first = first.replace("import os", "the sea").replace("import so", "the sae").replace('"import "', '"a"')
    (clone / "mine.py").write_text(
        f"{first}\nassert lm.model.config.cap is None\n__import__('torch').manual_seed(0)\n{loop}"
    )
    result = run("mine.py", cwd=Path("fork"))
    assert result.status == 0, result.err
    rewards = [float(line) for line in result.out.splitlines()[2:]]
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])
