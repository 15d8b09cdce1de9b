"""What is chosen on machines that aren't here. torch's answers about the hardware are put in its mouth."""

import contextlib
import importlib.util
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    TINY,
    apply_gradients,
    generated,
    gradients,
    ok,
    operations,
    optimizer_for,
    random_model,
    refused,
    run,
    settings_for,
    with_fast_paths,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion

import sample
import train
from bench import gpu, gpu_check
from model import GPT
from steadygpt.api import PreparedModel
from steadygpt.device import Device
from steadygpt.errors import BadInput, RunFailed, exit_status
from steadygpt.fast.attention import CAUSAL, FLASH, FLEX, REPEATED_HEADS, FastAttention, attend_with, candidates
from steadygpt.fast.checks import check_fast_path, random_copy
from steadygpt.fast.compile import checkpoint_activations, compile_model, flops_worth_compiling
from steadygpt.fast.inference import InferenceSettings, lazy_reference, round_up_for_mps, use_kernels
from steadygpt.fast.training import speed_up_evaluation
from steadygpt.run.start import open_run
from steadygpt.settings import read_command

CARDS = {  # as the table in docs/reference.md names them: the name, the capability, and whether it is on Linux
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), True),
    "RTX 4090": ("NVIDIA GeForce RTX 4090", (8, 9), True),
    "T4": ("Tesla T4", (7, 5), True),
    "RTX 4090 on Windows": ("NVIDIA GeForce RTX 4090", (8, 9), False),
    "GTX 1080": ("NVIDIA GeForce GTX 1080", (6, 1), True),
}


@pytest.fixture
def plug_in(monkeypatch):
    def pretend(kind):
        name, capability, on_linux = CARDS[kind]
        answers = {"device_count": 2, "set_device": None, "get_device_name": name, "get_device_capability": capability}
        answers["get_device_properties"] = mock.Mock(total_memory=16e9)
        for question, answer in answers.items():
            monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer: answer)
        find_spec = importlib.util.find_spec
        triton = object() if on_linux else None
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda name, *a: triton if name == "triton" else find_spec(name, *a)
        )
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: on_linux)
        monkeypatch.setattr("steadygpt.device.run_a_kernel", lambda: None)
        return Device().resolved()

    yield pretend
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.enable_cudnn_sdp(True)


def allows_tf32(device, **config):
    model = random_model(**config)
    speed_up_evaluation(model, settings_for(model, device), device, pretrained=False)
    return torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize("kind", CARDS)
def test_the_table_of_machines_says_what_is_chosen(kind, plug_in):
    device = plug_in(kind)
    compiles = flops_worth_compiling(device.torch_device) < 1e18
    kernels = candidates(device, 1024, training=True, compiled=compiles)
    chosen = [
        device.dtype,
        "yes" if compiles else "no",
        {FLASH: "flash", CAUSAL: "efficient"}[kernels[0]],
        "flex if compiled" if FLEX in kernels else "efficient",
        "yes" if allows_tf32(device) else "no",
    ]
    assert f"| {kind} | {' | '.join(chosen)} |" in (ROOT / "docs/reference.md").read_text("utf-8")
    assert FLEX not in candidates(device, 1024, training=True, compiled=False)
    assert not torch.backends.cuda.cudnn_sdp_enabled()  # which torch would otherwise prefer to them on an H100
    assert device.peak_flops() == {"H100": 989e12, "T4": 65e12}.get(kind)


def test_float32_gets_no_flash_attention_and_the_plain_path_no_tf32(plug_in):
    plug_in("H100")
    device = Device("cuda", "float32")
    assert candidates(device, 1024, training=True) == [CAUSAL, REPEATED_HEADS]
    assert not allows_tf32(device, plain_path=True) and allows_tf32(device)
    assert check_fast_path("a check", lambda: torch.get_float32_matmul_precision() == "highest", CPU)
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize(
    ("kind", "steps", "compiles"), [("H100", 100, False), ("H100", 10**9, True), ("RTX 4090 on Windows", 10**9, False)]
)
def test_a_packed_run_compiles_only_if_it_is_long_and_can(text, plug_in, kind, steps, compiles):
    plug_in(kind)
    given = read_command([text, "--documents=line", f"--max_iters={steps}"], train.GROUPS, None)
    with open_run(given, train.SCRIPT) as (planned, _):
        cfg = planned.cfg
    assert (cfg.device, cfg.batching, cfg.backend, cfg.compile) == ("cuda", "packed", "nccl", compiles)


