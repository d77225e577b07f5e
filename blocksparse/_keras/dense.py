"""The arguments and results of `MultiHeadAttention` that have a number for each query and key."""

from collections.abc import Callable

from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, rows

_LARGEST_HEAD = 256  # on a GPU


def visible_and_poison(attention_mask: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """bool `[batch or 1, heads or 1, q_len or 1, k_len]`, unless there is no mask."""
    if attention_mask is None:
        return None, None
    mask = ops.convert_to_tensor(attention_mask)
    if not 2 <= len(mask.shape) <= 4:
        raise ValueError(
            "attention_mask must be [q_len, k_len], [batch, q_len, k_len] or "
            f"[batch, heads, q_len, k_len], got shape {tuple(mask.shape)}"
        )
    while len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    batch, heads, q_len, k_len = ops.shape(mask)
    by_sample = ops.reshape(mask, (batch, heads * q_len * k_len))
    _, poison = arguments.flags_and_poison("attention_mask", by_sample)
    return _for_each_key(ops.cast(mask, "bool"), q, k), poison


def _for_each_key(visible: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """The op does not broadcast the last axis, and cannot check a mask once it is moved."""
    batch, _, q_len, k_len = visible.shape
    for got, want in (batch, q.shape[0]), (q_len, q.shape[1]), (k_len, k.shape[1]):
        if isinstance(got, int) and isinstance(want, int) and got not in (1, want):
            raise ValueError(
                f"attention_mask must fit {q.shape[0]} samples of {q.shape[1]} queries and "
                f"{k.shape[1]} keys, got shape {tuple(visible.shape)}"
            )
    if isinstance(k_len, int) and k_len != 1:
        return visible
    return ops.broadcast_to(visible, (*ops.shape(visible)[:3], ops.shape(k)[1]))


def weights(attend_to: Callable[[Tensor], Tensor], v: Tensor) -> Tensor:
    """`[batch, heads, q_len, k_len]`, as the outputs for values that each mark one key.

    So they are right for whatever a subclass adds.
    """
    batch, k_len, heads = ops.shape(v)[:3]
    width = min(max(k_len, 1), _LARGEST_HEAD) if isinstance(k_len, int) else _LARGEST_HEAD

    def of_keys_from(first: Tensor) -> Tensor:
        marks = ops.equal(rows.counting(k_len)[:, None, None], first + rows.counting(width))
        return attend_to(ops.broadcast_to(ops.cast(marks, v.dtype), (batch, k_len, heads, width)))

    parts = ops.map(of_keys_from, rows.counting((k_len + width - 1) // width) * width)
    count, _, q_len, q_heads, _ = ops.shape(parts)
    whole = ops.reshape(
        ops.transpose(parts, (1, 3, 2, 0, 4)), (batch, q_heads, q_len, count * width)
    )
    return whole[..., :k_len]
