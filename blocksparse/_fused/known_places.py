"""Checks the offsets, bounds and pages that the host knows. A GPU could only answer with NaN.

The rules are those of src/kernels/cpu/checks/sequences.cc, for whichever of the values are known,
but they cover the pages that no query reads too.
Values of the wrong shape are left to the op.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blocksparse._backends.interface import Backend, Tensor
from blocksparse._checks import MAX_LENGTH, whole_number
from blocksparse._layout import Layout

_LEAST_OFFSET = -(2**63)


def _leading_sizes(shape: list[Any] | None) -> list[int | None]:
    """The first two, with None for one that is not known."""
    return [n if isinstance(n, int) else None for n in [*(shape or []), None, None][:2]]


def _check_offsets(name: str, offsets: Any, least: int, most: Any) -> None:
    """`offsets` is an int, which may be symbolic, or an array. So is `most`."""
    if isinstance(offsets, int) and isinstance(most, int):
        if least == _LEAST_OFFSET and offsets > most:
            raise ValueError(f"{name} must be at most {most}, got {offsets}")
        whole_number(name, offsets, least, most)
    elif np.ndim(offsets) <= 1 and (
        np.size(offsets) == 1 or np.size(most) in (1, np.size(offsets))
    ):
        offsets, most = np.broadcast_arrays(offsets, most)
        for at in np.flatnonzero((offsets < least) | (offsets > most))[:1]:
            _check_offsets(name, int(offsets.flat[at]), least, int(most.flat[at]))


def _lengths(bounds: Any, rows: int | None, limit: int, kind: str) -> np.ndarray | None:
    """Of packed sequences. `kind` is "queries" or "keys"."""
    if np.ndim(bounds) != 1 or len(bounds) == 0:
        return None
    if bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start with 0, got {bounds[0]}")
    starts, ends = bounds[:-1], bounds[1:]
    for at in np.flatnonzero((ends < starts) | (rows is not None and ends > rows))[:1]:
        most = "" if rows is None else f" to at most the {rows} {kind}"
        raise ValueError(
            f"cu_seqlens must ascend from 0{most}, but sequence {at} runs from {starts[at]} to "
            f"{ends[at]}"
        )
    lengths = ends - starts
    for at in np.flatnonzero(lengths > limit)[:1]:
        raise ValueError(
            f"cu_seqlens gives sequence {at} {lengths[at]} {kind}, but the layout has {limit}"
        )
    return lengths


def _check_pages(
    table: Any, lengths: Any, columns: int | None, pool: list[int | None], limit: int
) -> None:
    pages, page_size = pool
    if np.ndim(lengths) != 1 or not page_size:
        return
    limit = limit if columns is None else min(limit, columns * page_size)
    for length in lengths[(lengths < 0) | (lengths > limit)][:1]:
        raise ValueError(
            f"k_lengths must be from 0 to {limit}, as many keys as both the layout and a row of "
            f"page_table hold, got {length}"
        )
    if np.ndim(table) == 2 and len(table) == len(lengths) and pages is not None:
        in_use = np.arange(table.shape[1]) * page_size < lengths[:, None]
        for sample, column in np.argwhere(in_use & (table >= pages))[:1]:
            raise ValueError(
                f"page_table[{sample}, {column}] must be one of the {pages} pages of k, or "
                f"negative for none, got {table[sample, column]}"
            )


def check(
    to: Backend, given: Mapping[str, Any], inputs: Mapping[str, Tensor], layout: Layout | None
) -> None:
    """`given` has the user's values, and `inputs` the op's, both by the op's names."""
    known = {name: to.known_integers(value) for name, value in given.items()}
    if all(value is None for value in known.values()):
        return
    q_sizes, k_sizes = (_leading_sizes(to.shape(inputs[name])) for name in "qk")
    most_queries, most_keys = (MAX_LENGTH, MAX_LENGTH) if layout is None else layout._lengths
    if known.get("k_lengths") is not None:
        columns = _leading_sizes(to.shape(inputs["page_table"]))[1]
        _check_pages(known["page_table"], known["k_lengths"], columns, k_sizes, most_keys)

    least = _LEAST_OFFSET if "k_offset" in given else 0
    for side, kind, rows, limit in (
        ("q", "queries", q_sizes[1], most_queries),
        ("k", "keys", k_sizes[1], most_keys),
    ):
        lengths: Any = rows
        if "q_bounds" in given:
            bounds = known[f"{side}_bounds"]
            lengths = None if bounds is None else _lengths(bounds, rows, limit, kind)
        elif least == 0 and rows is not None and rows > limit:
            continue  # the op says that it is too long
        offsets = known.get(f"{side}_offset")
        if offsets is not None:
            most = limit if lengths is None else limit - lengths
            _check_offsets(f"{side}_offset", offsets, least, most)
