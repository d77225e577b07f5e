import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from blocksparse import transformer
from tests.backends.tensorflow.helpers import tensors, with_gradients
from tools.cases.oracle import assert_close, float64


def test_float_cast():
    x = tf.constant([1.0])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        plain, rounded = bs.float_cast(x, tf.float16), bs.float_cast(x, tf.float16, tf.bfloat16)
    upstream = tf.constant([1 + 2**-10], tf.float16)
    assert plain.dtype == rounded.dtype == tf.float16
    assert tape.gradient(plain, x, upstream).numpy().tolist() == [1 + 2**-10]
    assert tape.gradient(rounded, x, upstream).numpy().tolist() == [1]


def test_transpose_0213():
    (x,) = tensors(0, (2, 3, 4, 5))
    assert_close(bs.transpose_0213(x), x.numpy().swapaxes(1, 2), 0)
    with pytest.raises(ValueError, match="x must have shape"):
        bs.transpose_0213(x[0])


def test_dense_softmaxes():
    (x,) = tensors(0, (2, 4, 4))
    mask = np.tri(4, k=-1)
    weights = np.exp(0.5 * float64(x))
    assert_close(bs.softmax(x, 0.5), weights / weights.sum(2, keepdims=True))
    total = np.maximum((weights * mask).sum(2, keepdims=True), 1e-9)
    dirty = tf.where(mask != 0, x, np.nan)
    got, gradient = with_gradients(lambda x: bs.masked_softmax(x, mask, 0.5), dirty)
    assert_close(got, weights * mask / total)
    assert np.isfinite(gradient).all()
    assert bs.softmax(tf.cast(x, tf.float16)).dtype == tf.float16
    assert bs.clear_bst_constants() is None


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_additive_mask_is_never_read_inverted(dtype):
    (x,), mask = tensors(0, (2, 3)), tf.constant([[0, 0, 0], [0, 0, -10000]], dtype)
    with pytest.raises(ValueError, match=r"additive.*mask == 0"):
        bs.masked_softmax(x, mask)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"additive.*mask == 0"):
        tf.function(bs.masked_softmax)(x, mask)
    assert np.isnan(tf.function(bs.masked_softmax, jit_compile=True)(x, mask)).all()


@pytest.mark.parametrize("jit", [False, True])
def test_a_traced_mask_is_a_factor(jit):
    (x,), mask = tensors(0, (2, 3)), tf.constant([1.0, 0, 2])
    weights = np.exp(float64(x) * float64(mask)) * [1, 0, 1]
    got = tf.function(bs.masked_softmax, jit_compile=jit)(x, mask)
    assert_close(got, weights / weights.sum(1, keepdims=True))


def test_a_masked_entry_hides_its_score():
    mask = np.ma.masked_array([1.0, 1, -1], [False, False, True])
    assert bs.masked_softmax(tf.ones([3]), mask).numpy().tolist() == [0.5, 0.5, 0]


def test_the_name_in_a_printed_rate_cannot_drive_the_terminal(capsys):
    x = tf.ones([1, 8, 4])
    bs.BlocksparseTransformer([[1]], 8, 1).nt_op(x, x, name="a\x1b[2J", bench=1)
    assert capsys.readouterr().out.startswith(r"a\x1b[2J: ")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 2e-3)])
def test_softmax_cross_entropy(dtype, tolerance):
    (logits,), labels = tensors(0, (2, 3, 5), dtype=dtype), np.uint8([[0, 4, 2], [1, 1, 3]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        loss = bs.softmax_cross_entropy(logits=logits, labels=labels)
    weights = np.exp(float64(logits)) / np.exp(float64(logits)).sum(2, keepdims=True)
    chosen = np.eye(5)[labels]
    assert loss.dtype == tf.float32
    assert_close(loss, -np.log((weights * chosen).sum(2)))
    assert_close(tape.gradient(loss, logits), weights - chosen, tolerance)
    with pytest.raises(ValueError, match="labels must have shape"):
        bs.softmax_cross_entropy(logits, labels.T)
    with pytest.raises(TypeError, match="labels must have an integer type"):
        bs.softmax_cross_entropy(logits, chosen)


def test_the_helpers_are_also_where_the_original_has_them():
    names = "clear_bst_constants float_cast masked_softmax softmax softmax_cross_entropy"
    for name in [*names.split(), "transpose_0213"]:
        assert getattr(transformer, name) is getattr(bs, name)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"scale": [1.0, 2.0, 3.0]}, ValueError, "scale must have shape"),
        ({"mask": np.ones((5, 2, 3))}, ValueError, "mask must broadcast"),
        ({"mask": np.ones(4)}, ValueError, "mask must broadcast"),
        ({"mask": "a"}, TypeError, "mask must have a real number"),
        ({"x": 1.0}, ValueError, "x must have"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.masked_softmax(**{"x": tf.ones([2, 3]), **arguments})
