"""The fast paths for decoding: faster linear layers, the KV cache and CUDA graphs."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

from steadygpt.device import Device
from steadygpt.errors import BadInput
from steadygpt.fast.attention import (
    ONE_TOKEN,
    STACKED_HEADS,
    Call,
    FastAttention,
    Kernel,
    Recorder,
    attend_with,
    candidates,
)
from steadygpt.fast.checks import check_fast_path, close, copy_with, random_copy, random_tokens
from steadygpt.fast.linear import CentredHead, PrepackedLinear, fast_linear
from steadygpt.keys import AUTO

if TYPE_CHECKING:
    from model import GPT

SMALL = 5_000_000  # a model with fewer weights fits in a CPU's cache, so half precision would only add casts
# For decoding, the checks use a full context if that takes at most this many multiplications. Otherwise they use four
# tokens.
MAX_REFERENCE_WORK = {"cpu": 3e9, "cuda": 2e11}


@dataclass(frozen=True)
class InferenceSettings(Device):
    """Device"""

    quantize: Literal["int8"] = AUTO  # quantize the weights: faster on a CPU, and slightly less exact. Default: off
    plain_path: bool = False  # turn the fast paths off, and run model.py as written, in fp32 with no cache

    def __post_init__(self) -> None:
        if self.plain_path and (self.quantize or self.dtype not in (AUTO, "float32")):
            raise ValueError("plain_path runs in float32. Leave it out, or leave out dtype and quantize.")

    def resolved(self, local_rank: int | None = None) -> Self:
        """The plain path is in float32, whatever the device would choose."""
        return Device.resolved(replace(self, dtype="float32") if self.plain_path else self, local_rank)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype != "float32" or bool(self.quantize)

    def suited_to(self, model: GPT) -> Self:
        """Like resolved(), but unless a dtype was set, a small model on a CPU gets float32."""
        on_cpu = self.device == "cpu" or (self.device is AUTO and not torch.accelerator.is_available())
        prefers_float32 = self.dtype is AUTO and on_cpu and count_weights(model) < SMALL
        return (replace(self, dtype="float32") if prefers_float32 else self).resolved()

    def prepare(self, model: GPT, *, decodes: bool = False, one_row: bool = False) -> tuple[GPT, InferenceSettings]:
        """Return a frozen copy of the model on the device, and the settings that it really runs with.

        Its linear layers are in the chosen precision, or in float32 if they had to fall back. The rest stays fp32.
        `decodes`: also check whether it can use the KV cache. `one_row`: it will mostly draw one sample at a time.
        """
        device = self.suited_to(model)
        if device.quantize and device.device != "cpu":
            raise BadInput("quantize=int8 is for CPUs. Leave it out, or add --device=cpu.")
        # The copy stays on the model's device until it has been rounded, so a GPU never holds both sets of weights.
        source = model.embed.weight.device
        prepared = copy_with(model, lambda p: p.data, source)
        if device.plain_path:
            vars(prepared)["uses_cache"] = False
            return prepared.to(device.torch_device), device

        reference = lazy_reference(model, decodes, device)
        use_kernels(prepared, candidates(device, model.config.block_size, training=False), reference, device)
        if decodes:
            vars(prepared)["uses_cache"] = check_cache(reference, device, ragged=False)
        if device.is_low_precision or (device.device == "cpu" and count_weights(model) >= SMALL):
            one_row = one_row and uses_cache(prepared)  # without a cache, each token reads the whole context
            fast = copy_with(prepared, lambda p: p.data, source)
            if check_fast_path(
                "each fast linear layer", lambda: device.swap_layers(fast, reference(), one_row), device
            ):
                return fast, device
            device = replace(device, dtype="float32", quantize=AUTO)
        return prepared.to(device.torch_device), device

    def as_prepared(self) -> Device:
        """The device to run a prepared model on. It has no autocast, since the model's layers do their own casts."""
        return Device(self.device, "float32", self.index_dtype)

    @torch.no_grad()
    def swap_layers(self, model: GPT, reference: Reference, one_row: bool) -> bool:
        """Swap in the fast linear layers, move the model to the device, and return whether it gives the same results.
        This changes the reference's model too, so it must be the last check."""
        # First check in fp32 with random weights, where even a small effect of replacing nn.Linear shows.
        replace_linears(
            reference.model, lambda linear: PrepackedLinear(linear.weight, linear.bias, torch.float32, pack=False)
        )
        if not close(reference.model(reference.tokens), reference.logits, 1e-5):
            return False
        # Then check the real kernels, where rounding hides all but a large difference.
        tokens, head = reference.tokens[:1, :1], model.head
        expected = model(tokens.to(model.embed.weight.device)).log_softmax(-1).to(self.torch_device)
        outliers = outlier_features(model) if self.quantize else None
        make = functools.partial(fast_linear, dtype=self.torch_dtype, int8=bool(self.quantize), one_row=one_row)

        def fast_layer(linear: nn.Linear) -> nn.Module:
            weight = linear.weight.to(self.torch_device)
            bias = None if linear.bias is None else linear.bias.to(self.torch_device)
            if linear is head and self.is_low_precision:
                return CentredHead(weight, bias, make, outliers)
            return make(weight, bias)

        replace_linears(model, fast_layer)
        model.to(self.torch_device)
        if uses_cache(model):  # this raises if the cache's dtype doesn't match the new layers' keys and values
            model.features(tokens, torch.zeros_like(tokens).long(), model.new_cache(1, 1, self.torch_dtype))
        return close(model(tokens).float().log_softmax(-1), expected, 0.5 if self.is_low_precision else 1e-3)


