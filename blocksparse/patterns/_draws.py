"""Random choices from our own generator, so that they never change with NumPy or a release."""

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


def draw(seed: int, choices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(row, number) pairs: for each row, `count` distinct numbers below its `choices`, or all."""
    counts = np.minimum(choices, count)
    if counts.sum() > MAX_DRAWS:
        raise ValueError(
            f"a random pattern may choose at most {MAX_DRAWS:,} runs, got {counts.sum():,}; "
            "use a larger size"
        )
    row = np.arange(len(choices)).repeat(counts)
    numbers = (np.arange(len(row)) - (counts.cumsum() - counts)[row]).astype(np.uint64)
    keys = _mix(_mix(np.array([seed], np.uint64)) + np.arange(len(choices), dtype=np.uint64))
    half_bits = ((np.frexp(choices)[1] + 1) // 2).astype(np.uint64)
    # The first numbers of a permutation; one that lands past the choices is permuted again.
    pending = np.arange(len(row))
    while len(pending):
        at = row[pending]
        numbers[pending] = _permute(numbers[pending], keys[at], half_bits[at])
        pending = pending[numbers[pending].astype(np.int64) >= choices[at]]
    return row, numbers.astype(np.int64)
