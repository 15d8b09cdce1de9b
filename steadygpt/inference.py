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
                    model.set_submodule(name, QuickLinear(module.weight, module.bias, self.floats, bool(self.quantize)))
        return model

    def as_prepared(self) -> Device:
        """For code that autocasts: a prepared model casts for itself."""
        return Device(self.device, "float32", self.index_dtype)


def onednn_runs(dtype: torch.dtype) -> bool:
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16())
    return native and torch.backends.mkldnn.is_available()


class QuickLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, int8: bool) -> None:
        super().__init__()
        self.dtype, self.offsets = dtype, None if bias is None else bias.to(dtype)
        self.scales = None
        if int8 and weight.size(1) % 16 == 0:  # the kernel reads 16 weights at a time
            self.scales = (weight.abs().amax(1) / 127).clamp(min=1e-7).bfloat16()  # one for each output
            self.matrix = (weight / self.scales[:, None]).round_().clamp_(-127, 127).to(torch.int8)
        elif weight.is_cpu and onednn_runs(dtype):
            # Laid out once, where a plain matmul does so on every call: about twice the speed on a few rows.
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), 8)
        else:
            self.matrix = weight.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.matrix.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), self.matrix, self.offsets, "none", [], "")
        if self.scales is None:
            return F.linear(x.to(self.dtype), self.matrix, self.offsets)
        rows = x.reshape(-1, x.size(-1))
        if len(rows) <= 64:  # the kernel is fast on bf16 inputs alone, on any CPU
            y = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), self.matrix, self.scales).to(self.dtype)
        else:  # on a long prompt, a real matmul wins back the time spent widening the weights
            y = F.linear(rows.to(self.dtype), self.matrix.to(self.dtype)).mul_(self.scales)
        return (y if self.offsets is None else y.add_(self.offsets)).view(*x.shape[:-1], -1)


def loudest_features(model: Any) -> Tensor:
    """Which of the head's inputs are the largest, on some arbitrary tokens."""
    count, size = min(64, model.config.block_size), model.config.vocab_size
    features = model.features(torch.arange(256, 256 + 7 * count, 7)[None] % size)[0]
    return features.abs().mean(0).topk(min(32, features.size(1) // 8)).indices


class CentredHead(QuickLinear):
    """GPT-2's logits all lie near -100, where bf16 can't tell them apart, so what they share is computed in fp32.
    In int8 so are the `loud` features: a few reach 200, and would magnify the weights' rounding as much."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, loud: Tensor | None) -> None:
        mean = weight.mean(0)
        centred = weight - mean
        exact = None if loud is None else centred[:, loud].T.contiguous()
        super().__init__(centred if loud is None else centred.index_fill_(1, loud, 0), bias, dtype, loud is not None)
        self.mean, self.loud, self.exact = mean, loud, exact

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x).float().add_((x * self.mean).sum(-1, keepdim=True))
        return logits if self.exact is None else logits.add_(x[..., self.loud] @ self.exact)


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
