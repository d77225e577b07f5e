"""Attention in which the positions start anew in each packed document.

The op does that for sequences that lie end to end in a batch of 1. So each sample's rows are sorted
by their ids, and the samples are joined. A traced function cannot count the documents, so there is
a sequence for each row, and most of them are empty.
"""

from typing import Any

import keras
from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._fused.attention import attention
from blocksparse._keras import rows
from blocksparse._layout import Layout

_DENSE = "mask", "bias"


def _numbers(ids: Tensor) -> Tensor:
    """A number for each row's document, ascending with the sample and then with the id."""
    order = ops.argsort(ids, axis=1)
    ascending = rows.taken(ids, order)
    is_new = ops.not_equal(ascending, ops.concatenate([ascending[:, :1], ascending[:, :-1]], 1))
    batch, length = ops.shape(ids)
    in_sample = rows.taken(rows.count_so_far(is_new), rows.inverse(order))
    return rows.counting(batch)[:, None] * length + in_sample


class _Side:
    """The queries or the keys."""

    def __init__(self, numbers: Tensor, documents: Any) -> None:
        self.numbers, self._documents = numbers, documents
        self.order = ops.argsort(numbers, axis=1)  # which is stable in each backend
        sizes = self.in_each_document(ops.ones_like(numbers))
        self.bounds = ops.pad(ops.cumsum(sizes), [[1, 0]])

    def in_each_document(self, flags: Tensor) -> Tensor:
        flags, numbers = rows.joined(ops.cast(flags, "int32")), rows.joined(self.numbers)
        return ops.cast(ops.segment_sum(flags, numbers, self._documents), "int32")


class Documents:
    """Of ids as the op takes them. `q_offset` is the number of keys before the first query."""

    def __init__(self, q_ids: Tensor, k_ids: Tensor, q_offset: Tensor) -> None:
        numbers = _numbers(q_ids if q_ids is k_ids else ops.concatenate([q_ids, k_ids], 1))
        count, q_len = ops.shape(rows.joined(numbers))[0], ops.shape(q_ids)[1]
        self.q = _Side(numbers[:, :q_len], count)
        self.k = self.q if q_ids is k_ids else _Side(numbers[:, q_len:], count)
        first = ops.reshape(ops.cast(0 if q_offset is None else q_offset, "int32"), (-1, 1))
        is_earlier = rows.counting(ops.shape(k_ids)[1]) < first
        self.offsets = self.k.in_each_document(ops.broadcast_to(is_earlier, ops.shape(k_ids)))

    def positions(self) -> Tensor:
        """Of the queries."""
        batch, length = ops.shape(self.q.numbers)
        slots = rows.counting(batch)[:, None] * length + rows.inverse(self.q.order)
        return slots + ops.take(self.offsets - self.q.bounds[:-1], self.q.numbers)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, **options: Any) -> Any:
        inputs = {"k": k, "v": v, "key_mask": options.pop("key_mask", None)}
        inputs = {name: rows.taken(x, self.k.order) for name, x in inputs.items() if x is not None}
        inputs["q"] = rows.taken(q, self.q.order)
        dense = {
            name: rows.taken_along(rows.taken_along(x, self.q.order, 2), self.k.order, 3)
            for name in _DENSE
            if (x := options.pop(name, None)) is not None
        }
        options |= {"layout": layout, "q_offset": self.offsets}
        (batch, q_len), k_len = ops.shape(q)[:2], ops.shape(k)[1]

        def of_one(sample: Tensor) -> Any:
            own = {name: ops.take(x, sample[None], axis=0) for name, x in (inputs | dense).items()}
            bounds = tuple(
                ops.clip(side.bounds - sample * length, 0, length)
                for side, length in ((self.q, q_len), (self.k, k_len))
            )
            return attention(**own, cu_seqlens=bounds, **options)

        if dense:  # joined, these would grow with the square of the batch
            results = ops.map(of_one, rows.counting(batch))
            results = keras.tree.map_structure(lambda x: x[:, 0], results)
        else:
            joined = {name: rows.joined(x)[None] for name, x in inputs.items()}
            results = attention(**joined, cu_seqlens=(self.q.bounds, self.k.bounds), **options)
            results = keras.tree.map_structure(
                lambda x: ops.reshape(x, (batch, q_len, *ops.shape(x)[2:])), results
            )
        slots = rows.inverse(self.q.order)
        return keras.tree.map_structure(lambda x: rows.taken(x, slots), results)
