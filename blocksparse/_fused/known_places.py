"""Gives the offsets, bounds and pages that the host knows to the kernels' own checks of them.

A GPU could only answer with NaN. Values of the wrong shape are left to the op.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from blocksparse import _kernels
from blocksparse._backends.interface import Backend, Tensor
from blocksparse._checks import MAX_LENGTH, whole_number
from blocksparse._layout import Layout


def _leading_sizes(shape: list[Any] | None) -> list[int | None]:
    """The first two, with None for one that is not known."""
    return [n if isinstance(n, int) else None for n in [*(shape or []), None, None][:2]]


def _vector(known: Any) -> list[int] | None:
    return known.tolist() if isinstance(known, np.ndarray) and known.ndim == 1 else None


def check(
    to: Backend, given: Mapping[str, Any], inputs: Mapping[str, Tensor], layout: Layout | None
) -> None:
    """`given` has the user's values, and `inputs` the op's, both by the op's names."""
    known = {name: to.known_integers(value) for name, value in given.items()}
    if all(value is None for value in known.values()):
        return
    sizes = {side: _leading_sizes(to.shape(inputs[side])) for side in "qk"}
    limits = (MAX_LENGTH, MAX_LENGTH) if layout is None else layout._lengths
    rules = {"has_layout": layout is not None, "allows_negative_offsets": "k_offset" in given}
    for side, limit in zip("qk", limits, strict=True):
        offsets: Any = known.get(f"{side}_offset")
        rows = sizes[side][1]
        if bounds := _vector(known.get(f"{side}_bounds")):
            rows = bounds[-1] if rows is None else rows
        elif rows is None or "q_bounds" in given:
            rows = 0  # which leaves the offsets the most room
        elif rows > limit and "k_offset" not in given:
            continue  # the op says that it is too long
        if isinstance(offsets, int) and not bounds and not to.can_warn():
            # A compiler cannot trace into native code, and these ints may be symbolic.
            whole_number(f"{side}_offset", offsets, -(2**63) * ("k_offset" in given), limit - rows)
        elif offsets is not None or bounds:
            offsets = _vector(np.atleast_1d(0 if offsets is None else offsets))
            _kernels.check_side(rows, limit, offsets or [], bounds or [], side == "k", **rules)

    pages, page_size = sizes["k"]
    if (lengths := _vector(known.get("k_lengths"))) and page_size:
        columns = _leading_sizes(to.shape(inputs["page_table"]))[1]
        limit = limits[1] if columns is None else min(limits[1], columns * page_size)
        table: Any = known["page_table"]
        if pages is None or np.shape(table) != (len(lengths), columns):
            table = None
        _kernels.check_pages(lengths, limit, layout is not None, table, pages or 0, page_size)
