"""The limit on live blocks, which a sample enforces before the search has counted them."""

import time

import numpy as np
import pytest

from blocksparse import patterns as P
from blocksparse._structure.structure import Grid
from blocksparse.patterns._build import estimate as _estimate


@pytest.mark.parametrize(
    ("pattern", "length", "size"),
    [
        (P.causal() & P.strided(128), 2**24, 8),
        (P.causal() & P.fixed(128, 32), 2**20, 32),
        (P.window(64, 64), 2**24, 8),
        (P.strided(3) & P.strided(5), 2**20, 64),
        (P.neighborhood((4096, 4096), 33), 2**24, 64),
        (P.bigbird(8), 2**24, 8),
        (P.per_head(P.sinks(1), *[P.window(4096, 0)] * 31), 2**20, 64),
        (P.from_function(lambda i, j: j <= i), 2**20, 64),
        (P.causal(), 370_689, 64),
    ],
    ids=lambda value: str(value)[:30],
)
def test_too_many_blocks_are_refused_within_a_second(pattern, length, size):
    start = time.thread_time()  # which a busy machine does not stretch
    with pytest.raises(ValueError, match="at most 16,777,216 live blocks"):
        pattern.layout(length, block_size=size)
    assert time.thread_time() - start < 1


@pytest.mark.parametrize(
    "pattern",
    [
        P.causal(),
        P.causal() & P.strided(100),
        P.window(9, 9) | P.global_tokens(20),
        P.bigbird(12),
        P.neighborhood((40, 40), 5),
        P.per_head(P.sinks(1), P.full(), ~P.causal()),
        P.from_function(lambda i, j: i * j % 201 == 1),
    ],
    ids=str,
)
def test_the_sample_refuses_only_what_is_past_the_limit(pattern, monkeypatch):
    blocks = pattern.layout(1501, 1203, 8).to_blocks()
    grid = Grid(8, len(blocks), 1501, 1203)
    rules = [pattern._rule(head, 1501, 1203) for head in range(grid.heads)]
    monkeypatch.setattr(_estimate, "MAX_BLOCKS", np.count_nonzero(blocks))
    _estimate.refuse_clear_excess(grid, rules)
    monkeypatch.setattr(_estimate, "MAX_BLOCKS", int(0.85 * np.count_nonzero(blocks)))
    with pytest.raises(ValueError, match="got about"):
        _estimate.refuse_clear_excess(grid, rules)


@pytest.mark.exhaustive
def test_the_longest_causal_layout():
    assert P.causal().layout(370_688).num_visible == 370_688 * 370_689 // 2
