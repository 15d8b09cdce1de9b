"""torch.compile and activation checkpointing. Each wraps a block's own forward method, and only in training."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from steadygpt.device import current_gpu
from steadygpt.errors import notice

if TYPE_CHECKING:
    from model import GPT

Method = Callable[..., Any]  # takes the module as its first argument
LARGE_VOCABULARY = 4096  # above this many ids, the loss is worth chunking and compiling
WORTH_COMPILING = {"cpu": 3e13, "cuda": 1e15}  # a run with more FLOPs saves more time than compiling costs


def wrap_in_training(module: Any, name: str, wrap: Callable[[Method], Method]) -> None:
    """Wrap one of a module's methods, for train mode only. The parameters keep their names. The wrapper doesn't
    capture the module, so a deep copy runs with its own weights."""
    plain = getattr(module, name).__func__
    wrapped = wrap(plain)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (wrapped if self.training else plain)(self, *args, **kwargs)

    setattr(module, name, MethodType(method, module))


def can_compile(device: torch.device) -> bool:
    return current_gpu().compiles if device.type == "cuda" else device.type == "cpu"


def flops_worth_compiling(device: torch.device) -> float:
    return WORTH_COMPILING[device.type] if can_compile(device) else math.inf


def compiler(device: torch.device) -> Callable[[Method], Method]:
    """torch.compile, but after one failure and one warning nothing more is compiled. Functions that are already
    compiled stay compiled, since activation checkpointing must repeat a forward pass in the way that it first ran."""
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor

    # DDP splits a graph so that it can send gradients early. Our graphs are single blocks, so that isn't needed.
    torch._dynamo.config.optimize_ddp = False
    # Compile the backward pass with the forward, where a failure can still be caught.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Recompute norms, activations and casts in the backward pass. On a CPU that saves memory and costs no time.
    torch._functorch.config.aggressive_recomputation = device.type == "cpu"
    # Compute GELU's tanh from one exp, which saves a tenth of a small GPT-2 step on a CPU.
    options: dict[str, Any] = {key: True for key in torch._inductor.list_options() if key == "cpp.use_decompose_tanh"}
    failed = False

    def compile_(function: Method) -> Method:
        compiled = torch.compile(function, options=options)

        def attempt(*args: Any, **kwargs: Any) -> Any:
            nonlocal failed
            try:
                if not failed:
                    return compiled(*args, **kwargs)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                failed = True
                reason = str(error).strip().partition("\n")[0][:200]
                notice(f"warning: compilation failed ({reason}), so the run continues without compiling any more.")
            with torch.compiler.set_stance("eager_on_recompile"):
                return compiled(*args, **kwargs)

        return attempt

    return compile_


def compile_model(model: GPT, device: torch.device) -> None:
    """The blocks share one graph, so the cost doesn't grow with the depth."""
    compile_ = compiler(device)
    for block in dict.fromkeys(model.blocks):  # a block may be in the list more than once
        wrap_in_training(block, "forward", compile_)
    # A small vocabulary's loss isn't worth the compile time, and on a CPU the chunked loss has its own fast operations.
    if model.config.vocab_size > LARGE_VOCABULARY and device.type != "cpu":
        wrap_in_training(model, "loss", compile_)


@contextlib.contextmanager
def restoring_state(buffers: dict[nn.Module, dict[str, Tensor]]) -> Iterator[None]:
    """For the recomputed forward pass: give it the buffers that the first pass saw, and undo any side effects."""
    attributes = {module: dict(vars(module)) for module in buffers}
    for module, earlier in buffers.items():
        vars(module).update({name: value.copy() for name, value in vars(module).items() if type(value) is dict})
        module._buffers.update(earlier)
    try:
        yield
    finally:
        for module, kept in attributes.items():
            vars(module).clear()
            vars(module).update(kept)


def recomputed(forward: Method, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    buffers = {
        module: {name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)}
        for module in block.modules()
    }
    contexts = contextlib.nullcontext(), restoring_state(buffers)
    return checkpoint(forward, block, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


def checkpoint_activations(model: GPT) -> None:
    for block in dict.fromkeys(model.blocks):  # a block may be in the list more than once
        wrap_in_training(block, "forward", lambda forward: functools.partial(recomputed, forward))
