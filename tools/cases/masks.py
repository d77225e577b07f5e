"""The mask of an AttentionCase, and the pattern of hidden blocks that a bias shares with it."""

from dataclasses import dataclass

import numpy as np

from tools.cases import strides


def patchy(rng, shape, side):
    """bool: squares of that side are hidden, shown, or noise, and a few rows see nothing."""
    coarse = rng.integers(0, 3, (*shape[:2], -(-shape[2] // side), -(-shape[3] // side)))
    coarse = coarse.repeat(side, 2).repeat(side, 3)[:, :, : shape[2], : shape[3]]
    mask = (coarse == 1) | ((coarse == 2) & (rng.random(shape) < 0.5))
    mask[:, :, 5::37] = False
    return mask


def score_shape(case, placed, broadcast):
    full = placed.q_shape[0], case.heads, placed.q_shape[1], placed.k_shape[1]
    return [1 if axis in broadcast else n for axis, n in enumerate(full)]


@dataclass(frozen=True)
class Mask:
    broadcast: tuple[int, ...] = ()  # its axes of size 1
    memory: str | None = None  # one of strides.ORDERS

    def inputs(self, case, placed, rng):
        if "page_table" in placed.options:
            return {}
        mask = patchy(rng, score_shape(case, placed, self.broadcast), 3 * case.block_size // 2)
        # Frameworks take any byte but 0 for true.
        mask = (mask * rng.choice(np.uint8([1, 2, 128, 255]), mask.shape)).view(bool)
        if axes := strides.shared_axes("bias", self.memory):
            return {"mask": strides.repeated(mask, axes)}
        return {"mask": strides.stored(mask.view(np.uint8), self.memory).view(bool)}


def of_sequences(mask, placed, heads):
    """bool [sequences, heads, queries, keys], with anything for a row that is not there."""
    shape = placed.q_shape[0], heads, placed.q_shape[1], placed.k_shape[1]
    if 0 in shape:
        return False
    sample, row = np.divmod(placed.queries.clip(0), shape[2])
    column = placed.keys.clip(0) % shape[3]
    whole = np.broadcast_to(mask.view(np.uint8) != 0, shape)
    return whole[sample[:, :, None], :, row[:, :, None], column[:, None]].transpose(0, 3, 1, 2)
