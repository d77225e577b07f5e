"""Tensors `[batch, rows, ...]`, of which each sample has rows of its own to read or write."""

from keras import ops

from blocksparse._backends.interface import Tensor


def counting(count: Tensor) -> Tensor:
    return ops.arange(count, dtype="int32")


def numbered(first: Tensor, x: Tensor) -> Tensor:
    """For the rows of `x`: `[rows]` from a scalar, and `[batch, rows]` from `[batch]`."""
    return ops.expand_dims(first, -1) + counting(ops.shape(x)[1])


def count_so_far(flags: Tensor) -> Tensor:
    """With each row's own."""
    return ops.cumsum(ops.cast(flags, "int32"), axis=1, dtype="int32")


def leading_padding(real: Tensor) -> Tensor:
    """`[batch]`: the rows before the first real one."""
    return ops.sum(ops.cast(ops.equal(count_so_far(real), 0), "int32"), axis=1)


def joined(x: Tensor) -> Tensor:
    """With the first two axes as one."""
    return ops.reshape(x, (-1, *ops.shape(x)[2:]))


def taken(x: Tensor, rows: Tensor) -> Tensor:
    """`rows` is `[batch, count]`."""
    batch, length = ops.shape(x)[:2]
    return ops.take(joined(x), counting(batch)[:, None] * length + rows, axis=0)


def taken_along(x: Tensor, rows: Tensor, axis: int) -> Tensor:
    """Of `[batch or 1, heads, q_len or 1, k_len]`, all rows of axis 2 or 3 in another order."""
    if axis == 2 and x.shape[2] == 1:
        return x
    x = ops.swapaxes(x, 1, axis)
    x = ops.broadcast_to(x, (*ops.shape(rows), *ops.shape(x)[2:]))
    return ops.swapaxes(taken(x, rows), 1, axis)


def inverse(order: Tensor) -> Tensor:
    """Of each sample's permutation."""
    zeros = ops.zeros_like(order)
    return written((zeros,), order, (zeros + counting(ops.shape(order)[1]),))[0]


def written(olds: tuple[Tensor, ...], rows: Tensor, news: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Each of `olds`, with its `rows` replaced by those of one of `news`."""
    shape = ops.shape(news[0])[:2]
    places = [ops.broadcast_to(x, shape) for x in (counting(shape[0])[:, None], rows)]
    at = joined(ops.stack(places, axis=-1))
    return tuple(
        ops.scatter_update(old, at, joined(new)) for old, new in zip(olds, news, strict=True)
    )
