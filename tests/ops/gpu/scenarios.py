"""What users do on a machine with a GPU. test_running.py runs each in a process with the mocks."""

import ctypes
import os
import re
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import placed, problem, selected
from tests.ops.gpu import machine
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.chain import ChainCase
from tools.cases.oracle import assert_close

FUSED_CASES = [AttentionCase(**EVERY_OPTION), AttentionCase(8, 9, 0, dtype="float16")]
CASES = [*FUSED_CASES, ChainCase(dtype="bfloat16", key_mask=True, autoregress_at_key=30)]


def _check_every_tensorflow_op(call):
    import tensorflow as tf

    def run(op, inputs, attributes):
        outputs = call(op, {name: tf.constant(x) for name, x in inputs.items()}, attributes)
        return [x.numpy() for x in tf.nest.flatten(outputs)]

    for case in CASES:
        case.check(run)


def tensorflow_without_xla():
    import tensorflow as tf

    from blocksparse._backends.tensorflow import calls

    machine.plug_a_gpu_into_tensorflow()
    tf.config.experimental.enable_tensor_float_32_execution(False)

    def call(*arguments):
        outputs = calls.call(*arguments)
        assert all(x.backing_device.endswith("GPU:0") for x in tf.nest.flatten(outputs))
        return outputs

    _check_every_tensorflow_op(call)
    _check_every_tensorflow_op(tf.function(calls.call, autograph=False))


def tensorflow_with_xla():
    import tensorflow as tf

    from blocksparse._backends.tensorflow import calls

    _check_every_tensorflow_op(tf.function(calls.call, autograph=False, jit_compile=True))


def jax_with_every_option():
    import jax

    from blocksparse.jax import attention

    machine.send_jax_to_the_gpu_handler()
    *inputs, d_out = problem.ARRAYS
    options = {"scale": problem.SCALE, **problem.TENSOR_OPTIONS, **problem.PLAIN_OPTIONS}
    (out, lse), pull = jax.vjp(lambda *x: attention(*x, problem.LAYOUT, **options), *inputs)
    assert_close([out, *pull((d_out, np.ones_like(lse))), lse], problem.expected()[:5])
    for case in placed.CASES.values():
        out = placed.attend(*map(jax.numpy.asarray, case.arrays[:3]), case.options)
        assert_close(out, case.expected()[0])
    *inputs, d_out = arrays = selected.arrays()
    out, pull = jax.vjp(selected.choose_and_attend, *inputs)
    assert_close([out, *pull(d_out)], selected.expected(*arrays))


def _targets(program):
    return set(re.findall(r"blocksparse(?:_in_graph)?(?=[(\"])", program))


def jax_chooses_its_targets():
    import jax

    from blocksparse.jax import attention

    attend = jax.jit(lambda x: attention(x, x, x, problem.LAYOUT, q_offset=0, softcap=1e-3))

    def targets(batch, *platforms):
        traced = attend.trace(np.ones((batch, 20, 2, 8), "float32"))
        return _targets(traced.lower(lowering_platforms=platforms).as_text())

    assert targets(1, "cuda") == {"blocksparse"}  # the process uses no GPU yet
    machine.driver_variable("is_in_use").value = 1
    assert targets(2, "cuda") == {"blocksparse_in_graph"}
    assert targets(2, "cpu") == targets(0, "cuda") == {"blocksparse"}
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("blocksparse")]
    export = jax.export.export(attend, platforms=["cuda"], disabled_checks=unchecked)
    assert _targets(export(np.ones((2, 20, 2, 8), "float32")).mlir_module()) == {"blocksparse"}
    assert machine.driver_variable("open_handles").value == 0


def jax_with_too_little_workspace():
    with (
        mock.patch("blocksparse._backends.jax.library.workspace_in_a_graph", return_value=256),
        pytest.raises(Exception, match="has 256 bytes of workspace"),
    ):
        jax_with_every_option()


def tensorflow_lowers_into_a_graph():
    import tensorflow as tf

    machine.driver_variable("is_in_use").value = 1
    attend = tf.function(lambda x: bs.attention(x, x, x, bs.Layout([[1]], 8)), jit_compile=True)
    program = attend.experimental_get_compiler_ir(tf.ones([1, 8, 1, 8]))(platform_name="GPU")
    (call,) = re.findall(r".* custom-call\(.*", program)
    assert 'target="blocksparse_in_graph"' in call and "u8[768]{0}) custom-call" in call, call
    assert machine.driver_variable("open_handles").value == 0


def torch_with_every_option():
    from blocksparse._backends.torch import calls

    device = machine.pretend_that_torch_has_a_gpu()

    def run(op, inputs, attributes):
        tensors = {name: calls.from_numpy(x, device) for name, x in inputs.items()}
        outputs = calls.run(op, tensors, attributes)
        assert all(x.device == device for x in outputs)
        return [x.cpu().numpy() for x in outputs]

    for case in FUSED_CASES:
        case.check(run)


def _fit(*layers):
    """A plain fit of a model that went through a file, and which learns only through `layers`."""
    import keras

    keras.utils.set_random_seed(0)
    path = f"{os.environ['MOCK_DIRECTORY']}/model.keras"
    keras.Sequential([keras.Input([16, 8]), keras.layers.Dense(8), *layers]).save(path)
    model = keras.saving.load_model(path)
    model.compile(keras.optimizers.Adam(0.03), "mse")
    assert model.jit_compile
    x = np.random.default_rng(0).standard_normal((8, 16, 8), np.float32)
    losses = model.fit(x, np.ones_like(x), epochs=30, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 10, losses
    assert machine.driver_variable("last_stream", ctypes.c_size_t).value == machine.XLA_STREAM


def _our_layer():
    from blocksparse.keras import BlocksparseAttention

    return BlocksparseAttention(2, 4, "window(7, 0)", block_size=8, max_length=16)


def keras_on_tensorflow():
    import keras

    machine.show_keras_a_gpu()
    layout = bs.patterns.window(7, 0).layout(16, block_size=8)
    bst = bs.BlocksparseTransformer(layout, heads=2)

    @keras.saving.register_keras_serializable()
    class OwnLayer(keras.layers.Layer):
        def call(self, x):
            x = bst.weight_value_op(bst.masked_softmax(bst.query_key_op(x, x)), x)[:, :, None]
            return bs.attention(x, x, x, layout)[:, :, 0]

    _fit(_our_layer(), OwnLayer())


def keras_on_jax():
    machine.send_jax_to_the_gpu_handler()
    _fit(_our_layer())


def a_failing_copy():
    machine.driver_variable("result_of_copies").value = 700
    with pytest.raises(Exception, match="failed with CUDA error 700: the mock's reason"):
        jax_with_every_option()


def configuring_devices_after_the_import():
    import tensorflow as tf

    import blocksparse.keras  # noqa: F401

    assert machine.driver_variable("initialisations").value == 0
    (cpu,) = tf.config.list_physical_devices()
    assert machine.driver_variable("initialisations").value > 0
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    x = tf.ones([1, 8, 1, 8])
    bs.attention(x, x, x, bs.Layout([[1]], 8))
