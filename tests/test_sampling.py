import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from helpers import CPU, NoReads, NoValueDependentOps, generated, ok, random_model, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from sample import Completion, Sampling, complete, draw, generate, generate_batch, penalize
from steadygpt.data.tokenizer import ByteTokenizer
from steadygpt.fast.inference import InferenceSettings

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_top_3_draws_never_leave_the_top_3(dtype):
    generator = seeded()
    logits = torch.randn(32, 50257, generator=generator).to(dtype)
    drawn = torch.cat([draw(logits, Sampling(top_k=3, temperature=1), generator) for _ in range(60)], dim=1)
    assert (logits.gather(1, drawn) >= logits.float().sort().values[:, -3:-2]).all()
    assert {len(set(row)) for row in drawn.tolist()} == {3}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"top_k": 0, "temperature": 2.0}, {"top_p": 0.8}, {"min_p": 0.2, "top_k": 99}], ids=str
)
def test_frequencies_fit_the_distribution_that_transformers_gives(dtype, settings):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    s, logits = Sampling(**settings), torch.tensor([[0.5, 2.0, -1.0, 1.0, 0.0, 1.5, -math.inf, -0.5]])
    scores = logits / s.temperature
    for warp in (TopKLogitsWarper(s.top_k or 8), TopPLogitsWarper(s.top_p), MinPLogitsWarper(s.min_p)):
        scores = warp(None, scores)
    expected = scores[0].double().softmax(-1) * 40_000
    counts = draw(logits.to(dtype).expand(40_000, -1), s, seeded()).flatten().bincount(minlength=8)
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


@given(
    st.lists(st.sampled_from([-math.inf, -60000.0, -300.0, 0.0, 0.0, 1e-4, 1.0, 60000.0]), max_size=12),
    st.sampled_from(DTYPES),
    st.sampled_from([0.0, 1e-300, 1e-8, 0.8, 1e300]),
    st.integers(0, 20),
    st.sampled_from([1e-9, 0.5, 1.0]),
)
def test_a_token_of_probability_zero_is_never_drawn(values, dtype, temperature, k, top_p):
    logits = torch.tensor([[*values, 0.0]], dtype=dtype)
    drawn = draw(logits.expand(500, -1), Sampling(temperature=temperature, top_k=k, top_p=top_p), seeded()).unique()
    gaps = logits[0, drawn].double() - logits.max().double()
    assert ((gaps / max(temperature, 1e-300)).exp() > 0).all()
    assert len(drawn) <= (k or logits.numel())  # with ties too


def test_the_repetition_penalty_is_transformers():
    from transformers import RepetitionPenaltyLogitsProcessor

    logits, seen = torch.randn(3, 20, generator=seeded()), torch.randint(20, (3, 15), generator=seeded())
    expected, end = RepetitionPenaltyLogitsProcessor(1.3)(seen, logits), seen[0, :1]
    assert_close(penalize(logits, seen, 1.3, eos_ids=end[:0]), expected)
    expected[:, end] = logits[:, end]
    assert_close(penalize(logits, seen, 1.3, eos_ids=end), expected)


def test_the_repetition_penalty_spares_an_end_token_that_the_prompt_has():
    model, tokenizer = random_model(257), ByteTokenizer({})
    scores = torch.zeros(320).index_put([torch.tensor([256, 97])], torch.tensor([2.0, 1.9]))
    model.head.register_forward_hook(lambda module, inputs, logits: scores.expand_as(logits))
    options = Sampling(temperature=0, repetition_penalty=2, num_samples=1)
    *_, (sample,) = complete(model, tokenizer, [256], options, CPU)
    assert (sample.text, sample.finish) == ("", "end_of_text")


def test_memory_follows_the_tokens_drawn_and_growing_changes_none():
    model, caches = random_model(block_size=2000, n_layer=1), []
    model.blocks[0].register_forward_pre_hook(lambda module, inputs: caches.append(inputs[2]))
    steps = generate(model, [1, 2], Sampling(max_new_tokens=10**15, num_samples=1, temperature=0), CPU)
    tokens = torch.cat([torch.tensor([[1, 2]]), *itertools.islice(steps, 520)], dim=1)
    assert caches[0].untyped_storage().nbytes() * 2 == caches[-1].untyped_storage().nbytes() == 1028 * 2 * 32 * 4
    logits = model(tokens[:, :-1])[0, 1:]
    assert_close(logits.gather(1, tokens[0, 2:, None])[:, 0], logits.amax(1))


@pytest.mark.parametrize(
    ("length", "said"),
    [(40, "last 32 of the prompt's 40"), (32, "not fit in 32"), (24, "not fit in 32"), (23, None), (9, None)],
)
def test_the_warning_about_a_long_prompt_names_the_halved_context(trained, length, said):
    err = ok("sample", f"--out_dir={trained}", f"--start={'a' * length}", "--max_new_tokens=10").err
    assert said in err and "cut to its last 16 tokens" in err if said else "warning" not in err


