"""Making a trained model quick to decode: its layers, its cache and CUDA graphs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from steadygpt.device import Device
from steadygpt.errors import BadInput
from steadygpt.fast import attention
from steadygpt.fast.checking import close, copy_with, passes, some_tokens, stand_in
from steadygpt.fast.linears import CentredHead, Prepacked, quick_linear
from steadygpt.protocol import M, Model
from steadygpt.settings import AUTO, fill

SMALL = 5_000_000  # parameters that fit in a CPU's cache, where half precision only adds casts


@dataclass
class InferenceSettings(Device):
    """Device"""

    quantize: Literal["int8"] = AUTO  # int8 weights: faster on a CPU, and slightly less exact; off
    plain_path: bool = False  # run model.py as it stands, in fp32 and with no cache: the reference

    def __post_init__(self) -> None:
        if self.plain_path and (self.quantize or self.dtype not in (AUTO, "float32")):
            raise ValueError("plain_path runs in float32. Leave it out, or leave out dtype and quantize.")

    @property
    def rounds(self) -> bool:
        return self.dtype != "float32" or bool(self.quantize)

    def prepare(self, model: M) -> M:
        """A frozen copy on the device, with its linear layers in the chosen precision. The rest stays fp32.
        If the layers step aside, these settings go back to float32, so that they say what runs."""
        on_cpu = self.device == "cpu" or (self.device is AUTO and not torch.accelerator.is_available())
        small = on_cpu and sum(p.numel() for p in model.parameters()) < SMALL
        fill(self, dtype="float32" if small or self.plain_path else AUTO)
        self.resolve()
        if self.quantize and self.device != "cpu":
            raise BadInput("quantize=int8 is for CPUs. Leave it out, or add --device=cpu.")
        prepared = copy_with(model, lambda p: p.data, self.where)
        if self.plain_path:
            return prepared
        kernels = attention.candidates(self, model.config.block_size, training=False)
        attention.use_kernels(prepared, kernels, self)
        if self.rounds or (on_cpu and not small):
            quick = copy_with(prepared, lambda p: p.data, self.where)
            if passes("the decoding layers' speed-up", lambda: self.swap_layers(quick), self.where):
                return quick
            self.dtype, self.quantize = "float32", AUTO
        return prepared

    def prepare_to_decode(self, model: M, ragged: bool = False) -> M:
        """As prepare, and settles whether the cache is used. `ragged`: the prompts differ in length."""
        prepared = self.prepare(model)
        cached = not self.plain_path and passes("the KV cache", lambda: self.cache_agrees(model, ragged), self.where)
        vars(prepared)["uses_cache"] = cached
        return prepared

    def as_prepared(self) -> Device:
        """For code that autocasts: a prepared model casts for itself."""
        return Device(self.device, "float32", self.index_dtype)

    @torch.no_grad()
    def swap_layers(self, model: Model) -> bool:
        """Put in the quick layers, and return whether the model agrees with what it was."""
        tokens = some_tokens(model, 1, 4, self)
        # First without rounding, and with random weights, so that the least thing lost with a layer shows.
        trial = stand_in(model, self.where)
        expected = trial(tokens)
        replace_linears(trial, lambda linear: Prepacked(linear.weight, linear.bias, torch.float32, pack=False))
        if not close(trial(tokens), expected, 1e-5):
            return False
        # Then the very kernels, where only a gross difference can be told from rounding.
        expected = model(tokens).log_softmax(-1)
        loud = loudest_features(model) if self.quantize else None
        head = model.head

        def quick(linear: nn.Linear) -> nn.Module:
            if linear is head and self.rounds:
                return CentredHead(linear.weight, linear.bias, self.floats, loud)
            return quick_linear(linear.weight, linear.bias, self.floats, bool(self.quantize))

        replace_linears(model, quick)
        return close(model(tokens).float().log_softmax(-1), expected, 0.25 if self.rounds else 1e-3)

    @torch.no_grad()
    def cache_agrees(self, model: Model, ragged: bool) -> bool:
        """It doesn't if tokens meet anywhere but in attention, or if forward does more than logits(features)."""
        trial, tokens = stand_in(model, self.where), some_tokens(model, 2, 6, self)
        length = tokens.size(1)
        ends = [length - 1, length // 2 if ragged else length - 1]  # the slot that each row decodes
        slots = torch.arange(length, device=self.where)[None]
        cache = trial.new_cache(2, length, torch.float32)
        for row, end in enumerate(ends):
            trial.features(tokens[row : row + 1, :end], slots[:, :end], cache[:, :, row : row + 1])
        x = trial.features(tokens[[0, 1], ends][:, None], slots[0, ends][:, None], cache)
        return close(trial.logits(x[:, -1]), trial(tokens)[[0, 1], ends], 1e-4)


def uses_cache(model: Model) -> bool:
    return getattr(model, "uses_cache", True)


def replace_linears(model: Model, make: Callable[[nn.Linear], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, make(child))


def loudest_features(model: Model) -> Tensor:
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

    def record() -> bool:
        side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
                torch.cuda.set_sync_debug_mode("error")  # a model that reads values on the host can't be recorded
            with torch.cuda.stream(side):  # nor can libraries setting themselves up on first use
                function(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            result = function(*inputs)
        outputs.append(result)
        return True

    def replay(*args: Tensor) -> Tensor:
        if not inputs:
            inputs.extend(arg.clone() for arg in args)
            passes("the CUDA graph", record, args[0].device)
        if not outputs:
            return function(*args)
        for slot, arg in zip(inputs, args, strict=True):
            slot.copy_(arg)
        graph.replay()
        return outputs[0]

    return replay
