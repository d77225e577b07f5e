"""What both stand-ins do with a mask and a layout."""

from typing import Any

from blocksparse._backends.interface import Tensor
from blocksparse._layout import Layout

_HIDDEN = -2e38  # from here down, the op takes a bias for -inf


def check_layout(layout: Any, q_len: int, k_len: int, has_positions: bool) -> None:
    """`has_positions` says whether another argument tells where the queries lie among the keys.

    `is_causal` does not count: it would silently put the query of a decoding step at position 0.
    """
    if layout is None:
        return
    if not isinstance(layout, Layout):
        raise TypeError(
            f"layout must be a Layout or None, got {type(layout).__name__}; pass "
            "pattern.layout(length), made once for the longest input"
        )
    if not has_positions and layout.shape[1] == layout.shape[2] and q_len != k_len:
        raise ValueError(
            f"a square layout does not say where {q_len} queries lie among {k_len} keys. To "
            "decode, call blocksparse.attention with q_offset, the position of the first query. "
            "In PyTorch you can instead pass causal_lower_right(q_len, k_len) as attn_mask, "
            "which puts the queries at the end of the keys."
        )


def mask_option(math: Any, mask: Tensor, layout: Layout | None, batch: int) -> dict[str, Tensor]:
    """The op's option for a bool mask of four axes.

    Padding goes to a reordered layout as `key_mask`, since `mask` would take the plain order.
    """
    if layout is not None and layout._passes and mask.shape[1] == 1 and mask.shape[2] == 1:
        return {"key_mask": math.broadcast_to(mask[:, 0, 0], (batch, mask.shape[3]))}
    return {"mask": mask}


def under_query_mask(math: Any, out: Tensor, mask: Tensor, is_bool: bool) -> Tensor:
    """Applies a mask or a float32 bias that is the same for all keys, and broadcasts to `out`.

    It hides whole queries or changes nothing. The product with 0 gives a bias its gradient.
    """
    if is_bool:
        return math.where(mask, out, 0)
    is_seen = ~(mask <= _HIDDEN)  # NaN must show
    return math.where(is_seen, out + 0 * math.where(is_seen, mask, 0), 0)
