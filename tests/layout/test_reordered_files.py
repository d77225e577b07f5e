"""Version 2 of the layout file, which keeps a reordered layout's passes."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._layout.layout import BY_KEY
from blocksparse.patterns import _stored
from tests.patterns.test_reordering import check
from tests.test_pickles import again
from tools.harness.processes import ROOT

KEPT = ROOT / "tests/data/layout_v2.npz"
PATTERN = P.per_head(
    P.causal() & (P.window(5, 0) | P.strided(12)),
    P.neighborhood((10, 14), 4, border="shift", stride=4, prefix=1) | P.global_tokens(1),
)
PLAIN = PATTERN.layout(141, 135, 8)


@pytest.fixture(scope="module")
def kept():
    return bs.Layout.load(KEPT)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "changed.npz"


def arrays_in(path):
    with np.load(path) as arrays:
        return dict(arrays)


def test_version_2_opens(kept):
    for layout in (kept, pickle.loads(KEPT.with_suffix(".pickle").read_bytes())):
        check(layout, PLAIN)
        assert [one._orders is None for one in layout._passes] == [True, False, False]
        assert layout.num_computed == 9787 < PLAIN.num_computed
        assert (layout._token_grid, layout.metadata) == (((10, 14), 1), {"note": "kept"})


def test_every_kind_of_copy_keeps_the_passes(kept, path):
    kept.save(path, {})
    from_keras, _ = _stored.resolve(_stored.config_of(kept, None), None, None)
    for twin in (bs.Layout.load(path), again(kept), copy.deepcopy(kept), from_keras):
        assert twin._passes == kept._passes and twin._token_grid == kept._token_grid
        assert twin._key == kept._key != PLAIN._key
    for layout in (PLAIN, kept, *kept._passes):
        assert (BY_KEY[layout._key], BY_KEY[layout._key]._passes) == (layout, layout._passes)


def test_a_layout_that_stayed_plain_is_version_1(path):
    P.neighborhood((2, 4), 3).layout(8, block_size=8, reorder=True).save(path)
    arrays = arrays_in(path)
    assert arrays["blocksparse_layout_version"] == 1 and "token_grid" not in arrays


def test_a_pass_is_not_stored_without_its_order(kept):
    with pytest.raises(TypeError, match="no file of its own"):
        pickle.dumps(kept._passes[1])


def with_twins_swapped(order):
    """Tokens 25 and 26 see as many keys, so no count tells them apart."""
    return np.select([order == 25, order == 26], [26, 25], order)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("passes", lambda x: x * 0, "passes must lie between 1 and 64"),
        ("passes", lambda x: x + 1, r"pass_slots must be integers \[4, 2\]"),
        ("pass_slots", lambda x: x + (x > 0), "whole blocks"),
        ("pass_1_q_order", lambda x: np.where(x == 7, 8, x), "every query exactly once"),
        ("pass_2_k_order", lambda x: np.where(x == 7, -1, x), "every key exactly once"),
        ("pass_2_k_order", lambda x: x + 1, "pass_2_k_order must lie between -1 and 134"),
        ("pass_2_mask_ids", lambda x: x * 0, "hide its spare slots"),
        ("pass_0_mask_ids", lambda x: x * 0, "do not show the positions"),
        ("mask_ids", lambda x: x * 0, "do not show the positions"),
        ("pass_1_q_order", with_twins_swapped, "checksum"),
        ("token_grid", lambda x: x // 2, "token_grid must hold all"),
        ("checksum", lambda x: x[::-1], "checksum"),
    ],
)
def test_the_cause_is_named(path, name, change, message):
    arrays = arrays_in(KEPT)
    np.savez(path, **arrays | {name: change(arrays[name])})
    with pytest.raises(ValueError, match=message):
        bs.Layout.load(path)


@settings(max_examples=100)
@given(st.data(), st.integers(0, 999), st.integers(-1, 150))
def test_a_wrong_entry_changes_nothing_or_is_refused(kept, path, data, at, value):
    arrays = arrays_in(KEPT)
    names = sorted(x for x in arrays if not x.startswith(("metadata", "blocksparse")))
    array = arrays[data.draw(st.sampled_from(names))]
    array.flat[at % array.size] = np.array(value).astype(array.dtype)
    np.savez(path, **arrays)
    try:
        layout = bs.Layout.load(path)
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert layout._key == kept._key
