"""The order in which the op gets a sample's rows: those that take a position, then the padding."""

from blocksparse._backends.interface import Tensor
from blocksparse._keras import rows
from blocksparse._keras.host import is_array, ops_for, shape


def from_the_first(real: Tensor) -> Tensor:
    """All rows but the padding on the left."""
    return rows.count_so_far(real) > 0


def real_or_last(real: Tensor) -> Tensor:
    """The real rows and the padding on the right, which is in no token's way."""
    ops, so_far = ops_for(real), rows.count_so_far(real)
    return ops.logical_or(real, ops.equal(so_far, so_far[:, -1:]))


def are_as_long(length: Tensor, others_length: Tensor, like: Tensor = None) -> Tensor:
    """An array if `like` is one."""
    ops = ops_for(like)
    return ops.equal(*(ops.cast(x, "int32") for x in (length, others_length)))


def beside(own: Tensor, other: Tensor) -> Tensor:
    """`other` in the shape of `own`, for use if they turn out to be as long."""
    return ops_for(own, other).concatenate([other, own], 1)[:, : shape(own)[1]]


def real_on_either_side(real: Tensor, other: Tensor, others_length: Tensor) -> Tensor:
    """`real`, with the rows that the `other` side's mask shows, if that side is as long.

    Two of one length may be the same tokens, and would slip against each other if only one side
    skipped a row.
    """
    ops, may_be_the_same = ops_for(real), are_as_long(shape(real)[1], others_length, real)
    in_the_other = ops.ones_like(real) if other is None else beside(real, other)
    return ops.logical_or(real, ops.logical_and(may_be_the_same, in_the_other))


def but_for_padding(real: Tensor, other: Tensor, others_length: Tensor) -> Tensor:
    """The rows of the queries or the keys that take a position, if these are different tensors."""
    shown = real_on_either_side(real, other, others_length)
    return ops_for(real).logical_and(from_the_first(real), real_or_last(shown))


class Order:
    """`counted` is bool `[batch or 1, length]`: the rows that take a position, or None for all."""

    def __init__(self, counted: Tensor = None) -> None:
        self.counted = counted
        self.count: Tensor = None if counted is None else rows.count(counted)
        # A step seldom needs those of a whole cache. But a tensor that was first made inside a
        # traced loop or branch could not be used outside it.
        self._slots = None if counted is None or is_array(counted) else self._find_slots()

    def _find_slots(self) -> Tensor:
        so_far = rows.count_so_far(self.counted)
        after_those = rows.numbered(self.count, self.counted) - so_far
        return ops_for(so_far).where(self.counted, so_far - 1, after_those)

    @property
    def slots(self) -> Tensor:
        """Where each row goes."""
        if self._slots is None:
            self._slots = self._find_slots()
        return self._slots

    def moved(self, x: Tensor) -> Tensor:
        """Of `[batch, length, ...]`."""
        return x if self.counted is None else rows.reordered(x, rows.inverse(self.slots))

    def moved_back(self, x: Tensor, shown: Tensor = None) -> Tensor:
        """With 0 for the padding, and for the rows that `shown` hides."""
        if self.counted is None:
            return rows.only(shown, x)
        shown = self.counted if shown is None else self.counted & shown
        return rows.only(shown, rows.reordered(x, self.slots))

    def moved_along(self, x: Tensor, axis: int) -> Tensor:
        """Of a tensor `[batch or 1, heads or 1, q_len or 1, k_len]`."""
        return (
            x if self.counted is None else rows.reordered_along(x, rows.inverse(self.slots), axis)
        )

    def moves_nothing(self) -> Tensor:
        return rows.moves_nothing(self.slots)
