"""Compilation and activation checkpointing. Both wrap a block's forward in training only, and leave its weights'
names alone: evaluation and sampling stay eager, and never trigger another compilation."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from steadygpt.errors import notice

WORTH_COMPILING = {"cpu": 3e13, "cuda": 1e15}  # FLOPs of a run that is long enough to win the time back


def compile_pays(device: torch.device, flops: float) -> bool:
    return flops > WORTH_COMPILING.get(device.type, float("inf"))


def compiler(device: torch.device) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """torch.compile, but after one failure, and one warning, every function runs eagerly."""
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor

    # Compile the backward pass with the forward, where a failure can still be caught.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    # Work norms, activations and casts out again there, and don't keep them: on a CPU that costs no time.
    torch._functorch.config.aggressive_recomputation = device.type == "cpu"
    # GELU's tanh from one exp: a tenth of a small GPT-2 step on a CPU.
    options: dict[str, Any] = {key: True for key in torch._inductor.list_options() if key == "cpp.use_decompose_tanh"}
    failed = False

    def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = None

        def attempt(*args: Any) -> Any:
            nonlocal compiled, failed
            try:
                if not failed:
                    compiled = compiled or torch.compile(function, options=options)
                    return compiled(*args)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                failed = True
                reason = str(error).strip().partition("\n")[0][:200]
                notice(f"warning: compilation failed ({reason}), so the run goes on eagerly.")
            return function(*args)

        return attempt

    return compile_


def in_training(module: nn.Module, method: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    plain = getattr(module, method)
    wrapped = wrap(plain)
    setattr(module, method, lambda *args: wrapped(*args) if module.training else plain(*args))


def compile_model(model: Any, device: torch.device) -> None:
    """Block by block: they share one graph, so the cost doesn't grow with the depth."""
    compile_ = compiler(device)
    for block in model.blocks:
        in_training(block, "forward", compile_)
    if hasattr(model, "loss") and len(model.head.weight) > 4096:  # a small softmax isn't worth the wait
        in_training(model, "loss", compile_)


def checkpoint_activations(model: Any) -> None:
    """Keep only each block's input, and compute the rest again in the backward pass."""
    from torch.utils.checkpoint import checkpoint

    for block in model.blocks:
        in_training(block, "forward", lambda forward: functools.partial(checkpoint, forward, use_reentrant=False))
