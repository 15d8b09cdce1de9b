import copy

import pytest
import torch
from helpers import gradients, random_model
from torch.testing import assert_close

from steadygpt.fast import linear


def functions_behind(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {type(node).__name__ for node in seen}


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("by_onednn", [False, True])
def test_lean_layers_give_the_plain_loss_and_gradients(monkeypatch, by_onednn, bias):
    if by_onednn and not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        pytest.skip("this torch has no choice of the two")
    monkeypatch.setattr(linear, "blas_is_slow", lambda: by_onednn)
    plain = random_model(bias=bias).train()
    lean = copy.deepcopy(plain)
    linear.use_lean_layers(lean)
    tokens, targets = torch.randint(70, (2, 3, 16))
    expected, found = plain(tokens, targets), lean(tokens, targets)
    assert "NormBackward" in functions_behind(found)
    assert ("ProductBackward" in functions_behind(found)) == by_onednn
    assert_close(found, expected)
    assert_close(gradients(lean, found), gradients(plain, expected), atol=1e-4, rtol=1e-4)
