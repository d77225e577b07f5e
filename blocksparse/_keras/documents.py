"""Attention in which the positions start anew in each packed document.

The op does that for sequences that lie end to end in a batch of 1. So each sample's rows are sorted
by their ids, and the samples are joined. A traced function cannot count the documents, so there is
a sequence for each row, and most of them are empty.
"""

from typing import Any

import keras

from blocksparse._backends.interface import Tensor
from blocksparse._fused.attention import attention
from blocksparse._keras import host, rows
from blocksparse._keras.host import ops_for, shape
from blocksparse._layout import Layout

_DENSE = "mask", "bias"


def _numbers_and_order(ids: Tensor) -> tuple[Tensor, Tensor]:
    """A number for each row's document, ascending with the sample and then with the id."""
    ops = ops_for(ids)
    order = ops.argsort(ids, axis=1)  # which is stable in each backend
    ascending = rows.reordered(ids, order)
    is_new = ops.not_equal(ascending, ops.concatenate([ascending[:, :1], ascending[:, :-1]], 1))
    in_sample = rows.reordered(rows.count_so_far(is_new), rows.inverse(order))
    return rows.samples(ids) * shape(ids)[1] + in_sample, order


def _of_sample(x: Tensor, sample: Tensor) -> Tensor:
    """Of `[batch or 1, ...]`."""
    return keras.ops.take(x, keras.ops.minimum(sample, shape(x)[0] - 1)[None], axis=0)


class _Side:
    """The queries or the keys. `order` sorts their `numbers`, if it is known already."""

    def __init__(self, numbers: Tensor, documents: Any, order: Tensor = None) -> None:
        ops = ops_for(numbers)
        self.numbers, self._documents = numbers, documents
        self.order = ops.argsort(numbers, axis=1) if order is None else order
        sizes = self.in_each_document(ops.ones_like(numbers))
        self.bounds = ops.pad(ops.cumsum(sizes, dtype="int32"), [[1, 0]])

    def in_each_document(self, flags: Tensor) -> Tensor:
        ops = ops_for(flags)
        flags, numbers = rows.joined(ops.cast(flags, "int32")), rows.joined(self.numbers)
        return ops.cast(ops.segment_sum(flags, numbers, self._documents), "int32")


class Documents:
    """Of ids as the op takes them. `q_offset` is the number of keys before the first query."""

    def __init__(self, q_ids: Tensor, k_ids: Tensor, q_offset: Tensor) -> None:
        are_shared = q_ids is k_ids
        q_ids, k_ids, q_offset = host.arrays_or_tensors(q_ids, k_ids, q_offset)
        ops, q_len = ops_for(q_ids), shape(q_ids)[1]
        ids = q_ids if are_shared else ops.concatenate([q_ids, k_ids], 1)
        numbers, order = _numbers_and_order(ids)
        count = shape(ids)[0] * shape(ids)[1]
        if are_shared:
            self.q = self.k = _Side(numbers, count, order)
        else:
            self.q, self.k = _Side(numbers[:, :q_len], count), _Side(numbers[:, q_len:], count)
        self.offsets: Tensor = 0
        if q_offset is not None:
            is_earlier = rows.columns(k_ids) < ops.reshape(ops.cast(q_offset, "int32"), (-1, 1))
            self.offsets = self.k.in_each_document(ops.broadcast_to(is_earlier, shape(k_ids)))

    def positions(self) -> Tensor:
        """Of the queries."""
        numbers = self.q.numbers
        slots = rows.samples(numbers) * shape(numbers)[1] + rows.inverse(self.q.order)
        return slots + ops_for(numbers).take(self.offsets - self.q.bounds[:-1], numbers)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, **options: Any) -> Any:
        ops, inputs = keras.ops, {"k": k, "v": v, "key_mask": options.pop("key_mask", None)}
        inputs = {
            name: rows.reordered(x, self.k.order) for name, x in inputs.items() if x is not None
        }
        inputs["q"] = rows.reordered(q, self.q.order)
        dense = {name: options.pop(name, None) for name in _DENSE}  # AutoGraph fails on `:=` here
        dense = {
            name: rows.reordered_along(rows.reordered_along(x, self.q.order, 2), self.k.order, 3)
            for name, x in dense.items()
            if x is not None
        }
        options |= {"layout": layout, "q_offset": self.offsets}
        (batch, q_len), k_len = shape(q)[:2], shape(k)[1]

        def of_one(sample: Tensor) -> Any:
            own = {name: _of_sample(x, sample) for name, x in (inputs | dense).items()}
            bounds = tuple(
                ops.clip(host.as_tensor(side.bounds) - sample * length, 0, length)
                for side, length in ((self.q, q_len), (self.k, k_len))
            )
            return attention(**own, cu_seqlens=bounds, **options)

        if dense:  # joined, these would grow with the square of the batch
            results = ops.map(of_one, rows.counting(batch))
            results = keras.tree.map_structure(lambda x: x[:, 0], results)
        else:
            joined = {name: ops.reshape(x, (1, -1, *shape(x)[2:])) for name, x in inputs.items()}
            results = attention(**joined, cu_seqlens=(self.q.bounds, self.k.bounds), **options)
            results = keras.tree.map_structure(
                lambda x: ops.reshape(x, (batch, q_len, *shape(x)[2:])), results
            )
        slots = rows.inverse(self.q.order)
        return keras.tree.map_structure(lambda x: rows.reordered(x, slots), results)
