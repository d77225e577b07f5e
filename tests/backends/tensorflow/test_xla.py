import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from tests.backends.tensorflow.helpers import with_gradients
from tests.chain.test_transformer import Problem
from tests.fused import problem as fused
from tools.cases.inputs import TYPES
from tools.cases.oracle import assert_close
from tools.harness.processes import python


def compiled(function):
    return tf.function(function, jit_compile=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_chain_and_its_gradients(dtype):
    problem, real = Problem(dtype=dtype), np.arange(61) % [[3], [7]] > 0

    def sparse(*inputs):
        return problem.sparse(*inputs, autoregress_at_key=tf.constant(99), key_mask=real)

    got = compiled(lambda *x: with_gradients(sparse, *x))(*problem.inputs)
    want = with_gradients(lambda *x: problem.dense(*x, also=real[:, None, None]), *problem.inputs)
    assert_close(got, want, 2e-5 if dtype == "float32" else 2.5e-2)


@pytest.mark.parametrize("mode", ["eager", "unknown shapes", "xla"])
def test_the_fused_op_with_every_option(mode):
    def results(q, k, v, d_out, scale, options):
        with tf.GradientTape() as tape:
            tape.watch([q, k, v, scale])
            out, lse = bs.attention(
                q, k, v, fused.LAYOUT, scale=scale, **options, **fused.PLAIN_OPTIONS
            )
        *gradients, d_scale = tape.gradient(
            [out, lse], [q, k, v, scale], [d_out, tf.ones_like(lse)]
        )
        return [out, *gradients, lse, d_scale]

    arguments = tf.nest.map_structure(
        tf.constant, [*fused.ARRAYS, fused.SCALE, fused.TENSOR_OPTIONS]
    )
    if mode != "eager":
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec(None, x.dtype), arguments)
        results = tf.function(results, input_signature=specs, jit_compile=mode == "xla")
    assert_close(results(*arguments), fused.expected())


def test_however_the_function_was_traced(tmp_path):
    problem = Problem()
    q, k, v = problem.inputs
    want = with_gradients(problem.dense, q, k, v)
    module = tf.Module()
    module.attend = tf.function(problem.sparse, input_signature=[tf.TensorSpec([None] * 3)] * 3)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for attend in (problem.sparse, module.attend, loaded.attend):
        assert_close(with_gradients(compiled(lambda *x, f=attend: f(*x)), q, k, v), want)

    @compiled
    def looped(q):
        for _ in tf.range(2):
            q += tf.reduce_mean(problem.sparse(q, k, v))
        return problem.bst.to_dense(problem.bst.nt_op(q, k))

    assert_close(looped(q), looped.python_function(q))
    assert compiled(problem.sparse)(q[:0], k[:0], v[:0]).shape == (0, 46, 10)


def test_a_bad_value_is_an_error():
    x = tf.ones([1, 60, 1, 4])
    with tf.device("CPU"), pytest.raises(tf.errors.OpError, match="q_offset must be from 0 to 0"):
        compiled(lambda at: bs.attention(x, x, x, fused.LAYOUT, q_offset=at))(tf.constant(1))


@pytest.mark.slow
def test_imported_late_and_on_mirrored_devices():
    python(
        "import tensorflow as tf\n"
        "cpu = tf.config.list_physical_devices('CPU')[0]\n"
        "two = [tf.config.LogicalDeviceConfiguration()] * 2\n"
        "tf.config.set_logical_device_configuration(cpu, two)\n"
        "x = tf.function(lambda: tf.ones([1, 8, 1, 8]), jit_compile=True)()\n"
        "import blocksparse as bs; layout = bs.Layout([[1]], 8)\n"
        "attend = tf.function(lambda x: bs.attention(x, x, x, layout), jit_compile=True)\n"
        "strategy = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1'])\n"
        "total = tf.function(lambda: strategy.reduce('SUM', strategy.run(attend, (x,)), None))()\n"
        "assert abs(total - 2).numpy().max() < 1e-5"
    )
