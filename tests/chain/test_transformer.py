import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from blocksparse._backends.ops import layout_attributes
from blocksparse._backends.tensorflow import library
from blocksparse._chain.tables import table_inputs
from tests.backends.tensorflow.helpers import dense_attention, tensors, with_gradients
from tools.cases.inputs import BLOCK_SIZES, TYPES, random_mask
from tools.cases.oracle import assert_close, assert_same_bits
from tools.harness.processes import python


class Problem:
    """Two unequal heads, with lengths that cut the last blocks short."""

    def __init__(self, size=16, dtype="float32"):
        self.mask = random_mask(1, 2, 3 * size - 2, 4 * size - 3, size)
        self.bst = bs.BlocksparseTransformer(bs.Layout.from_mask(self.mask, size))
        _, q_len, k_len = self.mask.shape
        self.inputs = tensors(0, (2, q_len, 24), (2, k_len, 24), (2, k_len, 10), dtype=dtype)

    def sparse(self, q, k, v, scale=0.25, **options):
        weights = self.bst.masked_softmax(self.bst.query_key_op(q, k), scale, **options)
        return self.bst.weight_value_op(weights, v)

    def dense(self, q, k, v, scale=0.25, also=True):
        heads = (tf.stack(tf.split(x, 2, axis=2), axis=2) for x in (q, k, v))
        return tf.concat(tf.unstack(dense_attention(*heads, self.mask & also, scale), axis=2), 2)


@pytest.fixture
def problem():
    return Problem()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_output_and_gradients(size, dtype):
    problem = Problem(size, dtype)
    inputs = [*problem.inputs, tf.constant(0.25)]
    got = with_gradients(problem.sparse, *inputs)
    want = with_gradients(problem.dense, *(tf.cast(x, tf.float64) for x in inputs))
    tolerance = 2e-5 if dtype == "float32" else 2.5e-2
    assert_close(got[:4], want[:4], tolerance)
    # The scale's gradient is one sum of these terms, which may cancel.
    terms = tf.cast(inputs[0], tf.float64) * want[1] / 0.25
    assert_close(got[4], want[4], tolerance, floor=np.linalg.norm(terms))
    assert [x.dtype for x in got] == [dtype] * 4 + ["float32"]


def test_tn_op_and_its_gradients(problem):
    bst, (q, k, _) = problem.bst, problem.inputs

    def dense(packed, q):
        q = tf.stack(tf.split(q, 2, axis=2), axis=2)
        return tf.reshape(tf.einsum("bhij,bihd->bjhd", bst.to_dense(packed), q), k.shape)

    packed = bst.nt_op(q, k)
    assert_close(with_gradients(bst.tn_op, packed, q), with_gradients(dense, packed, q))


def test_key_mask_and_autoregress_at_key(problem):
    i, j = np.indices(problem.mask.shape[1:])
    real = np.stack([j[0] % 3, j[0] < 30]).astype(np.int32)
    also = (real[:, None, None] != 0) & ((j < 20) | (j <= i))
    for at in (20, np.int16(20), tf.constant(20)):
        got = problem.sparse(*problem.inputs, autoregress_at_key=at, key_mask=real)
        assert_close(got, problem.dense(*problem.inputs, also=also))


def test_an_additive_key_mask_is_refused_or_gives_nan(problem):
    real = np.arange(61) < [[40], [30]]
    mask = np.stack([real[0], np.where(real[1], 0, -10000)]).astype(np.int32)
    for readable in (mask, mask.astype(np.float32)):
        with pytest.raises(ValueError, match=r"key_mask.*additive"):
            problem.sparse(*problem.inputs, key_mask=readable)
    got = tf.function(lambda mask: problem.sparse(*problem.inputs, key_mask=mask))(mask)
    assert_close(got[0], problem.dense(*problem.inputs, also=real[0])[0])
    assert np.isnan(got[1]).any(axis=1)[problem.mask.any(axis=(0, 2))].all()


def test_types_of_results():
    problem = Problem(dtype="float16")
    bst, (q, k, _) = problem.bst, problem.inputs
    scores = bst.nt_op(q, k)
    assert scores.dtype == bst.softmax(scores).dtype == tf.bfloat16
    assert bst.nt_op(q, k, dtype=np.float32).dtype == tf.float32
    assert bst.nn_op(scores, tf.cast(k, tf.float32)).dtype == tf.float32
    bst.softmax_dtype = tf.float16
    assert bst.masked_softmax(scores).dtype == bst.softmax(scores).dtype == tf.float16
    assert bst.softmax(scores, dtype="float32").dtype == tf.float32


