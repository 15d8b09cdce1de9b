import functools
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, as_one_rank, finish, fork, free_port, ok, rows, run, saved_steps, start, wait_for

pytestmark = pytest.mark.slow
TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
# Each rank leaves its process id in a file.
PID = """Path(f"pid{__import__('os').environ['RANK']}").write_text(str(__import__("os").getpid()))"""
TELL = [("    command = ", f"    {PID}\n    command = ")]
# The worst that a restart brings: a count of zero, and a late rank 0, whose old address is still in torchrun's store.
AWKWARD = [
    ("import json\n", "import json, os, time\nos.environ['TORCHELASTIC_RESTART_COUNT'] = '0'\n"),
    ("        run.world.connect(", "        time.sleep(run.world.rank == 0)\n        run.world.connect("),
]


def torchrun(processes, *flags, script=ROOT / "train.py", cold=False):
    """Unless `cold`, the workers are forked from the launcher, and so needn't import torch."""
    forked = [] if cold else ["--run-path", "--start-method=fork"]
    return start(*TORCHRUN, "--standalone", *forked, f"--nproc_per_node={processes}", script, *flags)


def succeeds(process):
    result = finish(process)
    assert result.status == 0, result.err
    return result


def assert_same_curve(run, reference, tolerance):
    for having, keys in (("loss", ("step", "tokens", "loss", "grad_norm")), ("val_loss", ("val_loss", "val_bpb"))):
        for found, expected in zip(rows(run, having), rows(reference, having), strict=True):
            assert [found[k] for k in keys] == pytest.approx([expected[k] for k in keys], abs=tolerance, rel=0)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_follow_one(text, parallel):
    flags = [*TINY, text, "--max_iters=20", "--optimizer=adamw", "--arch=gpt2", "--gradient_accumulation_steps=4"]
    flags += ["--documents=line", "--batching=bucketed", "--activation_checkpointing=true"]
    result = succeeds(torchrun(2, *flags, f"--parallel={parallel}", "--out_dir=two"))
    assert result.out.count("finished") == result.err.count("blank documents") + 1 == 1
    assert len(list(Path("data/prepared").glob("my-*"))) == 1
    ok("train", *flags, "--out_dir=one")
    assert_same_curve("two", "one", 1e-4)


@pytest.mark.parametrize(("optimizer", "tolerance"), [("adamw", 1e-4), ("muon", 1e-3)])
def test_a_run_moves_between_world_sizes(text, optimizer, tolerance):
    flags = [*TINY, text, "--max_iters=20", f"--optimizer={optimizer}", "--documents=line", "--batch_size=6"]
    flags += ["--n_layer=3"]  # so that Muon's matrices don't share out evenly
    ok("train", *flags, "--out_dir=one")
    succeeds(torchrun(2, *flags, "--stop_at=7"))
    succeeds(torchrun(3 if optimizer == "muon" else 2, *flags, "--parallel=fsdp", "--stop_at=14"))
    ok("train", *flags)
    assert_same_curve("out/my", "one", tolerance)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_rank_takes_the_paths_of_several_and_compiles_each_block_whole(text, parallel, monkeypatch):
    """A block fills several of DDP's buckets here, as a large model's does, and DDP would cut its graph at each."""
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, options: real_compile(function, backend=backend))
    torch.compiler.reset()
    flags = [*TINY, text, "--n_embd=256", "--max_iters=2"]
    ddp = torch.nn.parallel.DistributedDataParallel
    monkeypatch.setattr(ddp, "__init__", functools.partialmethod(ddp.__init__, bucket_cap_mb=1))
    with as_one_rank() as backends:
        ok("train", *flags, f"--parallel={parallel}", "--compile=true")
    ok("train", *flags, "--out_dir=plain")
    assert backends == {"gloo"} and len(graphs) == 1
    assert_same_curve("out/my", "plain", 1e-3)


def test_ranks_agree_on_routine_saves_and_hold_their_best(text):
    slow_disk = [("import json\n", "import json, steadygpt.run.saver as s\ns.MAX_SAVE_TIME_SHARE = 0\n")]
    flags = [*TINY, text, "--always_save_checkpoint=auto", "--parallel=fsdp", "--max_iters=8"]
    succeeds(torchrun(2, *flags, script=fork(train=slow_disk) / "train.py"))
    assert saved_steps("out/my") == [8]


def test_a_batch_that_doesnt_divide_lists_values_that_do(text):
    world = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "3", "RANK": "0"}
    result = run(ROOT / "train.py", *TINY, text, env=world)
    assert result.status == 2 and "gradient_accumulation_steps to 3, 6, 9" in result.err


@pytest.mark.parametrize("target", ["launcher", "rank 1"])
def test_a_signal_stops_all_at_one_step(text, target):
    flags = [*TINY, text, "--max_iters=1000000", "--compile=false", "--eval_interval=1000000"]
    job = torchrun(2, *flags, script=fork(train=TELL) / "train.py", cold=True)
    wait_for(lambda: "step 2/" in job.log.read_text(), job)
    os.kill(*(job.pid, signal.SIGTERM) if target == "launcher" else (int(Path("pid1").read_text()), signal.SIGUSR1))
    finish(job, 60)
    assert saved_steps("out/my") == [rows("out/my")[-1]["step"]]


def test_two_nodes_survive_the_kill_of_a_worker(text):
    port = free_port()
    launcher = [*TORCHRUN, "--nnodes=2", "--nproc_per_node=1", "--max-restarts=3", "--rdzv-backend=c10d"]
    launcher += [f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job", fork(train=TELL + AWKWARD) / "train.py"]
    flags = [*TINY, text, "--max_iters=100", "--optimizer=adamw"]
    nodes = [start(*launcher, *flags, "--overwrite=true") for _ in range(2)]
    try:
        wait_for(lambda: saved_steps("out/my"), nodes[0])
        os.kill(int(Path("pid1").read_text()), signal.SIGKILL)
        said = "".join(succeeds(node).err for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert "continuing from" in said
    ok("train", *flags, "--out_dir=one")
    assert_same_curve("out/my", "one", 1e-4)


GATHER = """
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from steadygpt.distributed import gather_full

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (3,))
torch.manual_seed(0)
values = [torch.randn(rows, *rest) for rows in range(1, 8) for rest in ([], [2], [3, 2])]  # some shards are empty
values += [value.to(dtype) for value in values[-3:] for dtype in (torch.bfloat16, torch.int64)]
tensors = [(distribute_tensor(value, mesh, [how]), value) for value in values for how in (Shard(0), Replicate())]
with torch.profiler.profile() as profile:
    for tensor, value in tensors:
        torch.testing.assert_close(gather_full(tensor), value, rtol=0, atol=0)
print(*{event.name for event in profile.events() if "c10d" in event.name})
dist.destroy_process_group()
"""


def test_shards_are_gathered_without_the_collective_that_corrupts_gloos_memory():
    Path("gather.py").write_text(GATHER)
    collectives = succeeds(torchrun(3, script="gather.py")).out
    assert "allgather" in collectives
    assert "coalesced" not in collectives
