"""The patches in examples/ that change the model or the objective. Each is held to a reference that is written here."""

import copy
import importlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import TINY, fork, ok, on_two_processes, prose, refused, rows, scripts_of, slow_except, state
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from model import GPT, GPTConfig
from sample import draw
from steadygpt import LanguageModel
from steadygpt.convert.load import load_saved
from steadygpt.data.dataset import open_dataset
from steadygpt.data.loader import Rows
from steadygpt.fast import attention
from steadygpt.fast.chunked_loss import HeadProduct
from steadygpt.keys import DataSettings

# Rows long enough for attention in strips, and more of them than one chunk of the loss.
SETUP = "--block_size=256 --batch_size=3 --max_iters=5 --learning_rate=0.02 --weight_decay=0 --final_eval_tokens=9999"
SETUP = [*TINY, "--dataset=my.txt", "--mlp_width=32", "--warmup_iters=0", "--decay_fraction=1", *SETUP.split()]
RARE = "".join(map(chr, range(0x4E00, 0x5E10)))  # takes the vocabulary past 4,096


class Reference:
    """Plain torch, on the stock model. A subclass says in its own way what its edit means."""

    flags = "--optimizer=adamw"

    def __init__(self, config):
        self.model = GPT(GPTConfig(**{key: config[key] for key in vars(GPTConfig())}))
        self.result, self.terms = self.model, {}

    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0)

    def logits(self, model, tokens):
        return model(tokens)

    def loss(self, batch, step, tokenizer):
        logits = self.logits(self.model, batch.inputs)
        return F.cross_entropy(logits.mT, batch.targets, ignore_index=-1) + self.added(logits, batch.targets >= 0)

    def added(self, logits, counted):
        return 0

    def after_step(self):
        pass


class SoftCap(Reference):
    example, flags = "soft_cap", "--optimizer=adamw --cap=1.5"

    def logits(self, model, tokens):
        return 3 * torch.sigmoid(model(tokens) / 0.75) - 1.5


class ZLoss(Reference):
    example = "z_loss"

    def added(self, logits, counted):
        self.terms = {"z_loss": 1e-4 * (logits[counted].exp().sum(-1).log() ** 2).mean()}
        return self.terms["z_loss"]


class Window(Reference):
    example, flags = "sliding_window", "--optimizer=adamw --window=3"

    def __init__(self, config):
        super().__init__(config)
        self.model.blocks[0].attn.attend = self.attend

    @staticmethod
    def attend(q, k, v, **_):
        band = torch.ones(q.size(2), q.size(2)).tril().triu(-2)
        return (q @ k.mT / q.size(-1) ** 0.5 + band.log()).softmax(-1) @ v


class DenseExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4, bias=False)
        self.up, self.down = (nn.Parameter(torch.zeros(4, 32, 32)) for _ in range(2))

    def forward(self, x):
        shares = self.router(x).softmax(-1)
        chosen = (shares == shares.amax(-1, keepdim=True)).float()
        self.balance = 0.04 * shares @ chosen.mean((0, 1))
        outputs = torch.einsum("bteh,ech->btec", F.silu(torch.einsum("btc,ehc->bteh", x, self.up)), self.down)
        return ((chosen * shares)[..., None] * outputs).sum(2)


class Experts(Reference):
    example = "experts"

    def __init__(self, config):
        super().__init__(config)
        for block in self.model.blocks:
            block.mlp = DenseExperts()

    def added(self, logits, counted):
        self.terms = {"balance": sum(block.mlp.balance[counted].mean() for block in self.model.blocks)}
        return self.terms["balance"]


class RMSprop(Reference):
    example, flags = "rmsprop", "--optimizer=rmsprop"

    def optimizer(self):
        return torch.optim.RMSprop(self.model.parameters())


class Average(Reference):
    example, flags = "weight_average", "--optimizer=adamw --ema_decay=0.75"

    def optimizer(self):
        self.result = copy.deepcopy(self.model)
        return super().optimizer()

    def after_step(self):
        live, average = self.model.state_dict(), self.result.state_dict()
        self.result.load_state_dict({name: 0.75 * average[name] + 0.25 * live[name] for name in live})


