"""Making a trained model quick to decode. Decoding is bound by reading the weights, so they are made small."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from steadygpt.device import Device, cpu_has_bf16
from steadygpt.errors import BadInput
from steadygpt.settings import AUTO, fill

SMALL = 5_000_000  # parameters that fit in a CPU's cache, where half precision only adds casts


@dataclass
class InferenceSettings(Device):
    """Device"""

    quantize: Literal["int8"] = AUTO  # int8 weights: faster on a CPU, and slightly less exact; off

    def prepare(self, model: Any) -> Any:
        """Move the model to the device, with its linear layers in the chosen precision. The rest stays fp32."""
        on_cpu = self.device == "cpu" or (self.device is AUTO and not torch.accelerator.is_available())
        if on_cpu and not self.quantize and sum(p.numel() for p in model.parameters()) < SMALL:
            fill(self, dtype="float32")
        if self.quantize:
            fill(self, dtype="bfloat16")  # the int8 kernel's fast case
        self.resolve()
        if self.quantize and self.device != "cpu":
            raise BadInput("quantize=int8 is for CPUs. Leave it out, or add --device=cpu.")
        model = model.eval().requires_grad_(False).to(self.where)
        if self.dtype != "float32" or self.quantize:
            for name, module in list(model.named_modules()):
                if type(module) is nn.Linear:
                    kind = CentredHead if name == "head" else SmallLinear
                    model.set_submodule(name, kind(module.weight, module.bias, self.floats, bool(self.quantize)))
        return model

    def as_prepared(self) -> Device:
        """For code that autocasts: a prepared model casts for itself."""
        return Device(self.device, "float32", self.index_dtype)


class SmallLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool) -> None:
        super().__init__()
        self.dtype, self.offsets = dtype, None if bias is None else bias.to(dtype)
        self.scales = None
        if int8 and weight.size(1) % 16 == 0:  # the kernel reads 16 weights at a time
            self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-7).to(dtype)  # one for each output
            self.matrix = (weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        elif weight.is_cpu and dtype == torch.bfloat16 and torch.backends.mkldnn.is_available() and cpu_has_bf16():
            # Laid out once for oneDNN, which otherwise does so on every call: over twice the speed on one row.
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 8)
        else:
            self.matrix = weight.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if self.scales is None:
            if self.matrix.is_mkldnn:
                return torch.ops.mkldnn._linear_pointwise(x, self.matrix, self.offsets, "none", [], "")
            return F.linear(x, self.matrix, self.offsets)
        rows = x.reshape(-1, x.size(-1)).contiguous()
        if len(rows) <= 64:
            y = torch._weight_int8pack_mm(rows, self.matrix, self.scales)
        else:  # on a long prompt, a real matmul wins back the time spent widening the weights
            y = F.linear(rows, self.matrix.to(self.dtype)) * self.scales
        return (y if self.offsets is None else y.add_(self.offsets)).view(*x.shape[:-1], -1)


class CentredHead(SmallLinear):
    """GPT-2's logits all lie near -100, where bf16 can't tell them apart. What they share is computed in fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool) -> None:
        mean = weight.mean(0)
        super().__init__(weight - mean, bias, dtype, int8)
        self.mean = mean

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).float().add_((x * self.mean).sum(-1, keepdim=True))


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
