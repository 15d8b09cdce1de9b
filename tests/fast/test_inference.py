import pytest
import torch
from helpers import CPU, generated, random_model
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from model import GPT
from steadygpt.fast.inference import InferenceSettings, cache_agrees, lazy_reference
from steadygpt.fast.linear import BagLinear, PrepackedLinear, is_x86


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"dtype": "float32"}, 1e-5), ({"dtype": "bfloat16"}, 0.04), ({"quantize": "int8"}, 0.05)],
)
@pytest.mark.parametrize(("rows", "older"), [(1, False), (1, True), (4, False), (4, True)])
def test_a_model_prepared_for_decoding_gives_the_plain_logits(arch, settings, tolerance, rows, older, monkeypatch):
    monkeypatch.setattr("steadygpt.fast.linear.older_x86", lambda: older)
    monkeypatch.setattr("steadygpt.fast.inference.SMALL", 0)
    plain, tokens = random_model(arch=arch), torch.randint(70, (rows, 24), generator=torch.Generator().manual_seed(0))
    device = InferenceSettings("cpu", **settings)
    fast, device = device.prepare(plain, one_row=rows == 1)
    if is_x86() and not device.quantize:
        assert type(fast.blocks[0].mlp.up) is (BagLinear if rows == 1 else PrepackedLinear)
    assert not any(type(module) is nn.Linear for module in fast.modules())
    assert plain.head.weight.requires_grad and type(plain.blocks[0].mlp.up) is nn.Linear  # it is left as it was
    assert (fast(tokens) - plain(tokens)).norm() < tolerance * plain(tokens).norm()
    one = tokens[:1, :1]  # which has kernels of its own
    assert (fast(one) - plain(one)).norm() < tolerance * plain(one).norm()
    assert len(generated(fast, [1, 2], device, num_samples=rows, max_new_tokens=3)) == rows


def reads_a_weight(model):
    type(model).logits = lambda self, x: F.linear(x, F.normalize(self.head.weight))[..., :70]


def hooks_a_layer(model):
    model.head.register_forward_pre_hook(lambda module, inputs: 30 * torch.tanh(inputs[0] / 30))


def mixes_precisions(model):
    type(model).logits = lambda self, x: self.head(self.blocks[0].mlp(x) @ self.embed.weight[:32])[..., :70]


def widens_the_values(model):
    model.blocks[0].attn.qkv.__class__ = type("Own", (nn.Linear,), {})  # stays fp32, unlike the cache


def own_model():
    model = random_model()
    model.__class__ = type("Edited", (GPT,), {})
    return model


@pytest.mark.parametrize("edit", [reads_a_weight, hooks_a_layer, mixes_precisions, widens_the_values])
def test_the_layers_step_aside_for_an_edit_that_they_would_lose(edit, capsys):
    model, tokens, device = own_model(), torch.randint(70, (2, 8)), InferenceSettings("cpu", "bfloat16")
    edit(model)
    if edit is hooks_a_layer:
        nn.init.zeros_(model.head.weight)  # which would hide it
    prepared, device = device.prepare(model)
    assert_close(prepared(tokens), model(tokens))
    assert capsys.readouterr().err.count("falls back") == 1 and device.dtype == "float32"


def test_a_layer_with_a_hook_is_kept_and_the_others_are_still_replaced():
    model, tokens = random_model(), torch.randint(70, (2, 8))
    model.head.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    prepared, device = InferenceSettings("cpu", "bfloat16").prepare(model)
    assert_close(prepared(tokens), model(tokens), atol=0.1, rtol=0)
    assert device.dtype == "bfloat16" and type(prepared.blocks[0].mlp.up) is not nn.Linear


def test_attention_that_ignores_the_mask_is_caught_where_empty_slots_are_read():
    model = random_model()
    for block in model.blocks:
        block.attn.attend = lambda q, k, v, **_: F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1)
    trial = lazy_reference(model, True, CPU)()
    assert cache_agrees(trial, ragged=False, padded=False)
    assert not cache_agrees(trial, ragged=True, padded=False) and not cache_agrees(trial, ragged=False, padded=True)
    assert cache_agrees(lazy_reference(random_model(), True, CPU)(), ragged=True, padded=True)


def shifts_tokens(model):
    model.blocks[0].mlp.register_forward_pre_hook(lambda module, inputs: inputs[0] + F.pad(inputs[0], (0, 0, 1, -1)))


def adds_to_forward(model):
    type(model).forward = lambda self, tokens: self.logits(self.features(tokens).roll(1, -1))


def masks_by_shape(model):
    """A window that takes no account of the cache, and that a short row wouldn't show."""

    def attend(q, k, v, attn_mask, **_):
        return F.scaled_dot_product_attention(q, k, v, attn_mask & torch.ones_like(attn_mask).triu(-5))

    for block in model.blocks:
        block.attn.attend = attend


@pytest.mark.parametrize("edit", [shifts_tokens, adds_to_forward, masks_by_shape])
def test_the_cache_steps_aside_for_an_edit_that_it_would_lose(edit, capsys):
    model, tokens, device = own_model(), [1, 2, 3], InferenceSettings("cpu")
    edit(model)
    for _ in range(12):
        tokens.append(model(torch.tensor([tokens]))[0, -1].argmax().item())
    options = {"temperature": 0, "num_samples": 1, "max_new_tokens": 12}
    prepared, device = device.prepare(model, decodes=True)
    assert generated(prepared, tokens[:3], device, **options) == [tokens[3:]]
    assert capsys.readouterr().err.count("the KV cache falls back") == 1
    assert generated(model, tokens[:3], **options) != [tokens[3:]]  # the cache would have been wrong
