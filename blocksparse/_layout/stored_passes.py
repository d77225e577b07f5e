"""What version 2 of the layout file adds: the passes, and the grid of the tokens.

In version 3, the plain form may be absent, and tokens may follow the grid.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np

from blocksparse._checks import MAX_LENGTH
from blocksparse._layout import npz, stored_blocks
from blocksparse._structure.passes import SPARE, Pass, TokenGrid, check_passes, visible_by_token
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Grid

_MOST_PASSES = 64
_ORDERS = ("q_order", "k_order")


def _grid_array(token_grid: TokenGrid | None) -> np.ndarray:
    """The prefix and the extents, then zeros."""
    numbers = () if token_grid is None else (token_grid.prefix, *token_grid.shape)
    return np.array([*numbers, 0, 0, 0, 0][:4], "<i8")


def has_suffix(plain: Grid, token_grid: TokenGrid | None) -> bool:
    length = max(plain.q_len, plain.k_len)
    return token_grid is not None and token_grid.prefix + math.prod(token_grid.shape) < length


def _checksum(plain: Plain, passes: Sequence[Pass], token_grid: TokenGrid | None) -> np.ndarray:
    """Ties the passes to the plain layout, so that neither can be changed alone."""
    grid, structure = plain.grid, plain.if_it_fits()
    shape = repr((grid.heads, grid.q_len, grid.k_len)).encode()
    digests = shape if structure is None else Pass(structure, None).digest()
    digests += b"".join(one.digest() for one in passes)
    whole = hashlib.sha256(digests + _grid_array(token_grid).tobytes())
    return np.frombuffer(whole.digest(), np.uint8)


def arrays_of(
    plain: Plain, passes: Sequence[Pass], token_grid: TokenGrid | None
) -> dict[str, np.ndarray]:
    arrays = {
        "passes": np.array(len(passes)),
        "pass_slots": np.array([list(map(len, one.orders or ((), ()))) for one in passes]),
        "token_grid": _grid_array(token_grid),
        "checksum": _checksum(plain, passes, token_grid),
    }
    for index, one in enumerate(passes):
        arrays |= stored_blocks.arrays_of(one.structure, f"pass_{index}_")
        if one.orders is not None:
            arrays |= {f"pass_{index}_{x}": y for x, y in zip(_ORDERS, one.orders, strict=True)}
    return arrays


def _read_pass(archive: npz.Archive, plain: Grid, prefix: str, slots: list[int]) -> Pass:
    if not any(slots):
        return Pass(stored_blocks.read(archive, plain, prefix), None)
    if any(count % plain.block_size for count in slots):
        raise ValueError(f"pass_slots must be whole blocks, got {slots}")
    queries, keys = (
        archive.integers(prefix + name, (count,), length - 1, SPARE).astype(np.int32)
        for name, count, length in zip(_ORDERS, slots, (plain.q_len, plain.k_len), strict=True)
    )
    queries.flags.writeable = keys.flags.writeable = False
    grid = Grid(plain.block_size, plain.heads, *slots)
    return Pass(stored_blocks.read(archive, grid, prefix), (queries, keys))


def _read_token_grid(archive: npz.Archive) -> TokenGrid | None:
    prefix, *extents = archive.integers("token_grid", (4,), MAX_LENGTH).tolist()
    shape = tuple(extent for extent in extents if extent)
    return TokenGrid(shape, prefix) if shape else None


def read(
    archive: npz.Archive, plain: Plain, allows_suffix: bool
) -> tuple[list[Pass], TokenGrid | None]:
    count = int(archive.integers("passes", (), _MOST_PASSES, 1))
    passes = [
        _read_pass(archive, plain.grid, f"pass_{index}_", slots)
        for index, slots in enumerate(
            archive.integers("pass_slots", (count, 2), MAX_LENGTH).tolist()
        )
    ]
    token_grid = _read_token_grid(archive)
    if not allows_suffix and has_suffix(plain.grid, token_grid):
        raise ValueError("token_grid must hold all the tokens")
    if (structure := plain.if_it_fits()) is None:
        visible_by_token(plain.grid, passes)  # for its checks of the orders
    else:
        check_passes(structure, passes)
    if (archive.integers("checksum", (32,), 255) != _checksum(plain, passes, token_grid)).any():
        raise ValueError("its checksum does not match, so its blocks or its passes were changed")
    return passes, token_grid
