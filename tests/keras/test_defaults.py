"""What the layer does, or refuses, when nothing is asked of it."""

import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import patterns as P
from blocksparse._keras import recomputing
from blocksparse._keras.lengths import is_one_way
from blocksparse.keras import BlocksparseAttention
from tests.keras import layer_defaults as checks
from tests.keras.layer_as_stock import LENGTH, PADS, REAL, STREAMING, X, assert_close
from tests.keras.layer_defaults import reference
from tools.cases.inputs import normal
from tools.harness.processes import python

MHA = keras.layers.MultiHeadAttention
ANY_LENGTH = tf.TensorSpec([None, None, 12])


def layer_of(pattern=STREAMING, **options):
    layer = BlocksparseAttention(2, 4, pattern, **{"max_length": LENGTH} | options)
    layer.build(X.shape)
    return layer


def copy_of(stock):
    return BlocksparseAttention.from_layer(stock, "full", max_length=LENGTH)


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 2e-5), ("mixed_bfloat16", 2e-2)])
def test_left_padding_is_skipped(policy, tolerance):
    checks.left_padding_is_skipped(tf.function, policy, tolerance)


def test_an_override_meets_no_left_padding():
    checks.an_override_meets_no_left_padding(lambda f: tf.function(f, jit_compile=True))


def test_a_carried_mask_survives_the_cast():
    layer = layer_of(dtype="mixed_float16")
    x = keras.layers.Masking()(X * REAL[..., None])
    assert np.allclose(layer(x, x)[2, 26:], layer(X[2:, 26:])[0], atol=2e-2)


def test_random_blocks_do_not_depend_on_the_padded_length():
    layer = layer_of("bigbird(8)", max_length=200, block_size=8)
    assert_close(layer(X, mask=REAL)[2, 26:], reference(layer, X[2, 26:], layer.layout.to_mask()))


def test_a_masked_patch_keeps_its_place_in_the_grid():
    layer = layer_of("neighborhood((7, 10), 3)")
    want = reference(layer, X[1], layer.layout.to_mask() & REAL[1] | np.diag(~REAL[1]))
    assert_close(layer(X, mask=REAL)[1, 13:], want[13:])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_masks_and_casts_keep_the_order(policy):
    layer = layer_of("strided(16)", max_length=1024, block_size=16, reorder=True, dtype=policy)
    (x,), real = normal(0, (2, 1024, 12)), np.arange(1024) >= [[0], [21]]

    def call(x):
        return layer(x, x, value_mask=real, use_causal_mask=True)

    traced = tf.function(call, input_signature=[ANY_LENGTH])
    want = reference(layer, x[1, 21:], np.tril(layer.layout.to_mask()))
    assert np.allclose(traced(x)[1, 21:], want, atol=1e-4 if policy == "float32" else 1e-2)

    class Noting(BlocksparseAttention):
        def attend(self, q, k, v, **options):
            given.append(set(options))
            return q

    given, noting = [], Noting(2, 4, layer.layout, dtype=policy)
    tf.function(lambda x: noting(x, x, value_mask=real)).get_concrete_function(ANY_LENGTH)
    assert given[-1] == {"key_mask"}  # an offset would keep the op from reordering


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("causal", True),
        ("window(9, 0) | sinks(4)", True),
        ("per_head(causal, window(3, 1))", False),
        ("block_diagonal(16)", False),
        ("full", False),
    ],
)
def test_which_patterns_are_one_way(text, want):
    assert all(is_one_way(P.parse(text).layout(97, block_size=n)) == want for n in (8, 64))


@pytest.mark.parametrize(("text", "want"), [("causal & strided(16)", True), ("strided(16)", False)])
def test_a_reordered_pattern_is_judged_by_its_passes(text, want, monkeypatch):
    layout = P.parse(text).layout(1000, block_size=16, reorder=True)
    monkeypatch.setattr(layout._plain, "required", None)
    assert layout._passes and is_one_way(layout) == want


@pytest.mark.parametrize(
    ("pattern", "options"), [(STREAMING, {}), ("full", {"use_causal_mask": True})]
)
def test_the_last_queries_need_a_cache(pattern, options):
    layer = layer_of(pattern)
    with pytest.raises(ValueError, match="pass cache"):
        layer(X[:, -1:], X, **options)
    traced = tf.function(lambda q, v: layer(q, v, **options), input_signature=[ANY_LENGTH] * 2)
    assert np.isnan(traced(X[:, -1:], X)).all()
    assert_close(traced(X, X), layer(X, **options))


