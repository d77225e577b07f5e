"""The calls that time each kernel alone, and the work that each does."""

from typing import NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16")
import numpy as np

from blocksparse._backends.ops import layout_attributes
from blocksparse._chain.tables import live_scores, mask_inputs, table_inputs, tables_of
from blocksparse._fused.tables import attention_inputs
from blocksparse._layout import Layout


class KernelCall(NamedTuple):
    op: str
    inputs: dict[str, np.ndarray]
    attributes: dict[str, float | str]
    work: float  # in the unit's FLOPs or bytes
    unit: str

    def rate(self, seconds: float) -> float:
        return self.work / seconds / 1e9


def chain_calls(
    layout: Layout, batch: int, heads: int, head_size: int, dtype: str
) -> dict[str, KernelCall]:
    rng, size = np.random.default_rng(0), layout.block_size
    q, k = (
        rng.standard_normal((batch, length, heads * head_size), np.float32).astype(dtype)
        for length in layout.shape[1:]
    )
    packed_shape = (batch, heads, tables_of(layout).nt_lut.shape[1], size, size)
    x = rng.random(packed_shape, np.float32).astype(dtype)
    scale = np.array(head_size**-0.5, np.float32)
    scores = live_scores(layout, heads, batch)

    def call(op: str, work: float, unit: str, **inputs: np.ndarray) -> KernelCall:
        typed = {} if op in ("NN", "TN") else {"dtype": dtype}
        attributes: dict[str, float | str] = {**layout_attributes(layout, heads), **typed}
        return KernelCall(f"Blocksparse{op}", inputs | table_inputs(layout), attributes, work, unit)

    flops, one_read = 2 * head_size * scores, x.itemsize * scores
    return {
        "nt": call("NT", flops, "GFLOP/s", a=q, b=k),
        "nn": call("NN", flops, "GFLOP/s", a=x, b=k),
        "tn": call("TN", flops, "GFLOP/s", a=x, b=q),
        "softmax": call("Softmax", 2 * one_read, "GB/s", x=x, scale=scale),
        "masked_softmax": call(
            "Softmax", 2 * one_read, "GB/s", x=x, scale=scale, **mask_inputs(layout)
        ),
        "softmax_grad": call("SoftmaxGrad", 3 * one_read, "GB/s", dy=x.copy(), y=x, scale=scale),
    }


def attention_calls(
    layout: Layout, batch: int, heads: int, kv_heads: int, head_size: int, dtype: str
) -> dict[str, KernelCall]:
    rng, (_, q_len, k_len) = np.random.default_rng(0), layout.shape
    q, k, v = (
        rng.standard_normal((batch, *shape, head_size), np.float32).astype(dtype)
        for shape in ((q_len, heads), (k_len, kv_heads), (k_len, kv_heads))
    )
    inputs = {"q": q, "k": k, "v": v, **attention_inputs(layout)}
    attributes: dict[str, float | str] = {
        **layout_attributes(layout),
        "softcap": 0.0,
        "dropout": 0.0,
    }
    flops = 4 * head_size * live_scores(layout, heads, batch)
    # The time does not depend on the values, so long as the weights stay ordinary numbers.
    lse = np.full(q.shape[:3], 8, np.float32)
    results = {"out": q.copy(), "lse": lse, "d_out": q.copy(), "d_lse": np.zeros_like(lse)}
    return {
        "fused_forward": KernelCall("BlocksparseAttention", inputs, attributes, flops, "GFLOP/s"),
        "fused_backward": KernelCall(
            "BlocksparseAttentionGrad", inputs | results, attributes, 2.5 * flops, "GFLOP/s"
        ),
    }
