"""`Partition`: which tokens of one sequence each device holds."""

from typing import Any

import numpy as np

from blocksparse._checks import MAX_LENGTH, whole_number
from blocksparse._structure.dealing import Deal, Keys, deal


class Partition:
    """An assignment of a square layout's tokens to devices, for `sharded_attention`.

    Create one with `Layout.partition`. It is immutable and hashable. Equal layouts and device
    counts give the same partition in every process.
    """

    __module__ = "blocksparse"  # where a pickle will look for it

    def __init__(self, layout: Any, count: int) -> None:
        count = whole_number("count", count, 1, MAX_LENGTH)
        _, length, k_len = layout.shape
        if length != k_len:
            raise ValueError(
                f"a partition needs a square layout, got {length:,} queries and {k_len:,} keys"
            )
        step = count * layout.block_size
        if padding := -length % step:
            raise ValueError(
                f"for {count:,} devices and blocks of {layout.block_size}, the length must be a "
                f"multiple of {step:,}, got {length:,}; pad the sequence by {padding:,} tokens to "
                f"{length + padding:,}, and hide those with key_mask"
            )
        self._layout, self._count, self._rows = layout, count, length // count
        self._deal: Deal = layout._once((deal, count), lambda: deal(layout._structure, count))

    @property
    def positions(self) -> np.ndarray:
        """int `[count, length // count]`: the tokens that each device holds, in ascending order."""
        size = self._layout.block_size
        return (self._deal.blocks[..., None] * size + np.arange(size)).reshape(self._count, -1)

    @property
    def num_computed(self) -> np.ndarray:
        """int `[count]`: the scores that each device computes, over all of the layout's heads."""
        return self._deal.work.astype(np.int64) * self._layout.block_size**2

    @property
    def num_received(self) -> np.ndarray:
        """int `[count]`: the keys that each device needs from the others."""
        return self._deal.received_counts.astype(np.int64) * self._layout.block_size

    def _once(self, key: Any, make: Any) -> Any:
        """Keeps what follows from the partition, for as long as its layout lives."""
        return self._layout._once((deal, self._count, key), make)

    def _layout_of(self, device: int, keys: Keys) -> Any:
        return self._once(
            (device, keys), lambda: self._layout._of(self._deal.structure_of(device, keys))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Partition, (self._layout, self._count)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Partition):
            return NotImplemented
        return (self._layout, self._count) == (other._layout, other._count)

    def __hash__(self) -> int:
        return hash((self._layout, self._count))

    def __repr__(self) -> str:
        return f"{self._layout!r}.partition({self._count})"
