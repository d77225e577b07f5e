"""Checks of the Keras layer for any backend. `trace` is that backend's compiler."""

from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops

from blocksparse import patterns
from blocksparse._backends.choice import backend_of
from blocksparse.keras import BlocksparseAttention
from tools.cases.inputs import normal
from tools.cases.oracle import assert_close

X = ops.array(normal(0, (2, 8, 12))[0])


def as_on_a_gpu(function):
    """No value can be read, as in a trace, without the minutes that `torch.compile` takes."""
    return mock.patch.object(type(backend_of(X)), "readable", lambda *_: None)(function)


def _layer():
    """Its layout is longer than its cache, so the op itself sees nothing wrong past the end."""
    layer = BlocksparseAttention(2, 4, patterns.causal().layout(32, block_size=8), max_length=8)
    layer(X)
    return layer


def _only_the_second_is_nan(got, want):
    got, want = ops.convert_to_numpy(got), ops.convert_to_numpy(want)
    assert_close(got[0], want[0])
    assert np.isnan(got[1]).all()


def additive_masks(trace):
    layer, real = _layer(), np.arange(8) >= [[2], [3]]
    mask = np.stack([real[0], np.where(real[1], 0, -10000)])
    for name in ("mask", "query_mask", "value_mask", "key_mask"):
        for dtype in ("int32", "float32"):
            with pytest.raises(ValueError, match=f"{name}.*additive"):
                layer(X, **{name: mask.astype(dtype)})

    def step(mask):
        first, cache = layer(
            X[:, :7], mask=mask[:, :7], cache=layer.empty_cache(2), cache_update_index=0
        )
        last, _ = layer(X[:, 7:], cache=cache, cache_update_index=7)
        return layer(X, mask=mask), ops.concatenate([first, last], axis=1)

    for dtype in ("int32", "float32"):
        for got in trace(step)(ops.array(mask.astype(dtype))):
            _only_the_second_is_nan(got, layer(X, mask=real))


def writes_past_the_cache(trace):
    layer = _layer()
    _, cache = layer(X[:, :6], cache=layer.empty_cache(2), cache_update_index=0)

    def step(x, index):
        return layer(x, cache=cache, cache_update_index=index)[0]

    traced = trace(step)
    for bad in (7, 8, -1, 2**30):
        index = ops.array(np.int32([6, bad]))
        with pytest.raises(ValueError, match=f"cache_update_index must be from 0 to 6, got {bad}"):
            step(X[:, 6:], index)
        _only_the_second_is_nan(traced(X[:, 6:], index), layer(X)[:, 6:])


class _Block(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = _layer()

    def call(self, x):
        cache = self.attention.empty_cache(ops.shape(x)[0])
        return self.attention(x, x) + self.attention(x, cache=cache, cache_update_index=0)[0]


def inside_a_block():
    """Keras finds the block's output shape by calling it with lengths that are unknown."""
    block, inputs = _Block(), keras.Input([None, 12])
    model = keras.Model(inputs, block(inputs))
    assert model.output_shape == (None, None, 12)
    want = 2 * ops.convert_to_numpy(block.attention(X))
    assert_close(model.predict(X, verbose=0), want)
