import random
import re
import runpy
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from chat_models import chat, chat_folder
from helpers import PASSAGE, ROOT, TINY, fork, gradients, ok, prose, random_model, run, stock_folder
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import sample
import steadygpt
from model import GPT
from steadygpt.data.tokenizer import ByteTokenizer
from steadygpt.fast.checks import close
from steadygpt.fast.matmul import product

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


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.integers(0, 256), min_size=1, max_size=12), min_size=1, max_size=4),
    st.sampled_from([{}, {"arch": "gpt2", "block_size": 7}, {"block_size": 1}]),
    st.integers(0, 20),
)
def test_log_probs_are_those_that_the_samples_were_drawn_with(prompts, design, length):
    """Past the context too, and with dropout set."""
    lm = steadygpt.LanguageModel(random_model(257, **{"block_size": 8, "dropout": 0.5} | design), ByteTokenizer({}))
    lm.tokenizer.other_ends, lm.batch_tokens = list(range(20)), 20
    with mock.patch("sample.draw", wraps=sample.draw) as draw:
        lm.model.train()
        samples = lm.sample(prompts, temperature=1, top_k=0, max_new_tokens=length, seed=0)
        assert lm.model.drop.training
    lm.model.eval()
    steps = [call.args[0].log_softmax(-1) for call in draw.call_args_list]
    expected = [sum(steps[t][row, i].item() for t, i in enumerate(s.completion_ids)) for row, s in enumerate(samples)]
    assert lm.log_probs(prompts, [s.completion_ids for s in samples]).tolist() == pytest.approx(expected, abs=1e-3)
    for prompt, found in zip(prompts, samples, strict=True):
        has_ended = any(i in lm.tokenizer.ends for i in found.completion_ids[-1:])
        assert (found.prompt_ids, found.finish) == (prompt, "end_of_text" if has_ended else "length")
        assert found.text == lm.tokenizer.decode(found.completion_ids[: -1 if has_ended else None])


@pytest.mark.parametrize("kind", ["llama", "zephyr"])
def test_log_probs_of_text_messages_and_ids_and_their_gradient_are_transformers(kind):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    lm = steadygpt.load(chat_folder(kind))
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained("chat"), AutoTokenizer.from_pretrained("chat")
    asked = tokenizer.apply_chat_template(chat("a boat"), add_generation_prompt=True).input_ids
    whole = tokenizer.apply_chat_template(chat("a boat", "the sea")).input_ids
    answered = whole[: len(whole) - whole[::-1].index(tokenizer.eos_token_id)]
    cases = [  # a prompt and a completion, and the ids of the prompt and of both
        ("the king", " went", tokenizer("the king").input_ids, tokenizer("the king went").input_ids),
        ("the king", "?!", tokenizer("the king").input_ids, tokenizer("the king?!").input_ids),
        (chat("a boat"), chat("", "the sea")[1:], asked, answered),
        (chat("a boat"), tokenizer.decode(answered[len(asked) - 1 : -1])[-8:].lstrip("\n"), asked, answered[:-1]),
        (torch.tensor([7, 8]), (9, 10), [7, 8], [7, 8, 9, 10]),
    ]
    prompts, completions, _, _ = zip(*cases, strict=True)
    expected = []
    for _, _, prompt, ids in cases:
        logits = theirs(torch.tensor([ids])).logits[0, len(prompt) - 1 : -1]
        expected.append(-F.cross_entropy(logits, torch.tensor(ids[len(prompt) :]), reduction="sum"))
    found = lm.log_probs(prompts, completions)
    assert_close(found, torch.stack(expected))
    assert_close(lm.log_probs(prompts[2], completions[2]), found[2])
    (found.sum() + sum(expected)).backward()
    assert_close(lm.model.blocks[0].mlp.down.weight.grad, theirs.model.layers[0].mlp.down_proj.weight.grad)
    assert lm.sample(chat("a boat"), max_new_tokens=1).prompt_ids == asked


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_quick_products_give_the_plain_log_probs_and_gradients(dtype, tolerance):
    model, pair = random_model(257, arch="gpt2"), (["the", "a"], [" king", " boat"])
    plain = steadygpt.LanguageModel(model, ByteTokenizer({"kind": "byte"})).log_probs(*pair)
    with (
        mock.patch.multiple("steadygpt.api", SMALL=0, blas_is_slow=lambda: True),
        mock.patch("steadygpt.fast.matmul.product", wraps=product) as products,
    ):
        quick = steadygpt.LanguageModel(model, ByteTokenizer({"kind": "byte"}), dtype).log_probs(*pair)
    assert [call.args[1].dtype for call in products.call_args_list] == [getattr(torch, dtype)] * 8 + [torch.float32]
    assert close(quick, plain, tolerance) and close(
        gradients(model, quick.sum()), gradients(model, plain.sum()), tolerance
    )


