"""Where one call's rows lie among the positions, without a cache."""

from collections.abc import Sequence
from typing import Any

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, order, rows, values
from blocksparse._keras.host import ops_for, shape
from blocksparse._keras.order import Order

Cache = tuple[Tensor, ...]


class Step:
    """What the op gets in one call. The queries, and maybe the keys, come in another order."""

    def __init__(self, poisons: Sequence[Tensor], counted: Sequence[Tensor] = (None, None)) -> None:
        """`counted` has the queries and the keys that take a position. None stands for all."""
        self.poisons, (self.queries, self.keys) = list(poisons), map(Order, counted)
        self.options: dict[str, Tensor] = {}  # of the op
        self.cache: Cache | None = None  # the new one, after `keys_and_values`
        self.for_the_rest: Step | None = None  # gives results to the queries without a position

    def keys_and_values(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Of the new rows."""
        return self.keys.moved(k), self.keys.moved(v)

    def positions(self, query: Tensor) -> Tensor:
        """Of the queries in their own rows; 0 for padding."""
        first, counted = self.options.get("q_offset", 0), self.queries.counted
        ops = ops_for(first if counted is None else counted)
        first = ops.cast(first, "int32")
        if counted is None:
            return ops.maximum(rows.numbered(first, query), 0)
        return ops.where(counted, ops.expand_dims(first, -1) + self.queries.slots, 0)

    def moved_ids(self, q_ids: Tensor, k_ids: Tensor) -> Any:
        """As the op's `segment_ids`."""
        if q_ids is k_ids and self.queries.counted is self.keys.counted:
            return self.queries.moved(q_ids)
        return self.queries.moved(q_ids), self.keys.moved(k_ids)

    def moved_mask(self, visible: Tensor) -> Tensor:
        """That takes longer than the attention, so it is done only if some row does move."""
        has_queries = visible.shape[2] != 1
        sides = {2: self.queries, 3: self.keys} if has_queries else {3: self.keys}
        if not (sides := {axis: x for axis, x in sides.items() if x.counted is not None}):
            return visible
        ops, sizes = ops_for(visible), list(shape(visible))
        for axis, side in sides.items():
            sizes[0], sizes[axis] = shape(side.slots)
        return values.with_shortcut(
            ops.all(ops.stack([x.moves_nothing() for x in sides.values()])),
            ops.broadcast_to(visible, sizes),
            lambda: self.keys.moved_along(self.queries.moved_along(visible, 2), 3),
        )


def by_rows(has_some: Tensor, real_keys: Tensor, poisons: Sequence[Tensor]) -> Step | None:
    """For queries that take no position, and so attend from their rows.

    `has_some` is `[batch or 1, 1]`. A sample without such queries shows no key, to skip its work.
    """
    if (known := values.known(has_some)) is not None and not known.any():
        return None
    step = Step(poisons)
    step.options["key_mask"] = ops_for(real_keys).logical_and(real_keys, has_some)
    return step


def for_leading_queries(real_keys: Tensor, poisons: Sequence[Tensor]) -> Step | None:
    """Rows before the first real key take no position, but without a mask they are queries."""
    return by_rows(ops_for(real_keys).logical_not(real_keys[:, :1]), real_keys, poisons)


def refuse_or_poison(query: Tensor, value: Tensor, counted_keys: Tensor) -> list[Tensor]:
    """Queries without a mask may be the keys' tokens, with their padding, or others without."""
    ops = ops_for(counted_keys)
    may_be_the_same = order.are_as_long(shape(query)[1], shape(value)[1], counted_keys)
    return values.refuse_or_poison(
        ops.logical_and(may_be_the_same, ops.logical_not(ops.all(counted_keys, axis=1))),
        "the keys have padding before a real token, and their mask alone leaves open whether the "
        "queries are the same tokens; pass query_mask too",
    )


def uncached(
    query: Tensor, value: Tensor, counted: Sequence[Tensor], poisons: Sequence[Tensor], moves: bool
) -> Step:
    """Unless it `moves` the padding to the end, the op is told of it by offsets."""
    are_known = all(isinstance(x.shape[1], int) for x in (query, value))
    are_as_long = arguments.are_as_long(query, value)
    if counted[0] is None and counted[1] is not None and (are_as_long or not are_known):
        poisons = [*poisons, *refuse_or_poison(query, value, counted[1])]
    step = Step(poisons, counted) if moves else Step(poisons)
    if not are_as_long:
        step.options["q_offset"] = 0  # only here, since it keeps the op from reordering
    if not moves and any(x is not None for x in counted):
        for name, x in zip(("q_offset", "k_offset"), counted, strict=True):
            step.options[name] = 0 if x is None else -rows.leading_padding(x)
    return step
