"""Checking a model on its first real batch: which fast paths match it, whether it can see the future, and its FLOPs.

The check uses a copy with random weights, since a new model's zeros would hide both differences and leaks. It runs in
fp32, where small differences show. It uses only parts of the batch, so that it needs less memory than the step, and any
other tensor shaped (B, T, ...) is cut in the same way. So it misses an edit that takes effect only later in a run, or
only beyond 32 tokens. A leak means that the logits depend on later tokens or on another document. Leaks are looked for
only in eval mode.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from steadygpt.data.loader import IGNORE, row_lengths
from steadygpt.device import Device
from steadygpt.fast.attention import Call, FastAttention, Kernel, attend_with
from steadygpt.fast.checks import close, copy_with, random_copy
from steadygpt.fast.compile import checkpoint_activations
from steadygpt.fast.flops import Flops, count_flops

if TYPE_CHECKING:
    from model import GPT

WINDOW = 32  # tokens of a row on which gradients are compared and leaks are looked for
WRAPPERS = ("forward", "no_sync", "loss", "attend")  # attributes that DDP and the fast paths put on a module
Index = tuple[Tensor, ...]  # the rows and the columns of a part of the batch


@dataclass
class Findings:
    flops: Flops | None = None
    leak: str = ""
    seconds: float = 0.0  # how long the check took
    work: int = 0  # the FLOPs of the model's calls in the current step, padding included


class FirstBatch:
    def __init__(self, model: GPT, device: Device, block_size: int, recomputed: bool) -> None:
        """Create this before DDP or FSDP wraps the model, since the model can't be copied after that."""
        self.device, self.block_size, self.recomputed = device, block_size, recomputed
        self.clone = random_copy(model, device.torch_device)
        self.trainable = {name for name, p in model.named_parameters() if p.requires_grad}
        self.modules = dict(model.named_modules())

    def take(self, arguments: Sequence[Any]) -> None:
        """`arguments` are those of the model's forward: tokens, targets, positions and any that a fork has added."""
        tokens, targets, *others = arguments
        if targets is None or (targets == IGNORE).all():  # train.py takes only the logits, or the rows are all prompt
            targets = tokens.long().roll(-1, 1)
        self.targets, self.arguments = targets, (tokens, targets, *others)

    @property
    def is_packed(self) -> bool:
        """Whether the model was given positions."""
        return self.arguments[2] is not None

    def on_part(self, index: Index) -> tuple[GPT, list[Any]]:
        """Return a fresh copy in train mode, and its arguments for a part of the batch. The copy gets the model's
        public attributes, since train.py may have stored something there for this batch, such as a teacher's output."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor.detach()[index] if tensor.shape[:2] == self.targets.shape else tensor.detach().clone()

        clone = copy_with(self.clone, lambda p: p.data, self.device.torch_device)
        copies: dict[int, Any] = {id(self.modules[name]): module for name, module in clone.named_modules()}
        for name, module in clone.named_modules():
            own = {key: value for key, value in vars(self.modules[name]).items() if key[0] != "_"}
            own = {key: value for key, value in own.items() if key not in WRAPPERS}
            copies |= {id(leaf): cut(leaf) for leaf in tree_leaves(own) if isinstance(leaf, Tensor)}
            vars(module).update(copy.deepcopy(own, copies))
        for name, p in clone.named_parameters():
            p.requires_grad_(name in self.trainable)
        attend_with(clone, ForcedAttention())
        self.device.seed(0)  # for dropout
        return clone.train(), tree_map_only(Tensor, cut, list(self.arguments))

    @functools.cached_property
    def windows(self) -> Index:
        """The index of the last WINDOW tokens, up to the last target, in the two rows with the most targets."""
        rows = (self.targets != IGNORE).sum(1).argsort(descending=True, stable=True).repeat(2)[:2]
        length = min(WINDOW, self.targets.size(1))
        starts = (row_lengths(self.targets)[rows] - length).clamp(min=0)
        columns = starts[:, None] + torch.arange(length, device=rows.device)
        if len(self.targets) == 1:  # the row is used twice, so reverse the second to make them differ
            columns[1] = columns[1].flip(0)
        return rows[:, None], columns

    @functools.cached_property
    @torch.no_grad()
    def masks(self) -> list[Tensor]:
        """Each attention mask of an unpacked row. It has block_size tokens, since later batches may be longer."""
        rows, _ = self.windows
        columns = torch.arange(self.block_size, device=rows.device) % self.targets.size(1)
        clone, (tokens, *_) = self.on_part((rows[:1], columns[None]))
        attend_with(clone, attention := ForcedAttention())
        clone.features(tokens)
        return attention.masks

    def flops(self) -> Flops:
        """The FLOPs up to the logits are counted on a whole row. Any that the loss adds, such as another head's, are
        counted on a short window, which takes less memory."""
        rows, columns = (part[:1] for part in self.windows)
        clone, (tokens, _, *others) = self.on_part((rows[:, 0],))
        of_logits = count_flops(clone, (tokens, None, *others))
        clone, (tokens, targets, *others) = self.on_part((rows, columns))
        with_loss, without = (count_flops(clone, (tokens, y, *others)).in_layers for y in (targets, None))
        return Flops(of_logits.in_layers + with_loss - without, of_logits.per_key)

    def loss_and_gradients(self, install: Callable[[GPT], None]) -> tuple[Tensor, list[Tensor]]:
        clone, arguments = self.on_part(self.windows)
        arguments[1][1, :-1:2] = IGNORE  # test rows with unequal numbers of targets, as later batches may have
        install(clone)
        if self.recomputed:
            checkpoint_activations(clone)
        trainable = [p for p in clone.parameters() if p.requires_grad]
        gradients = {id(p): p.new_zeros(p.shape[:-1].numel() if p.ndim > 1 else p.numel()) for p in trainable}

        def shrink(p: Any) -> None:
            """Reduce a matrix's gradient to one number per row, which is enough to compare, and free it at once."""
            summary = p.grad.to_dense() @ torch.arange(p.size(-1)).to(p).cos() if p.ndim > 1 else p.grad
            gradients[id(p)] += summary.flatten()
            p.grad = None

        for p in trainable:
            p.register_post_accumulate_grad_hook(shrink)
        with warnings.catch_warnings(action="ignore"):  # flex attention warns when it isn't compiled
            loss = clone(*arguments)
            loss.backward()
        # A wrapper refers to its module, and that cycle would keep the weights in memory.
        for module in clone.modules():
            for name in WRAPPERS:
                vars(module).pop(name, None)
        return loss.detach(), list(gradients.values())

    @functools.cached_property
    def plain(self) -> tuple[Tensor, list[Tensor]]:
        return self.loss_and_gradients(lambda clone: None)

    def matches(self, install: Callable[[GPT], None]) -> bool:
        """Whether the loss and each parameter's gradient are the plain ones, after `install` has added a fast path."""
        plain_loss, plain_gradients = self.plain
        loss, gradients = self.loss_and_gradients(install)
        rounding = 1e-6 * torch.cat(plain_gradients).norm()  # the tolerance for a gradient that should be zero
        pairs = zip(gradients, plain_gradients, strict=True)
        return close(loss, plain_loss, 2e-6) and all((a - b).norm() <= 1e-3 * b.norm() + rounding for a, b in pairs)

    def kernel_matches(self, kernel: Kernel) -> bool:
        suits_masks = not kernel.assumes or all(map(kernel.assumes, self.masks))
        return suits_masks and self.matches(lambda clone: attend_with(clone, ForcedAttention(kernel)))

    @torch.no_grad()
    def loss_is_a_mean(self) -> bool:
        """Repeat a row: a summed loss doubles, and a mean stays the same."""
        losses = []
        for copies in (1, 2):
            clone, arguments = self.on_part(tuple(part[[0] * copies] for part in self.windows))
            losses.append(clone.eval()(*arguments))
        return bool(losses[0] > 0) and close(losses[1], losses[0], 1e-3)

    @torch.no_grad()
    def logits_change(self, index: Index, packed: bool, changed: slice, watched: Tensor) -> bool:
        """Whether changing the tokens in the `changed` columns changes the logits in the `watched` ones."""
        logits = []
        for shift in (0, 1):
            clone, (tokens, _, _, *others) = self.on_part(index)
            tokens[:, changed] = (tokens[:, changed] + shift) % clone.config.vocab_size
            positions = torch.arange(tokens.size(1) // 2, device=tokens.device).repeat(1, 2) if packed else None
            logits.append(clone.eval()(tokens, None, positions, *others)[0, watched])
        return not all(close(after, before, 1e-4) for before, after in zip(*logits, strict=True))

    def find_leak(self, validates_packed: bool) -> str:
        rows, columns = (part[:1] for part in self.windows)
        scored = (self.targets[rows, columns][0, :-1] != IGNORE).nonzero()[:, 0]
        middle = (len(scored) + 1) // 2
        # Try two adjacent cut points, since a leak within blocks of tokens is missed if the cut is on a block's edge.
        for watched in (scored[:middle], scored[: middle + 1]):
            if len(watched) and self.logits_change((rows, columns), False, slice(int(watched[-1]) + 1, None), watched):
                return "the model's logits depend on later tokens, so it can see the token that it should predict."

        half = torch.arange(columns.size(1) // 2, device=rows.device)  # the row's first tokens, as two documents
        uses_packed_rows = (validates_packed or self.is_packed) and len(half) > 0
        if uses_packed_rows and self.logits_change((rows, half.repeat(1, 2)), True, slice(len(half)), half + len(half)):
            return (
                "in packed rows, the model's logits depend on the previous document. Reset whatever mixes tokens "
                "where `positions` is 0, or ignore the documents with --batching=stream."
            )
        return ""


class ForcedAttention(FastAttention):
    """Uses the given kernel at any shape and dtype, as long as the mask allows it. With no kernel it uses torch's own.
    Dropout is turned off, because each kernel would draw it differently."""

    def __init__(self, kernel: Kernel | None = None) -> None:
        self.kernel = kernel
        self.masks: list[Tensor] = []

    def choose(self, call: Call) -> Tensor:
        self.masks.append(call.mask)
        call = call._replace(dropout=0.0)
        if self.kernel and (not self.kernel.assumes or self.kernel.assumes(call.mask)):
            return self.kernel.run(call)
        return call.with_repeated_heads().plain()  # on CUDA, grouped heads would need far more memory
