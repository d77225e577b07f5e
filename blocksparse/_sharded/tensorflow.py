"""The exchange under `tf.distribute`, which has no all-to-all.

The replicas gather the blocks that any other replica needs, and each then picks its own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v2 as tf

from blocksparse._backends.interface import Backend
from blocksparse._layout.partition import Partition
from blocksparse._sharded.devices import Arrival, Compute, Convert, Devices, Pieces


class _Route(NamedTuple):
    offered: np.ndarray  # this replica's rows that another needs
    room: int  # for the rows of each replica, among all that are gathered
    places: np.ndarray  # of the rows that this one needs, among those


def _route(partition: Partition, replica: int) -> _Route:
    deal, size = partition._deal, partition._layout.block_size

    def rows(blocks: np.ndarray) -> np.ndarray:
        return (blocks[:, None].astype(np.int64) * size + np.arange(size)).ravel()

    numbers = np.unique(deal.needs.indices)
    sender, block = np.divmod(numbers, deal.blocks.shape[1])
    room = int(np.bincount(sender).max())
    places = sender * room + np.arange(len(numbers)) - sender.searchsorted(sender)
    needed = places[numbers.searchsorted(deal.received(replica))]
    return _Route(rows(block[sender == replica]), room * size, rows(needed))


def _with_rows(x: tf.Tensor, rows: Any) -> tf.Tensor:
    """Cut short, or padded with zeros."""
    known = rows if isinstance(rows, int) else None
    if known is not None and x.shape[1] == known:
        return x
    x = x[:, :rows]
    widths = [[0, 0], [0, rows - tf.shape(x)[1]], *[[0, 0]] * (x.shape.rank - 2)]
    return tf.ensure_shape(tf.pad(x, widths), [x.shape[0], known, *x.shape[2:]])


def _all_gather(x: tf.Tensor) -> tf.Tensor:
    """Along the rows. TensorFlow's collectives do not take every type."""
    context = tf.distribute.get_replica_context()
    if x.dtype == tf.bool:
        return tf.cast(context.all_gather(tf.cast(x, tf.int32), 1), tf.bool)
    if x.dtype == tf.bfloat16:
        return tf.bitcast(context.all_gather(tf.bitcast(x, tf.float16), 1), tf.bfloat16)
    return context.all_gather(x, 1)


class Replicas(Devices):
    name = "the strategy"

    def __init__(self, to: Backend, partition: Partition, group: Any) -> None:
        super().__init__(to, partition)
        if group is not None:
            raise ValueError(f"under tf.distribute, leave group out, got {group!r}")
        context = tf.distribute.get_replica_context()
        index = context and tf.get_static_value(context.replica_id_in_sync_group)
        if index is None:
            raise ValueError(
                "call sharded_attention inside strategy.run, of a MirroredStrategy or a "
                "MultiWorkerMirroredStrategy"
            )
        self.count, self.index = context.num_replicas_in_sync, int(index)
        self._has_other_workers = self.count > 1 and self.count > len(
            context.strategy.extended.worker_devices
        )
        if not tf.distribute.has_strategy():
            self.name = "a call outside strategy.run"

    def exchange(self, x: tf.Tensor) -> tuple[tf.Tensor, Arrival]:
        route = self.partition._once(
            (_route, self.index), lambda: _route(self.partition, self.index)
        )

        def receive(x: tf.Tensor) -> tf.Tensor:
            offer = _with_rows(tf.gather(x, route.offered, axis=1), route.room)
            return tf.gather(_all_gather(offer), route.places, axis=1)

        def spread(terms: tf.Tensor, rows: np.ndarray, count: int) -> tf.Tensor:
            """Puts them into those rows among zeros. No row is there twice, so none is a sum."""
            sources = np.full(count, len(rows))
            sources[rows] = np.arange(len(rows))
            return tf.gather(_with_rows(terms, len(rows) + 1), sources, axis=1)

        def send_back(terms: tf.Tensor) -> tf.Tensor:
            terms = spread(tf.cast(terms, tf.float32), route.places, self.count * route.room)
            total = tf.distribute.get_replica_context().all_reduce("SUM", terms)
            own = total[:, self.index * route.room :][:, : len(route.offered)]
            return spread(tf.cast(own, x.dtype), route.offered, self.partition._rows)

        with_gradient = tf.custom_gradient(lambda x: (receive(x), send_back))
        received = with_gradient(x) if x.dtype.is_floating else receive(x)
        return x, lambda: received

    def concatenate(self, own: tf.Tensor, received: tf.Tensor) -> tf.Tensor:
        return tf.concat([own, received], 1)

    def run(self, convert: Convert, compute: Compute) -> Sequence[tf.Tensor]:
        pieces = convert()
        if not self._has_other_workers and all(x.shape[1] is not None for x in pieces.values()):
            return compute(self.checked(pieces))
        # A worker that failed while it traces would leave the others waiting. So it traces a
        # program that fits, and all fail when they run theirs.
        with tf.control_dependencies([self._assert_agreement(pieces)]):
            fitted = {x: _with_rows(tf.identity(pieces[x]), self.partition._rows) for x in pieces}
        q = pieces["q"]
        rows = tf.shape(q)[1] if q.shape[1] is None else q.shape[1]
        return [_with_rows(x, rows) for x in compute(fitted)]

    def _assert_agreement(self, pieces: Pieces) -> Any:
        rows, lengths = self.partition._rows, [tf.shape(x, tf.int64)[1] for x in pieces.values()]
        digest = int.from_bytes(self.partition._layout._digest[:7], "little")
        own = tf.stack([tf.reduce_min(lengths), tf.reduce_max(lengths), digest])
        return tf.debugging.assert_equal(
            _all_gather(own[:, None]),
            tf.constant([[rows], [rows], [digest]], tf.int64),
            f"every device must pass the same partition, and its {rows:,} rows of the sequence. "
            "The shortest pieces of the devices, the longest, and their layouts' digests follow.",
            summarize=3 * self.count,
        )
