"""Where one call's rows lie among the positions: alone, or in a cache that has a row for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from keras import ops

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor
from blocksparse._fused.arguments import segment_pair
from blocksparse._keras import arguments, private, rows

Cache = tuple[Tensor, ...]
Operands = tuple[Tensor, Tensor, Tensor, dict[str, Any]]  # q, k, v and the op's options


class Step(ABC):
    positions: Tensor  # of the queries; 0 for left padding
    poisons: Sequence[Tensor]
    cache: Cache | None = None  # the new one, after `operands`

    @abstractmethod
    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> Operands: ...

    def in_own_rows(self, attended: Tensor) -> Tensor:
        """Undoes any move of the queries."""
        return attended

    def like_keys(self, x: Tensor) -> Tensor:
        """Of `[batch, k_len, ...]`, moved as `operands` moves the keys."""
        return x

    def masks(self, segment_ids: Any, visible: Tensor) -> tuple[Any, Tensor]:
        """Likewise, of the ids and the dense mask. Either may be None."""
        return segment_ids, visible


def _refuse_or_poison(query: Tensor, value: Tensor, key_padding: Tensor) -> list[Tensor]:
    """Queries without a mask may be the keys' tokens, with their padding, or others without."""
    lengths = (ops.cast(ops.shape(x)[1], "int32") for x in (query, value))
    is_open = ops.logical_and(ops.equal(*lengths), key_padding > 0)
    known = None if private.only_finds_shapes() else backend_of(is_open).readable(is_open)
    if known is None:
        return [ops.where(is_open, float("nan"), 1.0)]
    if known.any():
        raise ValueError(
            "the keys have left padding, and their mask alone leaves open whether the queries are "
            "the same tokens; pass query_mask too"
        )
    return []


class Uncached(Step):
    """The op is told of left padding by offsets."""

    def __init__(
        self,
        query: Tensor,
        value: Tensor,
        real_queries: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
    ) -> None:
        """The two masks say where positions start. Without them, that is at the first row."""
        self.poisons, self._options = list(poisons), dict[str, Tensor]()
        none = ops.cast(0, "int32")
        self._q_padding, self._k_padding = (
            none if x is None else rows.leading_padding(x) for x in (real_queries, real_keys)
        )
        self._is_self_attention = value is query
        are_known = all(isinstance(x.shape[1], int) for x in (query, value))
        are_as_long = are_known and query.shape[1] == value.shape[1]
        if not (self._is_self_attention or are_as_long):
            self._options["q_offset"] = none  # only here, since it keeps the op from reordering
        self._has_padding = real_queries is not None or real_keys is not None
        if self._has_padding and real_queries is None and (are_as_long or not are_known):
            self.poisons += _refuse_or_poison(query, value, self._k_padding)
        self.positions = ops.maximum(rows.numbered(-self._q_padding, query), 0)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        if self._has_padding:
            return q, k, v, {"q_offset": -self._q_padding, "k_offset": -self._k_padding}
        return q, k, v, self._options


class PaddingLast(Uncached):
    """Left padding is moved to the end, so that a row is a position.

    That costs copies. But the op can still reorder, and an override of `attend` needs no offsets.
    """

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        return rows.rolled(q, self._q_padding), self.like_keys(k), self.like_keys(v), self._options

    def like_keys(self, x: Tensor) -> Tensor:
        return rows.rolled(x, self._k_padding)

    def in_own_rows(self, attended: Tensor) -> Tensor:
        is_padding = rows.numbered(-self._q_padding, attended) < 0
        return ops.where(is_padding[..., None, None], 0, rows.rolled(attended, -self._q_padding))

    def masks(self, segment_ids: Any, visible: Tensor) -> tuple[Any, Tensor]:
        paddings = self._q_padding, self._k_padding
        if segment_ids is not None:
            pair = segment_pair(segment_ids)
            segment_ids = tuple(map(rows.rolled, map(ops.convert_to_tensor, pair), paddings))
            if self._is_self_attention and pair[0] is pair[1]:
                segment_ids = segment_ids[0]
        if visible is not None:
            by_sample = ops.reshape(self._q_padding + self._k_padding, (-1, 1, 1, 1))
            visible = ops.logical_and(visible, by_sample >= 0)  # each sample gets its own
            for axis, padding in zip((2, 3), paddings, strict=True):
                visible = ops.swapaxes(
                    rows.rolled(ops.swapaxes(visible, 1, axis), padding), 1, axis
                )
        return segment_ids, visible


class InWholeCache(Step):
    """The cache has the keys, the values, and which of them are real."""

    cache: Cache

    def __init__(
        self,
        cache: Cache,
        index: Tensor,
        query: Tensor,
        real: Tensor,
        poisons: Sequence[Tensor],
        left_padding: bool,
    ) -> None:
        length, count = ops.shape(cache[0])[1], ops.shape(real)[1]
        start, outside = arguments.start_and_poison(index, length - count)
        self.poisons = [*poisons] if outside is None else [*poisons, outside]
        self._rows = rows.numbered(start, real)
        # Later steps must meet the NaN too, so it goes into the cache, where no mask hides it.
        for poison in self.poisons:
            real = ops.logical_or(real, ops.isnan(ops.reshape(poison, (-1, 1))))
        (are_real,) = rows.written(cache[2:], self._rows, (real,))
        # What lies past the new rows is left over from an earlier use of the cache.
        are_real = ops.logical_and(are_real, rows.counting(length) <= self._rows[..., -1:])
        self._options = {"key_mask": are_real, "q_offset": start}
        if left_padding:
            padding = ops.minimum(rows.leading_padding(are_real), start + count)
            self._options |= {"q_offset": start - padding, "k_offset": -padding}
        self.positions = ops.maximum(rows.numbered(self._options["q_offset"], query), 0)
        self.cache = (*cache[:2], are_real)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        k, v = rows.written(self.cache[:2], self._rows, (k, arguments.poisoned(v, self.poisons)))
        self.cache = k, v, self.cache[2]
        return q, k, v, self._options
