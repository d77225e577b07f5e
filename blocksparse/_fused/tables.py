"""The tables of the fused op. src/kernels/common/sparsity/group_table.h gives their format."""

import numpy as np

from blocksparse._layout import Layout
from blocksparse._structure import bits
from blocksparse._structure.causal import causal_part, looks_ahead
from blocksparse._structure.structure import FULL, Structure

_GROUP_POSITIONS = 64
_SPARE = 2**32 - 1
# Of one head: their lines, their places along those, and their mask ids.
_Blocks = tuple[np.ndarray, np.ndarray, np.ndarray]


def _by_likeness(lines: np.ndarray, crosses: np.ndarray, count: int) -> np.ndarray:
    """An order of the lines in which those that share most of their blocks tend to be adjacent."""
    least_hash = np.full(count, _SPARE, np.uint32)
    np.minimum.at(least_hash, lines, (crosses.astype(np.uint32) + 1) * np.uint32(0x9E3779B1))
    return least_hash.argsort(kind="stable")


def _head_table(
    lines: np.ndarray, crosses: np.ndarray, ids: np.ndarray, order: np.ndarray, members: int
) -> np.ndarray:
    """Each `members` lines of `order` make a group."""
    group, member = np.divmod(order.argsort()[lines], members)
    places, entry = np.unique(group << 32 | crosses, return_inverse=True)
    counts = np.bincount(places >> 32, minlength=-(-len(order) // members))
    table = np.full((len(counts) + len(places), 2 + members), _SPARE, np.uint32)
    groups, entries = table[: len(counts)], table[len(counts) :]
    groups[:, 0], groups[:, 1] = len(counts) + counts.cumsum() - counts, counts
    groups[:, 2:].flat[: len(order)] = order
    entries[:, 0] = places & _SPARE
    entries[:, 1] = np.bincount(entry, np.where(ids == FULL, 1, 1 + 2**8) << member, len(places))
    entries[entry, 2 + member] = ids
    return table


def _groups(heads: list[_Blocks], count: int, members: int) -> np.ndarray:
    def tables(order: np.ndarray) -> list[np.ndarray]:
        return [_head_table(*blocks, order, members) for blocks in heads]

    chosen = tables(np.arange(count))
    if members > 1:
        # Neighbours stay together unless another order is clearly better, as for strides: they
        # are all there or all absent when an input is shorter than the layout.
        lines, crosses, _ = max(heads, key=lambda blocks: len(blocks[0]))
        other = tables(_by_likeness(lines, crosses, count))
        chosen = other if sum(map(len, other)) < 0.8 * sum(map(len, chosen)) else chosen
    table = _stack(chosen)
    groups = table[:, : -(-count // members)]
    groups[:] = groups[:, (-groups[..., 1].sum(axis=0, dtype=np.int64)).argsort(kind="stable")]
    return table


def _stack(tables: list[np.ndarray]) -> np.ndarray:
    stacked = np.full((len(tables), max(map(len, tables)), tables[0].shape[1]), _SPARE, np.uint32)
    for head, table in enumerate(tables):
        stacked[head, : len(table)] = table
    return stacked


def _build(layout: Layout, structure: Structure) -> dict[str, np.ndarray]:
    grid = structure.grid
    at, members = structure.coordinates(), _GROUP_POSITIONS // grid.block_size
    ends = structure.head_starts[1:-1]
    heads = list(
        zip(*(np.split(x, ends) for x in (at.query, at.key, structure.mask_ids)), strict=True)
    )
    masks = {"mask_bits": bits.as_bytes(structure.masks)} if len(structure.masks) else {}
    orders = {  # a spare slot's -1 wraps to _SPARE
        name: order.astype(np.uint32)
        for name, order in zip(("q_order", "k_order"), layout._orders or (), strict=False)
    }
    return {
        "rows": _stack(
            [_head_table(q, k, ids, np.arange(grid.q_blocks), 1) for q, k, ids in heads]
        ),
        "row_groups": _groups(heads, grid.q_blocks, members),
        "column_groups": _groups([(k, q, ids) for q, k, ids in heads], grid.k_blocks, members),
        **masks,
        **orders,
    }


def attention_inputs(layout: Layout) -> dict[str, np.ndarray]:
    """The tables, element masks and orders as the fused op takes them, by input name."""
    return layout._once("attention_inputs", lambda: _build(layout, layout._structure))


def has_later_keys(layout: Layout) -> bool:
    """If not, `causal` changes nothing, and needs no tables of its own."""
    return any(map(looks_ahead, layout._plan or [layout._as_pass]))


def causal_inputs(layout: Layout) -> dict[str, np.ndarray]:
    """The same, without the keys that come after their query."""
    return layout._once(
        "causal_inputs", lambda: _build(layout, causal_part(layout._structure, layout._orders))
    )
