"""What a layout is made of, in one canonical form, so that equal layouts have equal arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from blocksparse._checks import MAX_LENGTH, MAX_LINES, check_fullest_head, check_live_blocks
from blocksparse._structure import bits

FULL = 0  # the mask id of a block that hides nothing; any other id n means masks[n - 1]


class Coordinates(NamedTuple):
    """Blocks, as three arrays of one length."""

    head: np.ndarray
    query: np.ndarray
    key: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Coordinates":
        return Coordinates(self.head[which], self.query[which], self.key[which])

    def pieces(self, size: int) -> Iterator[tuple[slice, "Coordinates"]]:
        for start in range(0, len(self.key), size):
            yield slice(start, start + size), self.take(slice(start, start + size))


@dataclass(frozen=True)
class Grid:
    """The blocks of a layout, live or not. The lengths may cut the last row and column short."""

    block_size: int
    heads: int
    q_len: int
    k_len: int

    def __post_init__(self) -> None:
        if self.heads < 1 or not all(1 <= n <= MAX_LENGTH for n in (self.q_len, self.k_len)):
            raise ValueError(
                f"a layout must have a head, and lengths from 1 to {MAX_LENGTH:,}, "
                f"got {self.heads} heads of {self.q_len:,} queries and {self.k_len:,} keys"
            )
        if (lines := self.heads * max(self.q_blocks, self.k_blocks)) > MAX_LINES:
            raise ValueError(
                f"a layout may have at most {MAX_LINES:,} rows or columns of blocks "
                f"over all its heads, got {lines:,}"
            )

    @property
    def q_blocks(self) -> int:
        return -(-self.q_len // self.block_size)

    @property
    def k_blocks(self) -> int:
        return -(-self.k_len // self.block_size)

    @property
    def blocks_per_piece(self) -> int:
        """How many blocks to expand to positions at a time."""
        return 2**22 // self.block_size**2

    def coordinates(self, indices: np.ndarray) -> Coordinates:
        """Of blocks that are numbered row by row, over all heads."""
        rows, key = np.divmod(indices, self.k_blocks)
        head, query = np.divmod(rows, self.q_blocks)
        return Coordinates(head, query, key)

    def extents(self, at: Coordinates) -> tuple[np.ndarray, np.ndarray]:
        """How many queries and how many keys each block has."""
        size = self.block_size
        queries, keys = self.q_len - at.query * size, self.k_len - at.key * size
        return np.minimum(queries, size), np.minimum(keys, size)

    def existing(self, at: Coordinates) -> np.ndarray:
        """Words [n, b] of the positions that lie within the lengths."""
        queries, keys = self.extents(at)
        exists = np.arange(self.block_size) < queries[:, None]
        return bits.first(keys, self.block_size)[:, None] * exists


@dataclass(frozen=True, eq=False)
class Structure:
    """Live blocks in compressed rows, head after head, and their element masks."""

    grid: Grid
    row_starts: np.ndarray  # int32 [heads * q_blocks + 1]
    key_blocks: np.ndarray  # int32 [live], ascending in each row
    mask_ids: np.ndarray  # uint32 [live]
    masks: np.ndarray  # words [distinct partial masks, b], sorted, 0 past the lengths

    def __post_init__(self) -> None:
        for array in self.arrays:
            array.flags.writeable = False

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.row_starts, self.key_blocks, self.mask_ids, self.masks

    @property
    def head_starts(self) -> np.ndarray:
        return self.row_starts[:: self.grid.q_blocks]

    def coordinates(self) -> Coordinates:
        counts = np.diff(self.row_starts)
        head, query = np.divmod(np.arange(len(counts), dtype=np.int32), self.grid.q_blocks)
        return Coordinates(head.repeat(counts), query.repeat(counts), self.key_blocks)

    def with_heads(self, heads: Sequence[int]) -> "Structure":
        """Whose head `n` is this one's head `heads[n]`. Each of them must occur."""
        if list(heads) == list(range(self.grid.heads)):
            return self
        counts = np.diff(self.row_starts).reshape(self.grid.heads, -1)[list(heads)]
        parts = [slice(*self.head_starts[head : head + 2]) for head in heads]
        keys, ids = (
            np.concatenate([x[y] for y in parts]) for x in (self.key_blocks, self.mask_ids)
        )
        starts = np.append(0, counts.cumsum()).astype(np.int32)
        return Structure(replace(self.grid, heads=len(heads)), starts, keys, ids, self.masks)

    def visible_counts(self) -> np.ndarray:
        queries, keys = self.grid.extents(self.coordinates())
        of_masks = np.append(0, bits.count(self.masks))
        return np.where(self.mask_ids == FULL, queries * keys, of_masks[self.mask_ids])

    def visible_by_line(self, axis: int) -> np.ndarray:
        """The visible positions of each query (axis 0) or key (axis 1): [heads, length]."""
        grid, at, size = self.grid, self.coordinates(), self.grid.block_size
        lines = grid.heads * (grid.q_blocks, grid.k_blocks)[axis]
        line = at.head * (lines // grid.heads) + (at.query, at.key)[axis]
        in_mask = np.ones((1 + len(self.masks), size), np.int32)
        for first in range(0, len(self.masks), grid.blocks_per_piece):
            visible = bits.unpack(self.masks[first : first + grid.blocks_per_piece])
            in_mask[1 + first : 1 + first + len(visible)] = visible.sum(2 - axis, np.uint8)
        # A full block counts once for each position across it.
        weights = np.where(self.mask_ids == FULL, grid.extents(at)[1 - axis], 1).astype(np.int32)
        uses = scipy.sparse.coo_array((weights, (line, self.mask_ids)), (lines, len(in_mask)))
        counts = (uses.tocsr() @ in_mask).reshape(grid.heads, -1)
        return counts[:, : (grid.q_len, grid.k_len)[axis]]

    def words(self) -> Iterator[tuple[slice, Coordinates, np.ndarray]]:
        """The visible positions of all live blocks, as words [n, b], a piece at a time."""
        for which, at in self.coordinates().pieces(self.grid.blocks_per_piece):
            words, ids = self.grid.existing(at), self.mask_ids[which]
            words[ids != FULL] = self.masks[ids[ids != FULL] - 1]
            yield which, at, words


class MaskPool:
    """Gives ids to element masks as they are made, so that only distinct ones are kept."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._masks = [np.empty((0, grid.block_size), bits.word_type(grid.block_size))]
        self._count = 0

    def add(self, at: Coordinates, words: np.ndarray) -> np.ndarray:
        """Ids for the masks `words` [n, b] of the blocks `at`, to be given to `structure`."""
        existing = self._grid.existing(at)
        words = words & existing
        partial = (words != existing).any(axis=1)
        masks, which = bits.distinct(words[partial])
        ids = np.full(len(words), FULL, np.uint32)
        ids[partial] = which + self._count + 1
        self._masks.append(masks)
        self._count += len(masks)
        return ids

    def structure(self, at: Coordinates, ids: np.ndarray) -> Structure:
        """`at` is sorted by head, then query, then key, and `ids` uses every mask added."""
        check_live_blocks(len(ids))
        grid = self._grid
        masks, which = bits.distinct(np.concatenate(self._masks))
        final_ids = np.append(FULL, which + 1).astype(np.uint32)
        rows = at.head * grid.q_blocks + at.query
        starts = np.append(0, np.bincount(rows, minlength=grid.heads * grid.q_blocks).cumsum())
        check_fullest_head(grid.heads, int(np.diff(starts[:: grid.q_blocks]).max()))
        return Structure(
            grid, starts.astype(np.int32), at.key.astype(np.int32), final_ids[ids], masks
        )


def assemble(grid: Grid, at: Coordinates, words: Iterable[np.ndarray] | None = None) -> Structure:
    """From sorted live blocks and, unless all are full, their masks in consecutive pieces."""
    pool, ids, done = MaskPool(grid), np.full(len(at.key), FULL, np.uint32), 0
    for piece in words or ():
        which = slice(done, done + len(piece))
        ids[which] = pool.add(at.take(which), piece)
        done += len(piece)
    return pool.structure(at, ids)
