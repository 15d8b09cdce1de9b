"""Making a trained model quick to decode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from steadygpt.device import Device
from steadygpt.errors import BadInput
from steadygpt.fast.linears import CentredHead, quick_linear
from steadygpt.settings import AUTO, fill

SMALL = 5_000_000  # parameters that fit in a CPU's cache, where half precision only adds casts


@dataclass
class InferenceSettings(Device):
    """Device"""

    quantize: Literal["int8"] = AUTO  # int8 weights: faster on a CPU, and slightly less exact; off

    def prepare(self, model: Any) -> Any:
        """Move the model to the device, with its linear layers in the chosen precision. The rest stays fp32."""
        on_cpu = self.device == "cpu" or (self.device is AUTO and not torch.accelerator.is_available())
        small = on_cpu and sum(p.numel() for p in model.parameters()) < SMALL
        fill(self, dtype="float32" if small else AUTO)
        self.resolve()
        if self.quantize and self.device != "cpu":
            raise BadInput("quantize=int8 is for CPUs. Leave it out, or add --device=cpu.")
        model = model.eval().requires_grad_(False).to(self.where)
        loud = loudest_features(model) if self.quantize else None
        rounded = self.dtype != "float32" or self.quantize
        for name, module in list(model.named_modules()):
            if type(module) is nn.Linear and (rounded or (on_cpu and not small)):
                if name == "head" and rounded:
                    model.head = CentredHead(module.weight, module.bias, self.floats, loud)
                else:
                    model.set_submodule(
                        name, quick_linear(module.weight, module.bias, self.floats, bool(self.quantize))
                    )
        return model

    def as_prepared(self) -> Device:
        """For code that autocasts: a prepared model casts for itself."""
        return Device(self.device, "float32", self.index_dtype)


def loudest_features(model: Any) -> Tensor:
    """Which of the head's inputs are the largest, on some arbitrary tokens."""
    count, size = min(64, model.config.block_size), model.config.vocab_size
    features = model.features(torch.arange(256, 256 + 7 * count, 7)[None] % size)[0]
    return features.abs().mean(0).topk(min(32, features.size(1) // 8)).indices


def cuda_graph(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Record a function of fixed-shape tensors at its first call, and replay it in one launch ever after.
    That call runs it more than once, so running it twice must do no harm."""
    graph = torch.cuda.CUDAGraph()
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def replay(*args: Tensor) -> Tensor:
        if not inputs:
            inputs.extend(arg.clone() for arg in args)
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # libraries set themselves up on first use, which can't be recorded
                function(*inputs)
            torch.cuda.current_stream().wait_stream(side)
            with torch.cuda.graph(graph):
                outputs.append(function(*inputs))
        for slot, arg in zip(inputs, args, strict=True):
            slot.copy_(arg)
        graph.replay()
        return outputs[0]

    return replay