class Reward(Reference):
    """It is given the run's own rollouts, since rounding can change a draw."""

    example, flags = "reward", "--init_from=base"

    def loss(self, batch, step, tokenizer):
        tokens = torch.tensor([sample.prompt_ids + sample.completion_ids for sample in self.rollouts[step]])
        rewards = (tokens[:, 4:] == int(tokenizer.encode("e")[0])).sum(1).float()
        self.terms = {"reward": rewards.mean()}
        nats = F.cross_entropy(self.model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")[:, 3:].mean(1)
        return ((rewards - rewards.mean()) * nats).mean()


EDITS = [SoftCap, ZLoss, Window, Experts, RMSprop, Average, Reward]


def train_reference(reference, data, logged):
    optimizer, split = reference.optimizer(), Rows(data.train, "stream", 256, data.tokenizer.vocab_size)
    for step, row in enumerate(logged):
        batch = split.assemble([split.training_row(3 * step + i, 1337, 3) for i in range(3)])
        loss = reference.loss(batch, step, data.tokenizer)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(reference.model.parameters(), 1.0)
        expected = {name: value.item() for name, value in (reference.terms | {"loss": loss, "grad_norm": norm}).items()}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=2e-3)
        if step == 0:  # before rounding can grow, even a small term must show
            assert row["loss"] == pytest.approx(expected["loss"], abs=5e-5)
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 5)
        optimizer.step()
        optimizer.zero_grad()
        reference.after_step()


@pytest.mark.parametrize("plain", slow_except([False, True], False), ids=["fast", "plain"])
@pytest.mark.parametrize("large", slow_except([False, True], True), ids=["small", "large"])
@pytest.mark.parametrize("kind", slow_except(EDITS, SoftCap, Window), ids=lambda kind: kind.__name__)
def test_training_validation_resuming_and_sampling_obey_an_edit(kind, large, plain, monkeypatch):
    monkeypatch.setattr("steadygpt.fast.inference.SMALL", 0)  # so that sampling swaps the layers
    strips, head = mock.Mock(wraps=attention.strips), mock.Mock(wraps=HeadProduct.apply)
    monkeypatch.setattr(attention, "STRIPS", attention.STRIPS._replace(run=strips))
    monkeypatch.setattr(HeadProduct, "apply", head)
    rollouts, sample = [], LanguageModel.sample

    def recorded_sample(lm, *args, **options):
        samples = sample(lm, *args, **options)
        if lm.model.training:
            rollouts.append(samples)
        return samples

    monkeypatch.setattr(LanguageModel, "sample", recorded_sample)
    Path("my.txt").write_text(prose(300) + (RARE if large else "") + prose(150, 1), encoding="utf-8")
    flags = [*SETUP, *kind.flags.split(), f"--plain_path={plain}"]
    if kind is Reward:
        ok(
            "train",
            *TINY,
            "--dataset=my.txt",
            "--mlp_width=32",
            "--max_iters=30",
            "--eval_interval=30",
            "--out_dir=base",
        )
    with scripts_of(fork(kind.example)):
        said = ok("train", *flags, "--stop_at=2").err
        said += ok("train", *flags, "--out_dir=whole").err + ok("train", *flags).err
        evaluated = ok("eval", "--checkpoint=last", f"--plain_path={plain}")
        with mock.patch("sample.draw", wraps=draw) as drawing:
            options = "--checkpoint=last --start=the --num_samples=1 --max_new_tokens=12 --dtype=float32 --json"
            sampled = ok("sample", *options.split(), f"--plain_path={plain}")
        config, edited = load_saved("whole").config, importlib.import_module("model")
        torch.manual_seed(1337)
        start = load_saved("base").weights if kind is Reward else edited.GPT(edited.GPTConfig(**config)).state_dict()

    # The fast paths ran just where they should, and none fell back.
    chunked = any(call.args[0].shape[:2] == (2, 256) for call in head.call_args_list)
    assert chunked == (large and not plain and kind is not Reward)  # whose rows are short
    assert any(call.args[0].q.shape[:3] == (3, 2, 256) for call in strips.call_args_list) == (
        not plain and kind is not Reward
    )
    assert "falls back" not in said + evaluated.err + sampled.err
    # Resuming.
    assert state("out/my") == state("whole") and rows("out/my", "step") == rows("whole", "step")
    # Training.
    reference, data = kind(config), open_dataset(DataSettings("my.txt"))
    reference.model.load_state_dict(start)
    reference.rollouts = rollouts[2:7]  # those of the unbroken run
    train_reference(reference, data, rows("out/my"))
    saved, expected = load_file("out/my/checkpoints/step_5/model.safetensors"), reference.result.state_dict()
    gap, way = (sum((expected[name] - other[name]).square().sum() for name in saved) for other in (saved, start))
    assert gap < 1e-3 * way
    # Validation, which is plain cross-entropy.
    reference.result.load_state_dict(saved)
    ids = torch.tensor(data.val.read(0, data.val.length).tolist())
    logits = torch.cat([reference.logits(reference.result, window[None])[0] for window in ids[:-1].split(256)])
    loss = pytest.approx(F.cross_entropy(logits, ids[1:]).item(), abs=2e-5)
    assert rows("out/my", "val_loss")[-1]["val_loss"] == loss and evaluated.json["loss"] == loss
    # Sampling.
    tokens = torch.tensor([data.tokenizer.encode_prompt("the") + sampled.json["tokens"][:-1]])
    drawn_from = torch.cat([call.args[0] for call in drawing.call_args_list])
    assert_close(drawn_from, reference.logits(reference.result, tokens)[0, 2:], atol=1e-4, rtol=1e-4)


