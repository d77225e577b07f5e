"""Trains a small byte-level Sparse Transformer on a text, and compares it with a bigram model."""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf

import blocksparse as bs

CONTEXT, WIDTH, HEADS, LAYERS = 2048, 128, 4, 2
# Each byte sees its own run of 128, and the last 32 bytes of every earlier run.
PATTERN, BLOCK = bs.patterns.causal() & bs.patterns.fixed(128, 32), 32
PEAK_LEARNING_RATE = 5e-3

Attend = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]  # on [batch, length, heads, size]


def sparse_attention(length: int) -> Attend:
    bst = bs.BlocksparseTransformer(PATTERN.layout(length, block_size=BLOCK), heads=HEADS)

    def attend(*inputs: tf.Tensor) -> tf.Tensor:
        q, k, v = (tf.reshape(x, [-1, length, WIDTH]) for x in inputs)
        weights = bst.masked_softmax(bst.query_key_op(q, k), scale=(WIDTH // HEADS) ** -0.5)
        return tf.reshape(bst.weight_value_op(weights, v), tf.shape(inputs[2]))

    return attend


def rotate(x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Rotary embeddings, with which scores depend on the distance between two positions."""
    half = x.shape[-1] // 2
    angles = tf.cast(positions, tf.float32)[:, None, None] * np.geomspace(1, 1e-3, half)
    cos, sin = tf.cos(angles), tf.sin(angles)
    first, second = tf.split(x, 2, axis=-1)
    return tf.concat([first * cos - second * sin, first * sin + second * cos], axis=-1)


class Block(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__()
        dense = keras.layers.Dense
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-4) for _ in range(2)]
        self.project, self.combine = dense(3 * WIDTH), dense(WIDTH)
        self.expand, self.contract = dense(3 * WIDTH, activation="relu"), dense(WIDTH)

    def call(self, x: tf.Tensor, *, attend: Attend) -> tf.Tensor:
        heads = tf.reshape(
            self.project(self.norms[0](x)), [-1, x.shape[1], 3 * HEADS, WIDTH // HEADS]
        )
        q, k, v = tf.split(heads, 3, axis=2)
        positions = tf.range(x.shape[1])
        mixed = attend(rotate(q, positions), rotate(k, positions), v)
        x += self.combine(tf.reshape(mixed, tf.shape(x)))
        return x + self.contract(self.expand(self.norms[1](x)))


class LanguageModel(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        initializer = keras.initializers.RandomNormal(stddev=0.5)
        self.embed = keras.layers.Embedding(256, WIDTH, embeddings_initializer=initializer)
        self.blocks = [Block() for _ in range(LAYERS)]
        self.norm, self.head = (
            keras.layers.LayerNormalization(epsilon=1e-4),
            keras.layers.Dense(256),
        )

    def call(self, tokens: tf.Tensor, *, attend: Attend) -> tf.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, attend=attend)
        return self.head(self.norm(x))


def bits_per_byte(model: LanguageModel, windows: tf.Tensor, attend: Attend) -> tf.Tensor:
    logits = model(windows[:, :-1], attend=attend)
    nats = tf.nn.sparse_softmax_cross_entropy_with_logits(windows[:, 1:], logits)
    return tf.reduce_mean(nats) / math.log(2)


def split_text(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The training bytes, and the last tenth, up to 32 windows, as [windows, CONTEXT + 1]."""
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    held_out = (CONTEXT + 1) * min(32, len(tokens) // 10 // (CONTEXT + 1))
    if held_out == 0:
        raise ValueError(f"the text must have {10 * (CONTEXT + 1):,} bytes, got {len(text):,}")
    return tokens[:-held_out], tokens[-held_out:].reshape(-1, CONTEXT + 1)


def bigram_bits_per_byte(training: np.ndarray, held_out: np.ndarray) -> float:
    """With the additive smoothing that suits the held-out text best."""
    counts = np.zeros((256, 256))
    np.add.at(counts, (training[:-1], training[1:]), 1)

    def bits(smoothing: float) -> float:
        chances = (counts + smoothing) / (counts + smoothing).sum(axis=1, keepdims=True)
        return float(-np.log2(chances[held_out[:, :-1], held_out[:, 1:]]).mean())

    return min(map(bits, np.geomspace(1e-4, 1, 9)))


def train(
    model: LanguageModel, training: np.ndarray, held_out: np.ndarray, seconds: float
) -> float:
    """Returns the held-out bits per byte at the end."""
    attend, rng = sparse_attention(CONTEXT), np.random.default_rng(0)
    optimizer = keras.optimizers.AdamW(beta_2=0.98, weight_decay=0.1, global_clipnorm=1.0)
    evaluate = tf.function(lambda windows: bits_per_byte(model, windows, attend))

    @tf.function
    def step(windows: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = bits_per_byte(model, windows, attend)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    steps, spent = 0, 0.0
    for report_at in np.linspace(0, seconds, 11)[1:]:
        losses: list[float] = []
        while spent < report_at or not losses:
            start, at = time.perf_counter(), rng.integers(len(training) - CONTEXT)
            warm, left = min(1, (steps + 1) / 50), max(0, 1 - spent / seconds)
            optimizer.learning_rate = PEAK_LEARNING_RATE * warm * left
            losses.append(float(step(training[None, at : at + CONTEXT + 1])))
            steps, spent = steps + 1, spent + time.perf_counter() - start
        bits = float(np.mean([evaluate(window[None]) for window in held_out]))
        print(
            f"{spent:4.0f} s  step {steps:5}  training {np.mean(losses):.3f}  held out {bits:.3f} "
            f"bits per byte  {steps * CONTEXT / spent:,.0f} tokens/s",
            flush=True,
        )
    return bits


def sample(model: LanguageModel, prompt: np.ndarray, length: int) -> str:
    attend, tokens = sparse_attention(length), np.pad(prompt, (0, length - len(prompt)))
    predict = tf.function(lambda tokens: model(tokens[None], attend=attend)[0])
    for at in range(len(prompt), length):
        tokens[at] = tf.random.categorical(predict(tokens)[at - 1 : at] / 0.7, 1)[0, 0]
    return tokens.astype(np.uint8).tobytes().decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", nargs="?", type=Path, help="default: Python's help topics")
    parser.add_argument("--seconds", type=float, default=150, help="how long to train")
    options = parser.parse_args()
    if not 0 < options.seconds < math.inf:
        parser.error(f"--seconds must be positive, got {options.seconds}")
    # The topics quote each other; a paragraph on both sides of the split would reward recall.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    try:
        text = options.text_file.read_bytes() if options.text_file else None
        training, held_out = split_text("\n\n".join(paragraphs).encode() if text is None else text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    keras.utils.set_random_seed(0)
    model = LanguageModel()
    print(f"Training on {len(training):,} bytes at a context of {CONTEXT:,}.", flush=True)
    bits = train(model, training, held_out, options.seconds)
    print(f"\nA sample, after 64 bytes of held-out text:\n{sample(model, held_out[0, :64], 512)}\n")
    bigram = bigram_bits_per_byte(training, held_out)
    print(f"Held-out bits per byte: {bits:.3f} for this model, {bigram:.3f} for a bigram model.")


if __name__ == "__main__":
    main()
