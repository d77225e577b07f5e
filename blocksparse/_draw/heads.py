"""Which heads are alike, and what to call them."""

import numpy as np

from blocksparse._structure.structure import Structure


def _name(heads: list[int]) -> str:
    """Short enough for a narrow panel."""
    if len(heads) <= 3:
        return f"head{'s' * (len(heads) > 1)} {', '.join(map(str, heads))}"
    steps = set(np.diff(heads).tolist())
    if steps == {1}:
        return f"heads {heads[0]} to {heads[-1]}"
    end = f", ..., {heads[-1]}" if len(steps) == 1 else f" and {len(heads) - 2} more"
    return f"heads {heads[0]}, {heads[1]}{end}"


def distinct_heads(structure: Structure) -> dict[int, str]:
    """The first head of each kind, with a name for all of that kind; "" if there is one kind."""
    counts = np.diff(structure.row_starts).reshape(structure.grid.heads, -1)
    kinds: dict[tuple[bytes, ...], list[int]] = {}
    for head, rows in enumerate(counts):
        own = slice(*structure.head_starts[head : head + 2])
        arrays = rows, structure.key_blocks[own], structure.mask_ids[own]
        kinds.setdefault(tuple(array.tobytes() for array in arrays), []).append(head)
    return {heads[0]: _name(heads) if len(kinds) > 1 else "" for heads in kinds.values()}
