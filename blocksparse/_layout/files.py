"""Layout files. docs/layouts.md gives the format; every version must stay readable."""

import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import scipy.sparse

from blocksparse._checks import block_size_of, expanded, printable
from blocksparse._layout import npz, stored_blocks, stored_passes
from blocksparse._layout.replacing import replacing
from blocksparse._structure.from_arrays import from_blocks
from blocksparse._structure.passes import Pass, TokenGrid
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Grid

Metadata = dict[str, str | bytes | np.ndarray]
FilePath = str | os.PathLike[str]

# A file has the first version that can hold it, so that older releases read what they can.
_PLAIN_VERSION, _REORDERED_VERSION, _NEWEST_VERSION = 1, 2, 3
_VERSION_ARRAY = "blocksparse_layout_version"
_MOST_BYTES = 2**30  # of all metadata, or of one array in a file from NumPy or SciPy


class Contents(NamedTuple):
    plain: Plain
    metadata: Mapping[str, Any]
    passes: Sequence[Pass] = ()
    token_grid: TokenGrid | None = None  # stored only with passes


def _as_array(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)


def _encode_metadata(metadata: Mapping[str, Any]) -> dict[str, np.ndarray]:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, got {type(metadata).__name__}")
    arrays, kinds = {}, {}
    for index, (name, value) in enumerate(metadata.items()):
        if not isinstance(name, str):
            raise TypeError(f"metadata's names must be strings, got {name!r}")
        if isinstance(value, str):
            kinds[name], array = "str", _as_array(value.encode(errors="surrogatepass"))
        elif isinstance(value, bytes):
            kinds[name], array = "bytes", _as_array(value)
        elif type(value) in (np.ndarray, np.memmap) and _keeps_its_type(value.dtype):
            kinds[name], array = "array", value
        else:
            got = f"type {value.dtype}" if type(value) is np.ndarray else type(value).__name__
            raise TypeError(
                f"metadata[{name!r}] must be a string, bytes or an array of one of NumPy's own "
                f"plain types, got {got}"
            )
        arrays[f"metadata_{index}"] = array
    arrays["metadata"] = _as_array(json.dumps(kinds).encode())
    if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
        raise ValueError(f"metadata may have at most {_MOST_BYTES:,} bytes, got {size:,}")
    return arrays


def _keeps_its_type(dtype: np.dtype) -> bool:
    file = io.BytesIO()
    try:
        np.lib.format.write_array(file, np.empty(0, dtype), allow_pickle=False)
        file.seek(0)
        return npz.read_array(file, "", len(file.getvalue()), 0).dtype == dtype
    except (ValueError, TypeError):
        return False


def _decode_metadata(archive: npz.Archive) -> Metadata:
    metadata: Metadata = {}
    room = _MOST_BYTES
    for index, (name, kind) in enumerate(
        json.loads(archive.read("metadata", room).tobytes()).items()
    ):
        array = archive.read(f"metadata_{index}", room)
        room -= array.nbytes
        if kind == "str":
            metadata[name] = array.tobytes().decode(errors="surrogatepass")
        elif kind in ("bytes", "array"):
            metadata[name] = array.tobytes() if kind == "bytes" else array
        else:
            raise ValueError(f"metadata[{name!r}] is of the unknown kind {kind!r}")
    return metadata


def _version_for(contents: Contents) -> int:
    plain, _, passes, token_grid = contents
    if not passes:
        return _PLAIN_VERSION
    if plain.if_it_fits() is None or stored_passes.has_suffix(plain.grid, token_grid):
        return _NEWEST_VERSION
    return _REORDERED_VERSION


def write(file: IO[bytes], contents: Contents) -> None:
    plain, metadata, passes, token_grid = contents
    grid, structure = plain.grid, plain.if_it_fits()
    arrays = {
        _VERSION_ARRAY: np.array(_version_for(contents)),
        "block_size": np.array(grid.block_size),
        "shape": np.array([grid.heads, grid.q_len, grid.k_len]),
        **({} if structure is None else stored_blocks.arrays_of(structure)),
        **(stored_passes.arrays_of(plain, passes, token_grid) if passes else {}),
    }
    npz.write(file, arrays | _encode_metadata(metadata))


def save(path: FilePath, contents: Contents) -> None:
    with replacing(path) as file:
        write(file, contents)


def _read_own(archive: npz.Archive, block_size: int | None) -> Contents:
    version = int(archive.integers(_VERSION_ARRAY, (), 2**62))
    if not _PLAIN_VERSION <= version <= _NEWEST_VERSION:
        advice = "; upgrade from this project's source" if version > _NEWEST_VERSION else ""
        raise ValueError(
            f"it has format version {version}, and this release reads {_PLAIN_VERSION} to "
            f"{_NEWEST_VERSION}{advice}"
        )
    size = block_size_of(int(archive.integers("block_size", (), 2**62)))
    if block_size not in (None, size):
        raise ValueError(f"its block size is {size}, not {block_size}")
    grid = Grid(size, *archive.integers("shape", (3,), 2**62).tolist())
    has_plain = version < _NEWEST_VERSION or "row_starts" in archive.names
    plain = Plain.of(stored_blocks.read(archive, grid)) if has_plain else Plain(grid, None)
    metadata = _decode_metadata(archive)
    if version == _PLAIN_VERSION:
        return Contents(plain, metadata)
    allows_suffix = version > _REORDERED_VERSION
    return Contents(plain, metadata, *stored_passes.read(archive, plain, allows_suffix))


def _read_sparse(archive: npz.Archive, file: IO[bytes]) -> Any:
    for name in archive.names:
        archive.read(name, _MOST_BYTES)  # SciPy would allocate whatever is claimed
    file.seek(0)
    matrix = scipy.sparse.load_npz(file)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)  # its compiled code trusts the indices
        if (np.diff(matrix.indptr) < 0).any():
            raise ValueError("indptr must ascend")
    return matrix


def read(file: IO[bytes], block_size: int | None) -> Contents:
    magic = file.read(6)
    file.seek(0)
    if magic == b"\x93NUMPY":
        blocks = npz.read_array(file, "the array", npz.size_of(file), 8 * _MOST_BYTES)
    elif not magic.startswith(b"PK"):
        raise ValueError("it is not an .npz or .npy file" if magic else "it is empty")
    elif _VERSION_ARRAY in (archive := npz.Archive(file)).names:
        return _read_own(archive, block_size)
    elif {"format", "shape", "data"} <= archive.names:
        blocks = _read_sparse(archive, file)
    elif len(archive.names) == 1:
        (name,) = archive.names
        blocks = archive.read(name, _MOST_BYTES)
    else:
        raise ValueError(
            "neither Layout.save nor scipy.sparse.save_npz wrote it, and it has "
            f"{len(archive.names)} arrays, not one; choose one by Layout(numpy.load(path)[name])"
        )
    if block_size is None:
        raise ValueError("it holds only an array of blocks, so the block size must be given")
    return Contents(Plain.of(from_blocks("its array", blocks, block_size, None)), {})


def load(path: FilePath, block_size: int | None) -> Contents:
    block_size = None if block_size is None else block_size_of(block_size)
    with open(expanded(path), "rb") as file:
        try:
            return read(file, block_size)
        except MemoryError:
            raise
        except (ValueError, TypeError) as error:
            cause = str(error)
        except Exception as error:  # zipfile, zlib and NumPy have many ways to report damage
            cause = f"it is truncated or damaged ({type(error).__name__}: {error})"
    raise ValueError(printable(f"cannot load a layout from {expanded(path)}: {cause}"))
