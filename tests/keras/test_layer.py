import importlib.util
import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import patterns as P
from blocksparse.keras import BlocksparseAttention
from tests.backends.tensorflow.helpers import tensors
from tests.keras import layer_checks
from tools.cases.oracle import assert_close
from tools.harness.processes import python

WINDOW = P.window(9, 3)


def layer_of(pattern=WINDOW, **options):
    return BlocksparseAttention(4, 8, pattern, **{"block_size": 16, "max_length": 50} | options)


@pytest.mark.parametrize(
    "options", [{}, {"value_dim": 5, "use_bias": False, "output_shape": (2, 3)}]
)
def test_cross_attention_equals_that_of_keras(options):
    query, value, key = tensors(0, (2, 30, 12), (2, 45, 7), (2, 45, 9))
    real = np.arange(45) < [[45], [33]]
    stock = keras.layers.MultiHeadAttention(4, 8, bias_initializer="random_normal", **options)
    want = stock(query, value, key, attention_mask=WINDOW.layout(30, 45).to_mask() & real[:, None])
    layer = layer_of(**options)
    layer(query, value, key)
    layer.set_weights(stock.get_weights())
    assert_close(layer(query, value, key, value_mask=real), want)
    assert (
        layer(*(keras.Input(x.shape[1:]) for x in (query, value, key))).shape[1:] == want.shape[1:]
    )


def test_padding_and_segments():
    tokens, segments = keras.Input([None], dtype="int32"), keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(9, 12, mask_zero=True)(tokens)
    pooled = keras.layers.GlobalAveragePooling1D()(out := layer_of()(x, segment_ids=segments))
    model = keras.Model([tokens, segments], [out, pooled])
    both = model([np.int32([[1, 2, 3, 4, 5, 0, 0]]), np.int32([[0, 0, 1, 1, 1, 1, 1]])])
    first, second = (model([np.int32([x]), np.zeros((1, len(x)))])[0] for x in ([1, 2], [3, 4, 5]))
    alone = tf.concat([first, second], 1)
    assert_close([both[0][:, :5], both[1]], [alone, tf.reduce_mean(alone, 1)])


class Shifted(BlocksparseAttention):
    def transform_qk(self, q, k, positions):
        wave = tf.sin(tf.cast(positions, q.dtype))[..., None, None]
        return q + wave, k * wave


@pytest.mark.parametrize("jit", [False, True])
def test_generation_after_a_padded_prompt(jit):
    layer = Shifted(
        4, 8, "causal & window(20, 0)", block_size=8, max_length=40, num_key_value_heads=2
    )
    (x,), real = tensors(0, (2, 30, 12)), np.arange(30) >= [[0], [6]]
    want = layer(x, mask=real)
    out, cache = layer(
        x[:, :25], mask=real[:, :25], cache=layer.empty_cache(2), cache_update_index=0
    )
    assert_close(out, want[:, :25])
    step = tf.function(
        lambda x, cache, at: layer(x, cache=cache, cache_update_index=at), jit_compile=jit
    )
    for at in range(25, 30):
        out, cache = step(x[:, at : at + 1], cache, tf.constant(at))
        assert_close(out, want[:, at : at + 1])
    rows = tf.constant([[27], [12]])
    out, _ = step(tf.gather(x, rows, batch_dims=1), cache, rows[:, 0])
    assert_close(out, tf.gather(want, rows, batch_dims=1))


def test_dropout_advances_its_seed_only_in_training():
    (x,), (first, second) = tensors(0, (1, 20, 12)), (layer_of(dropout=0.5, seed=1) for _ in "ab")
    plain = first(x)
    second(x)
    second.set_weights(first.get_weights())
    assert_close(first(x), plain, 0)
    dropped = first(x, training=True)
    assert_close(second(x, training=True), dropped, 0)
    assert not np.allclose(first(x, training=True), dropped) and not np.allclose(dropped, plain)


def test_one_tensor_given_twice_and_a_cache_of_other_keys():
    layer, (x,), real = layer_of("full"), tensors(0, (1, 6, 12)), np.arange(6)[None] < 3
    assert_close(layer(x, x, mask=real)[:, :3], layer(x[:, :3]))
    cached, _ = layer(x[:, :1], x, cache=layer.empty_cache(1), cache_update_index=0)
    assert_close(cached, layer(x)[:, :1])
    with pytest.raises(ValueError, match="query_mask and value_mask"):
        layer(x, -x, mask=real)


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 2e-5), ("mixed_float16", 1e-2)])
def test_masks_mean_the_same_under_every_policy(policy, tolerance):
    (x,), real = tensors(0, (2, 20, 12)), np.arange(20) < [[20], [11]]
    stock, layer = keras.layers.MultiHeadAttention(4, 8), layer_of("full", dtype=policy)
    all_keys, real_keys = stock(x, x)[real], stock(x, x, value_mask=real)[real]
    layer(x)
    layer.set_weights(stock.get_weights())
    for given in (x, x.numpy()):
        with pytest.warns(UserWarning, match="query_mask hides no keys"):
            assert_close(layer(given, given, query_mask=real)[real], all_keys, tolerance)
        for name in ("mask", "value_mask", "key_mask"):
            assert_close(layer(given, given, **{name: real})[real], real_keys, tolerance)
        assert_close(layer(given, query_mask=real)[real], real_keys, tolerance)