def test_only_the_first_call_checks_the_model_until_it_is_changed(trained, capsys):
    lm = steadygpt.load(trained)
    lm.generate("a", max_new_tokens=1)
    with mock.patch("copy.deepcopy", side_effect=AssertionError):
        lm.sample("a", max_new_tokens=2), lm.score("ab"), lm.log_probs("a", "a")
    assert "falls back" not in capsys.readouterr().err
    lm.model.blocks[0].mlp.register_forward_pre_hook(lambda module, inputs: inputs[0].cumsum(1))
    ids = lm.tokenizer.encode_prompt("the") + lm.sample("the", max_new_tokens=9, temperature=0).completion_ids
    assert lm.model(torch.tensor([ids[:-1]]))[0, 2:].argmax(-1).tolist() == ids[3:]
    assert "the KV cache falls back" in capsys.readouterr().err


def test_every_script_opens_a_saved_model(trained, text):
    lm = steadygpt.load(trained)
    lm.save("saved")
    lm.model.head.weight.data *= 2
    lm.save("saved")
    greedy = ["--start=the", "--temperature=0", "--num_samples=1", "--max_new_tokens=20", "--json"]
    result = ok("sample", "--out_dir=saved", *greedy)
    assert (
        result.json["completion"] == lm.generate("the", temperature=0, max_new_tokens=20) and "warn" not in result.err
    )
    assert_close(steadygpt.load("saved").model.state_dict(), lm.model.state_dict(), atol=0, rtol=0)
    with lm.model.norm.register_forward_hook(lambda module, inputs, x: -x):
        pytest.raises(steadygpt.BadInput, lm.save, "saved").match("different logits")
    ok("train", "--init_from=saved", text, "--max_iters=1", "--dtype=float32")
    ok("export", "--init_from=saved", "--to=hf")
    assert ok("eval", "--init_from=saved", text).json == pytest.approx(ok("eval", "--init_from=hf", text).json)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_an_example_script_raises_its_measure(trained, name):
    script, lm = runpy.run_path(str(ROOT / f"examples/{name}.py")), steadygpt.load(trained)
    script["train"].__globals__.update(STEPS=8, LEARNING_RATE=2e-3, reward=lambda text: text.count("e"))
    torch.manual_seed(0), random.seed(0)
    before = script["measure"](lm)
    script["train"](lm)
    assert script["measure"](lm) > before + 0.1 * abs(before)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda lm: lm.generate(["a"], temperature=-1), "temperature must be a number >= 0"),
        (lambda lm: lm.generate(["a"], max_tokens=1), "no option max_tokens"),
        (lambda lm: lm.generate([1.5]), "a string, a list of messages or a list of ids"),
        (lambda lm: lm.sample([[1], []]), "at least one id"),
        (lambda lm: lm.log_probs(["a"], [[-1]]), "-1 is not a token id"),
        (lambda lm: lm.log_probs(["a", "b"], "ab"), "one completion for each"),
        (lambda lm: lm.log_probs("a", chat("a", "b")[1:]), "its prompt must be a list of messages"),
        (lambda lm: lm.save(ROOT), "Choose another folder"),
        (lambda lm: lm.score(["Ω"]), "not in the vocabulary"),
        (lambda lm: steadygpt.load("nowhere"), "nothing at nowhere"),
        (lambda lm: steadygpt.load("nowhere", device="tpu"), "not on this machine"),
    ],
)
def test_bad_input(trained, call, said):
    with pytest.raises(steadygpt.BadInput, match=said):
        call(steadygpt.load(trained))


@pytest.mark.slow
def test_the_pages_program_learns_its_reward_with_a_clones_own_model(trained):
    clone = fork("soft_cap")
    shutil.copytree(trained, clone / "out/quickstart")
    first, loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs/hacking.md").read_text("utf-8"), re.DOTALL)
    first = first.replace("import os", "the sea").replace("import so", "the sae").replace('"import "', '"a"')
    (clone / "mine.py").write_text(
        f"{first}\nassert lm.model.config.cap is None\n__import__('torch').manual_seed(0)\n{loop}"
    )
    result = run("mine.py", cwd=Path("fork"))
    assert result.status == 0, result.err
    rewards = [float(line) for line in result.out.splitlines()[2:]]
    assert sum(rewards[-5:]) > 1.5 * sum(rewards[:5])
