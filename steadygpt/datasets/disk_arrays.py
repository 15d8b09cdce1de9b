"""Numbers in files, read a slice at a time, and the checksums that vouch for each block of a file."""

import bisect
import itertools
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steadygpt.errors import BadInput

BLOCK = 1 << 14  # bytes under one checksum
SAMPLES = 64  # places, evenly spread, at which a file is looked at when it is opened


class DamagedData(BadInput):
    def __init__(self, path: Path) -> None:
        """A prepared folder, or a file in one."""
        folder = path if path.is_dir() else path.parent
        super().__init__(
            f"{path} is damaged. Restore it from a copy, or delete {folder} and pass the text again, "
            "which prepares it anew."
        )


def checksums_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc")


def write_checksums(path: Path) -> None:
    """The file's size in 8 bytes, then each block's CRC-32 in 4."""
    with path.open("rb") as file, checksums_of(path).open("wb") as sums:
        sums.write(path.stat().st_size.to_bytes(8, "little"))
        while block := file.read(BLOCK):
            sums.write(zlib.crc32(block).to_bytes(4, "little"))


class DiskArray:
    """One or more files as one array. Unlike a memory map, it adds nothing to a process's resident memory however
    much of it is read."""

    def __init__(self, paths: Sequence[Path], dtype: str, header: int = 0) -> None:
        self.paths, self.dtype, self.header = list(paths), np.dtype(dtype), header
        sizes = [(path.stat().st_size - header) // self.dtype.itemsize for path in paths]
        self.bounds = [0, *itertools.accumulate(sizes)]
        self.opened: tuple[int, Any] = (-1, None)
        self.lock = threading.Lock()  # the prefetching thread reads too

    def __len__(self) -> int:
        return self.bounds[-1]

    def __del__(self) -> None:
        if getattr(self, "opened", (-1,))[0] >= 0:
            self.opened[1].close()

    def read(self, start: int, stop: int) -> np.ndarray:
        data = b""
        with self.lock:
            while start < stop:
                i = bisect.bisect_right(self.bounds, start) - 1
                if self.opened[0] != i:
                    self.__del__()
                    self.opened = i, self.paths[i].open("rb")
                count, file = min(stop, self.bounds[i + 1]) - start, self.opened[1]
                file.seek(self.header + (start - self.bounds[i]) * self.dtype.itemsize)
                part = file.read(count * self.dtype.itemsize)
                if len(part) < count * self.dtype.itemsize:
                    raise BadInput(f"{self.paths[i]} has shrunk since it was opened. Restore it.")
                data += part
                start += count
        return np.frombuffer(data, self.dtype)


class CheckedArray(DiskArray):
    """Each block is checked when it is first read. So nothing unchecked is used, and opening takes the same short
    time at any size."""

    def __init__(self, path: Path, dtype: str) -> None:
        super().__init__([path], dtype)
        self.sums = DiskArray([checksums_of(path)], "<u4", header=8)
        self.per_block = BLOCK // self.dtype.itemsize
        size = path.stat().st_size
        blocks = (size + BLOCK - 1) // BLOCK
        with checksums_of(path).open("rb") as file:
            if file.read(8) != size.to_bytes(8, "little") or checksums_of(path).stat().st_size != 8 + 4 * blocks:
                raise DamagedData(path)
        self.checked = bytearray(blocks)
        for block in range(blocks - 1, -1, -max(1, blocks // SAMPLES)):  # wide damage is found before the run starts
            self.check(block)

    def check(self, block: int) -> None:
        first = block * self.per_block
        content = super().read(first, min(first + self.per_block, len(self)))
        if zlib.crc32(content.data) != self.sums.read(block, block + 1)[0]:
            raise DamagedData(self.paths[0])
        self.checked[block] = True

    def read(self, start: int, stop: int) -> np.ndarray:
        for block in range(start // self.per_block, (stop - 1) // self.per_block + 1):
            if not self.checked[block]:
                self.check(block)
        return super().read(start, stop)


def open_array(path: Path, dtype: str) -> DiskArray:
    """Release 0.1 wrote no checksums."""
    return CheckedArray(path, dtype) if checksums_of(path).exists() else DiskArray([path], dtype)