def test_third_derivatives(problem):
    inputs = [*problem.inputs, tf.constant(0.25)]

    def derivatives(function, order):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            parts = derivatives(function, order - 1) if order > 1 else [function(*inputs)]
            loss = sum(tf.reduce_mean(tf.square(tf.cast(x, tf.float64))) for x in parts[:3])
        return tape.gradient(loss, inputs)

    for order in (2, 3):
        assert_close(derivatives(problem.sparse, order), derivatives(problem.dense, order), 1e-4)


def test_forward_mode_and_vectorized_map(problem):
    q, k, v = problem.inputs

    def tangent(function):
        with tf.autodiff.ForwardAccumulator([k, v], [k * k, -v]) as accumulator:
            return accumulator.jvp(function(q, k, v))

    assert_close(tangent(problem.sparse), tangent(problem.dense))
    mapped = tf.vectorized_map(lambda v: problem.sparse(q, k, v), tf.stack([v, v * v]))
    assert_close(mapped[1], problem.dense(q, k, v * v))


def test_hidden_nan_reaches_no_gradient(problem):
    scores = problem.bst.nt_op(*problem.inputs[:2])
    hidden = problem.bst.from_dense(tf.cast([problem.mask] * 2, tf.float32)) == 0
    results = [
        with_gradients(problem.bst.masked_softmax, x, tf.constant(0.5))
        for x in (scores, tf.where(hidden, np.nan, scores))
    ]
    assert_close(*results, 0)


def test_the_scale_gradient_ignores_a_constant_in_the_scores(problem):
    scores = problem.bst.nt_op(*problem.inputs[:2])

    def gradient(x):
        return with_gradients(lambda s: problem.bst.softmax(x, s, tf.bfloat16), tf.constant(0.25))[
            1
        ]

    assert_close(gradient(scores + 200), gradient(scores), 5e-3)


def test_inputs_are_left_alone(problem):
    scores = problem.bst.nt_op(*problem.inputs[:2])
    before = scores.numpy().copy()
    variable = tf.Variable(scores)
    for softmax in (problem.bst.softmax, tf.function(problem.bst.softmax)):
        softmax(scores), softmax(variable)
    assert_same_bits([scores, variable], [before, before])


@pytest.mark.parametrize("shape", [None, [None, None, None]])
def test_unknown_shapes(problem, shape):
    traced = tf.function(problem.sparse, input_signature=[tf.TensorSpec(shape)] * 3)
    assert traced.get_concrete_function().output_shapes.as_list() == [None, 46, None]
    q, k, v = problem.inputs
    assert_close(with_gradients(traced, q, k, v), with_gradients(problem.dense, q, k, v))
    assert traced(q[:0], k[:0], v[:0]).shape == (0, 46, 10)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[2, 61, \?\], got \[2, 60, 10\]"):
        traced(q, k, v[:, 1:])


def test_one_object_serves_graphs_and_threads(problem):
    want = problem.dense(*problem.inputs)
    arrays = [x.numpy() for x in problem.inputs]

    def in_a_session():
        with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
            out = tf.cond(tf.constant(True), lambda: problem.sparse(*arrays), lambda: tf.zeros(1))
            outs = session.run([out, problem.sparse(*arrays)])
            tf.compat.v1.train.export_meta_graph(graph=graph)
            return outs[0]

    modes = [in_a_session, lambda: problem.sparse(*arrays)]
    modes.append(lambda: tf.function(problem.sparse)(*problem.inputs))
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda mode: mode(), modes * 3):
            assert_close(got, want)


def test_tables_stay_out_of_the_graph_and_go_with_their_layout():
    bst = bs.BlocksparseTransformer(np.ones((200, 200)), 8, 1)
    many = tf.function(lambda x: [bst.nn_op(bst.nt_op(x, x), x) for _ in range(6)])
    graph = many.get_concrete_function(tf.TensorSpec([1, 1600, 4])).graph
    assert graph.as_graph_def().ByteSize() < bst.nt_lut.nbytes / 10
    layout = weakref.ref(bst.layout)
    bst = many = graph = None
    gc.collect()
    assert layout() is None


@pytest.mark.slow
def test_saved_model_trains_in_a_fresh_process(problem, tmp_path):
    module = tf.Module()
    module.attend = tf.function(problem.sparse, input_signature=[tf.TensorSpec([None] * 3)] * 3)
    tf.saved_model.save(module, str(tmp_path))
    np.savez(tmp_path / "io.npz", *problem.inputs, *with_gradients(problem.dense, *problem.inputs))
    python(
        "import sys, blocksparse, numpy as np, tensorflow as tf\n"
        "from tests.backends.tensorflow import conftest, helpers\n"
        "from tools.cases.oracle import assert_close\n"
        "q, k, v, *want = map(tf.constant, np.load(sys.argv[1] + '/io.npz').values())\n"
        "model = tf.saved_model.load(sys.argv[1])\n"
        "assert_close(helpers.with_gradients(model.attend, q, k, v), want)",
        tmp_path,
    )


