"""Choosing the device and the precision."""

import contextlib
import ctypes
import platform
import random
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from steadygpt import cards
from steadygpt.errors import BadInput, notice_once
from steadygpt.settings import AUTO, Follows, Free, fill


@dataclass
class Device:
    """Device"""

    device: Free[Follows[str]] = AUTO  # cpu, mps, cuda or cuda:N; the fastest one present
    dtype: Follows[Literal["float32", "bfloat16", "float16"]] = AUTO  # bfloat16 where native, float16 on older GPUs
    index_dtype: Free[Literal["int64", "int32"]] = "int64"  # of the ids fed to the embedding; results are identical

    def resolve(self, local_rank: int | None = None) -> None:
        """`local_rank` picks the GPU of one process among several."""
        self.choose_device(alone=local_rank is None)
        if self.where.type == "cuda":
            self.start_card(local_rank)
            fill(self, dtype=cards.current().dtype)
        fill(self, dtype="bfloat16" if self.device == "cpu" and cpu_has_bf16() else "float32")
        if self.device == "mps" and self.dtype != "float32" and torch.__version__ < "2.13":
            raise BadInput(
                f"On MPS, causal attention in {self.dtype} can see the future before torch 2.13, and this is "
                f"{torch.__version__}. Upgrade torch, or use --dtype=float32."
            )

    def choose_device(self, alone: bool) -> None:
        gpus, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
        if self.device is AUTO and cards.unseen():
            notice_once(f"warning: running on the CPU. {cards.unseen()}")
        fill(self, device="cuda" if gpus else "mps" if mps and alone else "cpu")
        self.device = self.device.strip().lower()
        present = ["cpu"]
        if mps:
            present.append("mps")
        if gpus:
            present += ["cuda", *(f"cuda:{i}" for i in range(gpus))]
        if self.device not in present:
            refusal = f"device={self.device} is not on this machine. Use one of: {', '.join(present)}."
            raise BadInput(f"{refusal} {cards.unseen()}".strip())

    def start_card(self, local_rank: int | None) -> None:
        if local_rank is None:
            cards.start(self.where.index or 0)
            return
        if local_rank >= (gpus := torch.cuda.device_count()):
            raise BadInput(f"There are more processes than this machine's {gpus} GPUs. Lower --nproc_per_node.")
        cards.start(local_rank)
        self.device = "cuda"

    @property
    def floats(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def indices(self) -> torch.dtype:
        return getattr(torch, self.index_dtype)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.dtype == "float32" else torch.autocast(self.where.type, self.floats)

    def seed(self, seed: int) -> None:
        """Seed Python, the CPU and this device alone: torch.manual_seed is too slow to call for every batch."""
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device != "cpu":
            getattr(torch, self.where.type).manual_seed(seed)

    def name(self) -> str:
        return cards.current().name if self.where.type == "cuda" else cpu_name()

    def peak_flops(self) -> float | None:
        return cards.current().peak_flops if self.where.type == "cuda" and self.dtype != "float32" else None

    @property
    def where(self) -> torch.device:
        return torch.device(self.device)


def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as file:
        if match := re.search(r"model name\s*: (.*)", file.read(4096)):
            return match[1]
    return platform.processor() or platform.machine()


def cpu_has_bf16() -> bool:
    """Emulated bf16 is slower than fp32."""
    if platform.machine() == "aarch64":
        return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def keep_freed_memory() -> None:
    """glibc hands each large block back to the kernel when it is freed, and every step then pays to
    fault the same pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
