"""Choosing the device and the precision. docs/reference.md has the choices as a table."""

import contextlib
import ctypes
import importlib.util
import math
import platform
import random
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from steadygpt.errors import BadInput, notice_once
from steadygpt.keys import AUTO, DeviceSettings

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
class GPU:
    name: str
    sm: int  # its compute capability: 75 on a T4, 89 on an RTX 4090, 90 on an H100
    has_triton: bool = True  # torch for Windows comes without Triton
    has_flash: bool = True  # and without flash attention
    memory: float = math.inf  # in bytes

    @property
    def dtype(self) -> Literal["float32", "bfloat16", "float16"]:
        """The dtype that its tensor cores support, or float32 if it has none."""
        if self.sm >= AMPERE:
            return "bfloat16"
        return "float16" if self.sm >= VOLTA else "float32"

    @property
    def compiles(self) -> bool:
        return self.has_triton and self.sm >= VOLTA

    @property
    def runs_flex(self) -> bool:
        """Flex attention uses Triton's matmuls, which don't use the tensor cores of GPUs before Ampere."""
        return self.has_triton and self.sm >= AMPERE

    def runs_flash(self, dtype: str) -> bool:
        return self.has_flash and self.sm >= AMPERE and dtype != "float32"

    @property
    def has_tf32(self) -> bool:
        return self.sm >= AMPERE

    @property
    def peak_flops(self) -> float | None:
        return next((peak * 1e12 for kind, peak in PEAKS.items() if re.search(rf"\b{kind}\b", self.name)), None)


def current_gpu() -> GPU:
    """The GPU that start_gpu has selected for this process."""
    major, minor = torch.cuda.get_device_capability()
    has_triton = importlib.util.find_spec("triton") is not None
    has_flash = torch.backends.cuda.is_flash_attention_available()
    memory = torch.cuda.get_device_properties().total_memory
    return GPU(torch.cuda.get_device_name(), 10 * major + minor, has_triton, has_flash, memory)


def start_gpu(index: int) -> None:
    """Select a GPU, and check that it works. torch lists GPUs even if the driver is too old or it lacks kernels."""
    # torch prefers cuDNN's attention on an H100. With a mask it can give NaN gradients (pytorch issue 196678), and it
    # makes a new plan for each shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        torch.cuda.set_device(index)
        run_a_kernel()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise BadInput(f"GPU {index} is full. Stop what is using it, or choose another --device.") from None
        reason = re.split(r"\n|\. ", str(error).strip())[0]
        raise BadInput(
            f"torch {torch.__version__} can't use GPU {index} ({reason}). Update the NVIDIA driver, or install a torch "
            f"for a CUDA version that suits the driver and the GPU: {INSTALL}. Or pass --device=cpu."
        ) from None


def run_a_kernel() -> None:
    torch.ones(1, device="cuda").item()


def missing_cuda_advice() -> str:
    """Advice for a user who has an NVIDIA driver but a CPU-only build of torch. Otherwise it is empty."""
    if torch.backends.cuda.is_built() or not shutil.which("nvidia-smi"):
        return ""
    return (
        f"This machine has an NVIDIA driver, but torch {torch.__version__} is a CPU-only build, which is what pip "
        f"gives on Windows. To use the GPU, uninstall torch and install its CUDA build: {INSTALL}."
    )


def choose_device(asked: str, alone: bool) -> str:
    gpus, mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if asked is AUTO:
        if missing_cuda_advice():
            notice_once(f"warning: running on the CPU. {missing_cuda_advice()}")
        return "cuda" if gpus else "mps" if mps and alone else "cpu"
    present = ["cpu"]
    if mps:
        present.append("mps")
    if gpus:
        present += ["cuda", *(f"cuda:{i}" for i in range(gpus))]
    if asked.strip().lower() not in present:
        refusal = f"device={asked} is not on this machine. Use one of: {', '.join(present)}."
        raise BadInput(f"{refusal} {missing_cuda_advice()}".strip())
    return asked.strip().lower()


@dataclass(frozen=True)
class Device(DeviceSettings):
    """Device"""

    def resolved(self, local_rank: int | None = None) -> Self:
        """A copy with the device and the dtype chosen. `local_rank` picks the GPU of one process among several."""
        device = choose_device(self.device, alone=local_rank is None)
        if device.startswith("cuda") and local_rank is None:
            start_gpu(torch.device(device).index or 0)
        elif device.startswith("cuda") and local_rank is not None:
            if local_rank >= (gpus := torch.cuda.device_count()):
                raise BadInput(f"There are more processes than this machine's {gpus} GPUs. Lower --nproc_per_node.")
            start_gpu(local_rank)
            device = "cuda"
        dtype = self.dtype or fastest_dtype(device)
        if device == "mps" and dtype != "float32" and torch.__version__ < "2.13":
            raise BadInput(
                f"On MPS, causal attention in {dtype} can see the future before torch 2.13, and this is "
                f"{torch.__version__}. Upgrade torch, or use --dtype=float32."
            )
        return replace(self, device=device, dtype=dtype)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def torch_index_dtype(self) -> torch.dtype:
        return getattr(torch, self.index_dtype)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return (
            contextlib.nullcontext()
            if self.dtype == "float32"
            else torch.autocast(self.torch_device.type, self.torch_dtype)
        )

    def move(self, batch: Sequence[Any]) -> tuple[Any, ...]:
        """Move a batch to this device, and cast its first tensor, the token ids, to index_dtype. On CUDA the copies
        use pinned memory, so the CPU doesn't wait for them."""

        def copy(tensor: Tensor) -> Tensor:
            if self.torch_device.type == "cuda" and tensor.is_cpu:
                return tensor.contiguous().pin_memory().to(self.torch_device, non_blocking=True)
            return tensor.to(self.torch_device)

        ids, *others = batch
        return copy(ids.to(self.torch_index_dtype)), *(
            copy(item) if isinstance(item, Tensor) else item for item in others
        )

    def seed(self, seed: int) -> None:
        """Seed Python, numpy, the CPU and this device. torch.manual_seed seeds every backend, which is too slow."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.device != "cpu":
            getattr(torch, self.torch_device.type).manual_seed(seed)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self.device != "cpu":
                backend = getattr(torch, self.torch_device.type)
                stack.callback(backend.set_rng_state, backend.get_rng_state())
            yield

    def name(self) -> str:
        return current_gpu().name if self.torch_device.type == "cuda" else cpu_name()

    def peak_flops(self) -> float | None:
        return current_gpu().peak_flops if self.torch_device.type == "cuda" and self.dtype != "float32" else None

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.device)


def fastest_dtype(device: str) -> Literal["float32", "bfloat16", "float16"]:
    if device.startswith("cuda"):
        return current_gpu().dtype
    return "bfloat16" if device == "cpu" and cpu_has_bf16() else "float32"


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
    """Stop glibc from returning large freed blocks to the kernel. Otherwise every step page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
