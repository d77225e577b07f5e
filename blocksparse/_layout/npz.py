"""NumPy's files, read without trust in the sizes they claim."""

import math
import os
import zipfile
from collections.abc import Mapping
from typing import IO

import numpy as np

_DEFLATE_RATIO = 1032  # the most that a byte can unpack to


def read_array(file: IO[bytes], name: str, stored_bytes: int, most_bytes: int) -> np.ndarray:
    """Reads the `.npy` format from `file`, which can hold no more than `stored_bytes`."""
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never read")
    claimed = math.prod(shape) * max(dtype.itemsize, 1)
    if claimed > most_bytes:
        raise ValueError(f"{name} claims {claimed:,} bytes, but may have {most_bytes:,} at most")
    if math.prod(shape) * dtype.itemsize > stored_bytes - file.tell():
        raise ValueError(f"{name} claims {claimed:,} bytes, which the file does not hold")
    file.seek(0)
    array = formats.read_array(file, allow_pickle=False)
    if file.read(1):  # also makes an archive compare its checksum
        raise ValueError(f"{name} is followed by bytes that do not belong to it")
    return array


def size_of(file: IO[bytes]) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


class Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self._file_bytes = size_of(file)
        self._zip = zipfile.ZipFile(file)
        self.names = {name.removesuffix(".npy") for name in self._zip.namelist()}

    def read(self, name: str, most_bytes: int) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"it has no array named {name}")
        entry = self._zip.getinfo(f"{name}.npy")
        ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _DEFLATE_RATIO
        stored = min(entry.file_size, ratio * min(entry.compress_size, self._file_bytes))
        with self._zip.open(entry) as member:
            return read_array(member, name, stored, most_bytes)

    def integers(self, name: str, shape: tuple[int, ...], top: int, low: int = 0) -> np.ndarray:
        array = self.read(name, 8 * math.prod(shape))
        if array.dtype.kind not in "iu" or array.shape != shape:
            raise ValueError(
                f"{name} must be integers {list(shape)}, got {array.dtype} {array.shape}"
            )
        if array.size and not low <= int(array.min()) <= int(array.max()) <= top:
            raise ValueError(f"{name} must lie between {low} and {top:,}")
        return array.astype(np.int64)


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