def test_an_input_must_fill_a_two_way_grid():
    layer = layer_of("neighborhood((7, 10), 3)")
    with pytest.raises(ValueError, match="70 tokens, got 63"):
        layer(X[:, :63])
    assert np.isnan(tf.function(lambda x: layer(x), input_signature=[ANY_LENGTH])(X[:, :63])).all()
    one_way = layer_of("causal & neighborhood((7, 10), 3)")
    assert_close(one_way(X[:, :63]), one_way(X)[:, :63])


@pytest.mark.parametrize("given", [None, False])
def test_a_new_file_keeps_its_rule(given, tmp_path):
    def model_of(**options):
        x, real = keras.Input([None, 12]), keras.Input([None], dtype="bool")
        return keras.Model([x, real], layer_of(**options)(x, mask=real))

    model, inputs = model_of(left_padding=given), [X, tf.constant(REAL)]
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    rebuilt = model_of(left_padding=given)
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    for twin in rebuilt, keras.saving.load_model(tmp_path / "model.keras"):
        assert_close(twin(inputs), model(inputs))


@pytest.mark.filterwarnings("ignore:A total of")
def test_a_file_that_lacks_the_layer_leaves_its_rule(tmp_path):
    keras.Sequential([keras.Input([12]), keras.layers.Dense(2)]).save(tmp_path / "other.keras")
    model = keras.Sequential([keras.Input([None, 12]), layer := layer_of()])
    model.load_weights(tmp_path / "other.keras", skip_mismatch=True)
    assert_close(layer(X, mask=REAL)[-1, PADS[-1] :], layer(X[-1:, PADS[-1] :])[0])


def test_a_subclass_with_a_config_of_its_own_is_cloned_with_its_rule():
    class Own(BlocksparseAttention):
        def __init__(self):
            super().__init__(2, 4, STREAMING, max_length=LENGTH)

        def get_config(self):
            return {}

    layer = Own()
    twin = Own.from_config(layer.get_config())
    for each in layer, twin:
        each.build(X.shape)
    twin.set_weights(layer.get_weights())
    assert_close(twin(X, mask=REAL), layer(X, mask=REAL))


def test_a_hidden_first_key_is_no_padding_if_its_query_is_real():
    stock, everywhere = MHA(2, 4), np.ones_like(REAL)
    masks = {"query_mask": everywhere, "value_mask": everywhere & (np.arange(LENGTH) > 0)}
    want = stock(X, X, **masks)
    layer = BlocksparseAttention.from_layer(stock, "window(99, 99)", max_length=256)
    assert_close(layer(X, X, **masks), want)


def test_the_first_layer_with_dropout_may_be_built_inside_remat(monkeypatch):
    monkeypatch.setattr(recomputing, "_has_generators", False)
    seeds = []

    def block(x):
        generators[:] = generators or [recomputing.new_generator(0)]
        seeds.append(recomputing.next_seed(generators[0]).numpy())
        return x * x

    generators, x = [], tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = keras.remat(block)(x + 0)
    tape.gradient(y, x)
    np.testing.assert_array_equal(*seeds)


def test_a_subclass_need_not_take_left_padding():
    class Fixed(BlocksparseAttention):
        def __init__(self, **options):
            super().__init__(left_padding=False, **options)

    config = Fixed(num_heads=2, key_dim=4, pattern="full", max_length=8).get_config()
    assert Fixed.from_config(config).get_config()["left_padding"] is False


def test_public_attributes(tmp_path):
    checks.public_attributes(tmp_path)


def test_pattern_and_max_length_are_for_reading_but_a_subclass_may_have_its_own():
    class Own(BlocksparseAttention):
        def __init__(self):
            super().__init__(2, 4, "causal", max_length=LENGTH)
            self.pattern, self.max_length = [1, 2], 5

    layer, own = layer_of(P.window(3, 0)), Own()
    assert (layer.pattern, layer.max_length) == ("window(3, 0)", LENGTH)
    with pytest.raises(AttributeError, match="pattern cannot be assigned"):
        layer.pattern = "causal"
    assert (own.pattern, own.max_length, own.get_config()["pattern"]) == ([1, 2], 5, "causal()")


