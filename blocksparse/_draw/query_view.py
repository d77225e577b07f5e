"""What one query sees of a grid of tokens."""

import math

import numpy as np

from blocksparse._draw.overview import seen_by
from blocksparse._draw.panel import Panel, head_panel
from blocksparse._structure.from_arrays import from_element_mask
from blocksparse._structure.passes import TokenGrid
from blocksparse._structure.structure import Structure


def query_panels(structure: Structure, head: int, token_grid: TokenGrid) -> list[Panel]:
    """For the query in the middle: the planes through it that hold the last axis."""
    shape, prefix = token_grid
    middle = int(np.ravel_multi_index([n // 2 for n in shape], shape))
    query = min(prefix + middle, structure.grid.q_len - 1)
    if query < prefix:
        return []
    at = [int(n) for n in np.unravel_index(query - prefix, shape)]
    keys = seen_by(structure, head, query)
    seen = np.zeros(math.prod(shape), bool)
    seen[: max(0, len(keys) - prefix)] = keys[prefix : prefix + len(seen)]
    seen = seen.reshape(shape)

    count, before, last = int(keys.sum()), int(keys[:prefix].sum()), len(shape) - 1
    heading = f"query {tuple(at) if last else at[0]}\nsees {count:,} key{'s' * (count != 1)}"
    heading += f", {before:,} in the prefix" if before else ""
    after = int(keys[prefix + seen.size :].sum())
    heading += f", {after:,} in the suffix" if after else ""

    def panel(plane: np.ndarray, label: str, row: int) -> Panel:
        more = {"labels": (label, f"axis {last}"), "ring": (row, at[last])}
        return head_panel(from_element_mask(plane, 8), 0, "keys", heading, **more)

    if last == 0:
        return [panel(seen[None], "", 0)]
    return [
        panel(
            np.moveaxis(seen, axis, -2)[tuple(np.delete(at, [axis, last]))],
            f"axis {axis}",
            at[axis],
        )
        for axis in reversed(range(last))
    ]
