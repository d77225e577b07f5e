"""The fused ops under a selection, against dense float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

from tests.kernels.strategies import selection_cases
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, Selected, fused
from tools.cases.biases import Biases
from tools.cases.inputs import BLOCK_SIZES, normal
from tools.cases.placements import Paged, Samples, Shifted
from tools.cases.selection import SelectionCase

LAST = 2**24  # positions end here

by_row_and_by_query = pytest.mark.parametrize("per_query", [False, True], ids=["rows", "queries"])
causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["any", "causal"])
few_and_many_queries = pytest.mark.parametrize("q_len", [2, 75])

PLACEMENTS = {
    "samples": Samples(),
    "left padding": Shifted((-37, 0), (-37, 0)),
    "dropped keys": Shifted((175, 130), (83, 64)),
    "opposite signs": Shifted((-1, 70), (43, -71)),
    "samples of padding": Shifted((-90, 3, -(2**63)), (2, -110, -(2**63))),
    "far": Shifted((LAST - 75, 10**6 + 51), (LAST - 101, 10**6 + 3), is_far=True),
    "paged": Paged((150, 64, 0), missing=0.2),
    "shared pages": Paged((100, 131), page_blocks=2, shared_pages=1, spare_entries=0),
}
each_placement = pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=list(PLACEMENTS))


@settings(max_examples=80)
@given(case=selection_cases())
def test_matches_dense_float64(run, case):
    case.check(run)


@by_row_and_by_query
@causal_or_not
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_every_block_size(run, size, causal, per_query):
    options = {"causal": causal, "per_query": per_query, "ids": "ascending", "group": 1}
    SelectionCase(size, 140, 140, 64, 64, "bfloat16", **options).check(run)


@causal_or_not
@pytest.mark.parametrize("size", [8, 16, 32])
def test_rows_that_share_their_blocks(run, size, causal):
    options = {"causal": causal, "ids": "local", "count": 8, "batch": 2}
    SelectionCase(size, 150, 150, 8, 8, biases=Biases(broadcast=(0,)), **options).check(run)


@by_row_and_by_query
@few_and_many_queries
@pytest.mark.parametrize("shared_ids", [False, True])
@pytest.mark.parametrize("id_heads", ["heads", "kv_heads", "one"])
def test_every_shape_of_ids(run, id_heads, shared_ids, q_len, per_query):
    options = {"id_heads": id_heads, "shared_ids": shared_ids, "per_query": per_query}
    SelectionCase(16, q_len, 90, 8, 8, batch=2, kv_heads=2, **options).check(run)


@by_row_and_by_query
@pytest.mark.parametrize("id_heads", ["heads", "kv_heads"])
@pytest.mark.parametrize("q_len", [1, 19])
@pytest.mark.parametrize("group", [1, 2, 3, 4, 16, 80])
def test_heads_that_share_a_key_head(run, group, q_len, id_heads, per_query):
    options = {"group": group, "kv_heads": 1 if group > 4 else 2, "id_heads": id_heads}
    options |= {"causal": True, "per_query": per_query, "placement": Shifted((70 - q_len,), (0,))}
    SelectionCase(16, q_len, 70, 16, 16, "float16", **options).check(run)


@by_row_and_by_query
@pytest.mark.parametrize(
    ("d", "dv", "dtype"),
    [(1, 3, "float32"), (128, 128, "bfloat16"), (256, 256, "float16"), (200, 256, "float32")],
)
def test_head_sizes(run, d, dv, dtype, per_query):
    options = {"causal": True, "per_query": per_query, "id_heads": "kv_heads"}
    SelectionCase(32, 70, 70, d, dv, dtype, **options).check(run)


@by_row_and_by_query
@pytest.mark.parametrize("q_len", [1, 3, 4, 5, 9, 16])
def test_decoding(run, q_len, per_query):
    options = {"causal": True, "per_query": per_query, "count": 150, "id_heads": "kv_heads"}
    placement = Shifted((1500 - q_len, 1203), (0, -7))
    SelectionCase(8, q_len, 1500, 16, 16, kv_heads=2, placement=placement, **options).check(run)


@by_row_and_by_query
@few_and_many_queries
@each_placement
def test_every_placement(run, placement, q_len, per_query):
    options = {"causal": True, "per_query": per_query, "spare_queries": 60, "q_offset": "each"}
    SelectionCase(32, q_len, 100, 64, 64, "bfloat16", placement=placement, **options).check(run)


@pytest.mark.sanitized
@by_row_and_by_query
@few_and_many_queries
@each_placement
def test_every_option(run, placement, q_len, per_query):
    options = EVERY_OPTION | {"causal": q_len > 2, "per_query": per_query, "count": 5}
    options |= {"placement": placement, "memory": "mixed", "id_heads": "kv_heads"}
    biases = Biases(40, broadcast=(0,) if per_query else ())
    SelectionCase(16, q_len, 100, 8, 12, biases=biases, **options).check(run)


@causal_or_not
@pytest.mark.parametrize(("q_offset", "k_offset"), [(LAST - 50, 3), (3, LAST - 70)])
def test_queries_far_from_their_keys(run, q_offset, k_offset, causal):
    placement = Shifted((q_offset,), (k_offset,), is_far=True)
    SelectionCase(causal=causal, placement=placement, dropout=0.25, biases=Biases(4)).check(run)


@by_row_and_by_query
@pytest.mark.parametrize(
    "empty",
    [
        {"count": 0},
        {"count": 0, "q_len": 1},
        {"q_len": 0},
        {"k_len": 0},
        {"batch": 0},
        {"batch": 0, "shared_ids": True},
        {"placement": Paged((0, 0), spare_entries=0)},
    ],
    ids=str,
)
def test_nothing_to_see(run, empty, per_query):
    SelectionCase(per_query=per_query, biases=Biases(2, broadcast=(0,)), **empty).check(run)


@by_row_and_by_query
@few_and_many_queries
@pytest.mark.parametrize("ids", ["ascending", "local"])
def test_order_and_repeats_of_ids_change_no_bit(run, ids, q_len, per_query):
    options = {"causal": q_len > 2, "per_query": per_query, "count": 4, "id_heads": "kv_heads"}
    case = SelectionCase(16, q_len, 100, ids=ids, **options)
    padded = replace(case, spare_ids=3 * per_query)  # whose count chooses a GPU's kernels
    first = padded.check(run)
    oracle.assert_same_bits(padded.check(run), first)
    oracle.assert_same_bits(replace(case, scramble=1).check(run), first)


@by_row_and_by_query
@pytest.mark.parametrize(("q_len", "count"), [(3, 150), (400, 20)])
def test_threads(cpu, q_len, count, per_query):
    case = SelectionCase(16, q_len, 900, 32, 32, count=count, per_query=per_query)
    run = partial(cpu, threads=3)
    oracle.assert_same_bits(case.check(run), case.check(run))


@pytest.mark.parametrize(("size", "count"), [(8, 600), (64, 300)])
def test_more_keys_than_the_processor_caches(cpu, size, count):
    case = SelectionCase(size, 70, 4500, 256, 256, kv_heads=2, group=1, count=count)
    case.check(partial(cpu, threads=1))


def attend(run, ids, q_len=40, causal=False, per_query=False, **options):
    q, k, v = normal(0, (2, q_len, 6, 8), *[(2, 48, 2, 8)] * 2)
    return fused(run, Selected(ids, 16, causal, per_query), q, k, v, **options)


@pytest.mark.parametrize(
    "shape", [(3, 3, 1, 2), (2, 2, 1, 2), (2, 40, 1, 2), (2, 3, 3, 2), (2, 3, 0, 2), (2, 3, 2)]
)
def test_ids_of_a_bad_shape_are_refused(run, shape):
    with pytest.raises(ValueError, match="blocks"):
        attend(run, np.zeros(shape, int))


def test_a_causal_selection_needs_to_know_where_the_queries_lie(run):
    with pytest.raises(ValueError, match="q_offset is required"):
        attend(run, np.zeros((1, 3, 1, 1), int), causal=True)


BAD_PLACES = [
    ({"q_offset": [0, -1]}, "q_offset must be from 0"),
    ({"q_offset": [0, LAST]}, "q_offset must be from 0"),
    ({"q_offset": [0, 2**63 - 1], "k_offset": [0]}, "q_offset must be at most"),
    ({"q_offset": [0], "k_offset": [0, LAST - 47]}, "k_offset must be at most"),
    ({"q_offset": [0], "page_table": [[0], [1]], "k_lengths": [9, 49]}, "k_lengths must be"),
    ({"q_offset": [0], "page_table": [[0], [2]], "k_lengths": [9, 9]}, r"page_table\[1, 0\]"),
]


def misplaced(run, q_len, per_query, places):
    ids = np.zeros((1, q_len if per_query else -(-q_len // 16), 1, 1), int)
    return attend(run, ids, q_len, per_query=per_query, **places)


@by_row_and_by_query
@few_and_many_queries
@pytest.mark.parametrize(("places", "message"), BAD_PLACES)
def test_the_cpu_names_a_bad_place(cpu, places, message, q_len, per_query):
    with pytest.raises(ValueError, match=message) as caught:
        misplaced(cpu, q_len, per_query, places)
    assert "layout" not in str(caught.value)


@by_row_and_by_query
@few_and_many_queries
@pytest.mark.parametrize("places", [places for places, _ in BAD_PLACES])
def test_a_bad_place_makes_its_sample_nan(cuda, places, q_len, per_query):
    for result in misplaced(cuda, q_len, per_query, places):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()
