"""The optimizers' settings, and their defaults."""

from dataclasses import dataclass
from typing import Annotated

from steadygpt.errors import BadInput
from steadygpt.settings import AUTO, Fixed, Fraction, NonNegative, fill


def muon_rate(width: int, pretrained: bool) -> float:
    return 5e-4 if pretrained else round(0.03 * min(1, 192 / width) ** 0.5, 4)


@dataclass
class OptimizerSettings:
    """Optimizer"""

    optimizer: Fixed[str] = AUTO  # train.py lists the names
    learning_rate: Annotated[float, "> 0"] = AUTO  # peak rate of the blocks' matrices; follows optimizer and width
    embedding_lr_scale: NonNegative = AUTO  # an untied embedding's rate, as a multiple of learning_rate
    head_lr_scale: NonNegative = AUTO  # the same for the head, a tied embedding, gains and biases
    weight_decay: NonNegative = AUTO  # decoupled decay of matrices: those of the blocks under muon, all under adamw
    beta1: Fraction = AUTO  # AdamW's gradient average; 0.7 under muon, 0.9 under adamw
    beta2: Fraction = 0.95  # AdamW's squared-gradient average
    grad_clip: NonNegative = 1.0  # largest gradient norm; 0 turns clipping off

    def resolve(self, width: int, arch: str, pretrained: bool, adapters: bool) -> None:
        fill(self, optimizer="adamw" if pretrained else "muon")
        if self.optimizer == "muon" and pretrained:
            fill(self, learning_rate=muon_rate(width, pretrained), embedding_lr_scale=0.1, head_lr_scale=0.1)
        elif self.optimizer == "muon":
            fill(self, learning_rate=muon_rate(width, pretrained), head_lr_scale=0.25, beta1=0.7)
            # The embedding's high rate suits modern's table of unit scale, and not gpt2's small one.
            fill(self, embedding_lr_scale=8.0 if arch == "modern" else self.head_lr_scale)
        elif self.optimizer == "adamw" and pretrained:
            fill(self, learning_rate=5e-4 if adapters else 5e-5)
        elif self.optimizer == "adamw":
            fill(self, learning_rate=min(2e-3, 0.5 / width))
        elif self.learning_rate is AUTO:
            raise BadInput(f"optimizer={self.optimizer} has no default rate. Add --learning_rate.")
        else:  # many optimizers add their decay to the gradient, where AdamW's 0.1 would be far too much
            fill(self, weight_decay=0.0)
        fill(self, embedding_lr_scale=1.0, head_lr_scale=1.0, beta1=0.9, weight_decay=0.0 if pretrained else 0.1)
