"""Run a script with one fast path switched off.

python -m bench.without "attention in strips" train.py --max_iters=100
"""

if __name__ == "__main__":
    from steadygpt.errors import before_imports

    before_imports()

import contextlib
import runpy
import sys
from typing import Any
from unittest import mock

from torch import Tensor, nn

from steadygpt.fast import attention


def never(*arguments: object) -> bool:
    return False


def dense_lookup(table: nn.Embedding, ids: Tensor) -> Tensor:
    return nn.functional.embedding(ids, table.weight)


def without_kernel(kernel: attention.Kernel) -> tuple[str, Any]:
    def keep_the_others(self: attention.FastAttention, kernels: list[attention.Kernel]) -> None:
        self.kernels = [other for other in kernels if other.name != kernel.name]

    return "steadygpt.fast.attention.FastAttention.__init__", keep_the_others


KERNELS = attention.WRITTEN_OUT, attention.STRIPS, attention.ONE_TOKEN, attention.STACKED_HEADS
SWITCHES: dict[str, tuple[str, Any]] = {  # what is replaced, and by what
    **{kernel.name: without_kernel(kernel) for kernel in KERNELS},
    "keeping freed memory": ("steadygpt.fast.training.keep_freed_memory", never),
    "the sparse gradient": ("torch.nn.Embedding.forward", dense_lookup),
    "the chunked loss": ("steadygpt.fast.training.wants_chunks", never),
    "the loss's lean operations": ("steadygpt.fast.chunked_loss.lean_operations_apply", never),
    "sleeping threads": ("steadygpt.fast.threads.sharing_cores", contextlib.nullcontext),
    "the embedding bag": ("steadygpt.fast.linear.is_x86", never),
    "packed weights": ("torch.backends.mkldnn.is_available", never),
}

if __name__ == "__main__":
    path, *sys.argv = sys.argv[1:]
    if path != "nothing":
        mock.patch(*SWITCHES[path]).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
