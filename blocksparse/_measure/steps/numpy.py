"""The kernels with no framework, and so with no dense attention."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blocksparse._backends import numpy as numpy_backend
from blocksparse._backends.ops import layout_attributes
from blocksparse._fused.tables import attention_inputs
from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps


def _join(results: list[list[np.ndarray]]) -> list[np.ndarray]:
    """The `out` and `lse` of several passes, as one."""
    if len(results) == 1:
        return results[0]
    total = functools.reduce(np.logaddexp, (lse for _, lse in results))
    shift = np.where(np.isneginf(total), 0, total)
    joined = functools.reduce(
        np.add, (out * np.exp(lse - shift)[..., None] for out, lse in results)
    )
    return [joined.astype(results[0][0].dtype, copy=False), total]


class NumPy(Framework):
    name = "NumPy"

    def tensors(self, arrays: Arrays) -> Sequence[Any]:
        return arrays

    def sparse(self, sparse: Sparse, tensors: Sequence[Any]) -> Steps:
        layout, (q, k, v, d_out) = sparse.layout, tensors

        def each_pass(op: str, **more: np.ndarray) -> list[list[np.ndarray]]:
            return [
                numpy_backend.run(
                    op,
                    {"q": q, "k": k, "v": v, **attention_inputs(one), **more},
                    {**layout_attributes(one), "softcap": 0.0, "dropout": 0.0},
                )
                for one in layout._passes or (layout,)
            ]

        def training() -> list[np.ndarray]:
            out, lse = _join(each_pass("BlocksparseAttention"))
            results = {"out": out, "lse": lse, "d_out": d_out, "d_lse": np.zeros_like(lse)}
            parts = each_pass("BlocksparseAttentionGrad", **results)
            return [out, *(functools.reduce(np.add, (x[n] for x in parts)) for n in range(3))]

        return Steps(lambda: _join(each_pass("BlocksparseAttention"))[0], training)
