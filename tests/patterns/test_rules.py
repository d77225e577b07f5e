"""Patterns against their rules, written out position by position."""

import operator

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import blocksparse as bs
from blocksparse import patterns as P
from tools.cases.inputs import BLOCK_SIZES

sizes, counts = st.integers(1, 140), st.integers(0, 140) | st.just(2**40)
odd = st.integers(0, 5).map(lambda n: 2 * n + 1)


def near(grid, kernel, i, j):
    axes = zip(np.unravel_index(i, grid), np.unravel_index(j, grid), kernel, strict=True)
    return np.all([abs(a - b) <= width // 2 for a, b, width in axes], axis=0)


def seen_on_axis(extent, kernel, dilation, stride, border):
    seen = np.zeros((extent, extent), bool)
    left, right = kernel // 2, (kernel - 1) // 2
    for query in range(extent):
        members, x = np.arange(query % dilation, extent, dilation), query // dilation
        if border == "shift":
            x = min(x // stride * stride + stride // 2, len(members) - 1)
            x = min(max(x, left), len(members) - 1 - right)
        seen[query, members[max(x - left, 0) : x + right + 1]] = True
    return seen


@st.composite
def neighborhoods(draw):
    grid, border = draw(grids), draw(st.sampled_from(["clip", "shift"]))
    suffix = draw(st.sampled_from([0, 0, 300]))
    if suffix:  # a grid that the tests' lengths go beyond
        grid = draw(st.sampled_from([(1,), (130,), (8, 16), (9, 11), (3, 5, 7)]))
    prefix, axes, mask = draw(st.sampled_from([0, 0, 1, 5, 70])), [], np.ones((1, 1), bool)
    for extent in grid:
        if border == "clip":
            axis = draw(odd), draw(st.sampled_from([1, 1, 2, 3, 7, 2**40])), 1
        else:
            kernel = draw(st.integers(1, min(extent, 20)))
            axis = kernel, draw(st.integers(1, extent // kernel)), draw(st.integers(1, kernel))
        axes.append(axis)
        mask = np.kron(mask, seen_on_axis(extent, *axis, border))
    kernel, dilation, stride = zip(*axes, strict=True)
    options = {"border": border, "dilation": dilation, "stride": stride, "prefix": prefix}
    pattern = P.neighborhood(grid, kernel, **options, suffix=suffix)
    return pattern, lambda i, j: np.pad(mask, (prefix, suffix))[i, j]


def random_rule(count, size, seed):
    """Which runs are drawn is up to the generator; their places must not depend on the size."""

    def rule(i, j):
        runs = P.random_blocks(count, 8, seed).layout(
            *(8 * (x.max() // size + 1) for x in (i, j)), 8
        )
        return runs.to_blocks()[0][i // size, j // size]

    return P.random_blocks(count, size, seed), rule


def fixed_rule(stride, summary, offset):
    summary %= stride + 1
    return (
        P.fixed(stride, summary, offset),
        lambda i, j: (i // stride == j // stride) | ((j + offset) % stride >= stride - summary),
    )


def case(pattern, rule, *arguments):
    return st.builds(lambda *a: (pattern(*a), lambda i, j: rule(*a, i, j)), *arguments)


grids = st.sampled_from([(300,), (20, 15), (3, 100), (5, 6, 10), (2, 2, 80), (150, 1, 2)])
named = st.one_of(
    case(P.full, lambda i, j: i >= 0),
    case(P.causal, lambda i, j: j <= i),
    case(P.window, lambda a, b, i, j: (i - a <= j) & (j <= i + b), counts, counts),
    case(P.strided, lambda n, i, j: (i - j) % n == 0, sizes),
    case(P.block_diagonal, lambda n, i, j: i // n == j // n, sizes),
    case(P.global_tokens, lambda n, i, j: (i < n) | (j < n), counts),
    case(P.sinks, lambda n, i, j: j < n, counts),
    grids.flatmap(lambda g: case(P.neighborhood, near, st.just(g), st.tuples(*[odd] * len(g)))),
    neighborhoods(),
    st.builds(fixed_rule, sizes, sizes, st.integers(-200, 200)),
    st.builds(random_rule, st.integers(0, 5), sizes, st.integers(0, 9)),
)


def combined(parts):
    def join(op, a, b):
        return op(a[0], b[0]), lambda i, j: op(a[1](i, j), b[1](i, j))

    negated = parts.map(lambda a: (~a[0], lambda i, j: ~a[1](i, j)))
    return negated | st.builds(join, st.sampled_from([operator.and_, operator.or_]), parts, parts)


@settings(max_examples=600)
@given(
    st.recursive(named, combined, max_leaves=5),
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from(BLOCK_SIZES),
)
def test_an_expression_follows_its_rule(expression, q_len, k_len, size):
    pattern, rule = expression
    mask, layout = rule(*np.indices((q_len, k_len))), pattern.layout(q_len, k_len, size)
    np.testing.assert_array_equal(layout.to_mask()[0], mask)
    assert layout == bs.Layout.from_mask(mask, size)
    assert P.parse(str(pattern)) == pattern


@settings(max_examples=150)
@given(neighborhoods(), st.integers(200, 300), st.integers(200, 300), st.sampled_from(BLOCK_SIZES))
def test_a_neighborhood_follows_its_rule(expression, q_len, k_len, size):
    pattern, rule = expression
    mask = rule(*np.indices((q_len, k_len)))
    assert pattern.layout(q_len, k_len, size) == bs.Layout.from_mask(mask, size)
    assert P.parse(str(pattern)) == pattern


def test_a_layout_knows_its_grid():
    pattern = P.global_tokens(1) | P.neighborhood((4, 5), 3, prefix=1)
    assert pattern.layout(21)._token_grid == ((4, 5), 1)
    assert P.causal().layout(21)._token_grid is None


def test_random_choices_never_change():
    def rows(pattern):
        return [
            row.nonzero()[0].tolist() for row in pattern.layout(48, block_size=8).to_blocks()[0]
        ]

    assert rows(P.random_blocks(2, 8, seed=7)) == [[1, 4], [1, 2], [3, 4], [2, 4], [2, 4], [0, 1]]
    assert rows(P.bigbird(8, 1, 1, 1, seed=3)) == [
        [0, 1, 2, 3, 4, 5],
        [0, 1, 3],
        [0, 2, 4],
        [0, 3, 4],
        [0, 1, 4],
        [0, 2, 5],
    ]


@pytest.mark.parametrize("columns", [3, 5, 64, 100])
def test_random_choices_are_distinct_and_even(columns):
    blocks = P.random_blocks(2, 8).layout(8 * 20_000, 8 * columns, 8).to_blocks()[0]
    assert (blocks.sum(axis=1) == 2).all()
    pairs = np.unique(blocks.nonzero()[1].reshape(-1, 2), axis=0, return_counts=True)[1]
    counts = np.pad(pairs, (0, columns * (columns - 1) // 2 - len(pairs)))
    assert scipy.stats.chisquare(counts).pvalue > 1e-4


@given(odd, st.integers(0, 4), st.integers(0, 5), st.integers(1, 20), st.integers(1, 20))
def test_bigbird(window, first, random, rows, columns):
    blocks = P.bigbird(16, window, first, random).layout(16 * rows, 16 * columns, 16).to_blocks()[0]
    i, j = np.indices(blocks.shape)
    given = (abs(i - j) <= window // 2) | (i < first) | (j < first)
    assert blocks[given].all()
    np.testing.assert_array_equal(blocks.sum(1), np.minimum(given.sum(1) + random, columns))


def test_per_head():
    pattern = P.causal() & P.per_head(P.sinks(3), P.full()) | P.per_head(P.sinks(0), P.strided(7))
    i, j = np.indices((30, 30))
    want = [(j <= i) & (j < 3), (j <= i) | ((i - j) % 7 == 0)]
    np.testing.assert_array_equal(pattern.layout(30, block_size=8).to_mask(), want)


def test_a_function_sees_only_positions_that_exist():
    table = np.random.default_rng(0).random((37, 70)) < 0.02
    layout = P.from_function(lambda i, j: table[i, j]).layout(37, 70, 8)
    assert layout == bs.Layout.from_mask(table, 8)


@pytest.mark.parametrize(("size", "percent"), [(32, 26), (64, 51)])
def test_the_fixed_pattern_at_the_sparse_transformers_length(size, percent):
    sparse, causal = (
        p.layout(12288, block_size=size) for p in (P.causal() & P.fixed(128, 32), P.causal())
    )
    assert round(100 * sparse.density / causal.density) == percent


def test_the_longest_layout():
    layout = (P.causal() & (P.window(63, 0) | P.sinks(1))).layout(3, 2**24)
    assert layout.num_visible == 6


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: P.window(-1, 0), ValueError, "left"),
        (lambda: P.window(1.5, 0), TypeError, "left"),
        (lambda: P.fixed(8, 9), ValueError, "summary"),
        (lambda: P.bigbird(window=2), ValueError, "odd"),
        (lambda: P.neighborhood((4, 4), (3, 3, 3)), ValueError, "kernel"),
        (lambda: P.neighborhood((4, 4), 3).layout(17), ValueError, "16 tokens"),
        (lambda: P.neighborhood((4, 4), 3, prefix=2).layout(19), ValueError, "prefix of 2"),
        (lambda: P.neighborhood((4, 4), 3, suffix=2).layout(19), ValueError, "suffix of 2"),
        (lambda: P.neighborhood(9, 3, suffix=-1), ValueError, "suffix"),
        (lambda: P.neighborhood(9, 4), ValueError, "odd.*shift"),
        (lambda: P.neighborhood(9, 3, border="wrap"), ValueError, "'clip' or 'shift'"),
        (lambda: P.neighborhood(9, 3, border=None), TypeError, "'clip' or 'shift'"),
        (lambda: P.neighborhood(9, 3, stride=2), ValueError, "stride must be 1"),
        (lambda: P.neighborhood(9, 3, border="shift", stride=4), ValueError, "at most kernel"),
        (lambda: P.neighborhood(9, 5, border="shift", dilation=2), ValueError, "5 x 2 .* 9"),
        (lambda: P.neighborhood(9, 3, dilation=0), ValueError, "dilation"),
        (lambda: P.neighborhood(9, 3, dilation=(1, 2)), ValueError, "dilation .* like grid"),
        (lambda: P.neighborhood(9, 3, prefix=-1), ValueError, "prefix"),
        (lambda: P.full().layout(8, reorder="no"), TypeError, "reorder"),
        (lambda: P.per_head(P.full(), "full"), TypeError, "patterns"),
        (lambda: P.per_head(*[P.full()] * 2) & P.per_head(*[P.full()] * 3), ValueError, "heads"),
        (lambda: P.causal() and P.full(), TypeError, "combine"),
        (lambda: P.full().layout(0), ValueError, "q_len"),
        (lambda: P.full().layout(2**24 + 1), ValueError, "q_len"),
        (lambda: P.causal().layout(2**24), ValueError, "live blocks"),
        (lambda: P.random_blocks(20, 8).layout(2**24), ValueError, "runs"),
        (lambda: P.from_function(lambda i, j: [1, 0]).layout(8), ValueError, "shape"),
        (lambda: P.from_function(lambda i, j: i / 3).layout(8), ValueError, "bools"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()