class Reference(NamedTuple):
    """One plain forward pass of a copy of the model with random weights. The fast paths are checked against it."""

    model: GPT
    tokens: Tensor
    logits: Tensor
    calls: list[Call]  # each attention call's arguments


def count_weights(model: GPT) -> int:
    """The number of weights that each token reads. Embedding tables don't count, since it reads only one row."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    looked_up = sum(table.weight.numel() for table in tables)
    return sum(p.numel() for _, p in model.named_parameters(remove_duplicate=False)) - looked_up


def lazy_reference(model: GPT, decodes: bool, device: Device) -> Callable[[], Reference]:
    """The reference is computed inside the first check that needs it. So an error in computing it only makes that fast
    path fall back."""
    block = model.config.block_size
    work = (count_weights(model) + block * model.config.n_embd) * block
    length = (
        block if decodes and work <= MAX_REFERENCE_WORK.get(device.torch_device.type, MAX_REFERENCE_WORK["cpu"]) else 4
    )

    @functools.cache
    @torch.no_grad()
    def reference() -> Reference:
        clone, tokens, recorder = (
            random_copy(model, device.torch_device),
            random_tokens(model, 2, length, device),
            Recorder(),
        )
        attend_with(clone, recorder)
        logits = clone(tokens)
        attend_with(clone, FastAttention([]))
        return Reference(clone, tokens, logits, recorder.calls)

    return reference


def agrees(kernel: Kernel, calls: list[Call]) -> bool:
    """Whether a kernel matches torch's attention on each layer's own mask and scale, in fp32."""
    for call in calls:
        if kernel in (ONE_TOKEN, STACKED_HEADS):
            call = call._replace(q=call.q[:, :, -1:], mask=call.mask[:, :1, -1:])
        if kernel.assumes and not kernel.assumes(call.mask):
            return False
        if not close(kernel.run(call), call.plain(), 1e-4):
            return False
    return True


@torch.no_grad()
def use_kernels(model: GPT, kernels: list[Kernel], reference: Callable[[], Reference], device: Device) -> None:
    """Give the model those of the kernels that agree with its own attention."""

    def usable(kernel: Kernel) -> bool:
        return check_fast_path(kernel.name, lambda: agrees(kernel, reference().calls), device)

    if kernels:
        attend_with(model, FastAttention(list(filter(usable, kernels))))


@torch.no_grad()
def cache_agrees(reference: Reference, ragged: bool, padded: bool) -> bool:
    """Whether cached decoding matches a plain forward pass. It doesn't if a fork mixes tokens outside attention, or if
    forward() does more than logits(features()).
    `ragged`: a batch's prompts may differ in length. `padded`: the cache's empty slots are read too, as on a GPU."""
    model, tokens, length = reference.model, reference.tokens, reference.tokens.size(1)
    last = [0, 1], [length - 1, length // 2 if ragged else length - 1]  # the token that each row decodes
    slots = torch.arange(length, device=tokens.device)[None]
    cache = model.new_cache(2, 2 * length if padded else length, torch.float32)
    stale = tokens.clone()
    stale[last] = (tokens[last] + 1) % model.config.vocab_size  # so that decoding must write its own slot
    model.features(stale, slots, cache[..., :length, :])
    x = model.features(tokens[last][:, None], slots[0, last[1]][:, None], cache)
    return close(model.logits(x[:, -1]), reference.logits[last], 1e-4)


def check_cache(reference: Callable[[], Reference], device: Device, ragged: bool) -> bool:
    return check_fast_path(
        "the KV cache", lambda: cache_agrees(reference(), ragged, padded=device.device != "cpu"), device
    )


@torch.no_grad()
def head_is_separable(reference: Reference) -> bool:
    """Whether the head may be run on just some of the positions."""
    return close(
        reference.model.logits(reference.model.features(reference.tokens)[:, -1]), reference.logits[:, -1], 1e-5
    )


def check_cache_and_head(model: GPT, where: str) -> None:
    """For the Python API: check whether the model can use the KV cache, and run its head on only some positions. The
    results don't depend on the weights, so they are kept until a module, a method or a hook changes."""
    structure = [
        (id(module), id(vars(module).get("forward")), *module._forward_pre_hooks, *module._forward_hooks)
        for module in model.modules()
    ]
    if vars(model).get("_checked_structure") != structure:
        device = Device(where, "float32")
        reference = lazy_reference(model, True, device)
        vars(model).update(
            uses_cache=check_cache(reference, device, ragged=True),
            can_skip_logits=check_fast_path(
                "the head on scored positions only", lambda: head_is_separable(reference()), device
            ),
            _checked_structure=structure,
        )


