import pytest
import torch
from helpers import gradients, random_model, with_fast_paths
from torch.nn import functional as F

from model import GPT
from steadygpt.device import Device
from steadygpt.fast.attention import (
    CAUSAL,
    FLASH,
    FLEX,
    ONE_TOKEN,
    REPEATED_HEADS,
    STACKED_HEADS,
    STRIPS,
    WRITTEN_OUT,
    FastAttention,
)


def watched(kernel, ran):
    return kernel._replace(run=lambda call: ran.append(kernel.name) or kernel.run(call))


def mask_of(kind, length):
    query, key = torch.arange(length)[:, None], torch.arange(length)
    if kind == "packed":
        return torch.stack([(key <= query) & (key // n == query // n) for n in (6, 100)])[:, None]
    return ((key <= query) & (key > query - (5 if kind == "window" else length)))[None, None]


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize(
    ("kernel", "masks", "length", "dtype", "tolerance"),
    [
        (WRITTEN_OUT, "causal packed window", 24, torch.bfloat16, 0.03),
        (ONE_TOKEN, "causal packed window", 40, torch.bfloat16, 0.05),
        (STRIPS, "causal packed window", 259, torch.float32, 1e-5),
        (STRIPS, "packed", 515, torch.bfloat16, 0.03),
        (FLASH, "causal", 24, torch.float32, 1e-5),
        (CAUSAL, "causal", 24, torch.float32, 1e-5),
        (STACKED_HEADS, "causal packed window", 40, torch.float32, 1e-5),
        (REPEATED_HEADS, "packed", 24, torch.float32, 1e-5),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_each_kernel_equals_the_plain_call(kernel, masks, length, dtype, tolerance, kv_heads, scale):
    torch.manual_seed(0)
    queries = 1 if kernel in (ONE_TOKEN, STACKED_HEADS) else length
    shapes = [(2, 4, queries, 16), (2, kv_heads, length, 16), (2, kv_heads, length, 16)]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for kind in masks.split():
        ran, options = [], {"attn_mask": mask_of(kind, length)[:, :, -queries:], "scale": scale, "enable_gqa": True}
        outputs = (
            FastAttention([watched(kernel, ran)])(*inputs, **options),
            F.scaled_dot_product_attention(*inputs, **options),
        )
        assert ran == ([] if kernel in (REPEATED_HEADS, STACKED_HEADS) and kv_heads == 4 else [kernel.name])
        for found, expected in zip(
            *((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in outputs), strict=True
        ):
            assert found.shape == expected.shape and (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["causal", "packed", "window"])
def test_flex_attention_follows_the_models_mask_in_one_graph(kind):
    """A CPU has no backward pass for it."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 200, 16) for heads in (4, 2, 2))
    options, graphs = {"attn_mask": mask_of(kind, 200), "scale": 0.7, "enable_gqa": True}, []
    torch.compiler.reset()
    traced = torch.compile(
        FastAttention([FLEX]), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    found, expected = traced(q, k, v, **options), F.scaled_dot_product_attention(q, k, v, **options)
    assert "flex_attention" in graphs[0].code and (found - expected).norm() < 1e-5 * expected.norm()


def test_a_call_that_no_kernel_knows_goes_to_torch():
    ran, (q, k, v) = [], torch.randn(3, 2, 2, 8, 16).bfloat16()
    quick = FastAttention([watched(WRITTEN_OUT, ran)])
    for options in ({"is_causal": True}, {"attn_mask": torch.randn(1, 2, 8, 8).bfloat16()}, {}):
        assert torch.equal(quick(q, k, v, **options), F.scaled_dot_product_attention(q, k, v, **options))
    assert not ran


def edited(visible, **config):
    model = random_model(**config)
    model.__class__ = type("Edited", (GPT,), {"visible": visible})
    return model


def kernels_of(model):
    return [kernel.name for kernel in model.blocks[0].attn.attend.kernels]


@pytest.mark.parametrize("packed", [False, True])
def test_flash_attention_falls_back_for_a_window_longer_than_the_first_batch(packed, capsys, monkeypatch):
    monkeypatch.setattr("steadygpt.fast.training.candidates", lambda *_, **__: [FLASH, REPEATED_HEADS])
    tokens = torch.arange(16).view(2, 8)
    for window, kept in ((99, [FLASH, REPEATED_HEADS]), (31, [REPEATED_HEADS])):
        model = edited(lambda self, layer, q, k, start, n=window: (k <= q) & (k >= start) & (k > q - n * 9**layer))
        with_fast_paths(model).train()(tokens, tokens, tokens % 4 if packed else None)
        assert kernels_of(model) == [kernel.name for kernel in kept]
    assert capsys.readouterr().err.count("flash attention falls back") == 1


def test_strips_fall_back_for_a_model_that_sees_ahead(capsys):
    fast, plain = (edited(lambda self, layer, q, k, start: k <= q + 2, block_size=256) for _ in range(2))
    with_fast_paths(fast)
    tokens = torch.randint(70, (1, 256))
    torch.testing.assert_close(fast.train()(tokens), plain(tokens), atol=1e-4, rtol=0)
    assert "attention in strips falls back" in capsys.readouterr().err


def test_a_mask_that_changes_after_the_check_stops_the_run():
    model = edited(lambda self, layer, q, k, start: k <= q + getattr(self, "ahead", 0), block_size=256)
    with_fast_paths(model)
    model.train()(torch.randint(70, (1, 256)))
    model.ahead = 1
    with pytest.raises(RuntimeError, match="plain_path"):
        model.train()(torch.randint(70, (1, 256)))


@pytest.mark.parametrize(("dtype", "length", "tolerance"), [("float32", 256, 1e-5), ("bfloat16", 32, 0.05)])
def test_a_scale_added_to_the_models_call_is_obeyed(dtype, length, tolerance):
    def scaled(model):
        for block in model.blocks:
            own = block.attn.attend
            block.attn.attend = lambda *args, own=own, **kwargs: own(*args, scale=0.03, **kwargs)
        return model

    fast, tokens, device = random_model(block_size=length), torch.randint(70, (2, length)), Device("cpu", dtype)
    with_fast_paths(fast, device)
    fast.train()(tokens, tokens)
    assert (STRIPS if length == 256 else WRITTEN_OUT).name in kernels_of(fast)
    with device.autocast():
        loss = scaled(fast)(tokens, tokens)
    plain, unscaled = scaled(random_model(block_size=length)), random_model(block_size=length)
    found, expected = gradients(fast, loss), gradients(plain, plain(tokens, tokens))
    assert (found - expected).norm() < tolerance * expected.norm()
    assert (found - gradients(unscaled, unscaled(tokens, tokens))).norm() > 0.2 * expected.norm()
