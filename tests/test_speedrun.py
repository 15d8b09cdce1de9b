"""arch=speedrun: its lookup tables, their optimizer, and the commands that meet them."""

import json
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    NoReads,
    apply_gradients,
    generated,
    gradients,
    needs_posix,
    ok,
    on_two_processes,
    optimizer_for,
    random_model,
    recorded,
    refused,
    rows,
    state,
    with_fast_paths,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from model import GPT, GPTConfig
from steadygpt.optim.row_rmsprop import RowRMSprop

DESIGN = {"arch": "speedrun", "ngram": 4, "ngram_rows": 997}
SPEEDRUN = [*TINY, *(f"--{key}={value}" for key, value in DESIGN.items())]


def row_of(ngram):
    """The hash in Python's own integers, which can't overflow. `ngram` is newest first, with None before the start."""
    hashed = ngram[0] + 1
    for token in ngram[1:]:
        hashed = (hashed * 1_000_003 + (0 if token is None else token + 1)) % (2**31 - 1)
    return hashed % 997


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.integers(0, 2**24 - 1), min_size=1, max_size=6), min_size=1, max_size=3),
    st.sampled_from([torch.int64, torch.int32]),
)
def test_each_token_gets_the_rows_of_the_ngrams_that_end_at_it_within_its_document(documents, dtype):
    ngrams, expected = random_model(**DESIGN).ngrams, []
    for document in documents:
        for end in range(len(document)):
            newest_first = [*document[end::-1], None, None, None]
            expected.append(sum(ngrams.table.weight[row_of(newest_first[:n])] for n in (2, 3, 4)))
    tokens = torch.tensor([[token for document in documents for token in document]], dtype=dtype)
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    assert_close(ngrams(tokens, positions, None)[0], torch.stack(expected))


def test_without_its_tables_it_is_the_modern_model():
    speedrun, modern = random_model(**DESIGN, n_kv_head=1), random_model(n_kv_head=1)
    tokens = torch.arange(64).view(2, 32)
    assert not modern.load_state_dict(speedrun.state_dict(), strict=False).missing_keys
    for table in (speedrun.ngrams.table, speedrun.value_embed):
        assert not torch.allclose(speedrun(tokens), modern(tokens), atol=0.01)
        torch.nn.init.zeros_(table.weight)
    assert_close(speedrun(tokens), modern(tokens))


def test_dropout_drops_whole_ngrams_and_only_in_training():
    ngrams = random_model(**DESIGN | {"ngram": 2, "ngram_dropout": 0.25}).ngrams
    arguments = torch.randint(70, (40, 32)), torch.arange(32)[None], None
    whole, dropped = ngrams(*arguments), ngrams.train()(*arguments)
    is_kept = dropped.any(-1)
    assert is_kept.float().mean() == pytest.approx(0.75, abs=0.05) and whole.any(-1).all()
    assert_close(dropped[is_kept], whole[is_kept] / 0.75)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_cache_holds_any_id_exactly_as_it_grows_and_is_copied(dtype):
    """As half-precision numbers, the bits of some of these ids are NaNs."""
    model, tokens = random_model(**DESIGN), torch.tensor([[0x7F81, 0x7C01, 0xFFFF, 1, 2**24 - 1, 50256]])
    cache, slots = model.new_cache(2, 4, dtype), torch.arange(6)[None]
    found = [model.ngrams(tokens[:, :3], slots[:, :3], cache[:, :, :1, :, :3])]
    cache[:, :, 1:] = cache[:, :, :1]
    cache = torch.nn.functional.pad(cache, (0, 0, 0, 2))
    found += [model.ngrams(tokens[[0, 0], i : i + 1], slots[:, i : i + 1], cache)[1:] for i in range(3, 6)]
    assert_close(torch.cat(found, dim=1), model.ngrams(tokens, slots, None))


def test_the_cache_gives_the_tokens_of_plain_passes_beyond_the_context():
    model, options = random_model(**DESIGN), {"temperature": 0, "num_samples": 2, "max_new_tokens": 70}
    cached = generated(model, [1, 2], **options)
    model.uses_cache = False
    assert cached == generated(model, [1, 2], **options) and len(set(cached[0])) > 10


