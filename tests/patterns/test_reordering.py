"""The passes of reordered layouts against their plain masks."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blocksparse import patterns as P
from blocksparse._fused.tables import attention_inputs
from blocksparse._layout import Layout
from blocksparse._structure.passes import check_passes
from blocksparse.patterns._reorder import planner as _planner
from tests.patterns.test_rules import combined, named, neighborhoods
from tools.cases.inputs import BLOCK_SIZES
from tools.cases.reordering import reordered

first = operator.itemgetter(0)
small = st.integers(1, 24)
suggestive = st.one_of(
    small.map(P.strided),
    neighborhoods().map(first),
    st.builds(P.fixed, st.integers(8, 70), st.integers(1, 8), st.integers(-9, 9)),
)
others = st.one_of(
    st.recursive(named, combined, max_leaves=3).map(first),
    st.builds(P.window, small, small),
    small.map(P.global_tokens),
    small.map(lambda n: P.from_function(lambda i, j: (i * 3 + j * j) % (n + 1) == 0)),
    suggestive,
)
one_head = st.one_of(
    suggestive,
    st.builds(operator.or_, suggestive, others),
    st.builds(lambda a, b, c: a & (b | c), others, suggestive, others),
    st.builds(lambda a, b, c: a & ~b | c, suggestive, others, others),
)
expressions = one_head | st.builds(P.per_head, one_head, others, one_head)
lengths = st.integers(1, 300) | st.integers(200, 300)


def tokens_of(one):
    return one._orders or [np.arange(length) for length in one._lengths]


def in_live_blocks(one):
    """Whether each query, and each key, lies in a live block of some head."""
    for order, length, axes in zip(tokens_of(one), one._lengths, [(0, 2), (0, 1)], strict=True):
        live = one.to_blocks().any(axis=axes).repeat(one.block_size)[: len(order)]
        yield np.isin(np.arange(length), order[live])


def check(layout, plain):
    assert layout == plain and hash(layout) == hash(plain) and layout._digest == plain._digest
    times_seen = np.zeros(plain.shape, int)
    for one in layout._passes:
        assert one._lengths == plain.shape[1:]
        for order, length in zip(one._orders or (), one._lengths, strict=False):
            assert sorted(order[order != -1]) == list(range(length))
            assert len(order) % plain.block_size == 0
        (queries, keys), (head, i, j) = tokens_of(one), one.to_mask().nonzero()
        assert (queries[i] >= 0).all() and (keys[j] >= 0).all()
        times_seen[head, queries[i], keys[j]] += 1
        for read, allowed in zip(in_live_blocks(one), in_live_blocks(plain), strict=True):
            assert not (read & ~allowed).any()
    if layout._passes:
        np.testing.assert_array_equal(times_seen, plain.to_mask())


@settings(max_examples=100)
@given(expressions, lengths, lengths, st.sampled_from(BLOCK_SIZES), st.randoms())
def test_any_choice_of_orders_is_right(pattern, q_len, k_len, size, random):
    plain = pattern.layout(q_len, k_len, size)
    rules = [pattern._rule(h, q_len, k_len) for h in range(plain.shape[0])]
    heads = [_planner._Head(rule, max(q_len, k_len)) for rule in rules]
    terms = [term for head in heads for term in head.terms]
    found = _planner.candidates(rules, terms, plain._plain)
    chosen = [None, *random.sample(found, min(len(found), 2))]
    orders = [_planner._Order(plain._grid, x) for x in chosen]
    shares = [{} for _ in heads]
    for head, own in zip(heads, shares, strict=True):
        for n, term in enumerate(head.terms):
            is_bound = any(map(_planner.needs_plain_order, term))
            order = orders[0] if is_bound else random.choice(orders[::-1])
            own[order] = (*own.get(order, ()), n)
    passes = _planner._build(heads, _planner._Choice(0, orders, shares))
    check(Layout._of(plain._structure, None, passes), plain)
    check_passes(plain._structure, passes)


@settings(max_examples=50)
@given(expressions, lengths, lengths, st.sampled_from([8, 8, 16, 32]))
def test_the_planners_choice_is_right_and_computes_less(pattern, q_len, k_len, size):
    layout = reordered(pattern, q_len, k_len, block_size=size)
    plain = pattern.layout(q_len, k_len, size)
    check(layout, plain)
    assert layout.num_visible <= layout.num_computed <= plain.num_computed
    assert (layout._key == plain._key) == (not layout._passes)


@pytest.mark.parametrize(
    ("text", "length", "size", "passes", "share"),
    [
        ("causal & strided(32)", 2048, 16, 1, 0.8),
        ("causal & (strided(32) | window(96, 0))", 2048, 16, 2, 0.75),
        ("causal & per_head(window(64, 0), strided(32))", 2048, 16, 2, 0.75),
        ("causal & (strided(32) | sinks(2))", 2048, 16, 1, 0.6),
        ("causal & fixed(128, 8)", 2048, 32, 1, 0.75),
        ("strided(32) | bigbird(32)", 2048, 32, 2, 0.95),
        ("neighborhood((40, 40), 5)", 1600, 16, 1, 0.36),
        ("neighborhood((40, 40), 5, dilation=2)", 1600, 16, 1, 0.34),
        ("neighborhood((28, 28), 7, border='shift', stride=7)", 784, 64, 1, 0.58),
        ("neighborhood((8, 16, 16), (4, 8, 8), border='shift', stride=4)", 2048, 16, 1, 1),
        ("neighborhood((32, 32), 5, prefix=1) | global_tokens(1)", 1025, 16, 1, 0.25),
        ("causal & window(100, 0)", 2048, 16, 0, 0),
        ("strided(2) | window(900, 900)", 1024, 16, 0, 0),
        ("strided(4) & ~full", 1024, 16, 0, 0),
    ],
)
def test_how_well_blocks_are_filled(text, length, size, passes, share):
    layout = P.parse(text).layout(length, block_size=size, reorder=True)
    assert len(layout._passes) == passes
    assert layout.num_visible >= share * layout.num_computed


def test_parts_and_groups_of_tiles_are_compact():
    (one,) = P.neighborhood((32, 32), 9).layout(1024, block_size=16, reorder=True)._passes
    for slots, sides in ((8, [2, 4]), (16, [4, 4]), (64, [8, 8])):
        for run in one._orders[0].reshape(-1, slots):
            assert sorted(np.ptp(np.divmod(run, 32), axis=1) + 1) == sides


def test_scores_past_the_lengths_are_not_counted():
    assert P.full().layout(20, 11, 8).num_computed == 220
    assert P.per_head(P.causal(), P.sinks(1)).layout(20, block_size=8).num_computed == 272 + 160


def test_a_pass_has_its_orders_among_its_inputs():
    (one,) = P.strided(16).layout(250, 500, 16, reorder=True)._passes
    for name, order in zip(("q_order", "k_order"), one._orders, strict=True):
        assert attention_inputs(one)[name].dtype == np.uint32
        np.testing.assert_array_equal(attention_inputs(one)[name].view(np.int32), order)
    assert one != Layout._of(one._structure)


def test_a_function_that_changes_its_answers_stays_plain():
    calls = itertools.count()
    pattern = P.strided(16) & P.from_function(lambda i, j: j >= next(calls))
    assert not reordered(pattern, 512, block_size=16)._passes


def test_the_largest_expressions():
    deep = "full & (sinks(1) | " * 99 + "strided(16)" + ")" * 99
    for text in (f"per_head({deep}, {deep})", "|".join(["strided(16)"] * 400)):
        pattern = P.parse(text)
        check(reordered(pattern, 128, block_size=8), pattern.layout(128, block_size=8))
