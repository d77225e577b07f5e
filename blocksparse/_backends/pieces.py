"""How a call of an op is cut into pieces for several devices, by the names of its operands' axes.

Each device gets its samples, its heads and its queries, and all the keys of those.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from blocksparse._backends.ops import Tensor

BATCH, HEADS, QUERIES = "batch", "heads", "q_len"
UNNAMED = "_"
FAR = 2**30  # an offset beyond this means what this means, and adding a row to it fits 32 bits
# Key heads serve runs of query heads, and ids serve runs of queries, so they are cut with those.
_CUT_WITH = {"kv_heads": HEADS, "block_heads": HEADS, "block_rows": QUERIES, "rows": QUERIES}

Axes = tuple[str, ...]


def cut_as(axis: str) -> str:
    return _CUT_WITH.get(axis, axis)


def unless_broadcast(axes: Sequence[str], shape: Sequence[Any]) -> Axes:
    return tuple(
        UNNAMED if axis.endswith("?") and size == 1 else axis.rstrip("?")
        for axis, size in zip(axes, shape, strict=True)
    )


def query_units(q_len: int, inputs: Collection[str], attributes: Mapping[str, Any]) -> int:
    """Into how many equal runs the queries fall. A piece must be made of whole ones."""
    if "q_order" in inputs:  # its blocks mix queries from everywhere
        return 1
    if attributes.get("per_query", 1):
        return q_len
    return 1 if q_len % attributes["block_size"] else q_len // attributes["block_size"]


def places_of_queries(
    math: Any, whole: Mapping[str, Tensor], q_len: int, start: Tensor, count: int
) -> dict[str, Tensor]:
    """The `q_offset` and `q_bounds` for `count` of the `q_len` rows, from the row `start[0]` on."""
    offset = whole["q_offset"].clip(-FAR, FAR) if "q_offset" in whole else 0
    if "q_bounds" not in whole:
        return {"q_offset": offset + start}
    bounds = whole["q_bounds"]
    begins, ends = bounds[:-1], bounds[1:]
    # Bad bounds stay as they are, for the op to refuse on every device.
    are_sound = (bounds[0] == 0) & (begins <= ends).all() & (bounds[-1] <= q_len)
    return {
        "q_offset": offset + math.minimum(math.maximum(start, begins), ends) - begins,
        "q_bounds": math.where(are_sound, (bounds - start).clip(0, count), bounds),
    }
