"""Runs distilgpt2 on our Keras layer, with causal attention and with a window and sinks.

The weights are those of distilbert/distilgpt2 on the Hugging Face hub (Apache 2.0).
Needs `pip install ".[tensorflow,examples]"`.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from blocksparse.keras import BlocksparseAttention

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, WIDTH, CONTEXT = 6, 12, 768, 1024


def load_weights() -> dict[str, np.ndarray]:
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name.removeprefix("transformer."): x for name, x in stored.items()}


def build(weights: dict[str, np.ndarray], pattern: str) -> keras.Model:
    """From tokens to logits."""

    def apply(layer: keras.layers.Layer, name: str, x: keras.KerasTensor) -> keras.KerasTensor:
        x = layer(x)
        layer.set_weights(
            [weights[f"{name}.{kind}"] for kind in ("weight", "bias")[: len(layer.weights)]]
        )
        return x

    def norm(name: str, x: keras.KerasTensor) -> keras.KerasTensor:
        return apply(keras.layers.LayerNormalization(epsilon=1e-5), name, x)

    def attend(name: str, x: keras.KerasTensor) -> keras.KerasTensor:
        layer = BlocksparseAttention(
            HEADS, WIDTH // HEADS, pattern, block_size=32, max_length=CONTEXT
        )
        x = layer(x)
        joined = (
            np.split(weights[f"{name}.c_attn.{kind}"], 3, axis=-1) for kind in ("weight", "bias")
        )
        arrays = [array for pair in zip(*joined, strict=True) for array in pair]  # of q, k and v
        arrays += [weights[f"{name}.c_proj.weight"], weights[f"{name}.c_proj.bias"]]
        layer.set_weights([a.reshape(w.shape) for a, w in zip(arrays, layer.weights, strict=True)])
        return x

    tokens = keras.Input([None], dtype="int32")
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    vocabulary = len(weights["wte.weight"])
    x = apply(keras.layers.Embedding(vocabulary, WIDTH), "wte", tokens)
    x += apply(keras.layers.Embedding(CONTEXT, WIDTH), "wpe", positions)
    for n in range(LAYERS):
        x += attend(f"h.{n}.attn", norm(f"h.{n}.ln_1", x))
        hidden = apply(keras.layers.Dense(4 * WIDTH), f"h.{n}.mlp.c_fc", norm(f"h.{n}.ln_2", x))
        x += apply(
            keras.layers.Dense(WIDTH), f"h.{n}.mlp.c_proj", keras.ops.gelu(hidden, approximate=True)
        )
    head = keras.layers.Dense(vocabulary, use_bias=False)
    logits = head(norm("ln_f", x))
    head.set_weights([weights["wte.weight"].T])
    return keras.Model(tokens, logits)


def evaluate(model: keras.Model, windows: np.ndarray) -> tuple[float, float]:
    """The perplexity, and tokens a second."""

    @tf.function
    def nats(window: tf.Tensor) -> tf.Tensor:
        logits = model(window[None, :-1])[0]
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(window[1:], logits))

    nats(windows[0])  # traces
    start = time.perf_counter()
    mean = np.mean([float(nats(window)) for window in windows])
    return math.exp(mean), windows[:, 1:].size / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", nargs="?", type=Path, help="default: Python's help topics")
    parser.add_argument("--windows", type=int, default=4, help=f"of {CONTEXT} tokens, at most")
    options = parser.parse_args()
    try:
        text = (
            options.text_file.read_text("utf-8-sig")
            if options.text_file
            else " ".join("".join(topics.values()).split())
        )
    except (OSError, UnicodeDecodeError) as error:
        parser.error(str(error))
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids
    if len(tokens) < 2 or options.windows < 1:
        parser.error("there must be at least two tokens and one window")
    length = min(len(tokens), CONTEXT + 1)
    count = min(options.windows, len(tokens) // length)
    windows, weights = (
        np.array(tokens[: count * length], np.int32).reshape(count, length),
        load_weights(),
    )
    for pattern in ("causal()", "causal() & (window(255, 0) | sinks(4))"):
        perplexity, speed = evaluate(build(weights, pattern), windows)
        print(f"{pattern}: perplexity {perplexity:.1f}, {speed:,.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
