"""Selections in TensorFlow's graphs and SavedModels."""

import pytest
import tensorflow as tf

import blocksparse as bs
from tests.fused import selected
from tests.fused.selected import SIZE, any_ids, choose_and_attend, expected
from tools.cases.oracle import assert_close, assert_same_bits
from tools.harness.processes import ROOT


def check(function, arrays, per_query=True):
    *inputs, d_out = map(tf.constant, arrays)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = function(*inputs)
    assert_close([out, *tape.gradient(out, inputs, d_out)], expected(*arrays, per_query))


def test_choosing_leaves_a_tape_whole():
    check(choose_and_attend, selected.arrays())


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("shape", [None, [None] * 4])
def test_unknown_shapes(shape, jit):
    signature = [tf.TensorSpec(shape)] * 3
    function = tf.function(choose_and_attend, input_signature=signature, jit_compile=jit)
    check(function, selected.arrays(3, 37))


def test_new_ids_are_not_traced_again():
    floats, attend = [*map(tf.constant, selected.arrays()[:3])], tf.function(bs.attention)
    for seed, causal in enumerate([True, True, False]):
        selection = bs.Selection(tf.constant(any_ids(2, 8, 2, 3, seed=seed)), SIZE, causal=causal)
        assert_same_bits([attend(*floats, selection)], [bs.attention(*floats, selection)])
    assert attend.experimental_get_tracing_count() == 2


def test_a_stored_saved_model():
    """It holds the gradient op too, and is never written again: every release must open it."""
    model = tf.saved_model.load(str(ROOT / "tests/data/saved_selections_v1"))
    arrays = selected.arrays(3, 37)
    check(model.choose_and_attend, arrays, per_query=False)
    assert_close(model.step(*arrays), expected(*arrays, per_query=False))
    arguments, want = selected.paged()
    assert_close(model.attend_in_pages(*arguments), want)
