import contextlib
import copy
import warnings

import pytest
import torch
from helpers import CPU, gradients, random_model, with_fast_paths
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from model import GPT, IGNORE, add_loss
from steadygpt.device import Device
from steadygpt.fast.chunked_loss import centre_head, use_chunked_loss
from steadygpt.fast.compile import wrap_in_training


class Capped(GPT):
    def logits(self, x):
        return 2 * torch.tanh(super().logits(x) / 2)


class Smoothed(GPT):
    def loss(self, x, targets):
        logits = self.logits(x).float().flatten(0, 1)
        return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum", label_smoothing=0.1)


class ReadsTheHeadTwice(GPT):
    def logits(self, x):
        return super().logits(x) + super().logits(x.roll(1, -1)) * self.head.weight[0, 0] * self.norm.weight.mean()


class WithTerms(GPT):
    def loss(self, x, targets):
        add_loss(self, "z", 0.1 * self.logits(x).float().logsumexp(-1).square())
        return super().loss(x, targets)

    def features(self, *args):
        x = super().features(*args)
        add_loss(self, "size", x.abs().mean())
        return x


class AddsAMean(GPT):
    def loss(self, x, targets):
        return super().loss(x, targets) + 1e-4 * self.logits(x).logsumexp(-1).square().mean()


class WeighsRowsByTheirTargets(GPT):
    def loss(self, x, targets):
        add_loss(self, "z", 0.1 * self.logits(x).logsumexp(-1).square().mean())
        return super().loss(x, targets)


class LooksAlongTheRow(GPT):
    def loss(self, x, targets):
        late = targets.masked_fill(torch.arange(targets.size(1)) < 16, IGNORE)
        return super().loss(x, late) + 0.1 * super().loss(x[:, :-1], targets[:, 1:])


class ComparesRows(GPT):
    def loss(self, x, targets):
        return super().loss(x, targets) + (x - x.roll(1, 0)).square().sum()


class KeepsABlocksOutput(GPT):
    def features(self, *args):
        self.kept = super().features(*args)
        return self.kept

    def loss(self, x, targets):
        return super().loss(x, targets) + self.kept.abs().mean() * targets.numel()


def compare(kind, device=CPU, tolerance=1e-5, frozen_head=False, **config):
    """Asserts that the fast model follows the plain one. Returns the most rows that its head took at once."""
    fast, plain = models = [random_model(4200, **config).train() for _ in range(2)]
    for model in models:
        model.__class__ = kind
        model.head.requires_grad_(not frozen_head)
    with_fast_paths(fast, device)
    tokens, rows = torch.randint(4200, (35, 32), generator=torch.Generator().manual_seed(0)), []
    targets = tokens.flip(1).masked_fill(tokens < 1000, IGNORE)
    fast.head.register_forward_hook(lambda module, inputs, logits: rows.append(logits.shape[:-1].numel()))
    with device.autocast():
        loss = fast(tokens, targets)
    expected = plain(tokens, targets)
    found, wanted = gradients(fast, loss / 7), gradients(plain, expected / 7)
    assert_close((loss, fast.loss_terms), (expected, plain.loss_terms), rtol=tolerance, atol=0)
    assert (found - wanted).norm() < tolerance * wanted.norm()
    return max(rows)


@pytest.mark.parametrize("lean", [True, False])
@pytest.mark.parametrize("kind", [GPT, Capped, Smoothed, ReadsTheHeadTwice, WithTerms, LooksAlongTheRow])
def test_the_chunked_loss_is_the_models_own(kind, lean, capsys, monkeypatch):
    if not lean:  # as on a GPU
        monkeypatch.setattr("steadygpt.fast.chunked_loss.lean_operations_apply", lambda *_: False)
    assert compare(kind) == 512 and not capsys.readouterr().err


@pytest.mark.parametrize("options", [{"arch": "gpt2"}, {"frozen_head": True}], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_the_chunked_loss_with_a_tied_or_frozen_head(options, dtype, tolerance):
    assert compare(GPT, Device("cpu", dtype), tolerance, **options) == 512


@pytest.mark.parametrize("kind", [GPT, Capped, WithTerms])
def test_the_chunks_of_an_fp16_run_are_the_models_own_and_count_no_term_twice(kind, capsys, monkeypatch):
    monkeypatch.setattr(Device, "autocast", lambda self: contextlib.nullcontext())  # fp16 is slow on a CPU
    assert compare(kind, Device("cpu", "float16")) == 512 and not capsys.readouterr().err


def test_in_fp16_the_chunks_keep_no_logits_and_obey_the_loss_scale():
    model, tokens, kept = random_model(300).train(), torch.zeros(8, 32, dtype=torch.int64), []
    model.norm.weight.data *= 1000  # so that without the scale a chunk's gradient for the head overflows
    model.head.weight.data /= 1000
    use_chunked_loss(model, 64, "float16")
    noting = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape[-1:]) or x, lambda x: x)
    with Device("cpu", "float16").autocast(), noting:
        loss, unscaled = model(tokens, tokens), model(tokens, tokens)
    assert kept and (300,) not in kept
    assert gradients(model, loss / 64).isfinite().all() and not gradients(model, unscaled).isfinite().all()


