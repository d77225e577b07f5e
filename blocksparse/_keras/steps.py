"""Where one call's rows lie among the positions: alone, or in a cache that has a row for each."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, rows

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


class Uncached(Step):
    def __init__(
        self,
        query: Tensor,
        value: Tensor,
        real_queries: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
        left_padding: bool,
    ) -> None:
        self.poisons, self._options = poisons, {"key_mask": real_keys}
        start = ops.cast(0, "int32")
        if left_padding and (real_queries is not None or real_keys is not None):
            if value is query:
                real_queries = real_keys if real_queries is None else real_queries
                real_keys = real_queries if real_keys is None else real_keys
            elif real_queries is None and arguments.may_have_one_length(query, value):
                raise ValueError(
                    "with left_padding, a mask of the keys alone leaves open whether the queries "
                    "are the same tokens; pass query_mask too"
                )
            start, k_start = (
                start if x is None else -rows.leading_padding(x) for x in (real_queries, real_keys)
            )
            self._options |= {"q_offset": start, "k_offset": k_start}
        elif value is not query and not arguments.have_one_length(query, value):
            self._options["q_offset"] = start  # only here, since it keeps the op from reordering
        self.positions = ops.maximum(rows.numbered(start, query), 0)

    def operands(self, q: Tensor, k: Tensor, v: Tensor) -> Operands:
        return q, k, v, self._options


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
