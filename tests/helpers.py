import contextlib
import functools
import importlib
import io
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from warm import CAN_FORK, Warm

import train
from bench.training import resolve_without_data
from model import GPT, GPTConfig
from sample import Sampling, generate
from steadygpt.atomic import fingerprint
from steadygpt.convert.hf_tokenizer import tokenizer_file
from steadygpt.data.dataset import open_dataset
from steadygpt.data.loader import Rows
from steadygpt.data.token_files import open_prepared
from steadygpt.data.tokenizer import ByteTokenizer
from steadygpt.device import Device
from steadygpt.distributed import World
from steadygpt.errors import exit_status
from steadygpt.fast.training import speed_up
from steadygpt.keys import DataSettings
from steadygpt.optim.step import GuardedOptimizer
from steadygpt.run.checkpoint import FILES, checkpoint_folders, find_checkpoint

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/fixtures/cases"
SHAPE = {"n_layer": 2, "n_head": 2, "n_embd": 32, "block_size": 32}
DEFAULTS = SHAPE | {"batch_size": 4, "max_iters": 12, "log_interval": 1, "eval_interval": 4, "eval_iters": 2}
DEFAULTS |= {"device": "cpu", "dtype": "float32", "final_eval_tokens": 512}
DEFAULTS |= {"always_save_checkpoint": "true"}  # so that which steps are saved doesn't depend on the clock
DEFAULTS |= {"best_by": "val_loss:min"}  # although so few tokens are scored
TINY = [f"--{key}={value}" for key, value in DEFAULTS.items()]
WORDS = ["the", "king", "and", "queen", "of", "café", "went", "to", "sea", "in", "a", "boat", "with", "42", "crêpes"]
CPU = Device("cpu", "float32")
PASSAGE = (
    "The ferry left the harbour at seven, and by noon we could no longer see the coast. My brother spent the "
    "afternoon reading a book about lighthouses, while I counted the gulls that followed the boat. There were 12 "
    "at first, then 5, and at last only one, which stayed with us until the sun went down behind the islands."
)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def prose(lines=400, seed=0):
    """Sentences in which each word has two likely successors, so that there is something to learn."""
    chance, text = random.Random(seed), ""
    for _ in range(lines):
        at = chance.randrange(len(WORDS))
        text += " ".join(WORDS[(at := at + chance.choice([1, 1, 1, 4])) % 15] for _ in range(chance.randint(1, 9)))
        text += ".\n"
    return text


def merged(arguments):
    """A later flag replaces a TINY one with the same key."""
    arguments = list(map(str, arguments))
    keys = [argument.partition("=")[0] for argument in arguments]
    return [a for i, a in enumerate(arguments) if a not in TINY or keys[i] not in keys[i + 1 :]]


