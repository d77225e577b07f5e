"""Padding that only `attention_mask` marks, on any backend. `trace` is the backend's compiler."""

import numpy as np
from keras import ops

from tests.keras.layer_as_stock import LENGTH, REAL, X, by_position
from tests.keras.layer_positions import REAL as WITH_HOLES
from tests.keras.layer_positions import assert_as_alone

TWO_WAY = "window(30, 25) | sinks(2)"
CAUSAL = np.tri(LENGTH, dtype=bool)
WINDOW = CAUSAL & ~np.tri(LENGTH, k=-6, dtype=bool)


def both_ways(real):
    return real[:, :, None] & real[:, None]


def without_a_cache(trace):
    layer = by_position(TWO_WAY)
    call = trace(lambda shown: layer(X, X, attention_mask=shown))
    for real, shown in (REAL, True), (REAL, CAUSAL), (REAL | True, WINDOW):
        mask = np.broadcast_to(real[:, None] & shown, (3, LENGTH, LENGTH))
        assert_as_alone(layer, call(ops.array(mask)), real, shown=shown)
    assert_as_alone(layer, call(ops.array(both_ways(WITH_HOLES))), WITH_HOLES)


def stepper(layer, trace):
    """Runs `X` through a cache, in calls that end at `ends`."""
    step = trace(
        lambda x, shown, cache, at: layer(
            x, x, attention_mask=shown, cache=cache, cache_update_index=at
        )
    )

    def in_steps(cache, mask, ends):
        outputs = []
        for first, end in zip([0, *ends], ends, strict=False):
            x, shown, at = X[:, first:end], mask[:, first:end], ops.array(first, "int32")
            output, cache = step(x, ops.array(shown), cache, at)
            outputs.append(ops.convert_to_numpy(output))
        return np.concatenate(outputs, 1)

    return in_steps


def with_a_cache(trace):
    """One sample's padding outlasts two calls. A window hides old keys, which are no padding."""
    layer = by_position(max_length=LENGTH)
    cache = layer.empty_cache(3)
    in_steps, ends = stepper(layer, trace), [17, 18, 35, 52, 53, LENGTH]
    for shown in CAUSAL, WINDOW:
        assert_as_alone(layer, in_steps(cache, REAL[:, None] & shown, ends), REAL, shown=shown)


def everything(trace):
    without_a_cache(trace)
    with_a_cache(trace)