COMPATIBLE = ["soft_cap", "z_loss", "sliding_window", "experts", "weight_average"]  # they apply to one copy


TOGETHER = [*TINY, "--dataset=my.txt", "--documents=line", "--cap=3", "--window=4", "--ema_decay=0.5", "--max_iters=6"]


def follows(folder, reference, tolerance):
    for found, expected in zip(rows(folder, "step"), rows(reference, "step"), strict=True):
        assert found | {"pad_fraction": 0} == pytest.approx(expected | {"pad_fraction": 0}, rel=tolerance)


@pytest.mark.slow
def test_the_edits_together_compiled_and_recomputed(text, monkeypatch):
    """Traced and differentiated as ever, but with no C++ built: that takes long, and another test covers it."""
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda function, options: real_compile(function, backend=backend))
    # Dense routing, which compiles into one graph.
    sparse = "y[mine] = gate[mine][:, None] * F.linear(F.silu(F.linear(x[mine], up)), down)"
    dense = "y = y + (gate * mine)[..., None] * F.linear(F.silu(F.linear(x, up)), down)"
    with scripts_of(fork(*COMPATIBLE, model=[(sparse, dense)])):
        assert "failed" not in ok("train", *TOGETHER, "--compile=true", "--activation_checkpointing=true").err
        assert len(graphs) == 1  # which both layers share, though only one has a window
        ok("train", *TOGETHER, "--plain_path=true", "--out_dir=plain")
    follows("out/my", "plain", 1e-3)


@pytest.mark.slow
def test_the_edits_together_move_between_ddp_fsdp_and_one_process(text):
    unused = "        self.initialize()", "        self.unused = nn.Linear(2, 2)\n        self.initialize()"
    beside_muon = "AdamW(others, betas, fused)", "torch.optim.RMSprop(others, alpha=0.5)"
    script = fork(*COMPATIBLE, model=[unused], train=[beside_muon]) / "train.py"
    flags = [
        *TOGETHER,
        "--optimizer=muon",
        "--learning_rate=0.003",
        "--batch_size=2",
        "--gradient_accumulation_steps=2",
    ]
    for more in (["--stop_at=2"], ["--stop_at=5", "--parallel=fsdp"]):
        assert "falls back" not in on_two_processes(script, *flags, *more).err
    with scripts_of(script.parent):
        ok("train", *flags)
        ok("train", *flags, "--out_dir=one")
    follows("out/my", "one", 1e-3)


def test_a_new_optimizer_never_falls_through_to_another(text):
    with scripts_of(fork(train=[('"muon", "adamw"]', '"muon", "adamw", "rmsprop"]')])):
        assert "no default learning rate" in refused("train", *TINY, text, "--optimizer=rmsprop")
        assert "is not implemented" in refused("train", *TINY, text, "--optimizer=rmsprop", "--learning_rate=1e-3")
    assert not Path("out").exists()


def test_state_that_a_checkpoint_lacks_is_refused(text):
    ok("train", *TINY, text, "--stop_at=2")
    with scripts_of(fork("weight_average")):
        assert "no state called live" in refused("train", "--init_from=resume")


def test_a_term_added_straight_to_the_loss_stays_out_of_validation(text):
    ok("train", *TINY, text, "--out_dir=stock")
    with scripts_of(fork(model=[('reduction="sum")', 'reduction="sum") + 5.0 * targets.numel()')])):
        ok("train", *TINY, text)
    assert rows("out/my", "val_loss") == rows("stock", "val_loss")
    assert rows("out/my")[0]["loss"] == pytest.approx(rows("stock")[0]["loss"] + 5)