@pytest.mark.parametrize("lut_heads", [1, 2])
def test_to_dense_and_from_dense(lut_heads):
    layout = bs.Layout.from_mask(random_mask(2, lut_heads, 21, 30, 8), 8)
    bst = bs.BlocksparseTransformer(layout, heads=2)
    live = layout.to_blocks().repeat(8, 1).repeat(8, 2)[:, :21, :30]
    x, q, k = tensors(0, (3, 2, 21, 30), (3, 21, 2), (3, 30, 2))
    round_trip = tf.function(
        lambda x: bst.to_dense(bst.from_dense(x)), input_signature=[tf.TensorSpec(None)]
    )
    assert_close(with_gradients(round_trip, x), with_gradients(lambda x: x * live, x), 0)
    assert_close(bst.to_dense(bst.nt_op(q, k)), np.einsum("bih,bjh->bhij", q, k) * live)
    assert round_trip(x[:0]).shape == (0, 2, 21, 30)


def test_name_and_bench(problem, capsys):
    q, k, _ = problem.inputs
    assert_close(problem.bst.nt_op(q, k, name="scores", bench=2), problem.bst.nt_op(q, k), 0)
    assert capsys.readouterr().out.split()[::2] == ["scores:", "ms,", "GFLOP/s"]
    traced = tf.function(lambda: problem.bst.nt_op(q, k, name="scores", bench=2))
    with pytest.warns(UserWarning, match="eager"):
        graph = traced.get_concrete_function().graph
    assert graph.get_operation_by_name("scores").type == "BlocksparseNT"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda b, q, k, x: b.query_key_op(q, k[:, 1:]), ValueError, r"k must .*\[2, 60, 24\]"),
        (lambda b, q, k, x: b.query_key_op(q[0], k), ValueError, "q must have 3 dimensions"),
        (lambda b, q, k, x: b.nt_op(q[..., 1:], k[..., 1:]), ValueError, "2 heads, got 23"),
        (lambda b, q, k, x: b.query_key_op(q, tf.cast(k, "half")), TypeError, "k must .* like q"),
        (lambda b, q, k, x: b.nt_op(q, k, dtype=tf.int32), TypeError, "dtype must be float32"),
        (lambda b, q, k, x: b.nt_op(q, None), TypeError, "b must be a tensor"),
        (lambda b, q, k, x: b.nt_op(q, k, bench=-1), ValueError, "bench"),
        (lambda b, q, k, x: b.weight_value_op(x[:1], k), ValueError, "v must have shape"),
        (lambda b, q, k, x: b.tn_op(x, k), ValueError, "b must have shape"),
        (lambda b, q, k, x: b.softmax(tf.cast(x, "double")), TypeError, "x must .* got float64"),
        (lambda b, q, k, x: b.softmax(x, [1.0, 2.0]), ValueError, "scale must have 0 dim"),
        (lambda b, q, k, x: b.softmax(x, np.nan), ValueError, "scale must be finite"),
        (lambda b, q, k, x: b.softmax(x, np.array(1e300)), ValueError, "scale must be finite"),
        (lambda b, q, k, x: b.softmax(x, 10**400), ValueError, "scale must be finite"),
        (lambda b, q, k, x: b.masked_softmax(x, 1, np.uint64(2**63)), ValueError, "at_key"),
        (lambda b, q, k, x: b.masked_softmax(x, 1, 2.5), TypeError, "autoregress_at_key"),
        (lambda b, q, k, x: b.masked_softmax(x, key_mask=k[..., 0] ** 2), TypeError, "key_mask"),
        (lambda b, q, k, x: b.masked_softmax(x, key_mask=q[..., 0] > 0), ValueError, "key_mask"),
        (lambda b, q, k, x: b.to_dense(x[:, 1:]), ValueError, "x must have shape"),
        (lambda b, q, k, x: b.from_dense(x), ValueError, "x must have shape"),
    ],
)
def test_bad_input_is_named(problem, call, error, message):
    q, k, _ = problem.inputs
    with pytest.raises(error, match=message):
        call(problem.bst, q, k, problem.bst.nt_op(q, k))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade from"),
        ({"block_size": 12}, "block_size"),
        ({"heads": -1}, "heads"),
        ({"q_len": 2**40}, "q_len"),
        ({"nn_lut": np.zeros((2, 3, 2), np.uint32)}, "nn_lut"),
    ],
)
def test_raw_ops_check_for_themselves(problem, change, message):
    layout, (q, k, _) = problem.bst.layout, problem.inputs
    arguments = table_inputs(layout) | layout_attributes(layout, 2) | change
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        library.ops().blocksparse_nt(a=q, b=k, dtype=tf.float32, **arguments)