def call(script, *arguments):
    """A script's main() in this process. A run's closing sample is cut short: it takes longer than the run."""
    module = importlib.import_module("data.prepare" if script == "prepare" else script)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("os.fsync"))  # only a power cut would tell
        if script == "train":
            sampling = module.Sampling
            stack.enter_context(
                mock.patch.object(module, "Sampling", lambda **s: sampling(**s | {"max_new_tokens": 12}))
            )
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        status = exit_status(lambda: module.main(merged(arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def ok(script, *arguments):
    result = call(script, *arguments)
    assert result.status == 0, result.err
    return result


def refused(script, *arguments):
    result = call(script, *arguments)
    assert (result.status, result.out) == (2, ""), result
    return result.err


def start(*arguments, env=(), cold=False, largest_file=None, **options):
    """Python in a process of its own. Its stderr goes to a file, at `.log`."""
    log = Path(f"stderr-{time.monotonic_ns()}.log").absolute()
    arguments, environment = merged(arguments), os.environ | {"PYTHONPATH": str(ROOT)} | dict(env)
    with log.open("w") as file:
        is_plain_script = any(word.endswith(".py") for word in arguments) and dict(env).keys() <= {"PYTHONPATH"}
        if cold or options or not (is_plain_script and CAN_FORK):
            streams = {"stdout": subprocess.PIPE, "stderr": file, "text": True}
            process = subprocess.Popen([sys.executable, *arguments], env=environment, **streams | options)
        else:
            process = Warm(arguments, environment, log, largest_file)
    process.log = log
    return process


def finish(process, seconds=180):
    try:
        out, _ = process.communicate(timeout=seconds)
    finally:
        process.terminate()
    return Result(process.returncode, out, process.log.read_text())


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def wait_for(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.terminate()
            raise AssertionError(process.log.read_text())
        time.sleep(0.01)


def fork(*examples, **edits):
    """A clone with some of examples/ applied, and then text replaced, as `model=[(old, new)]`. Returns its folder."""
    folder = Path("fork")
    for name in ("steadygpt", "configs"):
        shutil.copytree(ROOT / name, Path(folder, name), dirs_exist_ok=True)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)
    for name in examples:
        subprocess.run(["git", "apply", ROOT / f"examples/{name}.patch"], cwd=folder, check=True)
    for name, pairs in edits.items():
        code = (folder / f"{name}.py").read_text(encoding="utf-8")
        for old, new in pairs:
            assert code.count(old) == 1, old
            code = code.replace(old, new)
        (folder / f"{name}.py").write_text(code, encoding="utf-8")
    return folder


@contextlib.contextmanager
def scripts_of(folder):
    """Run a copy's scripts in this process, which spares each command torch's import."""
    names = ("model", "train", "sample", "eval", "export")
    own = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        with mock.patch("sys.path", [str(folder.absolute()), *sys.path]):
            yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(own)


def on_two_processes(script, *arguments):
    launcher = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--standalone", "--nproc_per_node=2"]
    launcher += ["--run-path", "--start-method=fork"]  # so that the workers needn't import torch
    result = run(*launcher, script, *arguments)
    assert result.status == 0, result.err
    return result


def rows(folder, having="loss"):
    found = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if k not in ("elapsed", "tokens_per_s")} for row in found if having in row]


def saved_steps(folder):
    return sorted(checkpoint_folders(Path(folder)))


def state(folder):
    """The bytes of a run's last weights and optimizer state, hashed, and where it stands."""
    last = find_checkpoint(Path(folder), "last", FILES[1:])
    return last.manifest["files"], last.manifest["progress"] | {"elapsed": 0}


def rewrite_checkpoint(folder, **progress):
    """Make a run's last checkpoint, with its progress changed, the only one."""
    last = find_checkpoint(Path(folder), "last", ())
    manifest = {key: value for key, value in last.manifest.items() if key != "checksum"}
    manifest["progress"] |= progress
    (last.folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": fingerprint(manifest)}))
    for other in set(checkpoint_folders(Path(folder)).values()) - {last.folder}:
        shutil.rmtree(other)
    last.folder.rename(last.folder.with_name(f"step_{manifest['progress']['step']}"))


def recorded(folder):
    return json.loads(Path(folder, "run.json").read_bytes())["settings"]


def weights_under(folder):
    """The bytes of every model saved anywhere under a folder."""
    return {path.read_bytes() for path in Path(folder).rglob("model.safetensors")}


def random_model(vocab_size=70, **config):
    """Every weight is random: a fresh model's zeros would hide faults."""
    torch.manual_seed(0)
    model = GPT(GPTConfig(**SHAPE | config, vocab_size=vocab_size))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model.eval()


def gradients(model, loss):
    return torch.cat(
        [grad.flatten() for grad in torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])]
    )


def operations(work):
    """The names of all that torch ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        work()
    return {event.key for event in trace.key_averages()}


@contextlib.contextmanager
def as_one_rank():
    """One process that takes the paths of several. Yields the backends over which Muon then trades its matrices."""
    backends = set()

    def noting(collective):
        return lambda *args, **kwargs: backends.add(torch.distributed.get_backend()) or collective(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NCCL_SOCKET_IFNAME": "lo"}
        stack.enter_context(mock.patch.dict(os.environ, address))
        stack.enter_context(mock.patch.object(World, "is_parallel", True))
        for name in ("all_gather", "all_to_all_single"):
            stack.enter_context(mock.patch.object(torch.distributed, name, noting(getattr(torch.distributed, name))))
        yield backends


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__"}
        return function(*args, **kwargs or {})


class NoValueDependentOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags), op
        return op(*args, **kwargs or {})


def generated(model, prompt, device=CPU, **settings):
    return torch.cat(list(generate(model, prompt, Sampling(**settings), device)), dim=1).tolist()


def stock_folder(kind, shard="1GB", **options):
    """A random model, as transformers itself saves it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32, "max_position_embeddings": 48}
    shape |= {} if kind == "gpt2" else {"intermediate_size": 40, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(kind, vocab_size=257, eos_token_id=256, bos_token_id=256, **shape | options)
    model = AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight) * 0.1)
    model.save_pretrained("stock", max_shard_size=shard)
    Path("stock/tokenizer.json").write_text(json.dumps(tokenizer_file(ByteTokenizer({"kind": "byte"}))))
    return model


