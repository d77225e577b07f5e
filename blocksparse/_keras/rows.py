"""Tensors `[batch, rows, ...]`, of which each sample has rows of its own to read or write."""

from blocksparse._backends.interface import Tensor
from blocksparse._keras.host import is_array, ops_for, shape


def counting(count: Tensor, like: Tensor = None) -> Tensor:
    """An array if `like` is one, and else a tensor."""
    return ops_for(like).arange(count, dtype="int32")


def columns(x: Tensor) -> Tensor:
    """`[rows]`: the number of each row of `x`."""
    return counting(shape(x)[1], x)


def samples(x: Tensor) -> Tensor:
    """`[batch, 1]`: the number of each sample of `x`."""
    return counting(shape(x)[0], x)[:, None]


def numbered(first: Tensor, x: Tensor) -> Tensor:
    """For the rows of `x`: `[rows]` from a scalar, and `[batch, rows]` from `[batch]`."""
    return ops_for(first).expand_dims(first, -1) + counting(shape(x)[1], first)


def count_so_far(flags: Tensor) -> Tensor:
    """With each row's own."""
    ops = ops_for(flags)
    return ops.cumsum(ops.cast(flags, "int32"), axis=1, dtype="int32")


def count(flags: Tensor) -> Tensor:
    """`[batch]`"""
    ops = ops_for(flags)
    return ops.sum(ops.cast(flags, "int32"), axis=1)


def leading_padding(real: Tensor) -> Tensor:
    """`[batch]`: the rows before the first real one."""
    return count(ops_for(real).equal(count_so_far(real), 0))


def joined(x: Tensor) -> Tensor:
    """With the first two axes as one."""
    batch, length, *rest = shape(x)
    return ops_for(x).reshape(x, (batch * length, *rest))


def taken(x: Tensor, rows: Tensor) -> Tensor:
    """`rows` is `[batch or 1, count]`."""
    batch, length = shape(x)[:2]
    places = counting(batch, rows)[:, None] * length + rows
    return ops_for(x, rows).take(joined(x), places, axis=0)


def moves_nothing(order: Tensor) -> Tensor:
    ops = ops_for(order)
    return ops.all(ops.equal(order, columns(order)))


def _surely_moves_nothing(order: Tensor) -> bool:
    return is_array(order) and moves_nothing(order)


def reordered(x: Tensor, order: Tensor) -> Tensor:
    """As `taken`, for a permutation of each sample's rows."""
    return x if _surely_moves_nothing(order) else taken(x, order)


def reordered_along(x: Tensor, order: Tensor, axis: int) -> Tensor:
    """Of `[batch or 1, heads, q_len or 1, k_len]`, along axis 2 or 3."""
    if (axis == 2 and x.shape[2] == 1) or _surely_moves_nothing(order):
        return x
    ops = ops_for(x)
    x = ops.swapaxes(x, 1, axis)
    x = ops.broadcast_to(x, (*shape(order), *shape(x)[2:]))
    return ops.swapaxes(taken(x, order), 1, axis)


def inverse(order: Tensor) -> Tensor:
    """Of each sample's permutation."""
    if _surely_moves_nothing(order):
        return order
    zeros = ops_for(order).zeros_like(order)
    return written((zeros,), order, (zeros + columns(order),))[0]


def only(shown: Tensor, x: Tensor) -> Tensor:
    """With 0 in all other rows. `shown` is bool `[batch, rows]`, or None for all."""
    if shown is None or (is_array(shown) and shown.all()):
        return x
    return ops_for(shown, x).where(shown[(..., *[None] * (len(x.shape) - 2))], x, 0)


def written(olds: tuple[Tensor, ...], rows: Tensor, news: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Each of `olds`, with its `rows` replaced by those of one of `news`."""
    ops, (batch, length) = ops_for(rows), shape(news[0])[:2]
    places = [ops.broadcast_to(x, (batch, length)) for x in (counting(batch, rows)[:, None], rows)]
    at = joined(ops.stack(places, axis=-1))
    return tuple(
        ops_for(old, at, new).scatter_update(old, at, joined(new))
        for old, new in zip(olds, news, strict=True)
    )
