"""Bad offsets, bounds, lengths and pages: the CPU names them, and a GPU gives NaN."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import fused
from tools.cases.inputs import normal

LEAST, MOST = -(2**63), 2**63 - 1
LAYOUT = P.full().layout(80, block_size=16)

few_and_many_queries = pytest.mark.parametrize("q_len", [1, 40])


def some_sanitized(rows):
    return [pytest.param(*rows[0], marks=pytest.mark.sanitized), *rows[1:]]


def shifted(run, q_len, name, value):
    """The second of two samples has the offset."""
    q, k, v, d_out = normal(0, (2, q_len, 2, 8), *[(2, 50, 1, 8)] * 2, (2, q_len, 2, 8))
    offsets = {"q_offset": [3, 3], "k_offset": [-2, -2]}
    offsets[name][1] = value
    return fused(run, LAYOUT, q, k, v, d_out, **offsets)


BAD_OFFSETS = some_sanitized(
    [
        *[("k_offset", value) for value in (MOST, 31, 2**31, 2**32)],
        *[("q_offset", value) for value in (MOST, 80, 2**32)],
    ]
)


@few_and_many_queries
@pytest.mark.parametrize(("name", "value"), BAD_OFFSETS)
def test_the_cpu_names_an_offset_past_the_layout(cpu, q_len, name, value):
    with pytest.raises(ValueError, match=f"{name} must be at most .* got {value}"):
        shifted(cpu, q_len, name, value)


@few_and_many_queries
@pytest.mark.parametrize(("name", "value"), BAD_OFFSETS)
def test_an_offset_past_the_layout_makes_its_sample_nan(cuda, q_len, name, value):
    for result in shifted(cuda, q_len, name, value):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def packed(run, changes):
    options = {"q_bounds": [0, 30, 30, 90], "k_bounds": [0, 40, 50, 95], "q_offset": [0, 0, 20]}
    return fused(run, LAYOUT, *normal(0, *[(1, 100, 2, 8)] * 4), **options | changes)


BAD_BOUNDS = some_sanitized(
    [
        *[
            ({name: bounds}, "cu_seqlens")
            for bounds in (
                [0, MOST, LEAST, 90],
                [1, 30, 40, 90],
                [-1, 30, 40, 90],
                [0, 50, 49, 90],
                [0, 30, 60, 101],
                [0, 30, 60, 2**32 + 90],
                [0, 81, 85, 90],  # longer than the layout
            )
            for name in ("k_bounds", "q_bounds")
        ],
        ({"q_bounds": [5], "k_bounds": [0], "q_offset": [0]}, "cu_seqlens"),
        *[({"q_offset": [0, 0, value]}, "q_offset") for value in (21, -1, MOST, LEAST)],
    ]
)


@pytest.mark.parametrize(("changes", "name"), BAD_BOUNDS)
def test_the_cpu_names_bad_bounds(cpu, changes, name):
    with pytest.raises(ValueError, match=name):
        packed(cpu, changes)


@pytest.mark.parametrize(("changes", "name"), BAD_BOUNDS)
def test_bad_bounds_make_everything_nan(cuda, changes, name):
    assert all(np.isnan(result).all() for result in packed(cuda, changes))


def paged(run, q_len, name, value, layout=LAYOUT):
    """The last number of the input, which is the second sample's, has the value."""
    q, k, v = normal(0, (2, q_len, 2, 8), *[(5, 32, 1, 8)] * 2)
    options = {"page_table": [[4, 0], [1, 3]], "k_lengths": [64, 50], "q_offset": [20, 20]}
    options[name] = np.array(options[name])
    options[name].flat[-1] = value
    return fused(run, layout, q, k, v, **options)


BAD_PAGES = some_sanitized(
    [
        *[("page_table", value) for value in (MOST, 5, 2**31, 2**32)],
        *[("q_offset", value) for value in (-1, 80, MOST, LEAST)],
    ]
) + some_sanitized([("k_lengths", value) for value in (MOST, 65, -1, 2**32 + 50, LEAST)])


@few_and_many_queries
@pytest.mark.parametrize(("name", "value"), BAD_PAGES)
def test_the_cpu_names_a_bad_page_or_length(cpu, q_len, name, value):
    with pytest.raises(ValueError, match=f"{name}.* got {value}"):
        paged(cpu, q_len, name, value)


@few_and_many_queries
@pytest.mark.parametrize(("name", "value"), BAD_PAGES)
def test_a_bad_page_or_length_makes_its_sample_nan(cuda, q_len, name, value):
    for result in paged(cuda, q_len, name, value):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def test_a_query_that_does_not_reach_a_bad_page_is_right_or_nan(cuda):
    layout = bs.Layout(np.tri(5), 16)  # the second page starts at position 32, or row 12
    sound, damaged = (paged(cuda, 40, "page_table", page, layout) for page in (3, 5))
    for want, got in zip(sound, damaged, strict=True):
        assert np.isfinite(got[0]).all() and np.isnan(got[1, 12:]).all()
        oracle.assert_close(got[~np.isnan(got)], want[~np.isnan(got)])


def test_more_keys_than_the_layout_has_are_bad_though_the_pages_hold_them(cpu):
    with pytest.raises(ValueError, match="k_lengths must be from 0 to 60"):
        paged(cpu, 1, "k_lengths", 50, P.full().layout(60, block_size=16))
