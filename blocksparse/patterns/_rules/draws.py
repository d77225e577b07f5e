"""Random choices from our own generator, so that they never change with NumPy or a release."""

from collections.abc import Callable

import numpy as np

MAX_DRAWS = 2**24
_ROUNDS = 8


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step and finaliser, on uint64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _permute(x: np.ndarray, key: np.ndarray, half_bits: np.ndarray) -> np.ndarray:
    """A Feistel network: for each key, a permutation of the numbers of twice `half_bits` bits."""
    low_bits = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = x >> half_bits, x & low_bits
    for turn in range(_ROUNDS):
        left, right = right, (left + _mix(key ^ (right | np.uint64(turn << 32)))) & low_bits
    return left << half_bits | right


def _draw(seed: int, row: np.ndarray, turn: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """The number at place `turn` in each row's permutation of the numbers below `choices`."""
    numbers = turn.astype(np.uint64)
    keys = _mix(_mix(np.array([seed], np.uint64)) + row.astype(np.uint64))
    half_bits = ((np.frexp(choices)[1] + 1) // 2).astype(np.uint64)
    # A number that lands past the choices is permuted again.
    pending = np.arange(len(row))
    while len(pending):
        numbers[pending] = _permute(numbers[pending], keys[pending], half_bits[pending])
        pending = pending[numbers[pending].astype(np.int64) >= choices[pending]]
    return numbers.astype(np.int64)


class Draws:
    """In each row, `count` distinct columns out of its `choices`, or all of them.

    A row is drawn when it is first needed, so that a pattern that is refused has drawn few.
    `column_of(row, number)` places a number below the row's choices among the columns.
    """

    def __init__(
        self,
        seed: int,
        choices: np.ndarray,
        count: int,
        columns: int,
        column_of: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda _, number: number,
    ) -> None:
        self._counts = np.minimum(choices, count)
        if (total := self._counts.sum()) > MAX_DRAWS:
            raise ValueError(
                f"a random pattern may choose at most {MAX_DRAWS:,} runs, got {total:,}; "
                "use a larger size"
            )
        self._seed, self._choices, self._column_of = seed, choices, column_of
        self.columns = columns
        self._ends = self._counts.cumsum()
        self._drawn = np.zeros(len(choices), bool)
        # Until a row is drawn its entries hold column 0, which keeps the whole sorted.
        self._chosen = (np.arange(len(choices)) * columns).repeat(self._counts)

    def chosen(self, rows: np.ndarray) -> np.ndarray:
        """Sorted `row * columns + column`, to be trusted in `rows` alone."""
        new = np.unique(rows[~self._drawn[rows]])
        if len(new):
            counts = self._counts[new]
            row = new.repeat(counts)
            turn = np.arange(len(row)) - (counts.cumsum() - counts).repeat(counts)
            column = self._column_of(row, _draw(self._seed, row, turn, self._choices[row]))
            self._chosen[self._ends[row] - self._counts[row] + turn] = np.sort(
                row * self.columns + column
            )
            self._drawn[new] = True
        return self._chosen
