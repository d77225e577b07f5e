import ctypes
import gc

import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from blocksparse._layout import layout as _layout
from tests.backends.tensorflow.helpers import with_gradients


def test_an_output_too_large_for_memory_is_an_exception():
    bst = bs.BlocksparseTransformer(np.ones((1024, 1024)), 64, heads=2**13)
    x = tf.zeros([1, 2**16, 2**13], tf.bfloat16)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        bst.nt_op(x, x, dtype=tf.float32)  # 140 TB


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * ctypes.CDLL(None).getpagesize()


@pytest.mark.exhaustive
def test_10_000_calls_over_changing_layouts_and_lengths_leak_nothing():
    rng = np.random.default_rng(0)

    def train(steps):
        for step in range(steps):
            blocks = 4 + step % 20
            bst = bs.BlocksparseTransformer(rng.random((blocks, blocks)) < 0.5, 8, heads=2)
            x = tf.ones([1, 8 * blocks, 16])
            with_gradients(lambda x, b=bst: b.nn_op(b.softmax(b.nt_op(x, x)), x), x)
            with_gradients(
                lambda x, b=bst: b.attention(x, x, x), x[:, : rng.integers(1, 8 * blocks)]
            )

    train(200)
    before, layouts = resident_bytes(), len(_layout.BY_KEY)
    train(5000)
    assert resident_bytes() - before < 2e6  # 200 bytes a call
    assert len(_layout.BY_KEY) == layouts
