import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import lm_task
from examples import train_lm
from tests.backends.tensorflow.helpers import dense_attention
from tools.cases.oracle import assert_close
from tools.harness.processes import run


def test_loss_and_gradients_equal_those_with_dense_attention(monkeypatch):
    keras.utils.set_random_seed(0)
    model = train_lm.LanguageModel()
    windows = np.random.default_rng(0).integers(0, 256, (2, 385), np.int32)
    i, j = np.indices((384, 384))
    visible = (j <= i) & ((j >= i - i % 128) | (j % 128 >= 96))

    def dense(q, k, v, layout, **options):
        return tf.cast(dense_attention(q, k, v, visible, 32**-0.5), tf.float32)

    def loss_and_gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(train_lm.bits_per_byte(windows[:, 1:], model(windows[:, :-1])))
        return [loss, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]

    sparse = loss_and_gradients()
    monkeypatch.setattr("blocksparse._keras.layer.attention", dense)
    assert_close(sparse, loss_and_gradients())


def test_cached_generation_gives_the_logits_of_the_full_pass():
    model, tokens = train_lm.LanguageModel(), np.arange(200, dtype=np.int32)[None]
    caches = [layer.empty_cache(1) for layer in model.attentions]
    _, caches = model(tokens[:, :199], caches=caches, start=0)
    assert_close(model(tokens[:, 199:], caches=caches, start=199)[0], model(tokens)[:, 199:])


def test_bigram_baseline():
    training = np.tile([0, 1, 0, 2], 10_000)  # one bit after each 0, and none otherwise
    assert train_lm.bigram_bits_per_byte(training, training[None, :401]) == pytest.approx(0.5, 1e-3)


@pytest.mark.slow
def test_the_script_runs(tmp_path):
    (tmp_path / "text").write_text("to be, or not to be. " * 1000)
    done = run(sys.executable, train_lm.__file__, tmp_path / "text", "--seconds", 0.1)
    assert "tokens/s" in done.stdout and "for a bigram model" in done.stdout


def test_a_short_text_is_refused():
    with pytest.raises(ValueError, match="20,490 bytes, got 5"):
        train_lm.split_text(b"short")


def test_the_pytorch_model_is_the_same_model():
    torch = pytest.importorskip("torch")
    import lm_torch

    windows = lm_task.split_text(lm_task.help_topics())[1][:1]
    keras.utils.set_random_seed(0)
    model, twin = train_lm.LanguageModel(), lm_torch.LanguageModel()
    model(windows[:, :-1])
    for weight in model.weights:  # or the biases and the norms would all be alike
        weight.assign_add(keras.random.normal(weight.shape, stddev=0.1))
    for part in ("embed", "norms", "attentions", "mixers", "head"):
        weights = [w for layer in keras.tree.flatten(getattr(model, part)) for w in layer.weights]
        for weight, parameter in zip(weights, getattr(twin, part).parameters(), strict=True):
            x, shape = torch.tensor(weight.numpy()), parameter.shape
            # PyTorch keeps a kernel as [outputs, inputs].
            parameter.data = x.reshape(shape[::-1]).T if weight.name == "kernel" else x.view(shape)

    logits = model(windows[:, :-1])
    loss = tf.reduce_mean(train_lm.bits_per_byte(windows[:, 1:], logits))
    with torch.no_grad():
        assert_close(twin(torch.tensor(windows[:, :-1])), logits, 2e-4)
        assert_close(lm_torch.bits_per_byte(twin, windows), loss)
