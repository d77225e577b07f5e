"""A left-padded, a packed and a paged call, whose answers come from each sequence alone."""

from typing import NamedTuple

import numpy as np

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

LAYOUT = bs.patterns.parse("causal & (window(6, 0) | sinks(2))").layout(40, block_size=8)


class Sequence(NamedTuple):
    """Its rows as indices into the first two axes, and its positions."""

    queries: tuple
    keys: tuple
    i: np.ndarray
    j: np.ndarray


class Placed(NamedTuple):
    arrays: list  # q, k, v, d_out
    options: dict
    sequences: list

    @property
    def has_gradient(self):
        return "page_table" not in self.options

    def expected(self):
        """[out, dq, dk, dv], or [out] where there is no gradient."""
        q, k, v, d_out = self.arrays
        totals = [np.zeros(x.shape) for x in (d_out, q, k, v)]
        for own, keys, i, j in self.sequences:
            rows = (x[None] for x in (q[own], k[keys], v[keys], d_out[own]))
            results = oracle.attention(*rows, LAYOUT.to_mask()[0, i[:, None], j], 8**-0.5)
            for total, at, x in zip(totals, (own, own, keys, keys), results, strict=False):
                total[at] += x[0]
        return totals if self.has_gradient else totals[:1]


def _arrays(queries, keys):
    return normal(0, (*queries, 4, 8), (*keys, 2, 8), (*keys, 2, 6), (*queries, 4, 6))


def _left_padded():
    """Longer than the layout, which its padding makes up for."""
    pads, sequences = np.int32([3, 13]), []
    for sample, pad in enumerate(pads):
        rows = np.arange(pad, 43)
        sequences.append(Sequence((sample, rows), (sample, rows), rows - pad, rows - pad))
    return Placed(_arrays((2, 43), (2, 43)), {"q_offset": -pads, "k_offset": -pads}, sequences)


def _packed():
    q_bounds, k_bounds, offsets = np.int32([0, 30, 30, 33]), np.int32([0, 30, 35, 60]), [0, 5, 22]
    sequences = []
    for n in (0, 2):
        own, keys = np.arange(*q_bounds[n : n + 2]), np.arange(*k_bounds[n : n + 2])
        sequences.append(Sequence((0, own), (0, keys), own - own[0] + offsets[n], keys - keys[0]))
    options = {"cu_seqlens": (q_bounds, k_bounds), "q_offset": np.int32(offsets)}
    return Placed(_arrays((1, 36), (1, 64)), options, sequences)


def _paged():
    """Page 2 is shared, no sample reaches page 1, and 99 lies past its sample's length."""
    table, lengths, sequences = np.int32([[2, -1, 0], [2, 3, 99]]), np.int32([37, 20]), []
    for sample, length in enumerate(lengths):
        j = np.flatnonzero(table[sample].repeat(16)[:length] >= 0)
        keys, own = (table[sample, j // 16], j % 16), np.arange(3)
        sequences.append(Sequence((sample, own), keys, own + length - 3, j))
    options = {"page_table": table, "k_lengths": lengths, "q_offset": lengths - 3}
    return Placed(_arrays((2, 3), (5, 16)), options, sequences)


LEFT_PADDED, PACKED, PAGED = _left_padded(), _packed(), _paged()
CASES = {"left padded": LEFT_PADDED, "packed": PACKED, "paged": PAGED}


def attend(q, k, v, options):
    return bs.attention(q, k, v, LAYOUT, **options)


def mapped(function, options):
    """Of each array among the options."""
    return {
        name: tuple(map(function, x)) if isinstance(x, tuple) else function(x)
        for name, x in options.items()
    }
