"""The exchange inside `jax.shard_map`: a `ppermute` for each distance at which devices need keys.

All devices run one program, so whatever differs between them is a row of a table that all have.
JAX's all-to-all would send every pair of devices as much as the pair that needs most.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from blocksparse._backends.interface import Backend, Tables
from blocksparse._backends.jax.backend import Jax
from blocksparse._backends.jax.meshes import varying_alike
from blocksparse._fused.attention import attention_for
from blocksparse._layout import Layout
from blocksparse._layout.partition import Partition
from blocksparse._sharded.devices import Arrival, Devices
from blocksparse._structure.dealing import Deal, Keys


class _Shift(NamedTuple):
    pairs: list[tuple[int, int]]  # of a sender and a receiver
    blocks: slice  # of its message, among those of all shifts


class _Route(NamedTuple):
    shifts: list[_Shift]
    sent: np.ndarray  # [devices, blocks of all messages]; past the device's own where it has none
    places: np.ndarray  # [devices, most received]: of each needed block in all the messages


def _route(deal: Deal) -> _Route:
    (count, each), needs = deal.blocks.shape, deal.needs.tocoo()
    receiver, (sender, block) = needs.row.astype(np.int64), np.divmod(needs.col, each)
    distance, pair = (receiver - sender) % count, receiver * count + sender
    in_message = np.arange(len(pair)) - pair.searchsorted(pair)  # the pairs ascend
    widths = np.zeros(count, np.int64)
    np.maximum.at(widths, distance, in_message + 1)
    starts = widths.cumsum() - widths
    sent = np.full((count, widths.sum()), each, np.int32)
    places = np.full((count, deal.received_counts.max()), widths.sum(), np.int32)
    sent[sender, starts[distance] + in_message] = block
    places[receiver, np.arange(len(pair)) - receiver.searchsorted(receiver)] = (
        starts[distance] + in_message
    )
    shifts = [
        _Shift(
            [(int(x), int(x + n) % count) for x in np.unique(sender[distance == n])],
            slice(starts[n], starts[n] + widths[n]),
        )
        for n in np.flatnonzero(widths)
    ]
    return _Route(shifts, sent, places)


def _take(x: jax.Array, blocks: jax.Array) -> jax.Array:
    return jnp.take(x, blocks, axis=1, mode="fill", fill_value=0)


@jax.custom_vjp
def _messages(x: jax.Array, blocks: Sequence[jax.Array]) -> list[jax.Array]:
    return [_take(x, some) for some in blocks]


def _add_messages(kept: Any, terms: Sequence[jax.Array]) -> tuple[jax.Array, None]:
    """One after the other. A block may be in several, which a GPU would add up in any order."""
    without_columns, blocks = kept
    total = jnp.zeros((*without_columns.shape[:2], *terms[0].shape[2:]), jnp.float32)
    for some, term in zip(blocks, terms, strict=True):
        total = total.at[:, some].add(term.astype(jnp.float32), mode="drop")
    return total.astype(terms[0].dtype), None


_messages.defvjp(lambda x, blocks: (_messages(x, blocks), (x[:, :, :0], blocks)), _add_messages)


def _stacked(of_devices: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Padded to one shape. Nothing in a table points to the padding."""
    stacks = {}
    for name, like in {name: x for tables in of_devices for name, x in tables.items()}.items():
        given = {at: tables[name] for at, tables in enumerate(of_devices) if name in tables}
        shape = np.max([x.shape for x in given.values()], axis=0)
        stacks[name] = np.zeros((len(of_devices), *shape), like.dtype)
        for at, x in given.items():
            stacks[name][at][tuple(slice(n) for n in x.shape)] = x
    return stacks


class _WithOwnTables(Jax):
    """Runs any device's layout with the tables of the device that it finds itself on."""

    def __init__(self, partition: Partition, keys: Keys, index: jax.Array) -> None:
        self._partition, self._keys, self._index = partition, keys, index

    def tables(self, layout: Layout, tables: Tables) -> dict[str, jax.Array]:
        partition, keys = self._partition, self._keys
        layouts = (partition._layout_of(at, keys) for at in range(partition._count))
        stacks = partition._once((tables, keys), lambda: _stacked([*map(tables, layouts)]))
        return {name: jnp.asarray(x)[self._index] for name, x in stacks.items()}


class MeshAxis(Devices):
    def __init__(self, to: Backend, partition: Partition, group: Any) -> None:
        super().__init__(to, partition)
        self._axis = group
        self.count, self.index, self.name = 1, 0, "a call that names no mesh axis as its group"
        if group is None:
            return
        if not isinstance(group, str):
            raise TypeError(f"group must be the name of one axis of jax.shard_map, got {group!r}")
        try:
            self.count, self.index = jax.lax.psum(1, group), jax.lax.axis_index(group)
        except NameError:
            raise ValueError(
                f"group must be an axis of the jax.shard_map around this call, got {group!r}"
            ) from None
        self.name = f"the axis {group!r}"

    def exchange(self, x: jax.Array) -> tuple[jax.Array, Arrival]:
        """XLA itself runs a collective beside whatever does not depend on it."""
        deal, size = self.partition._deal, self.partition._layout.block_size
        route = self.partition._once(_route, lambda: _route(deal))
        sent, places = (jnp.asarray(table)[self.index] for table in (route.sent, route.places))
        # An array that all devices share gets a gradient from each, so its type must vary too.
        x = varying_alike({"x": jnp.asarray(x), "sent": sent})["x"]
        batch, _, *others = x.shape
        in_blocks = x.reshape(batch, deal.blocks.shape[1], size, *others)
        messages = _messages(in_blocks, [sent[shift.blocks] for shift in route.shifts])
        arrived = [
            jax.lax.ppermute(message, self._axis, shift.pairs)
            for message, shift in zip(messages, route.shifts, strict=True)
        ]
        received = _take(jnp.concatenate(arrived, 1), places)
        return x, lambda: received.reshape(batch, len(places) * size, *others)

    def concatenate(self, own: jax.Array, received: jax.Array) -> jax.Array:
        return jnp.concatenate([own, received], 1)

    def attention(self, keys: Keys, q: Any, k: Any, v: Any, **options: Any) -> Any:
        to = _WithOwnTables(self.partition, keys, self.index)
        attention = attention_for(__name__, lambda *_: to)
        return attention(q, k, v, self.partition._layout_of(0, keys), **options)
