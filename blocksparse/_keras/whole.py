"""A cache that has room for every key."""

from collections.abc import Sequence

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, padding, rows
from blocksparse._keras.host import ops_for, shape
from blocksparse._keras.order import Order, from_the_first
from blocksparse._keras.steps import Cache, Step

# A row takes a position, or is padding by a padding mask, or is padding by an `attention_mask`.
_TOKEN, _MASKED, _UNSEEN = 1, 0, -1


class ByRow(Step):
    """The cache has the keys, the values, and which of them are real, each at its row."""

    cache: Cache

    def __init__(
        self, cache: Cache, index: Tensor, real: Tensor, poisons: Sequence[Tensor], skips: bool
    ) -> None:
        """If it `skips` the left padding, the op is told of that by offsets."""
        super().__init__(poisons)
        start = self._begin(cache, index, real)
        are_real = self._with_new_rows(cache[2], real)
        self.options = {"key_mask": are_real, "q_offset": start}
        if skips:
            padding = ops_for(real).minimum(rows.leading_padding(are_real), start + shape(real)[1])
            self.options |= {"q_offset": start - padding, "k_offset": -padding}
        self.cache = (*cache[:2], are_real, *cache[3:])

    def _begin(self, cache: Cache, index: Tensor, real: Tensor) -> Tensor:
        last = shape(cache[0])[1] - shape(real)[1]
        start, outside = arguments.start_and_poison(index, last, real)
        self.poisons += [] if outside is None else [outside]
        self._entries = rows.numbered(start, real)  # of the cache, for the new keys
        return start

    def _or_poisoned(self, flags: Tensor) -> Tensor:
        """Later steps must meet a NaN too, so it goes into the cache, where no mask hides it."""
        ops = ops_for(flags)
        for poison in self.poisons:
            flags = ops.logical_or(flags, ops.isnan(ops.reshape(poison, (-1, 1))))
        return flags

    def _with_new_rows(self, old: Tensor, new: Tensor) -> Tensor:
        """What lies past the new rows is left over from an earlier use of the cache."""
        (flags,) = rows.written((old,), self._entries, (self._or_poisoned(new),))
        return flags & (rows.columns(old) <= self._entries[..., -1:])

    def keys_and_values(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        k, v = rows.written(self.cache[:2], self._entries, (k, arguments.poisoned(v, self.poisons)))
        self.cache = k, v, *self.cache[2:]
        return k, v


class ByPosition(ByRow):
    """Those three are kept at their positions, and a fourth tensor says what each row is."""

    def __init__(
        self,
        cache: Cache,
        index: Tensor,
        real: Tensor,
        poisons: Sequence[Tensor],
        counted: Sequence[Tensor],
        is_shifted: bool,
        visible: Tensor = None,
        unmasked: tuple[Tensor, Tensor, Tensor] | None = None,
    ) -> None:
        """If it `is_shifted`, all rows from the first real key on are counted.

        Args:
            visible: the call's `attention_mask`.
            unmasked: the query, the value and the queries' mask, if only `visible` marks padding.
        """
        if len(cache) != 4:
            raise ValueError("cache is of a layer with other rules; take it from this empty_cache")
        Step.__init__(self, poisons)
        ops, start = ops_for(real), self._begin(cache, index, real)
        is_earlier = rows.columns(cache[3]) < ops.expand_dims(start, -1)
        kinds = ops.where(is_earlier, ops.cast(cache[3], "int32"), _MASKED)
        has_begun = ops.any(ops.equal(kinds, _TOKEN), axis=1, keepdims=True)
        if is_shifted:
            counted = [ops.logical_or(has_begun, from_the_first(real))] * 2
        if visible is not None:
            shown = padding.InCache(visible, cache[0], self._entries)
            self.poisons += shown.refuse_to_show(ops.equal(kinds, _UNSEEN))
            if unmasked is not None:
                tokens, more = shown.tokens(*unmasked, has_begun)
                counted = counted if tokens is None else (tokens, tokens)
                self.poisons += more
        new = Order(self._or_poisoned(ops.ones_like(real) if counted[1] is None else counted[1]))
        new_kinds = ops.where(new.counted, _TOKEN, _MASKED if unmasked is None else _UNSEEN)
        (kinds,) = rows.written((kinds,), self._entries, (ops.cast(new_kinds, "int32"),))
        self.queries, self.keys = Order(counted[0]), Order(ops.equal(kinds, _TOKEN))
        first = self.keys.count - new.count
        self._entries = first[:, None] + new.slots
        (are_real,) = rows.written(cache[2:3], self._entries, (self._or_poisoned(real),))
        is_in_use = rows.columns(are_real) < self.keys.count[:, None]
        self.options = {"key_mask": ops.logical_and(are_real, is_in_use), "q_offset": first}
        self.cache = *cache[:2], self.options["key_mask"], kinds
