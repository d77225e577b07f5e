"""One call with every option, and its answer in float64."""

import numpy as np

from blocksparse import patterns
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.cases.inputs import normal

LAYOUT = patterns.window(20, 5).layout(60, block_size=16)
ARRAYS = normal(0, (2, 20, 4, 8), (2, 50, 2, 8), (2, 50, 2, 6), (2, 20, 4, 6))  # q, k, v, d_out
_J = np.arange(50, dtype=np.int32)
_OFFSETS = np.int32([3, 27])
_I = _OFFSETS[:, None] + np.arange(20, dtype=np.int32)

TENSOR_OPTIONS = {
    "key_mask": np.stack([_J % 5, _J < 45]),
    "segment_ids": (-(_I // 20), -np.stack([_J // 20] * 2)),
    "q_offset": _OFFSETS,
    "alibi_slopes": np.float32([0.5, 0.1, 0.0, -0.1]),
    "seed": np.int32([4, -9]),
}
PLAIN_OPTIONS = {"softcap": 2, "dropout": 0.25, "return_lse": True}
SCALE = 0.3


def expected():
    """[out, dq, dk, dv, lse, d_scale], for the loss sum(out * d_out) + sum(lse)."""
    q_ids, k_ids = TENSOR_OPTIONS["segment_ids"]
    visible = LAYOUT.to_mask()[0, _I, :50] & (q_ids[..., None] == k_ids[:, None])
    visible &= TENSOR_OPTIONS["key_mask"][:, None] != 0
    slopes = oracle.float64(TENSOR_OPTIONS["alibi_slopes"])
    bias = -slopes[:, None, None] * abs(_I[:, None, :, None] - _J)
    kept = kept_by_dropout(0.25, (4, -9), 4, _I, 50) / 0.75
    results = oracle.attention(*ARRAYS, visible[:, None], SCALE, 2, bias, kept, d_lse=1.0)
    return [*results, (results[1] * ARRAYS[0]).sum() / SCALE]