@pytest.mark.parametrize("sparse", [False, True])
def test_on_a_table_of_one_column_its_optimizer_is_adamw_without_momentum(sparse):
    torch.manual_seed(0)
    ours, theirs = torch.randn(20, 1).repeat(2, 1, 1)
    group = {"lr": 0.1, "weight_decay": 0.3}
    optimizer = RowRMSprop([group | {"params": [ours]}], beta=0.9)
    reference = torch.optim.AdamW([theirs], betas=(0.0, 0.9), **group)
    for _ in range(12):
        theirs.grad = torch.randn(20, 1) * (torch.rand(20, 1) < 0.3)
        ours.grad = theirs.grad.to_sparse(1) if sparse else theirs.grad.clone()
        optimizer.step(torch.tensor(True))
        reference.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_changes_only_the_rows_that_it_used_and_a_skipped_step_changes_nothing(sparse):
    model, tokens = random_model(**DESIGN, ngram_dropout=0, plain_path=not sparse).train(), torch.tensor([[5, 6, 5, 6]])
    optimizer, table = optimizer_for(model, ngram_weight_decay=0), model.ngrams.table.weight
    before = table.detach().clone()
    model(tokens, tokens).backward()
    assert table.grad.is_sparse == sparse
    expected_norm = torch.cat([p.grad.to_dense().flatten() for p in model.parameters()]).norm()
    assert_close(apply_gradients(optimizer), expected_norm)
    newest_first = [6, 5, 6, 5, None, None, None]
    used = {row_of(newest_first[first : first + n]) for first in range(4) for n in (2, 3, 4)}
    assert set((table != before).any(1).nonzero().flatten().tolist()) == used

    optimizer.param_groups[-1]["weight_decay"] = 0.5
    kept = {name: value.clone() for name, value in optimizer.state_dict().items() if "ngrams" in name}
    before = table.detach().clone()
    (model(tokens, tokens) * torch.inf).backward()
    apply_gradients(optimizer)
    assert torch.equal(table, before) and kept
    assert_close({name: optimizer.state_dict()[name] for name in kept}, kept, atol=0, rtol=0)


@pytest.mark.slow
def test_its_compiled_and_recomputed_blocks_share_one_graph_and_give_the_plain_gradients(monkeypatch):
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, options: real_compile(function, backend=backend))
    fast, plain = (random_model(**DESIGN, ngram_dropout=0).train() for _ in range(2))
    with_fast_paths(fast, compile=True, activation_checkpointing=True)
    tokens = torch.arange(64).view(2, 32)
    assert_close(*(gradients(model, model(tokens, tokens)) for model in (fast, plain)), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_a_dense_update_never_waits_for_the_host():
    table = torch.zeros(8, 4)
    table.grad = torch.ones(8, 4)
    with NoReads():
        RowRMSprop([{"params": [table], "lr": 0.1, "weight_decay": 0.1}], beta=0.9).step(torch.tensor(True))
    assert_close(table, torch.full((8, 4), -0.1))


@pytest.mark.parametrize("flags", [[], ["--documents=line", "--gradient_accumulation_steps=2"]], ids=["text", "packed"])
def test_a_run_resumes_exactly_and_follows_the_plain_path(text, flags):
    command = [*SPEEDRUN, text, *flags]
    said = ok("train", *command, "--out_dir=whole").err
    assert "RowRMSprop" in said and "falls back" not in said and "warning" not in said
    ok("train", *command, "--stop_at=5", "--index_dtype=int32")
    ok("train", *command)
    assert state("out/my") == state("whole")
    ok("train", *command, "--plain_path=true", "--out_dir=plain")
    assert_close(rows("plain"), rows("whole"), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@needs_posix
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_go_on_as_one_would(text, parallel):
    command = [*SPEEDRUN, text, "--ngram_dropout=0", "--ngram_weight_decay=0.1"]
    ok("train", *command, "--out_dir=one")
    ok("train", *command, "--stop_at=3")
    on_two_processes(ROOT / "train.py", *command, f"--parallel={parallel}", "--stop_at=8")
    ok("train", *command)
    assert_close(*([row["loss"] for row in rows(run)] for run in ("out/my", "one")), rtol=1e-3, atol=0)


def test_it_samples_with_its_cache(text):
    ok("train", *SPEEDRUN, text, "--max_iters=40")
    greedy = ["--start=the", "--temperature=0", "--num_samples=1", "--max_new_tokens=20"]
    cached = ok("sample", *greedy)
    assert "falls back" not in cached.err and cached.out == ok("sample", *greedy, "--plain_path").out


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--lora_rank=2"], ["--optimizer=muon"]], ids=str)
def test_it_is_fine_tuned_on_a_text_with_many_new_characters(text, flags):
    ok("train", *SPEEDRUN, text)
    Path("new.txt").write_text("".join(chr(0x400 + i % 90) for i in range(4000)), encoding="utf-8")
    ok("train", "--dataset=new.txt", "--init_from=out/my", "--max_iters=8", "--learning_rate=0.01", *flags)
    first, *_, last = rows("out/new", "val_loss")
    assert recorded("out/new")["ngram_rows"] == 997 and last["val_loss"] < first["val_loss"]


def test_its_keys_have_an_effect_a_warning_or_a_refusal(text):
    flags = ["--ngram=3", "--ngram_rows=64", "--ngram_dropout=0.1", "--ngram_lr_scale=1", "--ngram_weight_decay=1"]
    assert ok("train", *TINY, text, *flags, "--dry_run").err.count("has no effect with arch=modern") == 5
    assert "ngram" in refused("train", *SPEEDRUN[:-2], text, "--ngram=1")
    assert "ngram_rows" in refused("train", *TINY, text, "--arch=speedrun", "--ngram_rows=16777216", "--n_embd=8192")
    ok("train", *TINY, text, "--arch=speedrun", *flags, "--max_iters=1")
    manifest = json.loads(next(Path("out/my").rglob("manifest.json")).read_text())
    assert GPT(GPTConfig(**manifest["model"])).ngrams.table.weight.shape == (64, 32)
