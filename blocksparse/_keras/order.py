"""The order in which the op gets a sample's rows: those that take a position, then the padding."""

from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import rows


def from_the_first(real: Tensor) -> Tensor:
    """All rows but the padding on the left."""
    return rows.count_so_far(real) > 0


def real_or_last(real: Tensor) -> Tensor:
    """The real rows and the padding on the right, which is in no token's way."""
    so_far = rows.count_so_far(real)
    return ops.logical_or(real, ops.equal(so_far, so_far[:, -1:]))


def are_as_long(length: Tensor, others_length: Tensor) -> Tensor:
    return ops.equal(*(ops.cast(x, "int32") for x in (length, others_length)))


def beside(own: Tensor, other: Tensor) -> Tensor:
    """`other` in the shape of `own`, for use if they turn out to be as long."""
    return ops.concatenate([other, own], 1)[:, : ops.shape(own)[1]]


def but_for_padding(real: Tensor, other: Tensor, others_length: Tensor) -> Tensor:
    """The rows of the queries or the keys that take a position, if these are different tensors.

    Two of one length may be the same tokens, so there a row after the first real one is padding
    only if the `other` side's mask hides it too. Else the two sides would slip against each other.
    """
    may_be_the_same = are_as_long(ops.shape(real)[1], others_length)
    in_the_other = ops.ones_like(real) if other is None else beside(real, other)
    shown = ops.logical_or(real, ops.logical_and(may_be_the_same, in_the_other))
    return ops.logical_and(from_the_first(real), real_or_last(shown))


class Order:
    """`counted` is bool `[batch or 1, length]`: the rows that take a position, or None for all."""

    def __init__(self, counted: Tensor = None) -> None:
        self.counted = counted
        if counted is not None:
            so_far = rows.count_so_far(counted)
            self.count = ops.sum(ops.cast(counted, "int32"), axis=1)
            after_those = rows.numbered(self.count, counted) - so_far
            self.slots = ops.where(counted, so_far - 1, after_those)

    def moved(self, x: Tensor) -> Tensor:
        """Of `[batch, length, ...]`."""
        return x if self.counted is None else rows.taken(x, rows.inverse(self.slots))

    def moved_back(self, x: Tensor) -> Tensor:
        """With 0 for the padding."""
        if self.counted is None:
            return x
        counted = self.counted[(..., *[None] * (len(x.shape) - 2))]
        return ops.where(counted, rows.taken(x, self.slots), 0)

    def moved_along(self, x: Tensor, axis: int) -> Tensor:
        """Of a tensor `[batch or 1, heads or 1, q_len or 1, k_len]`."""
        return x if self.counted is None else rows.taken_along(x, rows.inverse(self.slots), axis)

    def moves_nothing(self) -> Tensor:
        return ops.all(ops.equal(self.slots, rows.counting(ops.shape(self.slots)[1])))
