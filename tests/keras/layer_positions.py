"""Documents and padding give what each text gives alone. `trace` is the backend's compiler."""

import numpy as np
from keras import ops

from tests.keras.layer_as_stock import LENGTH, X, assert_close, by_position, dense, in_steps

ROWS = np.arange(LENGTH)
# Holes of each kind, none, and padding on both sides.
REAL = np.stack([(ROWS % 9 > 2) & ((ROWS < 30) | (ROWS > 44)), ROWS >= 0, abs(ROWS - 33) < 21])
# The first sample's two documents take turns, and the last one's ids fall.
IDS = np.stack([ROWS // 12 % 2, np.searchsorted([1, 25, 64], ROWS, "right"), -(ROWS // 31) * 2**20])
IDS = IDS.astype("int32")
SHOWN = (np.random.default_rng(0).random((3, LENGTH, LENGTH)) < 0.7) | np.eye(LENGTH, dtype=bool)


def assert_as_alone(layer, got, real=ROWS >= 0, ids=0 * IDS, shown=True, scores=None):
    got, x = ops.convert_to_numpy(got), ops.convert_to_numpy(X)
    real, shown = np.broadcast_to(real, IDS.shape), np.broadcast_to(shown, SHOWN.shape)
    pattern = np.ones((1, LENGTH, LENGTH)) if layer.layout is None else layer.layout.to_mask()
    for sample in range(3):
        for document in set(ids[sample][real[sample]]):
            own = np.flatnonzero(real[sample] & (ids[sample] == document))
            visible = pattern[:, : len(own), : len(own)] * shown[sample][np.ix_(own, own)]
            want, weights = dense(layer, x[sample, own], visible)
            assert_close(got[sample, own], want)
            if scores is not None:
                assert_close(ops.convert_to_numpy(scores)[sample][:, own[:, None], own], weights)


def documents_and_holes(trace, pattern="window(5, 3) | sinks(2)"):
    layer = by_position(pattern)

    def calls(real, ids):
        return layer(X, X, query_mask=real, value_mask=real), layer(X, mask=real, segment_ids=ids)

    holes, both = trace(calls)(ops.array(REAL), ops.array(IDS))
    assert_as_alone(layer, holes, REAL)
    assert_as_alone(layer, both, REAL, IDS)


def under_dense_masks(trace, **options):
    layer = by_position("window(5, 3) | sinks(2)")

    def call(real, ids, shown):
        masks = {"mask": real, "attention_mask": shown, "use_causal_mask": True}
        return layer(X, segment_ids=ids, **masks, **options)

    got = trace(call)(*map(ops.array, (REAL, IDS, SHOWN)))
    got, scores = got if options else (got, None)
    assert_as_alone(layer, got, REAL, IDS, np.tril(SHOWN), scores)


def holes_in_a_cache(trace, rolling):
    layer = by_position()
    got = in_steps(layer, trace, [4, 21, 4, 4, 4, 4, 4, 21, 4], rolling, REAL)
    assert_as_alone(layer, got, REAL)


def hidden_keys(trace):
    """Without a mask of the queries, every row has a result, and only left padding moves any."""
    layer = by_position("window(30, 25) | sinks(2)")
    visible = layer.layout.to_mask()[:, :LENGTH, :LENGTH]
    call = trace(lambda real: layer(X, X, value_mask=real, return_attention_scores=True))
    got, scores = call(ops.array(REAL))
    for sample, pad in enumerate(REAL.argmax(1).tolist()):
        by_rows, weights = dense(layer, X[sample], visible & REAL[sample])
        shown = visible[:, : LENGTH - pad, : LENGTH - pad] & REAL[sample, pad:]
        alone, own_weights = dense(layer, X[sample, pad:], shown)
        assert_close(got[sample], np.concatenate([by_rows[:pad], alone]))
        weights[:, pad:, pad:] = own_weights
        assert_close(scores[sample], weights)


def everything(trace):
    hidden_keys(trace)
    documents_and_holes(trace)
    under_dense_masks(trace)
    holes_in_a_cache(trace, rolling=False)
    holes_in_a_cache(trace, rolling=True)
