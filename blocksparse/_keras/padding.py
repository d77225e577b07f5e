"""Finds the padding of a call that has no mask for its keys, but an `attention_mask`.

Padding is what comes before the first key that any query sees, and any token that neither sees nor
is seen. A later key that is only hidden keeps its position, as it does under `value_mask`.

`visible` is that mask as bool `[batch or 1, heads or 1, q_len or 1, k_len]`.
"""

from collections.abc import Sequence

from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, order, rows, steps, values


def _for_each_row(flags: Tensor, x: Tensor) -> Tensor:
    return ops.broadcast_to(flags, ops.shape(x)[:2])


def _queries_that_see(visible: Tensor, query: Tensor) -> Tensor:
    """A mask that all samples share gives one row of flags, so that it is moved only once."""
    flags = ops.any(ops.any(visible, axis=3), axis=1)
    return ops.broadcast_to(flags, (ops.shape(flags)[0], ops.shape(query)[1]))


def _keys_that_are_seen(visible: Tensor) -> Tensor:
    return ops.any(ops.any(visible, axis=2), axis=1)


def _tokens(real_queries: Tensor, sees: Tensor, seen: Tensor, has_begun: Tensor = False) -> Tensor:
    """The rows that take a position in self-attention."""
    if real_queries is not None:
        return ops.logical_or(real_queries, seen)
    is_past_the_start = ops.logical_or(order.from_the_first(seen), has_begun)
    return ops.logical_and(is_past_the_start, ops.logical_or(sees, seen))


def _of_two_tensors(
    real_queries: Tensor, sees: Tensor, seen: Tensor, visible: Tensor
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The queries and the keys that take a position, and the poisons."""
    q_len, k_len = ops.shape(sees)[1], ops.shape(seen)[1]
    may_be_the_same = order.are_as_long(q_len, k_len)

    def with_its_holes_if_the_same(flags: Tensor) -> Tensor:
        return ops.where(may_be_the_same, flags, order.from_the_first(flags))

    keys, queries = with_its_holes_if_the_same(seen), real_queries
    if real_queries is None:
        # A query may see nothing and yet be real, as the first does under a strictly causal mask.
        product = ops.logical_and(sees[:, None, :, None], seen[:, None, None])
        only_pads = ops.all(ops.equal(visible, product), axis=(1, 2, 3))[:, None]
        as_a_key = ops.logical_or(ops.logical_not(may_be_the_same), order.beside(sees, seen))
        is_real = ops.logical_or(sees, ops.logical_and(ops.logical_not(only_pads), as_a_key))
        queries = with_its_holes_if_the_same(is_real)
    else:
        keys = ops.broadcast_to(keys, (ops.shape(queries)[0], k_len))
    counted = (
        order.but_for_padding(queries, keys, k_len),
        order.but_for_padding(keys, queries, q_len),
    )
    if real_queries is not None:
        return counted, []
    first_query, first_key = (ops.any(x[:, :1], axis=1) for x in counted)
    is_open = ops.logical_and(first_query, ops.logical_not(first_key))
    return counted, values.refuse_or_poison(
        ops.logical_and(may_be_the_same, is_open),
        "attention_mask hides the first keys from every query, and leaves open whether the queries "
        "are the same tokens; pass query_mask and value_mask, which say what is padding",
    )


def uncached(
    query: Tensor,
    value: Tensor,
    real_queries: Tensor,
    visible: Tensor,
    poisons: Sequence[Tensor],
    looks_ahead: bool,
) -> steps.Step:
    """Unless the pattern `looks_ahead`, the padding on the left can see no key."""
    sees = _queries_that_see(visible, query) if real_queries is None else real_queries
    starts_at_once = ops.any(visible[..., :1], axis=(1, 2, 3))
    has_none = ops.logical_and(ops.all(sees), ops.all(starts_at_once))
    if values.known(has_none):
        return steps.uncached(query, value, (None, None), poisons, moves=True)
    everything = ops.ones((ops.shape(visible)[0], ops.shape(value)[1]), "bool")
    seen = values.with_shortcut(has_none, everything, lambda: _keys_that_are_seen(visible))
    if value is not query:
        counted, more = _of_two_tensors(real_queries, sees, seen, visible)
        return steps.uncached(query, value, counted, [*poisons, *more], moves=True)
    tokens = _tokens(real_queries, sees, seen)
    step = steps.uncached(query, value, (tokens, tokens), poisons, moves=True)
    if real_queries is None and looks_ahead:
        has_some = ops.any(ops.logical_and(sees, ops.logical_not(tokens)), axis=1, keepdims=True)
        step.for_the_rest = steps.by_rows(has_some, _for_each_row(seen, value), poisons)
    return step


class InCache:
    """What the mask says of a call's new rows, which go to `entries` of a cache like `keys`.

    Only new rows can become padding, since a mask may also hide old keys, as a window does.
    """

    def __init__(self, visible: Tensor, keys: Tensor, entries: Tensor) -> None:
        self._visible, self._entries = visible, entries
        self._seen = _for_each_row(_keys_that_are_seen(visible), keys)

    def refuse_to_show(self, earlier_padding: Tensor) -> list[Tensor]:
        """`earlier_padding` has the rows of the cache that earlier calls found to be padding."""
        return values.refuse_or_poison(
            ops.any(ops.logical_and(self._seen, earlier_padding), axis=1),
            "an earlier call's attention_mask hid a key from every query, which made it padding, "
            "but this call shows it. Hide padding in every call; if it is none, pass a value_mask "
            "that is all true, or make the layer with left_padding=False",
        )

    def tokens(
        self, query: Tensor, value: Tensor, real_queries: Tensor, has_begun: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The new rows that take a position, or None for all; and the poisons.

        Args:
            has_begun: `[batch, 1]`, whether an earlier row took a position.
        """
        seen = rows.taken(self._seen, self._entries)
        sees = _queries_that_see(self._visible, query)
        if arguments.are_as_long(query, value):
            return _tokens(real_queries, sees, seen, has_begun), []
        # A trace may not know that the two are as long, where an eager call would skip padding.
        is_real = _for_each_row(sees, query) if real_queries is None else real_queries
        has_padding = ops.logical_and(
            order.are_as_long(ops.shape(query)[1], ops.shape(value)[1]),
            ops.logical_not(ops.all(ops.logical_or(seen, order.beside(seen, is_real)), axis=1)),
        )
        starts_late = ops.logical_not(ops.any(ops.logical_or(has_begun, seen[:, :1]), axis=1))
        return None, values.refuse_or_poison(
            ops.logical_or(starts_late, has_padding),
            "attention_mask hides the first keys from every query; with a cache and other queries "
            "than keys, pass value_mask, which says what is padding, or use left_padding=False",
        )
