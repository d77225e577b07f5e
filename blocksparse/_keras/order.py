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


class Order:
    """`counted` is bool `[batch, length]`: the rows that take a position. None stands for all."""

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