@pytest.mark.slow
def test_after_a_failed_compilation_flex_attention_is_not_run(monkeypatch, capsys):
    def fail(graph, inputs):
        assert "flex_attention" in graph.code
        raise RuntimeError("no triton")

    real_compile = torch.compile
    torch.compiler.reset()
    model, plain = (random_model(n_head=2, n_kv_head=1).train().requires_grad_(False) for _ in range(2))
    attend_with(model, FastAttention([FLEX, REPEATED_HEADS]))
    monkeypatch.setattr(torch, "compile", lambda function, options: real_compile(function, backend=fail))
    compile_model(model, CPU.torch_device)
    tokens = torch.arange(64).view(2, 32)
    torch.testing.assert_close(model(tokens), plain(tokens))
    assert "compilation failed" in (said := capsys.readouterr().err) and "AssertionError" not in said
    ran = operations(lambda: model(tokens))
    assert "aten::repeat_interleave" in ran and not [name for name in ran if "flex" in name.lower()]


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["loss", "second block"])
def test_a_late_failure_to_compile_leaves_activation_checkpointing_working(failing, monkeypatch, capsys):
    graphs, real_compile = [], torch.compile

    def compile_only_the_first(graph, inputs):
        graphs.append(graph)
        if len(graphs) > 1:
            raise RuntimeError("no more")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, options: real_compile(f, backend=compile_only_the_first))
    model, plain = models = [random_model(4200).train() for _ in range(2)]
    for each in models if failing == "second block" else []:
        each.blocks[1].mlp = torch.nn.Tanh()
    compile_model(model, torch.device("cuda"))  # there the loss is compiled too
    checkpoint_activations(model)
    tokens = torch.arange(64).view(2, 32)
    torch.testing.assert_close(*(gradients(m, m(tokens, tokens)) for m in (model, plain)))
    assert len(graphs) == 2 and capsys.readouterr().err.count("compilation failed") == 1


@pytest.mark.parametrize("packed", [False, True])
def test_a_micro_batch_of_one_row_gets_flash_attention_unless_it_is_packed(packed, plug_in, monkeypatch):
    gpu, tokens = plug_in("H100"), torch.arange(32)[None]
    monkeypatch.setattr("steadygpt.fast.training.candidates", lambda _, *args, **kw: candidates(gpu, *args, **kw))
    model, plain = (random_model(n_head=4, n_kv_head=2).train() for _ in range(2))
    batch = tokens, tokens, tokens % 10 if packed else None
    with_fast_paths(model)(*batch)
    calls = calls_to_torch(monkeypatch)
    torch.testing.assert_close(model(*batch), plain(*batch))
    assert calls == [(4, 4, True) if packed else (4, 2, False)] * 2


class OnAGpu(TorchFunctionMode):
    """What is sent to the GPU stays here as a copy. `most` is the most bytes that those copies held at once."""

    def __init__(self):
        super().__init__()
        self.sent, self.most = {}, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.to or not str(args[1]).startswith("cuda"):
            return function(*args, **kwargs or {})
        if StorageWeakRef(args[0].untyped_storage()) in self.sent:
            return args[0]
        copy = args[0].clone()
        self.sent[StorageWeakRef(copy.untyped_storage())] = copy.nbytes
        self.most = max(self.most, sum(size for storage, size in self.sent.items() if not storage.expired()))
        return copy


@pytest.mark.parametrize("for_a_task", [False, True])
def test_a_gpu_never_holds_the_fp32_weights_beside_the_rounded_ones(for_a_task, plug_in, monkeypatch, capsys):
    plug_in("H100")
    monkeypatch.setattr(Device, "keeping_random_state", lambda self: contextlib.nullcontext())
    monkeypatch.setattr(
        "steadygpt.fast.inference.random_copy", lambda model, _: random_copy(model, CPU.torch_device)
    )  # it is small
    model, tokens, settings = random_model(n_layer=8), torch.arange(32)[None], InferenceSettings("cuda")
    with OnAGpu() as gpu:
        prepared = PreparedModel(model, None, settings, 1).model if for_a_task else settings.prepare(model)[0]
    assert not capsys.readouterr().err
    assert 0 < gpu.most < 0.2 * sum(p.nbytes for p in model.parameters())
    assert prepared.blocks[0].mlp.up(torch.ones(1, 32)).dtype == torch.bfloat16
    assert (prepared(tokens) - model(tokens)).norm() < 0.1 * model(tokens).norm()


