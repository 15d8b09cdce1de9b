import math

import pytest
import torch
from helpers import gradients, random_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from model import GPT, IGNORE, SIZES, GPTConfig, LeanLoss, attend, document_mask
from steadygpt.text.tokenizer import ByteTokenizer
from steadygpt.weights.to_hf import stock_model

DESIGNS = [
    {},
    {"n_head": 4, "n_kv_head": 2, "head_dim": 12, "rope_theta": 500.0, "bias": True},
    {"qk_norm": False, "embed_norm": False, "tie_embeddings": True, "n_kv_head": 1, "mlp_width": 40},
    {"tie_embeddings": True},
    {"arch": "gpt2"},
    {"arch": "gpt2", "bias": False, "exact_gelu": True, "tie_embeddings": False},
]


@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_agrees_with_transformers(design):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = random_model(257, **design)
    config, weights = stock_model(model, ByteTokenizer({}))
    theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
    missing, unexpected = theirs.load_state_dict(weights, strict=False)
    assert set(missing) <= {"lm_head.weight"} and not unexpected
    tokens = torch.randint(257, (3, 32))
    expected = theirs(tokens, labels=tokens)
    assert_close(model(tokens), expected.logits, atol=1e-4, rtol=0)
    assert_close(model(tokens[:, :-1], tokens[:, 1:]) / (3 * 31), expected.loss)


@pytest.mark.parametrize(
    ("size", "count"),
    [("gpt2", 124439808), ("gpt2-medium", 354823168), ("gpt2-large", 774030080), ("gpt2-xl", 1557611200)],
)
def test_gpt2_sizes_have_the_published_parameter_counts(size, count):
    with torch.device("meta"):
        model = GPT(GPTConfig(arch="gpt2", size=size, vocab_size=50257))
    assert sum(p.numel() for p in model.parameters()) - 47 * SIZES[size][2] == count  # less the padding's rows


@pytest.mark.parametrize("vocab_size", [65, 4099])
def test_the_padding_of_the_vocabulary_never_shows(vocab_size):
    tokens = torch.randint(vocab_size, (2, 8))
    assert GPT(GPTConfig(vocab_size=vocab_size))(tokens, tokens).item() / 16 == pytest.approx(math.log(vocab_size))
    model = random_model(vocab_size)
    before = model(tokens, tokens)
    model.head.weight.data[vocab_size:] = 3.0
    assert_close(model(tokens, tokens), before)
    assert model(tokens).size(-1) == vocab_size


@pytest.mark.parametrize("frozen_head", [False, True])
def test_lean_loss_equals_cross_entropy(frozen_head):
    torch.manual_seed(0)
    x, weight = torch.randn(1100, 16, requires_grad=True), torch.randn(128, 16, requires_grad=not frozen_head)
    targets = torch.randint(100, (1100,)).masked_fill(torch.rand(1100) < 0.3, IGNORE)
    lean = LeanLoss.apply(x, weight, targets, 100) / 7
    plain = F.cross_entropy(x @ weight[:100].T, targets, ignore_index=IGNORE, reduction="sum") / 7
    inputs = [x] if frozen_head else [x, weight]
    assert_close(lean, plain)
    assert_close(torch.autograd.grad(lean, inputs), torch.autograd.grad(plain, inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("arch", ["modern", "gpt2"])
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-5), (True, 0.05)])
def test_the_fast_path_gives_the_plain_paths_gradients(arch, half, tolerance):
    tokens = torch.randint(4200, (2, 32), generator=torch.Generator().manual_seed(0))
    fast, plain = random_model(4200, arch=arch), random_model(4200, arch=arch, plain_path=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        loss = fast(tokens, tokens.flip(1))
    found, expected = gradients(fast, loss), gradients(plain, plain(tokens, tokens.flip(1)))
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("length", "dtype", "tolerance"),
    [(24, torch.bfloat16, 0.02), (515, torch.bfloat16, 0.02), (259, torch.float32, 1e-5)],
)
def test_the_cpus_attention_equals_the_fused_kernel(packed, length, dtype, tolerance):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 16, dtype=dtype, requires_grad=True) for heads in (4, 2, 2)]
    mask = document_mask(torch.arange(length) % torch.tensor([[6], [100]]), flex=False) if packed else None
    fast, plain = (attend(*inputs, mask, 0.0, plain) for plain in (False, True))
    results = ((y, *torch.autograd.grad(y.square().sum(), inputs)) for y in (fast, plain))
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_the_cpus_attention_for_one_token_equals_the_fused_kernel(kv_heads):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(3, 4, 1, 16).bfloat16(), torch.randn(2, 3, kv_heads, 40, 16).bfloat16()
    mask = (torch.arange(40) < 29).view(1, 1, 1, 40)
    found, expected = (attend(q, k, v, mask, 0.0, plain) for plain in (False, True))
    assert found.shape == expected.shape and (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_masks_as_the_plain_mask_does():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 256, 16) for heads in (4, 2, 2))
    positions = torch.stack([torch.arange(256) % 37, torch.arange(256) % 200])
    flex, plain = (attend(q, k, v, document_mask(positions, flex), 0.0, False) for flex in (True, False))
    assert_close(flex, plain, atol=1e-5, rtol=1e-4)


@settings(max_examples=20)
@given(st.sampled_from(DESIGNS), st.lists(st.integers(1, 8), min_size=1, max_size=4))
def test_a_packed_document_has_the_loss_and_gradients_that_it_has_alone(design, lengths):
    model = random_model(**design)
    tokens, targets = torch.randint(70, (2, 1, sum(lengths)))
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    owner = torch.repeat_interleave(torch.tensor(lengths))[None]
    for i, (own_tokens, own_targets) in enumerate(
        zip(tokens.split(lengths, 1), targets.split(lengths, 1), strict=True)
    ):
        packed, alone = (
            model(tokens, targets.masked_fill(owner != i, IGNORE), positions),
            model(own_tokens, own_targets),
        )
        assert_close(packed, alone, atol=1e-4, rtol=1e-5)
        assert_close(gradients(model, packed), gradients(model, alone), atol=2e-4, rtol=1e-3)
