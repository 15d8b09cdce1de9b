"""One update: clip, skip what isn't finite, then Muon on the blocks' matrices and AdamW on the rest.

Every decision is made on the device, so a step never waits for the host. This is no
torch.optim.Optimizer, because building one imports the compiler: two seconds of every start.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from steadygpt.distributed import World, is_sharded, local
from steadygpt.errors import RunFailed, notice
from steadygpt.settings import AUTO, Fraction, NonNegative, fill
from steadygpt.training import orthogonal as muon

MOMENTUM = 0.9
MAX_SKIPS = 5  # non-finite steps in a row that end a run
GROWTH_INTERVAL = 1000  # good fp16 steps before the loss scale doubles


@dataclass
class OptimizerSettings:
    """Optimizer"""

    optimizer: Literal["muon", "adamw"] = AUTO  # muon (with AdamW outside the blocks); adamw when fine-tuning
    learning_rate: Annotated[float, "> 0"] = AUTO  # peak rate of the blocks' matrices; follows optimizer and width
    embedding_lr_scale: NonNegative = AUTO  # an untied embedding's rate, as a multiple of learning_rate
    head_lr_scale: NonNegative = AUTO  # the same for the head, a tied embedding, gains and biases
    weight_decay: NonNegative = AUTO  # decoupled decay of matrices: those of the blocks under muon, all under adamw
    beta1: Fraction = AUTO  # AdamW's gradient average; 0.7 under muon, 0.9 under adamw
    beta2: Fraction = 0.95  # AdamW's squared-gradient average
    grad_clip: NonNegative = 1.0  # largest gradient norm; 0 turns clipping off

    def resolve(self, width: int, arch: str, pretrained: bool, adapters: bool) -> None:
        fill(self, optimizer="adamw" if pretrained else "muon")
        if self.optimizer == "adamw":
            rate = 5e-4 if adapters else 5e-5 if pretrained else min(2e-3, 0.5 / width)
            fill(self, learning_rate=rate, embedding_lr_scale=1.0, head_lr_scale=1.0, beta1=0.9)
        elif pretrained:
            fill(self, learning_rate=5e-4, embedding_lr_scale=0.1, head_lr_scale=0.1, beta1=0.9)
        else:  # the embedding's high rate suits modern's table of unit scale, and not gpt2's small one
            fill(self, learning_rate=round(0.03 * min(1, 192 / width) ** 0.5, 4), head_lr_scale=0.25, beta1=0.7)
            fill(self, embedding_lr_scale=8.0 if arch == "modern" else self.head_lr_scale)
        fill(self, weight_decay=0.0 if pretrained else 0.1)


class Optimizer:
    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, world: World, dtype: torch.dtype, fused: bool = True
    ) -> None:
        self.settings, self.world = settings, world
        self.params = {name: p for name, p in model.named_parameters() if p.requires_grad}
        device = next(iter(self.params.values())).device
        self.fused = fused and device.type != "mps"
        self.muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.reported = 0
        self.scales_loss = dtype == torch.float16
        # All that a checkpoint must hold, by name. Under FSDP each tensor is sharded like its parameter.
        self.state = {key: torch.zeros((), dtype=torch.int64, device=device) for key in ("skipped", "streak", "clean")}
        self.state["loss_scale"] = torch.full((), 2.0**16 if self.scales_loss else 1.0, device=device)
        self.muon_groups: dict[torch.Size, list[str]] = defaultdict(list)
        self.adam_groups: dict[tuple[float, float], list[str]] = defaultdict(list)  # by (rate's multiple, decay)
        tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        head = model.get_parameter("head.weight")
        for name, p in self.params.items():
            block_matrix = name.startswith("blocks.") and p.ndim == 2 and min(p.shape) > 1 and p not in tables
            if block_matrix and settings.optimizer == "muon":
                self.muon_groups[p.shape].append(name)
                self.state[f"{name}/momentum"] = torch.zeros_like(p)
                continue
            own_table = name == "embed.weight" and p is not head
            scale = 1.0 if block_matrix else settings.embedding_lr_scale if own_table else settings.head_lr_scale
            decay = settings.weight_decay if p.ndim >= 2 and settings.optimizer == "adamw" else 0.0
            self.adam_groups[scale, decay].append(name)
            self.state[f"{name}/mean"], self.state[f"{name}/square"] = torch.zeros_like(p), torch.zeros_like(p)
            # For bias correction alone: a float32 stops counting at 2^24, long after that has reached 1.
            self.state[f"{name}/updates"] = torch.zeros((), device=device)

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call backward() on: magnified in fp16, so that small gradients survive."""
        return loss * self.state["loss_scale"] if self.scales_loss else loss

    @torch.no_grad()
    def step(self, lr: float, loss: Tensor, wanted: bool = True) -> Tensor:
        """Update the weights, unless the loss or a gradient isn't finite. Returns the gradient norm.
        A step without targets isn't `wanted`: momentum and decay alone must not move the weights."""
        grads = {name: local(p.grad) for name, p in self.params.items() if p.grad is not None}
        norm = torch.stack(torch._foreach_norm(list(grads.values()))).norm()
        if self.world.sharded:
            norm = self.world.sum_on_device(norm.square()).sqrt()
        norm = norm / self.state["loss_scale"]
        ok = (norm + loss).isfinite()
        clip = (self.settings.grad_clip / (norm + 1e-6)).clamp(max=1) if self.settings.grad_clip else 1.0
        factor = torch.where(ok, clip / self.state["loss_scale"], 0.0)
        grads = grads if wanted else {}
        for (scale, decay), names in self.adam_groups.items():
            self._adamw({name: grads[name] for name in names if name in grads}, factor, ok, lr * scale, decay)
        for names in self.muon_groups.values():
            self._muon({name: grads[name] for name in names if name in grads}, factor, ok, lr)
        self._count(ok, loss.isfinite())
        for p in self.params.values():
            p.grad = None
        return norm

    def check(self, step: int) -> None:
        """Read the count of skipped updates on the host, and end a run that has diverged."""
        skipped, streak = torch.stack([self.state["skipped"], self.state["streak"]]).tolist()
        if streak >= MAX_SKIPS:
            raise RunFailed(
                f"The run diverged by step {step}: the loss or its gradient wasn't finite {MAX_SKIPS} steps in a row. "
                "No such update reached the weights. Branch from an earlier checkpoint with a lower rate: "
                "--init_from=THIS_RUN --checkpoint=STEP --out_dir=NEW --learning_rate=..."
            )
        if skipped > self.reported:
            notice(
                f"warning: by step {step}, {skipped} updates were skipped for a loss or gradient that wasn't finite."
            )
            self.reported = skipped

    def _adamw(self, grads: dict[str, Tensor], factor: Tensor, ok: Tensor, lr: float, decay: float) -> None:
        if not grads or not (self.fused or ok):  # only the fused kernel can skip without asking the host
            return
        torch._foreach_mul_(list(grads.values()), factor)
        means, squares, updates = (
            [local(self.state[f"{name}/{kind}"]) for name in grads] for kind in ("mean", "square", "updates")
        )
        adamw(
            [local(self.params[name]) for name in grads], list(grads.values()), means, squares, [], updates,
            fused=self.fused, foreach=False, found_inf=(~ok).float() if self.fused else None,
            lr=lr, beta1=self.settings.beta1, beta2=self.settings.beta2, weight_decay=decay,
            eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, grads: dict[str, Tensor], factor: Tensor, ok: Tensor, lr: float) -> None:
        if not grads:
            return
        params = [self.params[name] for name in grads]
        rows, columns = params[0].shape
        stack = local(params[0]).new_empty((len(grads), *local(params[0]).shape), dtype=self.muon_dtype)
        share = ok * (1 - MOMENTUM)  # zero on a skipped step, which leaves the momentum as it was
        for slot, (name, grad) in zip(stack, grads.items(), strict=True):
            momentum = local(self.state[f"{name}/momentum"]).lerp_(grad.mul_(factor).nan_to_num_(), share)
            slot.copy_(grad.lerp_(momentum, MOMENTUM))  # Nesterov's look ahead
        if is_sharded(params[0]):
            updates = muon.orthogonalize_shards(stack, rows, self.world.size)
        elif self.world.size > 1:
            updates = muon.orthogonalize_replicas(stack, self.world.rank, self.world.size)
        else:
            updates = muon.orthogonalize(stack)
        keep, rate = 1 - ok * (lr * self.settings.weight_decay), ok * (lr * max(1, rows / columns) ** 0.5)
        for p, update in zip(params, updates, strict=True):
            local(p).mul_(keep).addcmul_(update, rate, value=-1)

    def _count(self, ok: Tensor, loss_ok: Tensor) -> None:
        state, diverged = self.state, ~ok
        if self.scales_loss:  # an overflow that a lower scale may cure is routine, and no divergence
            diverged &= ~loss_ok | (state["loss_scale"] <= 1)
            state["clean"].add_(1).mul_(ok)
            change = torch.where(ok, 1.0 + (state["clean"] % GROWTH_INTERVAL == 0), 0.5)
            state["loss_scale"].mul_(change).clamp_(1, 2.0**24)
        state["skipped"].add_(diverged)
        # A streak that reaches the limit stays there until the host comes to read it.
        state["streak"].add_(diverged).mul_(diverged | (state["streak"] >= MAX_SKIPS))
