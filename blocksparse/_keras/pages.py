"""Which page of a rolling cache holds each block of keys. A page is as long as a block."""

import functools
import heapq

import numpy as np

from blocksparse._backends.interface import Tables, untraced
from blocksparse._layout import Layout


def _assign(layout: Layout, max_length: int) -> np.ndarray:
    blocks = -(-max_length // layout.block_size)
    at = layout._structure.coordinates()
    at = at.take((at.query < blocks) & (at.key < blocks))
    last_use = np.arange(blocks)
    np.maximum.at(last_use, at.key, at.query)
    pages, in_use = np.empty(blocks, np.int32), list[tuple[int, int]]()  # (last use, page)
    for block, last in enumerate(last_use.tolist()):
        # One block late, so that rows which cross into a new block overwrite nothing they see.
        is_free = in_use and in_use[0][0] < block - 1
        page = pages[block] = heapq.heappop(in_use)[1] if is_free else len(in_use)
        heapq.heappush(in_use, (last, page))
    return pages


def page_of_each_block(layout: Layout, max_length: int) -> np.ndarray:
    """A page is used again once no later query sees its block."""
    return layout._once(("pages", max_length), lambda: _assign(layout, max_length))


@untraced
def page_count(layout: Layout, max_length: int) -> int:
    pages = page_of_each_block(layout, max_length)
    return layout._once(("page count", max_length), lambda: int(pages.max()) + 1)


@functools.cache  # a backend keeps the tensors by this function's identity
def constants(max_length: int, batch: int) -> Tables:
    """The op's `page_table` is a constant, so that no step takes time by its size."""

    @untraced
    def arrays(layout: Layout) -> dict[str, np.ndarray]:
        pages = page_of_each_block(layout, max_length)
        first_pages = np.arange(batch, dtype=np.int64)[:, None] * page_count(layout, max_length)
        return {"pages": pages, "page_table": first_pages + pages}

    return arrays
