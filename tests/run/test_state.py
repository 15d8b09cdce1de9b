import math
from pathlib import Path

import pytest
import torch
from helpers import TINY, fork, ok, refused, rows, scripts_of, state
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from steadygpt.errors import BadInput
from steadygpt.run.state import flatten_state, unflatten_state

LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.integers(0, 3).map(torch.arange)
KEYS = st.sampled_from(["a", "tensor", "dict", 1, 2.5, (1, 2)])
NESTS = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner))
STATE = '    state = {"model": eval_model, "optimizer": optimizer}'
COUNTED = "the token count and the cursor\n"


@given(NESTS)
def test_any_nest_comes_back_as_it_was(nest):
    tensors, metadata = flatten_state({"nest": nest})
    save_file(tensors, "nest.safetensors", metadata)
    with safe_open("nest.safetensors", "pt", backend="pread") as file:
        assert repr(unflatten_state(file, file.get_tensor)["nest"]) == repr(nest)


def test_what_cant_be_saved_is_named():
    with pytest.raises(BadInput, match="seen/0 is a set"):
        flatten_state({"seen": [{1}]})


def test_a_snapshot_that_starts_as_a_view_of_the_weights_leaves_them_alone(text):
    snapshot = """            if run.progress.step % 3 == 0:
                state["snapshot"] = {name: value.clone() for name, value in model.state_dict().items()}
"""
    edits = [(STATE, STATE.replace("}", ', "snapshot": model.state_dict()}')), (COUNTED, COUNTED + snapshot)]
    jitter = ("return self.norm(x)", "return self.norm(x) * (1 + self.training * __import__('random').random())")
    with scripts_of(fork(train=edits, model=[jitter])):
        for flags in (["--out_dir=whole"], ["--stop_at=5"], []):
            ok("train", *TINY, text, *flags)
    assert state("out/my") == state("whole")
    assert "model.py has changed" in ok("eval").err


def test_state_is_read_when_it_is_saved(text):
    """A buffer that is reassigned, one that holds an infinity, a shared block, and plain data that grows."""
    buffers = """        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("floor", torch.tensor(-math.inf))
        self.blocks[1] = self.blocks[0]
"""
    clone = fork(
        model=[
            ("        self.initialize()\n", buffers + "        self.initialize()\n"),
            (
                "        return self.norm(x)",
                "        self.level = self.level + self.training\n        return self.norm(x)",
            ),
        ],
        train=[
            (STATE, STATE.replace("}", ', "losses": torch.zeros(0), "seen": 0}')),
            (COUNTED, COUNTED + '            state["losses"] = torch.cat([state["losses"], stats["loss"][None]])\n'),
            (COUNTED, COUNTED + '            state["seen"] += batches[0][0].numel()\n'),
            ('{"lr": lr}', '{"lr": lr, "seen": state["seen"]}'),
        ],
    )
    with scripts_of(clone):
        for flags in (["--out_dir=whole"], ["--stop_at=5"], []):
            ok("train", *TINY, text, *flags)
        assert ok("sample", "--max_new_tokens=3").out
    assert state("out/my") == state("whole") and all(row["seen"] == row["tokens"] for row in rows("out/my"))
    last = Path("out/my/checkpoints/step_12")
    weights = load_file(last / "model.safetensors")
    assert (weights["level"], weights["floor"]) == (12, -math.inf)
    assert load_file(last / "extra.safetensors")["losses"].tolist() == [row["loss"] for row in rows("out/my")]
    assert "no longer fits" in refused("train", "--init_from=resume", "--out_dir=out/my", "--max_iters=20")
    (last / "extra.safetensors").write_bytes(b"")
    with scripts_of(clone):
        assert "extra.safetensors doesn't match its checksum" in ok("train", *TINY, text).err
