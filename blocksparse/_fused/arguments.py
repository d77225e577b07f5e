"""Checks of the fused op's arguments that the op cannot make itself, or not as helpfully."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._checks import finite_number
from blocksparse._fused.places import BOUNDS
from blocksparse._fused.selection import Selection
from blocksparse._kernels import FORMAT_VERSION
from blocksparse._layout import Layout
from blocksparse._structure.from_arrays import ELEMENT_MASK_ADVICE

_SEGMENTS = ("q_segments", "k_segments")
# The user's names for the ops' inputs.
LABELS = dict.fromkeys(_SEGMENTS, "segment_ids") | dict.fromkeys(BOUNDS, "cu_seqlens")


def check_selection(layout: Any) -> None:
    """Of a `layout` argument that is no Layout."""
    if isinstance(layout, Selection):
        return
    if isinstance(layout, str):
        way_out = "patterns.parse(text).layout(length)"
    elif hasattr(layout, "shape") or isinstance(layout, list):
        way_out = (
            "a mask as `mask=`, or Layout.from_mask(mask), Layout(blocks, block_size) or "
            "Selection(ids, block_size)"
        )
    elif isinstance(getattr(layout, "layout", None), Layout):
        way_out = "its attribute `layout`"
    else:
        way_out = "pattern.layout(length), made once for the longest input"
    raise TypeError(
        f"layout must be a Layout or a Selection, got {type(layout).__name__}; pass {way_out}"
    )


def warn_of_likely_mistakes(
    q_shape: list[Any] | None, k_shape: list[Any] | None, layout: Layout | None
) -> None:
    """Both make a valid call, with a wrong result."""
    if q_shape is None or k_shape is None or not len(q_shape) == len(k_shape) == 4:
        return
    q_len, k_len, kv_heads = q_shape[1], k_shape[1], k_shape[2]
    if not (isinstance(q_len, int) and isinstance(k_len, int) and isinstance(kv_heads, int)):
        return
    grid = None if layout is None else layout._grid
    if kv_heads > k_len and (kv_heads > 256 or (grid is not None and kv_heads == grid.k_len)):
        warnings.warn(
            f"k has {kv_heads} heads and {k_len} keys. The axis order is "
            "[batch, length, heads, size]; are the middle two swapped? For tensors in the order of "
            "scaled_dot_product_attention, pass x.swapaxes(1, 2).",
            stacklevel=3,
        )
    if layout is None or grid is None or layout._passes:
        return
    counts_blocks = q_len == grid.q_blocks and k_len == grid.k_blocks
    if counts_blocks and len(layout._structure.masks) == 0 and layout.density < 1:
        warnings.warn(
            f"q and k have as many positions as the layout has blocks{ELEMENT_MASK_ADVICE}",
            stacklevel=3,
        )


def _length(to: Backend, x: Tensor) -> Any:
    """None if it is not known, or if the shape is one that the op will refuse."""
    shape = to.shape(x)
    return shape[1] if shape is not None and len(shape) == 4 else None


def check_equal_lengths(to: Backend, inputs: Mapping[str, Tensor]) -> None:
    """For `causal` without `q_offset`. The op itself checks this only under a square layout."""
    q_len, k_len = _length(to, inputs["q"]), _length(to, inputs["k"])
    if q_len is not None and k_len is not None and q_len != k_len:
        raise ValueError(
            f"q_offset is required for {q_len} queries and {k_len} keys under a causal rule: "
            "give the position of the first query, even if it is 0"
        )


def dense_attributes(to: Backend, inputs: Mapping[str, Tensor], causal: bool) -> dict[str, int]:
    """Of a call without a layout. Its blocks are the largest that divide a page."""
    block_size = 64
    if "page_table" in inputs:
        page_size = _length(to, inputs["k"])
        while block_size > 8 and (page_size is None or page_size % block_size != 0):
            block_size //= 2
    return {"version": FORMAT_VERSION, "block_size": block_size, "causal": 1 if causal else 0}


def rates(softcap: Any, dropout: Any) -> dict[str, float]:
    """As the op's attributes."""
    if softcap is not None and not finite_number("softcap", softcap) >= 2.0**-126:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return {
        "softcap": 0.0 if softcap is None else float(softcap),
        "dropout": finite_number("dropout", dropout),
    }


def segment_pair(ids: Any) -> tuple[Any, Any]:
    def is_matrix(x: Any) -> bool:
        if isinstance(x, (list, tuple)):
            return len(x) > 0 and (isinstance(x[0], (list, tuple)) or np.ndim(x[0]) > 0)
        return hasattr(x, "shape") and (not x.shape or len(x.shape) != 1)

    is_pair = isinstance(ids, (list, tuple)) and len(ids) == 2 and all(map(is_matrix, ids))
    return (ids[0], ids[1]) if is_pair else (ids, ids)


def segment_inputs(to: Backend, ids: Any) -> dict[str, Tensor]:
    pair = zip(_SEGMENTS, segment_pair(ids), strict=True)
    return {name: to.integers("segment_ids", x) for name, x in pair}