@pytest.mark.parametrize("design", [{}, {"n_kv_head": 1}, {"arch": "gpt2"}], ids=str)
@pytest.mark.parametrize("length", [1, 9, 32, 45])
def test_cached_greedy_output_equals_uncached(design, length):
    model, prompt = random_model(**design), list(range(length))
    tokens, context = [], prompt[-32:]
    for _ in range(70):
        context = context[-16:] if len(context) > 32 else context  # the later half stays
        tokens.append(model(torch.tensor([context]))[0, -1].argmax().item())
        context = context + tokens[-1:]
    assert generated(model, prompt, temperature=0, num_samples=2, max_new_tokens=70) == [tokens, tokens]


@settings(max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 69), min_size=1, max_size=12) | st.just([7] * 3), min_size=1, max_size=5),
    st.sampled_from([{}, {"arch": "gpt2"}, {"block_size": 1}]),
    st.sampled_from([1.0, 1.5]),
    st.booleans(),
)
def test_greedy_output_in_a_batch_equals_each_prompts_alone(prompts, design, penalty, plain):
    model = random_model(**{"block_size": 8} | design)  # so that the rows' contexts fill at different times
    options = {"temperature": 0, "num_samples": 1, "max_new_tokens": 14, "repetition_penalty": penalty}
    prepared, _ = InferenceSettings("cpu", plain_path=plain).prepare(model, decodes=True)
    assert prepared.uses_cache != plain
    together = torch.cat(list(generate_batch(prepared, prompts, Sampling(**options), CPU)), dim=1).tolist()
    assert together == [generated(model, prompt, **options)[0] for prompt in prompts]


def test_the_work_for_a_token_stays_flat_past_block_size():
    model, read = random_model(), []
    model.embed.register_forward_hook(lambda module, inputs, output: read.append(inputs[0].numel()))
    generated(model, [0], num_samples=1, max_new_tokens=400)
    assert sum(read) < 2 * 400


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}])
def test_decoding_reads_no_value_on_the_host(settings):
    steps = generate(random_model(), [1, 2], Sampling(max_new_tokens=40, **settings), CPU)
    with NoReads(), NoValueDependentOps():
        columns = list(steps)
        for read in (lambda x: x[0].item(), lambda x: x.tolist(), torch.nonzero):  # the guards do bite
            with pytest.raises(AssertionError):
                read(columns[0])
    assert len(columns) == 40


@given(st.text("aé€😀.", max_size=20), st.lists(st.text("aé€😀.", min_size=1, max_size=3), max_size=1))
def test_streaming_never_splits_a_character_or_shows_a_stop(text, stops):
    sample, expected = Completion(ByteTokenizer({}), stops), text.partition(stops[0])[0] if stops else text
    for byte in text.encode():
        sample.add(byte)
        assert expected.startswith(sample.text[: sample.final_length()])
    sample.end("length")
    assert (sample.text, sample.finish) == (expected, "length" if expected == text else "stop")


def samples(*flags):
    return [json.loads(line) for line in ok("sample", "--json", *flags).out.splitlines()]


def test_the_plain_path_is_float32_where_bfloat16_is_faster(trained, monkeypatch):
    flags = [f"--out_dir={trained}", "--max_new_tokens=20", "--plain_path"]
    expected = samples(*flags, "--dtype=float32")
    monkeypatch.setattr("steadygpt.device.fastest_dtype", lambda device: "bfloat16")
    assert samples(*flags) == expected


def test_the_command(trained):
    flags = [f"--out_dir={trained}", "--max_new_tokens=60", "--start=the king"]
    first = samples(*flags)
    assert len({sample["completion"] for sample in first}) == 10
    assert {(s["prompt"], len(s["tokens"]), len(s["completion"]), s["finish"]) for s in first} == {
        ("the king", 60, 60, "length")
    }
    assert samples(*flags, "--seed=none") != samples(*flags, "--seed=none")
    assert samples(*flags, "--plain_path") == first
    assert samples(*flags, "--index_dtype=int32") == first != samples(*flags, "--seed=2")
    for whole, cut in zip(first, samples(*flags, "--stop=.", "--stop=sea"), strict=True):
        assert cut["completion"] == whole["completion"].partition(".")[0].partition("sea")[0]
    lines = [sample["completion"] for sample in samples(*flags, "--stop=\\n")]
    assert lines == [sample["completion"].partition("\n")[0] for sample in first] != [s["completion"] for s in first]
    streamed = ok("sample", *flags, "--num_samples=1").out
    assert streamed == "the king" + samples(*flags, "--num_samples=1")[0]["completion"] + "\n"


def test_a_prompt_from_a_file(trained):
    Path("prompt é.txt").write_text("café\nthe", encoding="utf-16", newline="\r\n")
    assert (
        samples(f"--out_dir={trained}", "--start=FILE:prompt é.txt", "--max_new_tokens=0")[0]["prompt"] == "café\nthe"
    )


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--start=Ω", "'Ω' is not in the vocabulary"),
        ("--start=FILE:none.txt", "none.txt"),
        ("--checkpoint=3", "no checkpoint at step 3"),
        ("--temperature=-1", "temperature must be a number >= 0"),
        ("--stop=", "empty stop"),
        ("--device=cuda:99", "not on this machine"),
    ],
)
def test_bad_input(trained, flag, said):
    assert said in refused("sample", f"--out_dir={trained}", flag)


def test_without_a_run():
    assert "Train one" in refused("sample")
