"""Needs only torch, numpy, pyyaml, safetensors, tqdm and pytest, and no network.

Each test asserts which path ran, since a slow one gives the right results too.
"""

import contextlib
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    TINY,
    as_one_rank,
    gradients,
    ok,
    operations,
    optimizer_for,
    random_model,
    rows,
    step_on,
    with_fast_paths,
)
from torch.testing import assert_close

from sample import Sampling, draw, generate
from steadygpt.device import Device, current_gpu
from steadygpt.fast.inference import InferenceSettings

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
GROUPED = {"block_size": 256, "n_embd": 128, "n_head": 4, "n_kv_head": 2}
RUN = [*TINY, "--device=cuda", "--block_size=128", "--n_embd=64"]


def assert_nothing_fell_back(said):
    assert "falls back" not in said and "compilation failed" not in said, said


@pytest.fixture(autouse=True)
def from_a_clean_start(capsys, monkeypatch):
    # A GPU machine may lack xopen, and these texts aren't compressed.
    monkeypatch.setitem(sys.modules, "xopen", SimpleNamespace(xopen=lambda file, *_, **options: file))
    torch.compiler.reset()
    yield
    torch.set_float32_matmul_precision("highest")
    assert_nothing_fell_back(capsys.readouterr().err)


def quickly(script, *arguments):
    result = ok(script, *arguments)
    assert_nothing_fell_back(result.err)
    return result


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def attention_among(names):
    """Which of torch's kernels ran. Compiled flex attention is none of them."""
    assert not [name for name in names if "attention_math" in name or "FlexAttentionAutogradOp" in name]  # all T×T
    return {kind for kind in ("flash", "efficient", "cudnn") for name in names if f"product_{kind}_attention" in name}


def test_decoding_never_waits_for_the_host():
    s = Sampling(max_new_tokens=60, top_p=0.9, min_p=0.01, repetition_penalty=1.1)
    steps = generate(random_model().cuda(), [1, 2], s, Device("cuda", "float32"))
    next(steps), next(steps)  # the prompt's copy, and the graph's recording
    with no_sync():
        assert len(list(steps)) == 58


@pytest.mark.parametrize("design", [{"arch": "modern"}, {"arch": "gpt2"}, GROUPED], ids=["modern", "gpt2", "grouped"])
def test_the_cuda_graph_decodes_as_the_cpu_does(design):
    s, device = Sampling(temperature=0, num_samples=2, max_new_tokens=60), InferenceSettings("cuda", "float32")
    model, device = device.prepare(random_model(**design), decodes=True)
    found = []
    assert attention_among(operations(lambda: found.extend(generate(model, [1, 2], s, device))))
    expected = generate(random_model(**design), [1, 2], s, Device("cpu", "float32"))
    assert torch.cat(found, 1).tolist() == torch.cat(list(expected), 1).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_top_3_draws_never_leave_the_top_3(dtype):
    logits, generator = torch.randn(32, 50257, device="cuda").to(dtype), torch.Generator("cuda")
    drawn = torch.cat([draw(logits, Sampling(top_k=3), generator) for _ in range(2000)], dim=1)
    assert (logits.gather(1, drawn) >= logits.sort().values[:, -3:-2]).all()


@pytest.mark.parametrize("dtype", [None, "float16"], ids=["auto", "float16"])
def test_a_training_step_never_waits_for_the_host(dtype):
    model, device = random_model(4200).cuda().train(), Device("cuda", dtype or current_gpu().dtype)
    with_fast_paths(model, device)
    tokens = torch.randint(4200, (300, 32))  # more than one chunk of the loss
    step = step_on(model, optimizer_for(model, device.dtype), tokens, tokens, device)
    step()  # the first, in which the model is checked
    with no_sync():
        stats, _ = step()
    assert stats["loss"].isfinite()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("packed", [False, True], ids=["stream", "packed"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.1), ("float32", 0.02)], ids=["auto", "float32"])
def test_grouped_heads_get_the_plain_gradients_from_a_fused_kernel(dtype, tolerance, packed, compiled):
    gpu = current_gpu()
    if compiled and not gpu.compiles:
        pytest.skip("this GPU isn't compiled for")
    device = Device("cuda", dtype or gpu.dtype)
    plain, fast = (random_model(4200, **GROUPED).cuda().train() for _ in range(2))
    tokens = torch.randint(4200, (2, 256)).cuda()
    positions = (torch.arange(256) % 100).repeat(2, 1).cuda() if packed else None
    expected = gradients(plain, plain(tokens, tokens, positions))
    with_fast_paths(fast, device, compile=compiled)

    def loss():
        with device.autocast():
            return fast(tokens, tokens, positions)

    assert (gradients(fast, loss()) - expected).norm() < tolerance * expected.norm()
    ran = operations(lambda: gradients(fast, loss()))
    assert ("CompiledFunctionBackward" in ran) == compiled
    by_flex = packed and compiled and gpu.runs_flex
    assert bool(attention_among(ran)) != by_flex
    fast.eval()
    assert attention_among(operations(torch.no_grad()(loss)))  # as in validation


@pytest.mark.parametrize("flags", ["--dtype=auto --dropout=0.1", "--dtype=float16", "--dtype=auto --documents=line"])
def test_a_run_trains_resumes_and_samples(text, flags):
    command = [*RUN, text, *flags.split()]
    assert "compile false" in quickly("train", *command, "--out_dir=whole").err
    quickly("train", *command, "--stop_at=5", "--index_dtype=int32")
    quickly("train", *command)
    resumed, whole = ([row["val_loss"] for row in rows(run, "val_loss")] for run in ("out/my", "whole"))
    assert_close(resumed, whole, atol=0.02, rtol=0)
    assert whole[-1] < whole[0] - 0.5 and "e" in quickly("sample", "--device=cuda").out


def test_adapters_learn_on_packed_rows_as_on_the_cpu(text):
    ok("train", *TINY, text, "--n_embd=64", "--documents=line", "--n_kv_head=1", "--max_iters=20", "--out_dir=base")
    tuning = [text, "--init_from=base", "--documents=line", "--lora_rank=4", "--learning_rate=0.01", "--max_iters=60"]
    ok("train", *tuning, "--device=cpu", "--dtype=float32", "--out_dir=cpu")
    quickly("train", *tuning, "--device=cuda", f"--compile={current_gpu().compiles}", "--out_dir=gpu")
    found, expected = ([row["val_loss"] for row in rows(run, "val_loss")] for run in ("gpu", "cpu"))
    assert_close(found, expected, atol=0.05, rtol=0)
    assert found[-1] < found[0] - 0.2 and quickly("sample", "--out_dir=gpu", "--device=cuda").out


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no NCCL")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_rank_over_nccl_follows_a_plain_run(text, parallel):
    command = [
        *RUN,
        text,
        "--dtype=auto",
        "--gradient_accumulation_steps=2",
        f"--compile={current_gpu().compiles}",
    ]
    quickly("train", *command, "--out_dir=plain")
    with as_one_rank() as backends:
        quickly("train", *command, f"--parallel={parallel}")
    found, expected = ([row["val_loss"] for row in rows(run, "val_loss")] for run in ("out/my", "plain"))
    assert backends == {"nccl"}
    assert_close(found, expected, atol=0.02, rtol=0)
