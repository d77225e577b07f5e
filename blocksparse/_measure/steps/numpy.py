"""The kernels with no framework, and so with no dense attention."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend
from blocksparse._backends.ops import IN_SAMPLES, MERGE, layout_attributes
from blocksparse._fused.tables import attention_inputs
from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps


def _merge(a: list[np.ndarray], b: list[np.ndarray]) -> list[np.ndarray]:
    inputs = {"out_a": a[0], "out_b": b[0], "lse_a": a[1], "lse_b": b[1]}
    return numpy_backend.run(MERGE, inputs, {"version": _kernels.FORMAT_VERSION})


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
            out, lse = functools.reduce(_merge, each_pass(IN_SAMPLES))
            results = {"out": out, "lse": lse, "d_out": d_out, "d_lse": np.zeros_like(lse)}
            parts = each_pass("BlocksparseAttentionGrad", **results)
            return [out, *(functools.reduce(np.add, (x[n] for x in parts)) for n in range(3))]

        return Steps(lambda: functools.reduce(_merge, each_pass(IN_SAMPLES))[0], training)
