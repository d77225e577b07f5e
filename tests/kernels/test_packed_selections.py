"""The fused ops under a selection for packed sequences, against dense float64."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.strategies import packed_cases
from tools.cases.attention import EVERY_OPTION, Selected, fused
from tools.cases.biases import Biases
from tools.cases.inputs import BLOCK_SIZES, normal
from tools.cases.placements import Packed
from tools.cases.selection import PerQuery

PACKS = {
    "documents": Packed((75, 0, 3, 1, 2, 101), padding=(11, 11)),
    "chunks": Packed((20, 3, 41, 5), (90, 0, 70, 33), padding=(0, 5)),
    "steps": Packed((1, 2, 0, 1), (90, 17, 4, 130), padding=(3, 0)),
}
each_pack = pytest.mark.parametrize("pack", PACKS.values(), ids=list(PACKS))


@settings(max_examples=20)
@given(case=packed_cases(), causal=st.booleans(), count=st.integers(1, 5))
def test_matches_dense_float64(run, case, causal, count):
    PerQuery(**vars(case), causal=causal, count=count).check(run)


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_every_block_size(run, size):
    PerQuery(size, d=16, dv=16, dtype="float16", group=1, placement=PACKS["documents"]).check(run)


@each_pack
@pytest.mark.parametrize("biases", [None, Biases(9, broadcast=(1,))], ids=["no bias", "biases"])
def test_every_option(run, pack, biases):
    PerQuery(8, d=8, dv=8, count=5, placement=pack, biases=biases, **EVERY_OPTION).check(run)


@each_pack
def test_heads_that_share_their_ids(run, pack):
    options = {"id_heads": "kv_heads", "q_offset": "each", "spare_queries": 60}
    PerQuery(16, d=8, dv=8, dtype="bfloat16", group=4, placement=pack, **options).check(run)


@pytest.mark.parametrize(
    "pack",
    [Packed((1500, 3, 700), (100, 9, 60)), Packed((5, 30), (90, 5000))],
    ids=["queries", "keys"],
)
def test_sequences_so_long_that_a_gpu_splits_their_groups(run, pack):
    PerQuery(64, d=8, dv=8, dtype="float16", group=1, count=9, causal=False, placement=pack).check(
        run
    )


def test_threads(cpu):
    case = PerQuery(16, d=32, dv=32, count=9, placement=Packed((700, 30, 0, 400), padding=(5, 5)))
    for threads in 1, 3, 7:
        case.check(partial(cpu, threads=threads))


def test_no_sequences(run):
    PerQuery(placement=Packed((), padding=(20, 20))).check(run)


def attend(run, bounds, per_query=True):
    q, k, v = normal(0, *[(1, 40, 1, 8)] * 3)
    selected = Selected(np.zeros((1, 40 if per_query else 5, 1, 1), int), 8, True, per_query)
    return fused(run, selected, q, k, v, q, q_bounds=bounds, k_bounds=bounds)


BAD_BOUNDS = [[1, 40], [0, 30, 20, 40], [0, 41], [0, -(2**63), 2**63 - 1, 40]]


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_the_cpu_names_bad_bounds(cpu, bounds):
    with pytest.raises(ValueError, match="cu_seqlens must"):
        attend(cpu, bounds)


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_on_a_gpu_bad_bounds_give_nan(cuda, bounds):
    assert all(np.isnan(x).all() for x in attend(cuda, bounds)[:5])


def test_a_row_for_each_block_of_queries_is_refused(run):
    with pytest.raises(ValueError, match="cu_seqlens cannot be given with per_query=False"):
        attend(run, [0, 16, 40], per_query=False)
