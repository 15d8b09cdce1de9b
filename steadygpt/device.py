"""Choosing the device and the precision."""

import contextlib
import ctypes
import platform
import random
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

from steadygpt.errors import BadInput
from steadygpt.settings import AUTO, Follows, Free, fill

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


@dataclass
class Device:
    """Device"""

    device: Free[Follows[str]] = AUTO  # cpu, mps, cuda or cuda:N; the fastest one present
    dtype: Follows[Literal["float32", "bfloat16", "float16"]] = AUTO  # bfloat16 where native, float16 on older GPUs
    index_dtype: Free[Literal["int64", "int32"]] = "int64"  # of the ids fed to the embedding; results are identical

    def resolve(self, local_rank: int | None = None) -> None:
        """`local_rank` picks the GPU of one process among several."""
        gpus, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
        fill(self, device="cuda" if gpus else "mps" if mps and local_rank is None else "cpu")
        self.device = self.device.strip().lower()
        present = ["cpu"]
        if mps:
            present.append("mps")
        if gpus:
            present += ["cuda", *(f"cuda:{i}" for i in range(gpus))]
        if self.device not in present:
            raise BadInput(f"device={self.device} is not on this machine. Use one of: {', '.join(present)}.")
        if self.where.type == "cuda":
            index = (self.where.index or 0) if local_rank is None else local_rank
            if index >= gpus:
                raise BadInput(f"There are more processes than this machine's {gpus} GPUs. Lower --nproc_per_node.")
            torch.cuda.set_device(index)
            self.device = self.device if local_rank is None else "cuda"
            fill(self, dtype="bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16")
        fill(self, dtype="bfloat16" if self.device == "cpu" and cpu_has_bf16() else "float32")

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
        return torch.cuda.get_device_name() if self.where.type == "cuda" else cpu_name()

    def peak_flops(self) -> float | None:
        if self.where.type != "cuda" or self.dtype == "float32":
            return None
        return next((peak * 1e12 for card, peak in PEAKS.items() if re.search(rf"\b{card}\b", self.name())), None)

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