def test_additive_masks_and_writes_past_the_cache():
    layer_checks.additive_masks(tf.function)
    layer_checks.writes_past_the_cache(tf.function)
    layer_checks.writes_past_the_cache(lambda step: tf.function(step, jit_compile=True))
    any_length = [tf.TensorSpec([2, None, 12]), tf.TensorSpec([2], tf.int32)]
    layer_checks.writes_past_the_cache(lambda step: tf.function(step, input_signature=any_length))
    layer_checks.inside_a_block()


def test_the_block_size_beside_a_layout():
    layout = WINDOW.layout(50, block_size=16)
    with pytest.raises(ValueError, match="Layout's 16, got 64"):
        BlocksparseAttention(4, 8, layout, block_size=64)
    config = BlocksparseAttention(4, 8, layout).get_config()
    assert config["block_size"] == BlocksparseAttention.from_config(config).layout.block_size == 16
    assert BlocksparseAttention(4, 8, WINDOW, max_length=50).get_config()["block_size"] == 64


def test_mixed_precision():
    layer, (x,) = layer_of(dtype="mixed_bfloat16"), tensors(0, (1, 5, 12))
    out, cache = layer(x, cache=layer.empty_cache(1), cache_update_index=0)
    assert out.dtype == cache[0].dtype == tf.bfloat16
    assert {weight.dtype for weight in layer.weights} == {"float32"}


@pytest.mark.parametrize(
    "pattern",
    [WINDOW, WINDOW.layout(50, block_size=16), P.from_function(lambda i, j: i % 3 == j % 3)],
    ids=type,
)
def test_the_config_is_json_and_holds_the_pattern(pattern):
    layer, (x,) = layer_of(pattern, output_shape=5), tensors(0, (1, 20, 12))
    copy = BlocksparseAttention.from_config(json.loads(json.dumps(layer.get_config())))
    want, _ = layer(x), copy(x)
    copy.set_weights(layer.get_weights())
    assert_close(copy(x), want, 0)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: layer_of(max_length=None), ValueError, "max_length is required"),
        (lambda x: layer_of(np.eye(2)), TypeError, "pattern must be"),
        (lambda x: layer_of("per_head(full, full)"), ValueError, "num_heads=4"),
        (lambda x: layer_of(num_key_value_heads=3), ValueError, "divide"),
        (lambda x: layer_of(WINDOW.layout(50, block_size=8)), ValueError, "block_size"),
        (lambda x: layer_of(max_length=4)(x), ValueError, "max_length=4"),
        (lambda x: layer_of()(x[0]), ValueError, "query must be"),
        (lambda x: layer_of()(x, cache_update_index=0), ValueError, "go together"),
        (
            lambda x: (a := layer_of())(x, cache=a.empty_cache(1), cache_update_index=46),
            ValueError,
            "0 to 45",
        ),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make(tf.ones([1, 5, 12]))


def test_a_backend_that_is_not_supported_is_named(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    with pytest.raises(NotImplementedError, match="backend 'openvino'"):
        layer_of()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_other_backends_load_generate_and_train(backend):
    assert importlib.util.find_spec(backend)
    python(
        "import keras, numpy as np, blocksparse.keras\n"
        "from tools.cases.oracle import assert_close\n"
        "model = keras.saving.load_model('tests/data/model_v1.keras')\n"
        "x, want = np.load('tests/data/model_v1_io.npz').values()\n"
        "assert_close(model.predict(x), want, 1e-3)\n"
        "layer = model.layers[1]\n"
        "out = layer(x, cache=layer.empty_cache(2), cache_update_index=0)[0]\n"
        "assert_close(*map(keras.ops.convert_to_numpy, (out, layer(x))), 1e-3)\n"
        "model.compile('adam', 'mse')\n"
        "losses = model.fit(x, 0 * want, epochs=20, verbose=0).history['loss']\n"
        "assert losses[-1] < losses[0]",
        KERAS_BACKEND=backend,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "trace"),
    [("torch", "layer_checks.as_on_a_gpu"), ("jax", "jax.jit")],
    ids=["torch", "jax"],
)
def test_other_backends_pass_the_layers_checks(backend, trace, tmp_path):
    python(
        f"import {backend}\n"
        "from tests.keras import layer_as_stock, layer_checks, layer_defaults, layer_positions\n"
        "from tests.keras import layer_padding, whole_models\n"
        f"layer_checks.additive_masks({trace})\n"
        f"layer_checks.writes_past_the_cache({trace})\n"
        "layer_checks.inside_a_block()\n"
        f"layer_as_stock.everything({trace})\n"
        f"layer_positions.everything({trace})\n"
        f"layer_padding.everything({trace})\n"
        f"whole_models.a_nested_model({str(tmp_path)!r})\n"
        f"whole_models.a_tolerance({str(tmp_path)!r})\n"
        f"layer_defaults.everything({trace}, {str(tmp_path)!r})",
        KERAS_BACKEND=backend,
    )


def test_a_subclass_may_give_its_second_argument_another_meaning():
    class Packed(BlocksparseAttention):
        def build(self, x_shape):
            super().build(x_shape)

        def call(self, x, documents, mask=None):
            return super().call(x, segment_ids=documents, mask=mask)

    layer, x = Packed(2, 4, "full", max_length=8), np.random.default_rng(0).random((1, 8, 4), "f")
    out = layer(x, np.int32([[0] * 5 + [1] * 3]), mask=np.ones((1, 8), bool))
    assert np.allclose(out[:, :5], layer(x[:, :5], np.zeros((1, 5), np.int32)), atol=1e-5)


def test_files_and_pickles_name_the_public_module():
    assert keras.saving.serialize_keras_object(layer_of())["module"] == "blocksparse.keras"
    assert b"_keras" not in pickle.dumps(BlocksparseAttention)
