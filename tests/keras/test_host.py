"""Eager calls, whose rows are placed in NumPy, and are moved only if they must be."""

import keras
import numpy as np
import pytest
from keras import ops

from blocksparse._keras import rows
from blocksparse.keras import BlocksparseAttention
from tests.keras import layer_as_stock
from tests.keras.layer_as_stock import X, by_position
from tests.keras.layer_positions import ROWS, SHOWN, assert_as_alone

PATTERN = "window(5, 3) | sinks(2)"
AT_THE_ENDS = np.stack([ROWS >= 11, ROWS < 40, abs(ROWS - 33) < 21])
ASCENDING = np.stack([ROWS // 25, ROWS // 9, 0 * ROWS]).astype("int32")


@pytest.fixture
def nothing_moves(monkeypatch):
    monkeypatch.setattr(rows, "taken", lambda *_: pytest.fail("rows were gathered"))


def test_padding_at_the_ends(nothing_moves, monkeypatch):
    """An override of `attend` is promised moved rows, so this layer has none, and no bias."""
    monkeypatch.delattr(layer_as_stock.ByPosition, "attend")
    monkeypatch.setattr(layer_as_stock, "_TABLE", 0 * layer_as_stock._TABLE)
    layer, x = by_position(PATTERN), ops.where(AT_THE_ENDS[..., None], X, np.nan)
    got = layer(x, mask=AT_THE_ENDS)
    assert_as_alone(layer, got, AT_THE_ENDS)
    assert np.isfinite(got).all()


@pytest.mark.parametrize("shown", [None, SHOWN[0]], ids=["alone", "under a shared mask"])
def test_documents_in_order(nothing_moves, shown):
    layer = by_position(PATTERN)
    got = layer(X, segment_ids=ASCENDING, attention_mask=shown)
    assert_as_alone(layer, got, ids=ASCENDING, shown=True if shown is None else shown)


@pytest.mark.parametrize("rolling", [False, True])
def test_overrides_and_callers_get_tensors(rolling):
    seen = []

    class Noting(BlocksparseAttention):
        def transform_qk(self, q, k, positions):
            assert positions.dtype == "int32"
            seen.append(positions)
            return q, k

        def attend(self, q, k, v, **options):
            seen.extend(options.values())
            return super().attend(q, k, v, **options)

    layer = Noting(2, 4, "window(5, 0)", block_size=8, max_length=128)
    empty = layer.empty_cache(3, rolling)
    _, cache = layer(X, mask=AT_THE_ENDS, cache=empty, cache_update_index=0)
    assert len(seen) > 2 and all(map(keras.ops.is_tensor, [*seen, *cache]))
    assert [x.dtype for x in cache] == [x.dtype for x in empty]
