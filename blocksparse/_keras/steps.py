"""Where one call's rows lie among the positions, without a cache."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, private, rows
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
        first = ops.cast(self.options.get("q_offset", 0), "int32")
        if self.queries.counted is None:
            return ops.maximum(rows.numbered(first, query), 0)
        return ops.where(self.queries.counted, ops.expand_dims(first, -1) + self.queries.slots, 0)

    def moved_ids(self, q_ids: Tensor, k_ids: Tensor) -> Any:
        """As the op's `segment_ids`."""
        if q_ids is k_ids and self.queries.counted is self.keys.counted:
            return self.queries.moved(q_ids)
        return self.queries.moved(q_ids), self.keys.moved(k_ids)

    def moved_mask(self, visible: Tensor) -> Tensor:
        return self.keys.moved_along(self.queries.moved_along(visible, 2), 3)


def for_leading_queries(real_keys: Tensor, poisons: Sequence[Tensor]) -> Step | None:
    """Rows before the first real key take no position, but without a mask they are still queries.

    They attend from their rows. A sample that has none shows no key, so that its work is skipped.
    """
    has_some = ops.logical_not(real_keys[:, :1])
    known = None if private.only_finds_shapes() else backend_of(has_some).readable(has_some)
    if known is not None and not known.any():
        return None
    step = Step(poisons)
    step.options["key_mask"] = ops.logical_and(real_keys, has_some)
    return step


def refuse_or_poison(query: Tensor, value: Tensor, counted_keys: Tensor) -> list[Tensor]:
    """Queries without a mask may be the keys' tokens, with their padding, or others without."""
    lengths = (ops.cast(ops.shape(x)[1], "int32") for x in (query, value))
    is_open = ops.logical_and(ops.equal(*lengths), ops.logical_not(ops.all(counted_keys, axis=1)))
    known = None if private.only_finds_shapes() else backend_of(is_open).readable(is_open)
    if known is None:
        return [ops.where(is_open, float("nan"), 1.0)]
    if known.any():
        raise ValueError(
            "the keys have padding before a real token, and their mask alone leaves open whether "
            "the queries are the same tokens; pass query_mask too"
        )
    return []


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
