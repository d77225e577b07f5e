"""Deals the blocks of a square layout out to devices, and lists the key blocks that then travel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse

from blocksparse._structure.passes import FURTHER_PASS_KEYS
from blocksparse._structure.structure import FULL, Grid, Structure

# Receiving a key is taken to last as long as computing this many scores. This is an estimate from
# data sheets, for GPUs on a fast link. It decides between plans, and changes no result.
_SCORES_PER_RECEIVED_KEY = 256
_MOST_CHUNKS = 256  # for one device
_EVEN_ENOUGH = 1.005

# Which keys a device's layout has. In "all", the received ones follow its own.
Keys = Literal["own", "received", "all"]


@dataclass(frozen=True, eq=False)
class Deal:
    """A block's *number* counts through the blocks of device 0, then those of device 1, and on."""

    structure: Structure
    blocks: np.ndarray  # [devices, blocks of each], ascending on each device
    own_work: np.ndarray  # [devices]: the live blocks, over all heads, among its own keys
    work: np.ndarray  # [devices]: all its live blocks
    # [devices, numbers]: the key blocks that each needs from the others, in ascending order.
    needs: scipy.sparse.csr_array

    @property
    def received_counts(self) -> np.ndarray:
        return np.diff(self.needs.indptr)

    def received(self, device: int) -> np.ndarray:
        """The numbers of the blocks that it needs."""
        return self.needs.indices[self.needs.indptr[device] : self.needs.indptr[device + 1]]

    def sent(self, device: int) -> scipy.sparse.csr_array:
        """[receivers, its blocks]: which of them each other device needs."""
        each = self.blocks.shape[1]
        return self.needs[:, device * each : (device + 1) * each]

    def _scores(self, work: np.ndarray) -> np.ndarray:
        """For one head, on average."""
        return work * (self.structure.grid.block_size**2 / self.structure.grid.heads)

    @property
    def _receiving_time(self) -> np.ndarray:
        return self.received_counts * float(
            _SCORES_PER_RECEIVED_KEY * self.structure.grid.block_size
        )

    @property
    def time(self) -> float:
        """Of the slowest device, in scores."""
        return float((self._scores(self.work) + self._receiving_time).max())

    @property
    def gains_from_overlap(self) -> bool:
        """Whether working on own keys while the others travel saves more than the join costs."""
        saved = np.minimum(self._scores(self.own_work), self._receiving_time).max()
        return bool(saved > FURTHER_PASS_KEYS * self.structure.grid.q_len / len(self.blocks))

    def structure_of(self, device: int, keys: Keys) -> Structure:
        """Its queries against those keys. Its lengths are those of the device that needs most."""
        whole, grid, own = self.structure, self.structure.grid, self.blocks[device]
        received = self.blocks.ravel()[self.received(device)]
        most = int(self.received_counts.max())
        columns, width = {
            "own": (own, len(own)),
            "received": (received, most),
            "all": (np.append(own, received), len(own) + most),
        }[keys]
        rows = (grid.q_blocks * np.arange(grid.heads)[:, None] + own).ravel()
        # Selecting columns would drop an id of 0.
        ids = _live_blocks(whole, whole.mask_ids)[rows]
        ids.data += 1
        ids = ids[:, columns].sorted_indices()
        used, mask_ids = np.unique(np.append(FULL, ids.data - 1), return_inverse=True)
        return Structure(
            Grid(grid.block_size, grid.heads, len(own) * grid.block_size, width * grid.block_size),
            ids.indptr.astype(np.int32),
            ids.indices.astype(np.int32),
            mask_ids[1:].astype(np.uint32),
            whole.masks[used[1:] - 1],
        )


def _live_blocks(structure: Structure, values: np.ndarray) -> scipy.sparse.csr_array:
    """[heads * q_blocks, k_blocks]."""
    shape = len(structure.row_starts) - 1, structure.grid.k_blocks
    return scipy.sparse.csr_array((values, structure.key_blocks, structure.row_starts), shape)


def _owners(costs: np.ndarray, count: int, chunks: int) -> np.ndarray:
    """The device of each block, where each device takes a chunk from each of `chunks` bands.

    The most uneven band is dealt first, and its dearest chunk goes to the idlest device. One band
    gives contiguous pieces. Two give mirrored pairs if the cost grows along the sequence.
    """
    sizes = np.diff(np.arange(chunks + 1) * (len(costs) // count) // chunks).repeat(count)
    bands = np.add.reduceat(costs, sizes.cumsum() - sizes).reshape(chunks, count)
    loads, owners = np.zeros(count, np.int64), np.tile(np.arange(count), (chunks, 1))
    first, *others = (-np.ptp(bands, axis=1)).argsort(kind="stable")
    loads += bands[first]
    for band in others:
        owners[band, (-bands[band]).argsort(kind="stable")] = loads.argsort(kind="stable")
        loads[owners[band]] += bands[band]
    return owners.ravel().repeat(sizes)


def _deal_to(structure: Structure, owners: np.ndarray, count: int) -> Deal:
    blocks = owners.argsort(kind="stable")
    of_rows = np.tile(owners, structure.grid.heads)
    holds = scipy.sparse.csr_array(
        (np.ones(len(of_rows), np.int32), (of_rows, np.arange(len(of_rows)))), (count, len(of_rows))
    )
    # How many of each device's live blocks lie in each column.
    uses = (holds @ _live_blocks(structure, np.ones(len(structure.key_blocks), np.int32))).tocoo()
    is_own = owners[uses.col] == uses.row
    needed = uses.row[~is_own], blocks.argsort()[uses.col[~is_own]]
    needs = scipy.sparse.csr_array((np.ones(len(needed[0]), bool), needed), uses.shape)
    own_work, work = (np.bincount(uses.row, x, count) for x in (uses.data * is_own, uses.data))
    return Deal(structure, blocks.reshape(count, -1), own_work, work, needs.sorted_indices())


def _candidates(structure: Structure, count: int) -> Iterator[Deal]:
    """In ever smaller chunks, which share the work more evenly and send more keys."""
    costs = np.diff(structure.row_starts).reshape(structure.grid.heads, -1).sum(0, np.int64)
    most = min(len(costs) // count, _MOST_CHUNKS)
    for power in range((most - 1).bit_length() + 1):
        one = _deal_to(structure, _owners(costs, count, min(2**power, most)), count)
        yield one
        if one.work.max() <= _EVEN_ENOUGH * one.work.mean():
            return


def deal(structure: Structure, count: int) -> Deal:
    """`count` divides the rows of the layout, which is square."""
    return min(_candidates(structure, count), key=lambda one: one.time)