@pytest.mark.parametrize(
    ("failing", "error", "advice"),
    [
        ("torch.cuda.set_device", "The NVIDIA driver on your system is too old (found version 12020).", "driver"),
        ("steadygpt.device.run_a_kernel", "CUDA error: no kernel image is available\nand more", "install a torch"),
        ("steadygpt.device.run_a_kernel", "CUDA error: out of memory", "is full"),
    ],
)
def test_a_card_that_cant_start_gets_advice(text, trained, plug_in, monkeypatch, failing, error, advice):
    plug_in("T4")
    monkeypatch.setattr(failing, mock.Mock(side_effect=RuntimeError(error)))
    for said in (refused("train", text), refused("sample", f"--out_dir={trained}")):
        assert advice in said and "--device" in said and said.count("\n") == 1
    assert ok("train", *TINY, text, "--dry_run").json["steps"] == 12  # --device=cpu is the way round


def test_each_process_starts_its_own_card(plug_in, monkeypatch):
    plug_in("H100")
    monkeypatch.setattr(torch.cuda, "set_device", started := mock.Mock())
    Device().resolved(local_rank=1)
    started.assert_called_once_with(1)
    with pytest.raises(BadInput, match="nproc_per_node"):
        Device().resolved(local_rank=2)


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_cpu_build_beside_a_card_is_named(text, monkeypatch, has_driver):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: has_driver and name == "nvidia-smi")
    assert ok("train", text, "--max_iters=1", "--dry_run").err.count("install its CUDA build") == has_driver
    assert ("install its CUDA build" in refused("train", text, "--device=cuda")) == has_driver
    assert "CUDA" not in ok("train", *TINY, text, "--dry_run").err  # which asks for the CPU


def calls_to_torch(monkeypatch):
    """Each attention call's query heads, key heads, and whether it has a mask."""
    calls, real = [], torch.nn.functional.scaled_dot_product_attention

    def attend(q, k, v, mask, *args, **options):
        calls.append((q.size(1), k.size(1), mask is not None))
        return real(q, k, v, mask, *args, **options)

    monkeypatch.setattr("steadygpt.fast.attention.plain_attention", attend)
    return calls


@pytest.mark.parametrize("kind", ["H100", "T4", "RTX 4090 on Windows"])
def test_grouped_heads_reach_torch_only_where_flash_attention_takes_them(kind, plug_in, monkeypatch):
    """Anywhere else they would go to its math kernel. A card's kernels run here on the CPU."""
    device, plain, tokens = plug_in(kind), random_model(n_head=4, n_kv_head=2), torch.arange(64).view(2, 32)
    model = random_model(n_head=4, n_kv_head=2)
    attend_with(model, FastAttention(candidates(device, 32, training=True)))
    calls = calls_to_torch(monkeypatch)
    for positions in (None, tokens % 10):
        torch.testing.assert_close(
            *(gradients(m, m(tokens, tokens, positions)) for m in (model, plain)), rtol=1e-3, atol=1e-3
        )
    assert set(calls) == {(4, 2 if kind == "H100" else 4, False), (4, 4, True)}

    calls.clear()
    use_kernels(model, candidates(device, 32, training=False), lazy_reference(model, True, CPU), CPU)
    calls.clear()  # of the trial
    settings = {"temperature": 0, "max_new_tokens": 20, "num_samples": 2}
    assert generated(model, [1, 2, 3], **settings) == generated(plain, [1, 2, 3], **settings)
    assert calls == [(4, 4, True)] * 2 + [(2, 2, True)] * 38  # the prompt, and then no copy of the cache


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="a CPU build can't index a fake CUDA tensor")
@pytest.mark.parametrize("kind", ["H100", "T4", "RTX 4090 on Windows"])
def test_a_forward_pass_an_update_and_a_draw_run_on_fake_cuda_tensors(kind, plug_in):
    """Such a tensor has no values, so nothing here reads one. A backward pass needs a real card."""
    device = plug_in(kind)
    device.device = "cuda:0"
    with FakeTensorMode(), torch.no_grad():
        with device.torch_device:
            model = GPT(train.GPTConfig(n_kv_head=2, vocab_size=5000))
            tokens, slots = torch.zeros(2, 64, dtype=torch.int64), torch.zeros(1, 1, dtype=torch.int64)
        attend_with(model, FastAttention(candidates(device, 64, training=True)))
        losses = [model(tokens, tokens, positions) for positions in (None, tokens)]
        update = optimizer_for(model, device.dtype)
        for p in model.parameters():
            p.grad = torch.empty_like(p)
        norm = apply_gradients(update)
        attend_with(model, FastAttention(candidates(device, 64, training=False)))
        logits = sample.next_logits(model, model.new_cache(2, 64, torch.float32), tokens[:, :1], slots)
        drawn = sample.draw(logits, sample.Sampling(top_p=0.9), None)
    assert all(result.is_cuda for result in (*losses, norm, drawn)) and drawn.shape == (2, 1)


