"""A cache that holds only the keys that later queries can still see.

Keys lie in pages by their true positions, so every option means what it does without a cache. Up
to a block of new rows are written in place. More could overwrite what the first of them see, so
they get pages of their own for the call, of which the cache then keeps some.
"""

from collections.abc import Sequence

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, host, pages, rows, values
from blocksparse._keras.host import ops_for, shape
from blocksparse._keras.steps import Cache, Step
from blocksparse._layout import Layout

_SPOILT = -1  # as the next index, after a call that gave NaN


def _refuse_or_poison(start: Tensor, expected: Tensor) -> Tensor | None:
    """Index 0 begins a new text."""
    ops = ops_for(expected)
    is_in_order = ops.logical_or(ops.equal(start, expected), ops.equal(start, 0))
    known = [values.known(x) for x in (is_in_order, start, expected)]
    if known[0] is None or known[1] is None or known[2] is None:
        return ops.where(is_in_order, 1.0, float("nan"))
    if not known[0].all():
        raise ValueError(
            "calls with a rolling cache must come in order: cache_update_index must be "
            f"{known[2].tolist()}, or 0 to begin anew, got {known[1].tolist()}"
        )
    return None


def _from_the_first(real: Tensor, has_begun: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and the keys that take a position, if only left padding takes none."""
    skipped = ops_for(real).where(has_begun, 0, rows.leading_padding(real))
    return rows.numbered(-skipped, query) >= 0, rows.numbered(-skipped, real) >= 0


class InRollingCache(Step):
    """The cache has keys, values and which are real; and each sample's padding and next index."""

    cache: Cache

    def __init__(
        self,
        cache: Cache,
        index: Tensor,
        real: Tensor,
        poisons: Sequence[Tensor],
        counted: Sequence[Tensor],
        shifted: Tensor,
        layout: Layout,
        max_length: int,
    ) -> None:
        """`shifted` is the queries, if only left padding is skipped. Else it is None."""
        self._size, self._pages = layout.block_size, pages.page_count(layout, max_length)
        if cache[0].shape[1] not in (None, self._pages * self._size):
            raise ValueError(
                f"a rolling cache of this layer has {self._pages * self._size} rows, got "
                f"{cache[0].shape[1]}; take it from this layer's empty_cache"
            )
        ops, (batch, count) = ops_for(real), shape(real)
        start, outside = arguments.start_and_poison(index, max_length - count, real)
        found = outside, _refuse_or_poison(start, cache[4])
        padding = ops.where(ops.equal(start, 0), 0, cache[3])
        self._first = ops.maximum(start - padding, 0)  # the position of the first row to write
        if shifted is not None:
            counted = _from_the_first(real, self._first > 0, shifted)
        super().__init__([*poisons, *(x for x in found if x is not None)], counted)
        taken = count if counted[1] is None else self.keys.count
        padding, self._length = padding + count - taken, self._first + taken
        self.options = {"k_lengths": self._length, "q_offset": self._first}

        next_index = ops.zeros_like(cache[4]) + start + count
        for poison in self.poisons:
            next_index = ops.where(ops.isnan(ops.reshape(poison, (-1,))), _SPOILT, next_index)
        self._real, self.cache = real, (*cache[:3], padding, next_index)
        self._is_batch_known = isinstance(batch, int)
        constants = pages.constants(max_length, batch if self._is_batch_known else 1)
        self._constants = backend_of(cache[0]).tables(layout, constants)
        self._pages_of_blocks = (
            pages.page_of_each_block(layout, max_length)
            if host.is_array(real)
            else ops.convert_to_tensor(self._constants["pages"])
        )

    def _page_of(self, blocks: Tensor) -> Tensor:
        ops, known = ops_for(blocks), self._pages_of_blocks
        return ops.take(known, ops.minimum(blocks, known.shape[0] - 1))

    def _in_pages(self, x: Tensor) -> Tensor:
        """`[batch, pages, size, ...]`"""
        batch, length = shape(x)[:2]
        return ops_for(x).reshape(x, (batch, length // self._size, self._size, *x.shape[2:]))

    def _with_pages(self, stores: Cache, chosen: Tensor) -> Cache:
        """Of `[batch, rows, ...]`, each sample's `chosen` pages."""
        batch, count = shape(chosen)
        return tuple(
            ops_for(x).reshape(
                rows.taken(self._in_pages(x), chosen), (batch, count * self._size, *x.shape[2:])
            )
            for x in stores
        )

    def _write_in_place(self, news: Cache) -> tuple[Cache, Cache, Tensor]:
        """Returns what the op reads, what the cache keeps, and the page table."""
        positions = rows.numbered(self._first, news[0])
        places = self._page_of(positions // self._size) * self._size + positions % self._size
        stores = rows.written(self.cache[:3], places, news)
        return stores, stores, self._constants["page_table"]

    def _write_beside(self, news: Cache) -> tuple[Cache, Cache, Tensor]:
        """As `_write_in_place`, for any number of rows."""
        ops, size, like = ops_for(self._first), self._size, self._first
        own = rows.counting(self._pages, like)
        batch, count = shape(news[0])[:2]
        added = (count + size - 1) // size + 1
        first_block = self._first[:, None] // size
        # Each added page starts as a copy of the one that is partly filled. The first needs that.
        chosen = [
            ops.broadcast_to(own, (batch, self._pages)),
            ops.broadcast_to(self._page_of(first_block), (batch, added)),
        ]
        stores = self._with_pages(self.cache[:3], ops.concatenate(chosen, axis=1))
        places = rows.numbered(self._pages * size + self._first % size, news[0])
        stores = rows.written(stores, places, news)

        pages_of_blocks, new_pages = self._pages_of_blocks, rows.counting(added, like)
        nth = rows.counting(pages_of_blocks.shape[0], like) - first_block
        page_table = ops.where((nth >= 0) & (nth < added), self._pages + nth, pages_of_blocks)
        page_table += rows.samples(first_block) * (self._pages + added)

        # A page of the cache takes the last new block that is meant for it, if there is one.
        blocks = first_block + new_pages
        meant = ops.where(blocks * size < self._length[:, None], self._page_of(blocks), -1)
        sources = ops.where(
            ops.equal(meant[:, :, None], own), self._pages + new_pages[:, None], own
        )
        return stores, self._with_pages(stores, ops.max(sources, axis=1)), page_table

    def keys_and_values(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        (k, v, real), count = map(self.keys.moved, (k, v, self._real)), shape(k)[1]
        is_short = isinstance(count, int) and count <= self._size
        write = self._write_in_place if is_short and self._is_batch_known else self._write_beside
        stores, kept, page_table = write((k, v, real))
        self.cache = (*kept, *self.cache[3:])
        k, v, real = (ops_for(x).reshape(x, (-1, self._size, *x.shape[2:])) for x in stores)
        self.options |= {"key_mask": real, "page_table": page_table}
        return k, v