def settings_for(model, device=CPU, **values):
    shape = {key: getattr(model.config, key) for key in ("arch", "block_size", "vocab_size", "plain_path")}
    return resolve_without_data(shape | {"n_embd": 32} | values, device)


def with_fast_paths(model, device=CPU, pretrained=False, **values):
    """They are checked and added at its first call in train mode."""
    speed_up(model, settings_for(model, device, **values), device, pretrained)
    return model


def optimizer_for(model, dtype="float32", optimizers=None, **values):
    """train.py's own optimizers, or others, behind the guard."""
    device = Device("cpu", dtype)
    cfg = settings_for(model, device, **values)
    return GuardedOptimizer(model, optimizers or train.make_optimizers(model, cfg, device, World()), cfg, World())


def step_on(model, optimizer, tokens, targets, device=CPU, lr=0.01, **values):
    cfg = settings_for(model, device, **values)
    return functools.partial(train.train_step, model, optimizer, [(tokens, targets, None)], lr, cfg, device, World())


def apply_gradients(optimizer, lr=0.01):
    """The end of train_step, on gradients that a test has made. Returns their norm."""
    optimizer.unscale_gradients()
    norm = optimizer.clip_gradients(1.0)
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
    optimizer.step(torch.ones_like(norm), norm)
    optimizer.zero_grad()
    return norm


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(handler):
    handler.log_message = lambda *_: None
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, limits or sparse files")


def slow_except(cases, *fast):
    """Test cases, of which `make test` runs only the `fast` ones."""
    return [pytest.param(case, marks=() if case in fast else pytest.mark.slow) for case in cases]


def needs_llama_cpp(test):
    skip = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on PATH")
    return pytest.mark.slow(skip(test))


@contextlib.contextmanager
def llama_server(model):
    """On loopback: llama-completion can exit before it has printed all of its text. Yields a function that posts."""
    port = free_port()
    options = f"--host 127.0.0.1 --port {port} -t 1 -np 1 -c 512 -ctk f32 -ctv f32 -fa off --jinja"

    def ask(path, **body):
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None)
            return json.load(connection.getresponse())

    def ready():
        with contextlib.suppress(ConnectionError):
            return ask("/health").get("status") == "ok"

    with (
        open("llama.log", "w") as log,
        subprocess.Popen(["llama-server", "-m", model, *options.split()], stdout=log, stderr=log) as server,
    ):
        server.log = Path(log.name)
        try:
            wait_for(ready, server)
            yield ask
        finally:
            server.kill()


def shard(ids, magic=20240520, dtype="<u2"):
    """A token file of llm.c's."""
    return np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + np.array(ids, dtype).tobytes()


def write_records(name, records):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def documents_of(split):
    """Each one's inputs, and the targets that the loss counts, as training's own batches hold them."""
    rows, found = Rows(split, "bucketed", 4096, 1 << 20), []
    for row in sorted(rows.spread(rows.count)):
        batch = rows.assemble([row])
        found.append((batch.inputs[0].tolist(), batch.targets[batch.targets >= 0].tolist()))
    return found


class Read:
    """What data/prepare.py makes of a dataset: each side's documents, what the loss counts of them, and its notices."""

    def __init__(self, dataset, *flags):
        result = ok("prepare", f"--dataset={dataset}", *flags)
        self.data, self.said = open_prepared(Path(result.json["folder"])), result.err
        decode = self.data.tokenizer.decode
        sides = [documents_of(split) for split in (self.data.train, self.data.val)]
        self.train, self.val = ([decode(ids) for ids, _ in side] for side in sides)
        self.all = self.train + self.val
        self.scored = {decode(ids): decode(targets) for side in sides for ids, targets in side}


def read_whole(dataset, **keys):
    """Each document's text, and what the loss counts of it, with nothing held out."""
    data = open_dataset(DataSettings(str(dataset), **keys), whole=True)
    return [(data.tokenizer.decode(ids), data.tokenizer.decode(targets)) for ids, targets in documents_of(data.val)]
