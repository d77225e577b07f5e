"""Exports a small text encoder as a SavedModel that holds all that it needs, and runs it once."""

import argparse
import string
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import blocksparse as bs

LENGTH, HEADS, SIZE = 512, 2, 4


def write_assets(directory: Path) -> None:
    """Stands in for training: a layout with the model's metadata, and the vocabulary."""
    vocabulary, width = "\n".join(string.ascii_lowercase), HEADS * SIZE
    layout = bs.patterns.parse("window(8, 8) | global_tokens(1)").layout(LENGTH, block_size=16)
    normalisation = {
        "mean": np.full(width, 0.5, np.float32),
        "deviation": np.full(width, 0.29, np.float32),
    }
    layout.save(directory / "layout.npz", {"vocabulary": vocabulary, **normalisation})
    (directory / "vocabulary.txt").write_text(vocabulary)


class Encoder(tf.Module):
    def __init__(self, assets: Path) -> None:
        # The graph holds the layout's tables. The file goes along for tools that want the layout.
        self.layout_file = tf.saved_model.Asset(str(assets / "layout.npz"))
        self.layout = bs.Layout.load(assets / "layout.npz")
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(assets / "vocabulary.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        unknown = len(self.layout.metadata["vocabulary"].splitlines())
        self.ids = tf.lookup.StaticHashTable(lines, default_value=unknown)
        self.embeddings = tf.Variable(
            np.random.default_rng(0).random((unknown + 1, HEADS * SIZE), np.float32)
        )

    @tf.function(input_signature=[tf.TensorSpec([], tf.string, name="text")])
    def encode(self, text: tf.Tensor) -> dict[str, tf.Tensor]:
        x = tf.gather(
            self.embeddings, self.ids.lookup(tf.strings.bytes_split(tf.strings.lower(text)))
        )
        x = (x - self.layout.metadata["mean"]) / self.layout.metadata["deviation"]
        x = tf.reshape(x, [1, -1, HEADS, SIZE])
        return {
            "encoding": tf.reshape(tf.reduce_mean(bs.attention(x, x, x, self.layout), axis=1), [-1])
        }


def tensor_names(model: Path) -> list[str]:
    """Of the signature's input and output, which the C API needs."""
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(model)).signature_def[
            "serving_default"
        ]
    return [signature.inputs["text"].name, signature.outputs["encoding"].name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the directory to write")
    parser.add_argument("text", help=f"of up to {LENGTH} bytes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as assets:
        write_assets(Path(assets))
        encoder = Encoder(Path(assets))
        tf.saved_model.save(encoder, str(options.model), signatures=encoder.encode)
    (options.model / "assets.extra").mkdir(exist_ok=True)
    (options.model / "assets.extra/tensors.txt").write_text("\n".join(tensor_names(options.model)))
    print(*(f"{x:.6f}" for x in encoder.encode(options.text)["encoding"].numpy()))


if __name__ == "__main__":
    main()