def test_an_assigned_dropout_and_seed_take_effect():
    layer = BlocksparseAttention(2, 4, STREAMING, max_length=LENGTH)
    layer.dropout, layer.seed = 0.5, 3
    twin = layer_of(dropout=0.5, seed=3)
    layer.build(X.shape)
    layer.set_weights(twin.get_weights())
    assert_close(layer(X, training=True), twin(X, training=True))
    with pytest.raises(AttributeError, match="cannot gain dropout"):
        layer_of().dropout = 0.5


def test_from_layer_keeps_lora_and_each_frozen_weight():
    stock = MHA(2, 4, activity_regularizer="l2")
    stock(X, X)
    stock.query_dense.enable_lora(2, lora_alpha=6, b_initializer="random_normal")
    stock.key_dense.trainable = stock.value_dense.bias.trainable = False
    layer = copy_of(stock)
    assert [w.path for w in layer.trainable_weights] == [w.path for w in stock.trainable_weights]
    assert_close([layer(X), sum(layer.losses)], [stock(X, X), sum(stock.losses)])


@pytest.mark.parametrize("method", ["call", "_masked_softmax", "_compute_attention_mask"])
def test_from_layer_refuses_to_lose_an_override(method):
    def override(self, query, value):
        raise AssertionError

    stock = type("Own", (MHA,), {method: override})(2, 4)
    stock.build(X.shape, X.shape)
    with pytest.raises(ValueError, match=f"Own has its own {method},"):
        copy_of(stock)


def test_from_layer_takes_a_subclass_until_it_changes_the_result():
    class Small(MHA):
        def __init__(self):
            super().__init__(2, 4)

    stock = Small()
    assert_close(stock(X, X), copy_of(stock)(X))
    stock._inverse_sqrt_key_dim = 1.0
    with pytest.raises(ValueError, match="own scale"):
        copy_of(stock)


def test_a_weight_as_an_option_trains():
    checks.a_weight_as_an_option_trains()


@pytest.mark.parametrize("eagerly", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_recomputation_keeps_the_drops(eagerly):
    checks.recomputation_keeps_the_drops(run_eagerly=eagerly)


def test_a_recomputed_layer_trains_as_a_plain_one():
    checks.a_recomputed_layer_trains_as_a_plain_one("float32", 2e-5)


def test_a_call_from_keras_2_is_refused(monkeypatch):
    context = types.SimpleNamespace(in_call=False)
    module = types.SimpleNamespace(call_context=lambda: context)
    monkeypatch.setitem(sys.modules, "tf_keras.src.engine.base_layer_utils", module)
    monkeypatch.setitem(sys.modules, "tf_keras", types.SimpleNamespace())
    assert layer_of()(X).shape == X.shape
    context.in_call = True
    with pytest.raises(TypeError, match="tf_keras"):
        layer_of()(X)


@pytest.mark.slow
def test_real_models_of_keras_2_are_refused():
    tf_keras = pytest.importorskip("tf_keras")

    class Block(tf_keras.Model):
        def call(self, x):
            return layer_of()(x)

    for make in lambda: Block()(X), lambda: layer_of()(tf_keras.Input([8, 12])):
        with pytest.raises(TypeError, match="Keras 2"):
            make()


@pytest.mark.slow
def test_tensorflow_runs_what_jax_exports(tmp_path):
    python(
        """
import sys, keras, numpy as np
from blocksparse.keras import BlocksparseAttention
tokens = keras.Input([40], dtype="int32")
x = keras.layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="orthogonal")(tokens)
layer = BlocksparseAttention(2, 4, "causal & (window(3, 0) | sinks(2))", max_length=40)
model = keras.Model(tokens, layer(x, x))
text = np.random.default_rng(0).integers(1, 9, (3, 40), "int32")
text[0, :7] = 0
np.savez(sys.argv[1] + "/io.npz", text, model(text))
model.export(sys.argv[1] + "/model")
""",
        tmp_path,
        KERAS_BACKEND="jax",
    )
    python(
        """
import sys, blocksparse, numpy as np, tensorflow as tf
text, want = np.load(sys.argv[1] + "/io.npz").values()
model = tf.saved_model.load(sys.argv[1] + "/model")
for batch in 3, 1:
    np.testing.assert_allclose(model.serve(text[:batch]), want[:batch], atol=1e-3)
""",
        tmp_path,
    )
