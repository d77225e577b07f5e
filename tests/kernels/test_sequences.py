"""Key offsets, packed sequences, pages and strides, against each sequence alone in float64."""

from functools import partial

import pytest
from hypothesis import given, settings

from blocksparse import patterns as P
from tests.kernels.strategies import packed_cases, paged_cases, shifted_cases
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.oracle import assert_same_bits
from tools.cases.placements import Packed, Paged, Samples, Shifted
from tools.cases.strides import ORDERS

both_option_sets = pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
# With the heads of 64 and 128 in 16 bits, a GPU takes the kernels of its common case.
some_shapes = pytest.mark.parametrize(
    ("size", "d", "dv", "dtype"),
    [(8, 64, 64, "bfloat16"), (16, 21, 40, "float32"), (64, 128, 128, "float16")],
)

SHIFTS = {
    "left padding": Shifted((-37, 0), (-37, 0)),
    "whole blocks": Shifted((-64,), (-64,)),
    "dropped keys": Shifted((75, 130), (19, 64)),
    "opposite signs": Shifted((-5, 70), (43, -71)),
    "samples of padding": Shifted((-90, 3, -(2**63)), (2, -110, -(2**63))),
}
PACKS = {
    "mixed": Packed((70, 3, 64, 29)),
    "empty ones": Packed((0, 0, 45, 0, 81, 0)),
    "padding": Packed((33, 66), padding=(75, 9)),
    "pair": Packed((20, 0, 70, 9), (90, 31, 5, 0), padding=(2, 40)),
    "many short": Packed((1, 2, 3, 5) * 9),
    "only padding": Packed((), padding=(20, 30)),
    "nothing": Packed(()),
}
POOLS = {
    "one block a page": Paged((150, 64, 0)),
    "shared": Paged((200, 131), page_blocks=2, shared_pages=1, spare_entries=0),
    "missing": Paged((301, 77), missing=0.4),
    "no table": Paged((0, 0), spare_entries=0),
}
ONE_OF_EACH = {
    "samples": Samples(),
    "shifted": SHIFTS["opposite signs"],
    "packed": PACKS["pair"],
    "paged": POOLS["missing"],
}


def each(name, values):
    return pytest.mark.parametrize(name, values.values(), ids=list(values))


@settings(max_examples=60)
@given(case=shifted_cases())
def test_shifted_matches_dense_float64(run, case):
    case.check(run)


@settings(max_examples=60)
@given(case=packed_cases())
def test_packed_matches_dense_float64(run, case):
    case.check(run)


@settings(max_examples=60)
@given(case=paged_cases())
def test_paged_matches_dense_float64(run, case):
    case.check(run)


@both_option_sets
@some_shapes
@each("placement", SHIFTS | PACKS | POOLS)
def test_every_placement(run, placement, size, d, dv, dtype, options):
    AttentionCase(size, 90, 110, d, dv, dtype, placement=placement, **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("q_len", [2, 70])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each("placement", ONE_OF_EACH)
def test_every_option_with_strides(run, placement, dtype, q_len):
    options = EVERY_OPTION | {"placement": placement, "memory": "mixed", "kv_heads": 2}
    AttentionCase(16, q_len, 90, 64, 40, dtype, seed=q_len, **options).check(run)


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("memory", ORDERS)
@each("placement", {"samples": Samples(), "paged": POOLS["shared"]})
def test_every_memory_order(run, placement, memory, dtype, q_len):
    options = {"batch": 2, "kv_heads": 2, "shared": True, "placement": placement, "memory": memory}
    AttentionCase(32, q_len, 100, 64, 64, dtype, **options).check(run)


@both_option_sets
@pytest.mark.parametrize(("size", "q_len", "group"), [(8, 1, 1), (64, 1, 8), (16, 4, 4)])
@each(
    "placement",
    {
        "shifted": Shifted((700, -2, 40), (301, -650, -7)),
        "packed": Packed((1, 4, 0, 2, 1), (900, 333, 50, 0, 1), padding=(2, 5)),
        "paged": Paged((900, 333, 1), page_blocks=2, missing=0.2, shared_pages=2),
    },
)
def test_decoding(run, placement, size, q_len, group, options):
    options = options | {"q_offset": "each", "spare_queries": 100, "shared": True, "group": group}
    options |= {"placement": placement, "memory": "heads first", "kv_heads": 2}
    AttentionCase(size, q_len, 900, 64, 32, "bfloat16", **options).check(run)


@pytest.mark.parametrize("size", [8, 32])
@each(
    "placement",
    {
        "shifted": Shifted((-13, 21), (-13, 5)),
        "packed": Packed((300, 45, 170), padding=(7, 7)),
        "paged": Paged((300, 170)),
    },
)
def test_layouts_whose_rows_are_grouped_out_of_order(run, placement, size):
    options = {"pattern": P.causal() & (P.strided(4 * size) | P.sinks(1)), "placement": placement}
    options |= {"spare_queries": 30 * size, "spare_keys": 30 * size, "group": 1}
    AttentionCase(size, 300, 300, 16, 16, "float16", **options).check(run)


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("q_len", [3, 400])
@each(
    "placement",
    {
        "shifted": Shifted((-1,), (-101,)),
        "packed": Packed((210, 0, 50), (400, 9, 100), padding=(5, 5)),
        "paged": Paged((900,), missing=0.1),
    },
)
def test_threads_that_share_a_sequence(cpu, placement, q_len, threads):
    case = AttentionCase(16, q_len, 600, 64, 64, density=0.4, placement=placement)
    run = partial(cpu, threads=threads)
    assert_same_bits(case.check(run), case.check(run))
