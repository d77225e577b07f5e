"""The passes of a reordered layout, each of which visits the tokens in an order of its own."""

import hashlib
from typing import NamedTuple

import numpy as np

from blocksparse._structure.structure import Structure

SPARE = -1  # in a slot that holds no token

# Of queries and of keys: int32 [slots], in whole blocks, with every token exactly once.
Orders = tuple[np.ndarray, np.ndarray]


class TokenGrid(NamedTuple):
    """The tokens after the first `prefix` fill a grid, row by row."""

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
