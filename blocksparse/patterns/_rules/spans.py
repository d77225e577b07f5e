"""Rules that treat queries and keys apart, which lets them judge tokens in any order."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from blocksparse._structure import bits
from blocksparse.patterns._rules.rule import Rule

_TABLE_ENTRIES_PER_WORD = 8  # a larger table takes longer to fill than the comparisons it saves
_Scale = tuple[np.ndarray, np.ndarray, np.ndarray]


class Separable(Rule):
    """Keys have places on some scales. A query sees those that lie in its span on every scale."""

    @abstractmethod
    def places(self, j: np.ndarray) -> Sequence[np.ndarray]:
        """For each scale, an array like `j`."""

    @abstractmethod
    def spans(self, i: np.ndarray) -> Sequence[tuple[Any, Any]]:
        """For each scale, the first and last place seen. They broadcast to `i`."""

    def scales(self, i: np.ndarray, j: np.ndarray) -> list[_Scale]:
        """(first, last, places) for each scale, in the shapes of `i`, `i` and `j`."""
        return [
            (np.broadcast_to(first, i.shape), np.broadcast_to(last, i.shape), places)
            for (first, last), places in zip(self.spans(i), self.places(j), strict=True)
        ]

    def words_between(
        self, i: np.ndarray, j: np.ndarray, row: np.ndarray, column: np.ndarray
    ) -> np.ndarray:
        """Words [n, b] of the blocks whose tokens are `i[row]` and `j[column]`."""
        words = [_in_span(*scale, row, column) for scale in self.scales(i, j)]
        for other in words[1:]:
            words[0] &= other
        return words[0]


def _in_span(
    first: np.ndarray, last: np.ndarray, places: np.ndarray, row: np.ndarray, column: np.ndarray
) -> np.ndarray:
    columns, size = places.shape
    least = int(places.min())
    count = int(places.max()) - least + 1
    start, stop = (np.clip(x - least, 0, count) for x in (first, last + 1))
    if columns * count > _TABLE_ENTRIES_PER_WORD * size * len(row):
        small = np.min_scalar_type(count)
        start, stop = (x.astype(small).take(row, axis=0)[:, :, None] for x in (start, stop))
        places = (places - least).astype(small).take(column, axis=0)[:, None, :]
        return bits.pack((start <= places) & (places < stop))
    # before[p, c] has the bits of those keys of column c whose places are less than least + p.
    word = bits.word_type(size)
    before = np.zeros((count + 1, columns), word)
    entries = (places + (1 - least)) * columns + np.arange(columns)[:, None]
    own_bits = np.tile(word.type(1) << np.arange(size, dtype=word), columns)
    np.add.at(before.reshape(-1), entries.ravel(), own_bits)
    before = before.cumsum(axis=0, dtype=word)

    def keys_before(place: np.ndarray) -> np.ndarray:
        entries = (place * columns).take(row, axis=0)
        entries += column[:, None]
        return before.take(entries)

    return keys_before(stop) & ~keys_before(start)
