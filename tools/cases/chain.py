"""The chain's kernels against the oracle, through any function that runs a raw op on arrays."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import blocksparse as bs
from blocksparse._backends.ops import layout_attributes
from blocksparse._chain.tables import mask_inputs, table_inputs
from tools.cases import oracle
from tools.cases.inputs import normal, random_mask


class RawOps:
    """`ops.NT(a=q, b=k, dtype="float32")` runs BlocksparseNT with the layout's tables."""

    def __init__(self, run, layout, heads):
        self.run, self.tables, self.masks = run, table_inputs(layout), mask_inputs(layout)
        self.attributes = layout_attributes(layout, heads)

    def call(self, op, **arguments):
        inputs = {k: np.asarray(x) for k, x in arguments.items() if hasattr(x, "dtype")}
        attributes = {k: x for k, x in arguments.items() if k not in inputs and x is not None}
        outputs = self.run(f"Blocksparse{op}", self.tables | inputs, self.attributes | attributes)
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, op):
        return partial(self.call, op)


@dataclass(frozen=True)
class ChainCase:
    block_size: int = 16
    q_len: int = 50
    k_len: int = 70
    d: int = 24
    dv: int = 24
    dtype: str = "float32"
    packed_dtype: str = "float32"
    batch: int = 1
    heads: int = 2
    shared: bool = False
    density: float = 0.6
    key_mask: bool = False
    autoregress_at_key: int | None = None
    seed: int = 0

    def check(self, run, tolerance=None):
        """Runs attention forward and backward, and returns the output and the gradients."""
        heads, lengths = self.heads, (self.q_len, self.k_len)
        visible = random_mask(
            self.seed, 1 if self.shared else heads, *lengths, self.block_size, self.density
        )
        ops = RawOps(run, bs.Layout.from_mask(visible, self.block_size), heads)
        masks = dict(ops.masks)
        if self.key_mask:
            masks["key_mask"] = normal(self.seed, (self.batch, self.k_len))[0] > -0.5
            visible = visible & masks["key_mask"][:, None, None]
        if self.autoregress_at_key is not None:
            masks["autoregress_at_key"] = np.int64(self.autoregress_at_key)
            i, j = np.indices(lengths)
            visible = visible & ((j < self.autoregress_at_key) | (j <= i))
        sizes = zip(lengths + lengths[::-1], (self.d, self.d, self.dv, self.dv), strict=True)
        inputs = normal(self.seed, *((self.batch, n, heads, d) for n, d in sizes), dtype=self.dtype)
        q, k, v, d_out = (x.reshape(*x.shape[:2], heads * x.shape[3]) for x in inputs)

        scale, packed = np.float32(self.d**-0.5), {"dtype": self.packed_dtype}
        weights = ops.Softmax(x=ops.NT(a=q, b=k, **packed), scale=scale, **masks, **packed)
        d_weights = ops.NT(a=d_out, b=v, **packed)
        d_scores = ops.SoftmaxGrad(dy=d_weights, y=weights, scale=scale, **packed)
        got = [
            ops.NN(a=weights, b=v),
            ops.NN(a=d_scores, b=k),
            ops.TN(a=d_scores, b=q),
            ops.TN(a=weights, b=d_out),
        ]

        want = oracle.attention(*inputs, visible, float(scale))[:4]
        exact = self.dtype == self.packed_dtype == "float32"
        for one, other in zip(got, want, strict=True):
            assert one.dtype == self.dtype
            one = oracle.float64(one).reshape(other.shape)
            oracle.assert_close(one, other, tolerance or (2e-5 if exact else 2.5e-2), floor=1.0)
        blind = ~np.broadcast_to(visible, (self.batch, heads, *lengths)).any(axis=3).swapaxes(1, 2)
        for x in got[:2]:
            assert not oracle.float64(x).reshape(*blind.shape, x.shape[2] // heads)[blind].any()
        return got
