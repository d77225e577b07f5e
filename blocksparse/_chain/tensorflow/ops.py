"""The TensorFlow side of `BlocksparseTransformer`'s matmuls and softmaxes."""

import numbers
import warnings
from collections.abc import Callable
from dataclasses import replace
from timeit import timeit
from typing import Any

import tensorflow.compat.v2 as tf

from blocksparse._backends.ops import layout_attributes
from blocksparse._backends.tensorflow.backend import TENSORFLOW
from blocksparse._backends.tensorflow.chain import Chain
from blocksparse._backends.tensorflow.constants import constants
from blocksparse._chain.tables import live_scores, mask_inputs, table_inputs
from blocksparse._chain.tensorflow import arguments
from blocksparse._checks import MAX_LENGTH, printable, whole_number
from blocksparse._layout import Layout
from blocksparse._structure.from_arrays import ELEMENT_MASK_ADVICE

# The two operands of a matmul, by the names that the user knows.
Operands = dict[str, Any]


def _key_position(name: str, value: Any) -> tf.Tensor:
    if isinstance(value, numbers.Integral):
        value = whole_number(name, value, -(2**63), 2**63 - 1)
    x = TENSORFLOW.tensor(name, value)
    if x.dtype == tf.uint64:
        x = tf.minimum(x, MAX_LENGTH)  # or it may turn negative
    return TENSORFLOW.integers(name, x)


class Ops:
    def __init__(self, layout: Layout, heads: int) -> None:
        self._layout = layout
        self._chain = Chain(constants(layout, table_inputs), layout_attributes(layout, heads))

    def nt(self, operands: Operands, name: str | None, bench: int, dtype: Any) -> tf.Tensor:
        def nt(chain: Chain, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
            default = tf.float32 if a.dtype == tf.float32 else tf.bfloat16
            return chain.nt(
                a, b, arguments.float_type("dtype", default if dtype is None else dtype)
            )

        return self._matmul(nt, operands, name, bench)

    def nn(self, operands: Operands, name: str | None, bench: int) -> tf.Tensor:
        return self._matmul(Chain.nn, operands, name, bench)

    def tn(self, operands: Operands, name: str | None, bench: int) -> tf.Tensor:
        return self._matmul(Chain.tn, operands, name, bench)

    def softmax(self, x: Any, scale: Any, dtype: Any, **masks: tf.Tensor) -> tf.Tensor:
        x = TENSORFLOW.floats("x", x)
        dtype = arguments.float_type("dtype or softmax_dtype", x.dtype if dtype is None else dtype)
        return self._chain.softmax(x, TENSORFLOW.real("scale", scale), dtype, **masks)

    def masked_softmax(
        self, x: Any, scale: Any, dtype: Any, autoregress_at_key: Any, key_mask: Any
    ) -> tf.Tensor:
        masks, poison = constants(self._layout, mask_inputs), None
        if autoregress_at_key is not None:
            masks["autoregress_at_key"] = _key_position("autoregress_at_key", autoregress_at_key)
        if key_mask is not None:
            masks["key_mask"], poison = TENSORFLOW.flags_and_poison("key_mask", key_mask)
        weights = self.softmax(x, scale, dtype, **masks)
        return weights if poison is None else TENSORFLOW.poisoned(weights, poison)

    def _matmul(
        self, product: Callable[..., tf.Tensor], operands: Operands, name: str | None, bench: int
    ) -> tf.Tensor:
        bench = whole_number("bench", bench, 0, 2**31)
        a, b = (TENSORFLOW.floats(label, x) for label, x in operands.items())
        chain = replace(self._chain, labels=dict(zip("ab", operands, strict=True)), name=name)
        try:
            result = product(chain, a, b)
        except ValueError as error:
            grid = self._layout._grid
            if b.shape.rank == 3 and b.shape[1] in (grid.q_blocks, grid.k_blocks):
                raise ValueError(f"{error}{ELEMENT_MASK_ADVICE}") from None
            raise
        if bench and tf.executing_eagerly():
            label, (batch, _, width) = name or product.__name__, b.shape.as_list()
            self._print_rate(label, lambda: product(chain, a, b), bench, batch * width)
        elif bench:
            warnings.warn("bench needs eager code, and is ignored in a graph", stacklevel=4)
        return result

    def _print_rate(self, label: str, run: Callable[[], Any], runs: int, depth: int) -> None:
        """`depth` is the number of multiply-adds for each position of one head's live blocks."""
        wait = tf.test.experimental.sync_devices
        with tf.init_scope():  # pauses any tape, which would keep every result
            seconds = (timeit(run, setup=wait, number=runs) + timeit(wait, number=1)) / runs
        flops = 2 * depth * live_scores(self._layout, heads=1)
        print(f"{printable(label)}: {seconds * 1e3:.3f} ms, {flops / seconds / 1e9:.1f} GFLOP/s")