def can_skip_logits(model: GPT) -> bool:
    """Whether the head may be run on only the scored positions. Never in train mode, where DDP and the FLOP count need
    model(...) itself to be called."""
    return getattr(model, "can_skip_logits", False) and not model.training


def round_up_for_mps(filled: int, device: torch.device) -> int:
    """How much of a growing tensor to read. MPS compiles a graph for each shape, so there we round up to a power of
    two."""
    return max(64, 1 << (filled - 1).bit_length()) if device.type == "mps" else filled


def uses_cache(model: GPT) -> bool:
    return getattr(model, "uses_cache", True)


def replace_linears(model: GPT, make: Callable[[nn.Linear], nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and not child._forward_hooks:
                setattr(parent, name, make(child))


def outlier_features(model: GPT) -> Tensor:
    """The indices of the head's largest inputs, measured on some arbitrary tokens."""
    count, size = min(64, model.config.block_size), model.config.vocab_size
    features = model.features(torch.arange(256, 256 + 7 * count, 7)[None] % size)[0]
    return features.abs().mean(0).topk(min(32, features.size(1) // 8)).indices


def cuda_graph(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Capture a function of fixed-shape tensors in a CUDA graph at its first call, and replay it in later calls. The
    first call runs the function more than once, so that must be harmless."""
    graph = torch.cuda.CUDAGraph()
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def record() -> bool:
        side, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        side.wait_stream(torch.cuda.current_stream())
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns that the sync debug mode is a prototype
                torch.cuda.set_sync_debug_mode("error")  # a model that reads values on the host can't be recorded
            with torch.cuda.stream(side):  # a warm-up, since a library's first-use setup can't be recorded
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
            check_fast_path("the CUDA graph", record, Device(str(args[0].device)))
        if not outputs:
            return function(*args)
        for slot, arg in zip(inputs, args, strict=True):
            slot.copy_(arg)
        graph.replay()
        return outputs[0]

    return replay
