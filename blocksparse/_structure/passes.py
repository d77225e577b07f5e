"""The passes of a reordered layout, each of which visits the tokens in an order of its own."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from blocksparse._structure.structure import Grid, Structure

SPARE = -1  # in a slot that holds no token
# Another call and a join take as long as this many keys for each query of each head.
FURTHER_PASS_KEYS = 128

# Of queries and of keys: int32 [slots], in whole blocks, with every token exactly once.
Orders = tuple[np.ndarray, np.ndarray]


class TokenGrid(NamedTuple):
    """The tokens after the first `prefix` fill a grid, row by row. More may follow it."""

    shape: tuple[int, ...]
    prefix: int


class Pass(NamedTuple):
    structure: Structure  # over slots; its masks hide the spare ones
    orders: Orders | None  # None for the plain order, in which a slot is a token

    @property
    def lengths(self) -> tuple[int, int]:
        """How many queries and keys there are."""
        if self.orders is None:
            return self.structure.grid.q_len, self.structure.grid.k_len
        return int(self.orders[0].max()) + 1, int(self.orders[1].max()) + 1

    def num_computed(self) -> int:
        """Spare slots count, since they take a token's time."""
        queries, keys = self.structure.grid.extents(self.structure.coordinates())
        return int((queries * keys).sum(dtype=np.int64))

    def digest(self) -> bytes:
        grid = self.structure.grid
        shape = grid.heads, grid.q_len, grid.k_len
        digest = hashlib.sha256(repr((grid.block_size, shape)).encode())
        if self.orders is not None:
            digest.update(b"reordered")
        for array in (*self.structure.arrays, *(self.orders or ())):
            digest.update(np.ascontiguousarray(array).data)
        return digest.digest()


def _counts_by_token(one: Pass, lengths: tuple[int, int]) -> Iterator[np.ndarray]:
    """How many positions each query, and then each key, has visible: [heads, length]."""
    for axis, (name, length) in enumerate(zip(("query", "key"), lengths, strict=True)):
        counts = one.structure.visible_by_line(axis)
        if one.orders is None:
            yield counts
            continue
        order = one.orders[axis]
        slots = np.flatnonzero(order != SPARE)
        slots = slots[order[slots].argsort()]
        if not np.array_equal(order[slots], np.arange(length)):
            raise ValueError(f"an order must hold every {name} exactly once")
        if counts[:, order == SPARE].any():
            raise ValueError("a pass must hide its spare slots")
        yield counts[:, slots]


def visible_by_token(grid: Grid, passes: Sequence[Pass]) -> list[np.ndarray]:
    """As `_counts_by_token`, over all passes. It refuses one whose orders are not sound."""
    counts = (_counts_by_token(one, (grid.q_len, grid.k_len)) for one in passes)
    return [np.sum(of_axis, axis=0) for of_axis in zip(*counts, strict=True)]


def check_passes(plain: Structure, passes: Sequence[Pass]) -> None:
    """Each query and each key must have as many visible positions in them as in `plain`."""
    found, wanted = (visible_by_token(plain.grid, x) for x in (passes, [Pass(plain, None)]))
    if not all(map(np.array_equal, found, wanted)):
        raise ValueError("its passes do not show the positions that its plain layout shows")