def test_mps_is_never_asked_for_causal_attention_in_half_precision_before_it_is_right(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for version, dtype, is_right in (
        ("2.12.1", "float16", False),
        ("2.11.0", None, True),
        ("2.13.0", "bfloat16", True),
    ):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        if not is_right:
            with pytest.raises(BadInput, match="see the future.*float32"):
                Device(dtype=dtype).resolved()
            continue
        device = Device(dtype=dtype).resolved()
        assert (device.device, device.dtype) == ("mps", dtype or "float32")
        assert candidates(device, 1024, training=True) == [] and flops_worth_compiling(device.torch_device) > 1e18


def test_on_mps_decoding_meets_few_shapes_and_draws_the_same(monkeypatch):
    model, shapes = random_model(block_size=300), set()
    settings = {"temperature": 0, "max_new_tokens": 350, "num_samples": 2, "repetition_penalty": 1.3}
    expected, penalize = generated(model, [5, 6], **settings), sample.penalize
    monkeypatch.setattr(sample, "round_up_for_mps", lambda filled, _: round_up_for_mps(filled, torch.device("mps")))
    monkeypatch.setattr(sample, "penalize", lambda *args: shapes.add(args[1].size(1)) or penalize(*args))
    model.blocks[0].register_forward_pre_hook(lambda block, args: shapes.add(args[1].mask.size(-1)))
    assert generated(model, [5, 6], **settings) == expected
    assert shapes == {2, 64, 128, 150, 256, 300, 352}  # the prompt, the powers of two, a refill, and the two ends


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="this test has loaded")
def test_the_tests_load_without_what_windows_lacks():
    program = [
        "import multiprocessing.forkserver, os, signal, sys, filelock, hypothesis, pytest, torch, tqdm, train",
        "del os.uname, os.fork, signal.SIGHUP, multiprocessing.context._concrete_contexts['forkserver']",
        "sys.platform, sys.modules['resource'] = 'win32', None",
        "import conftest, test_cuda",
        "sys.platform = 'linux'",
    ]
    result = run("-c", "\n".join(program), cwd=ROOT / "tests")
    assert result.status == 0, result.err


def test_torchrun_takes_the_slurm_example():
    from torch.distributed.run import parse_args

    script = re.search(r"#!/bin/bash\n#SBATCH.*?```", (ROOT / "docs/guide.md").read_text("utf-8"), re.DOTALL)[0]
    words = shlex.split(script.replace("\\\n", "").partition(" torchrun ")[2].partition("\n")[0])
    launch, asked = parse_args(words), dict(re.findall(r"--([\w-]+)=(\d+)", script.partition("\nsrun")[0]))
    assert (launch.nnodes, launch.nproc_per_node) == (asked["nodes"], asked["gpus-per-node"])
    assert int(asked["cpus-per-task"]) >= 2 * int(launch.nproc_per_node)  # each has a thread that reads ahead
    assert not [word for word in words if "shutdown" in word]  # torch 2.11 has no such flag


def test_the_gpu_check_needs_a_card(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert exit_status(gpu_check.main) == 2 and "device=cuda is not on this machine" in capsys.readouterr().err


@pytest.mark.parametrize("status", [0, 1])
def test_the_gpu_check_leaves_a_report_whatever_fails(status, plug_in, monkeypatch):
    plug_in("T4")
    parts = {"Tests": ["-c", f"print('a test'); raise SystemExit({status})"], "Speed": ["-c", "print('a row')"]}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    assert gpu_check.main() == status
    report = Path("out/gpu-check.md").read_text("utf-8")
    assert all(words in report for words in ("Tesla T4, sm_75", "dtype: float16", "a test", "Speed: passed", "a row"))
    assert ("Tests: FAILED" in report) == bool(status)


@pytest.mark.slow
def test_the_gpu_benchmark_fails_if_compilation_does(text, monkeypatch):
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options: real_compile(f, backend=lambda graph, inputs: 1 / 0))
    with pytest.raises(RunFailed, match="compilation failed"):
        gpu.first_steps([flag for flag in (*TINY, text, "--compile=true") if "log_" not in flag], Path("run"))()
