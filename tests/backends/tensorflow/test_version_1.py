"""Programs written for TensorFlow 1."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.harness.processes import python

SHAPE = (2, 24, 8)
BST = bs.BlocksparseTransformer(bs.patterns.window(9, 0).layout(24, block_size=8), heads=1)
X, UPSTREAM = normal(0, SHAPE, SHAPE)


def chain(x):
    weights = BST.masked_softmax(BST.query_key_op(x, x), scale=tf.constant(0.5))
    return BST.weight_value_op(BST.from_dense(BST.to_dense(weights)), x)


def fused(x):
    return BST.attention(x, x, x, scale=0.5)


def recomputed(function, device=None):
    def on_the_device(x):
        x.set_shape(SHAPE)
        with tf.device(device):
            return function(x)

    @Defun(tf.float32, tf.float32)
    def backward(x, dy):
        with tf.control_dependencies([dy]):
            y = on_the_device(x)
        return tf.gradients(y, x, dy)[0]

    return Defun(tf.float32, grad_func=backward)(on_the_device)


def with_gradient(function):
    x = tf.constant(X)
    out = function(x)
    return [out, *tf.gradients(out, x, tf.constant(UPSTREAM))]


def check(results):
    i, j = np.indices((24, 24))
    inputs = [x[:, :, None] for x in (X, X, X, UPSTREAM)]
    out, dq, dk, dv, _ = oracle.attention(*inputs, (j <= i) & (i - j <= 9), 0.5)
    oracle.assert_close(results, [out[:, :, 0], (dq + dk + dv)[:, :, 0]])


def check_in_a_session(function):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        function(tf.constant(X))  # so that the graph has tables already
        check(session.run(with_gradient(function)))


@pytest.mark.parametrize("device", [None, "/gpu:0"])
@pytest.mark.parametrize("function", [chain, fused])
def test_recomputation_by_defun(function, device):
    """As in openai/sparse_attention, whose functions name a GPU whether there is one or not."""
    check_in_a_session(recomputed(function, device))


def test_a_graph_holds_one_copy_of_the_tables():
    with tf.Graph().as_default() as graph:
        chain(chain(X))
    users = [op for op in graph.get_operations() if op.type == "BlocksparseNT"]
    assert len(users) == 2 and users[0].inputs[2] is users[1].inputs[2]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import blocksparse"])
def test_with_version_1_in_the_place_of_tensorflow(first):
    python(
        f"{first}\n"
        "import sys, tensorflow.compat.v1 as tf\n"
        "tf.disable_v2_behavior()\n"
        "sys.modules['tensorflow'] = tf\n"
        "from tests.backends.tensorflow.test_version_1 import *\n"
        "for function in (chain, fused, recomputed(chain)):\n"
        "    check_in_a_session(function)\n"
        "in_a_branch = lambda x: tf.cond(tf.constant(True), lambda: chain(x), lambda: x)\n"
        "check_in_a_session(in_a_branch)\n"
        "weights = tf.Session().run(bs.masked_softmax(tf.zeros([2, 2]), np.tri(2)))\n"
        "assert weights.tolist() == [[1, 0], [0.5, 0.5]]"
    )
