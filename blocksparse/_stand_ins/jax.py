"""The stand-in for `jax.nn.dot_product_attention`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blocksparse import patterns
from blocksparse._backends.jax.backend import JAX
from blocksparse._checks import MAX_LENGTH, whole_number
from blocksparse._fused.attention import attention_for
from blocksparse._layout import Layout
from blocksparse._stand_ins import shared

_attention = attention_for(__name__, lambda *_: JAX)


def _with_four_axes(name: str, value: Any) -> jax.Array:
    x = jnp.asarray(value)
    if x.ndim > 4:
        raise ValueError(f"{name} may have at most 4 axes, got shape {list(x.shape)}")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


def _by_scores(name: str, value: Any, scores: tuple[int, ...]) -> jax.Array:
    x = _with_four_axes(name, value)
    if any(size not in (1, whole) for size, whole in zip(x.shape, scores, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, q_len, k_len] = {list(scores)}, "
            f"got {list(jnp.shape(value))}"
        )
    return x


def _is_real(name: str, value: Any, batch: int, length: int) -> jax.Array:
    """Bool `[batch, length]`, from each sample's count of real tokens."""
    counts = jnp.asarray(value)
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer type, got {counts.dtype}")
    if counts.shape != (batch,):
        raise ValueError(f"{name} must have shape [batch] = [{batch}], got {list(counts.shape)}")
    return jnp.arange(length) < counts[:, None]


def _reaches(size: Any) -> tuple[int, int]:
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"local_window_size must be a number or (left, right), got {size}")
    left, right = (whole_number("local_window_size", x, -MAX_LENGTH, 2**40) for x in pair)
    return left, right


@functools.lru_cache(32)
def _window_layout(left: int, right: int, q_len: int, k_len: int) -> Layout:
    return patterns.window(max(left, 0), max(right, 0)).layout(max(q_len, 1), max(k_len, 1))


def _window_bias(left: int, right: int, longest: int) -> np.ndarray:
    """A `relative_bias` that hides what lies outside the window."""
    reach = min(max(abs(left), abs(right)) + 1, longest)
    distance = np.arange(-reach, reach + 1)[None]
    return np.where((-left <= distance) & (distance <= right), 0, -np.inf).astype(np.float32)


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    layout: Layout | None = None,
    tolerance: float = 0.0,
) -> jax.Array:
    """A replacement for `jax.nn.dot_product_attention` that skips fully masked blocks.

    Args:
        query: `[batch, q_len, heads, d]`. `query`, `key` and `value` may omit the batch axis.
        key: `[batch, k_len, kv_heads, d]`, where `kv_heads` divides `heads`.
        value: `[batch, k_len, kv_heads, dv]`.
        bias: added to the scores. It broadcasts to `[batch, heads, q_len, k_len]`.
        mask: bool, true where a key is visible. It broadcasts to the same shape.
        scale: the factor on the scores; `d ** -0.5` by default.
        is_causal: whether to mask the keys after each query, aligned to the top left.
        query_seq_lengths: int `[batch]`, the number of non-padding queries in each sample.
        key_value_seq_lengths: int `[batch]`, the number of non-padding keys in each sample.
        local_window_size: a sliding window `(left, right)`, or one number for both sides. It must
            be a constant.
        layout: a `Layout` that applies on top of the mask.
        tolerance: each query may skip keys that together hold at most this share of its softmax
            weight. Forward only.

    Returns:
        `[batch, q_len, heads, dv]`, without the batch axis if `query` has none. A fully masked
        query gives 0, whereas JAX's own function gives the mean of the values.
    """
    q, k, v = map(_with_four_axes, ("query", "key", "value"), (query, key, value))
    (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
    shared.check_layout(layout, q_len, k_len, has_positions=False)
    options: dict[str, Any] = {"causal": bool(is_causal), "scale": scale, "tolerance": tolerance}
    if (is_causal or local_window_size is not None) and q_len != k_len:
        options["q_offset"] = 0

    if local_window_size is not None:
        left, right = _reaches(local_window_size)
        if layout is not None or min(left, right) < 0:
            options["relative_bias"] = _window_bias(left, right, max(q_len, k_len))
        if layout is None:
            layout = _window_layout(left, right, q_len, k_len)

    by_query = []
    if bias is not None:
        bias = _by_scores("bias", bias, (batch, heads, q_len, k_len))
        bias = bias if bias.dtype == q.dtype else bias.astype(jnp.float32)
        if bias.shape[3] == k_len:
            options["bias"] = bias
        else:
            by_query.append(bias.astype(jnp.float32))
    if mask is not None:
        mask = JAX.bools("mask", _by_scores("mask", mask, (batch, heads, q_len, k_len)))
        if mask.shape[3] == k_len:
            options |= shared.mask_option(jnp, mask, layout, batch)
        else:
            by_query.append(mask)
    if key_value_seq_lengths is not None:
        is_real = _is_real("key_value_seq_lengths", key_value_seq_lengths, batch, k_len)
        options["key_mask"] = is_real & options.get("key_mask", True)
    if query_seq_lengths is not None:  # the padding is a segment that has no keys
        is_real = _is_real("query_seq_lengths", query_seq_lengths, batch, q_len)
        options["segment_ids"] = is_real.astype(jnp.int32), jnp.ones((batch, k_len), jnp.int32)

    out = _attention(q, k, v, layout, **options)
    for x in by_query:
        out = shared.under_query_mask(jnp, out, x.swapaxes(1, 2), x.dtype == bool).astype(out.dtype)
    return out.reshape(*jnp.shape(query)[:-1], out.shape[3])


dot_product_attention.__module__ = "blocksparse.jax"  # where a pickle will look for it
