"""Cases of the ops that join two results, or one with a sink, and of their gradient ops."""

from dataclasses import dataclass

import numpy as np

from blocksparse._kernels import FORMAT_VERSION
from tools.cases import oracle
from tools.cases.attention import TOLERANCES
from tools.cases.inputs import TYPES, normal

ATTRIBUTES = {"version": FORMAT_VERSION}


@dataclass(frozen=True)
class MergeCase:
    shape: tuple  # of an out
    dtype: str = "float32"
    has_sink: bool = False
    shift: float = 0.0  # of every lse

    def check(self, run):
        rows, rng = self.shape[:3], np.random.default_rng(0)
        *outs, d_out = normal(1, *[self.shape] * 3, dtype=self.dtype)
        *lses, d_lse = normal(2, rows, rows[2:] if self.has_sink else rows, rows)
        lses = [np.where(rng.random(x.shape) < 0.2, -np.inf, 3 * x + self.shift) for x in lses]
        op, outs_of = "BlocksparseMerge", {"out_a": outs[0], "out_b": outs[1]}
        lses_of = {"lse_a": lses[0], "lse_b": lses[1]}
        if self.has_sink:
            op, outs_of = "BlocksparseMergeSink", {"out_a": outs[0]}
            lses_of = {"lse_a": lses[0], "sink_logits": lses[1]}
            outs[1], lses[1] = np.zeros(self.shape), np.broadcast_to(lses[1], rows)
        want_out, want_lse, d_outs, d_lses = oracle.merge(outs, lses, d_out, d_lse)
        d_outs, tolerance = d_outs[: len(outs_of)], TOLERANCES[self.dtype]

        out, lse = run(op, outs_of | lses_of, ATTRIBUTES)
        oracle.assert_close(out, want_out, tolerance)
        np.testing.assert_allclose(lse, want_lse, rtol=2e-7, atol=1e-6)
        assert not out[want_lse == -np.inf].any()
        of_outs = run(f"{op}Grad", lses_of | {"d_out": d_out}, ATTRIBUTES)
        oracle.assert_close(of_outs, d_outs, tolerance)
        of_all = run(
            f"{op}LseGrad", outs_of | lses_of | {"d_out": d_out, "d_lse": d_lse}, ATTRIBUTES
        )
        oracle.assert_same_bits(of_all[:-2], of_outs)
        oracle.assert_close(of_all[-2:], d_lses)


MERGE_CASES = [
    MergeCase(shape, dtype, has_sink)
    for has_sink in (False, True)
    for shape in [(2, 19, 3, 21), (1, 9, 5, 64), (1, 1, 7, 136), (1, 5, 2, 0), (0, 5, 2, 8)]
    for dtype in (TYPES if all(shape) else TYPES[:1])
]
MERGE_CASES += [MergeCase((1, 600, 4, 32), shift=shift) for shift in (1e4, -1e9)]