def test_the_lean_operations_are_the_ones_that_run():
    model, tokens = random_model(4200).train(), torch.randint(4200, (35, 32))
    with_fast_paths(model)
    model(tokens, tokens)  # the first call, which is checked
    with torch.profiler.profile() as trace:
        model(tokens, tokens)
    calls = {event.key: event.count for event in trace.key_averages()}
    assert calls["HeadProductBackward"] == calls["SummedCrossEntropyBackward"] == 3


@pytest.mark.parametrize("kind", [AddsAMean, WeighsRowsByTheirTargets, ComparesRows, KeepsABlocksOutput])
def test_it_falls_back_for_a_loss_that_is_no_sum_over_rows(kind, capsys):
    assert compare(kind) == 35 * 32 and capsys.readouterr().err.count("the chunked loss falls back") == 1


@pytest.mark.parametrize("as_buffer", [False, True])
def test_it_falls_back_when_the_model_is_given_a_tensor_of_the_whole_batch_later_in_the_run(as_buffer, capsys):
    class Weighted(GPT):
        def loss(self, x, targets):
            return super().loss(x if self._weights is None else x * self._weights, targets)

    fast, plain = models = [random_model(4200, block_size=512).train() for _ in range(2)]
    tokens, weights = torch.randint(4200, (3, 512)), torch.rand(3, 512, 1)
    for model in models:
        model.__class__ = Weighted
        (model.register_buffer if as_buffer else model.__setattr__)("_weights", None)
    with_fast_paths(fast)(tokens, tokens)
    assert not capsys.readouterr().err
    fast._weights = plain._weights = weights
    assert_close(fast(tokens, tokens), plain(tokens, tokens))
    assert "_weights holds the whole batch" in capsys.readouterr().err


@pytest.mark.slow
def test_a_loss_with_terms_is_traced_as_it_would_be_for_a_gpu(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def with_compiled_loss(model, device):
        wrap_in_training(model, "loss", lambda loss: torch.compile(loss, backend=backend))
        use_chunked_loss(model, 512, "float32")

    monkeypatch.setattr("steadygpt.fast.chunked_loss.lean_operations_apply", lambda *_: False)
    monkeypatch.setitem(globals(), "with_fast_paths", with_compiled_loss)
    compare(WithTerms)
    assert any("cross_entropy" in graph and "logsumexp" in graph for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("pretrained", [False, True])
def test_the_compiled_loss_keeps_the_logits_in_half_precision_alone(pretrained):
    """By the compiler's own split into a forward and a backward pass, which is the same for a GPU."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.compile_fx import partition_fn
    from torch._inductor.decomposition import select_decomp_table

    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph, partition_fn=partition_fn, decompositions=select_decomp_table()
    )
    model, targets = random_model(4200).train(), torch.randint(4200, (8, 32))
    if pretrained:
        centre_head(model)
    torch.compiler.reset()
    loss = torch.compile(model.loss, backend=backend, fullgraph=True)
    with warnings.catch_warnings(action="ignore"), Device("cpu", "bfloat16").autocast():
        value = loss(torch.randn(8, 32, 32, requires_grad=True), targets)  # torch 2.11 frees what it saved with it
    kept = value.grad_fn.saved_tensors
    assert [tensor.dtype for tensor in kept if tensor.numel() >= 8 * 32 * 4200] == [torch.bfloat16]


def test_plain_path_switches_it_off(capsys):
    assert compare(GPT, plain_path=True) == 35 * 32 and not capsys.readouterr().err


def test_a_pretrained_head_far_from_zero_stays_precise_in_bf16():
    model, tokens, device = random_model(), torch.randint(70, (2, 32)), Device("cpu", "bfloat16")
    model.head.weight.data += 20 * torch.randn(32)  # shifts each position's logits alike, as in GPT-2
    expected, errors = model(tokens).log_softmax(-1), []
    for pretrained in (False, True):
        with_fast_paths(model, device, pretrained)
        with device.autocast():
            errors.append((model(tokens).float().log_softmax(-1) - expected).abs().mean())
    assert errors[1] < 0.02 < 0.1 < errors[0]


@pytest.mark.parametrize("wrapping", ["compile", "activation_checkpointing"])
def test_a_deep_copy_runs_its_own_weights(wrapping, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, options: function)
    model, tokens = random_model(4200).train(), torch.randint(4200, (35, 32))
    with_fast_paths(model, Device("cpu", "bfloat16"), pretrained=True, **{wrapping: True})(tokens, tokens)
    assert "forward" in vars(model.blocks[0])
    clone, expected = copy.deepcopy(model), model(tokens, tokens)
    for p in model.parameters():
        nn.init.zeros_(p)
    assert clone(tokens, tokens) == expected
    assert_close(clone.eval()(tokens, tokens), expected)


def test_recomputing_a_block_counts_nothing_twice():
    def with_memory(module, inputs, output):
        output = output * (1 + module.level).cos()
        module.level = module.level + 1
        add_loss(module, "size", output.square().mean())
        return output

    found = []
    for recomputed in (False, True):
        model, tokens = random_model().train(), torch.arange(16).view(2, 8)
        model.blocks[0].attn.register_buffer("level", torch.zeros(()))
        model.blocks[0].attn.register_forward_hook(with_memory)
        with_fast_paths(model, activation_checkpointing=recomputed)
        found.append((gradients(model, model(tokens, tokens)), copy.deepcopy(model).blocks[0].attn.level))
    assert_close(found[1], found[0])
