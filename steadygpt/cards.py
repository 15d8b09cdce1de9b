"""NVIDIA cards: starting one, and what follows from its capabilities. docs/machines.md has the choices as a table."""

import importlib.util
import re
import shutil
from dataclasses import dataclass
from typing import Literal

import torch

from steadygpt.errors import BadInput

VOLTA, AMPERE = 70, 80
INSTALL = "pytorch.org/get-started/locally gives the command"
# Dense half-precision TFLOP/s, from the makers' data sheets. The first match counts.
PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "V100": 125,
    "T4": 65,
}


@dataclass(frozen=True)
class Card:
    name: str
    sm: int  # its compute capability: 75 on a T4, 89 on an RTX 4090, 90 on an H100
    has_triton: bool = True  # on Windows, torch comes without it
    has_flash: bool = True  # and is built without flash attention

    @property
    def dtype(self) -> Literal["float32", "bfloat16", "float16"]:
        """The one that its tensor cores take, if it has any."""
        if self.sm >= AMPERE:
            return "bfloat16"
        return "float16" if self.sm >= VOLTA else "float32"

    @property
    def compiles(self) -> bool:
        return self.has_triton and self.sm >= VOLTA

    @property
    def runs_flex(self) -> bool:
        """Flex attention's matmuls are Triton's own, which use no tensor cores on an older card."""
        return self.has_triton and self.sm >= AMPERE

    def runs_flash(self, dtype: str) -> bool:
        return self.has_flash and self.sm >= AMPERE and dtype != "float32"

    @property
    def has_tf32(self) -> bool:
        return self.sm >= AMPERE

    @property
    def peak_flops(self) -> float | None:
        return next((peak * 1e12 for kind, peak in PEAKS.items() if re.search(rf"\b{kind}\b", self.name)), None)


def current() -> Card:
    """The one that this process has started."""
    major, minor = torch.cuda.get_device_capability()
    has_triton = importlib.util.find_spec("triton") is not None
    has_flash = torch.backends.cuda.is_flash_attention_available()
    return Card(torch.cuda.get_device_name(), 10 * major + minor, has_triton, has_flash)


def start(index: int) -> None:
    """torch counts cards that it can't use: the driver may be too old for it, or the card too old or too new."""
    try:
        torch.cuda.set_device(index)
        run_a_kernel()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise BadInput(f"GPU {index} is full. Stop what is using it, or choose another --device.") from None
        reason = re.split(r"\n|\. ", str(error).strip())[0]
        raise BadInput(
            f"torch {torch.__version__} can't use GPU {index} ({reason}). Update the NVIDIA driver, or install a torch "
            f"for a CUDA version that suits the driver and the card: {INSTALL}. Or pass --device=cpu."
        ) from None


def run_a_kernel() -> None:
    torch.ones(1, device="cuda").item()


def unseen() -> str:
    """What to tell a user whose machine has an NVIDIA driver, and whose torch can't look for cards."""
    if torch.backends.cuda.is_built() or not shutil.which("nvidia-smi"):
        return ""
    return (
        f"This machine has an NVIDIA driver, but torch {torch.__version__} is built for CPUs alone, which is what pip "
        f"gives on Windows. To use the card, uninstall torch and install its CUDA build: {INSTALL}."
    )
