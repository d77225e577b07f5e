"""The ways in which an AttentionCase's rows make sequences: the op's inputs, and their meaning."""

from dataclasses import dataclass

import numpy as np

NO_ROW = -1
GARBAGE = [2**63 - 1, -(2**63), 2**31, 2**32, 10**6]


@dataclass(frozen=True)
class Placed:
    """Rows are numbered through all samples, or pages, of a tensor."""

    options: dict
    layout_lengths: tuple[int, int]
    q_shape: tuple[int, int]  # samples and rows
    k_shape: tuple[int, int]
    queries: np.ndarray  # [sequences, n]: rows, or NO_ROW
    positions: np.ndarray  # of those; 0 for NO_ROW
    keys: np.ndarray  # [sequences, positions]: the row that is there, or NO_ROW
    first_keys: np.ndarray | int = 0  # [sequences]: the position of the first column of `keys`

    @property
    def key_positions(self):
        """In the shape of `keys`."""
        steps = np.indices(self.keys.shape)[1]
        return np.reshape(self.first_keys, (-1, 1)) + steps


def gathered(x, rows):
    """[sequences, n, ...] from [samples, rows, ...], with zeros for NO_ROW."""
    flat = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
    return np.concatenate([flat, np.zeros((1, *x.shape[2:]), x.dtype)])[rows]


def scattered(x, rows, shape, fill=0):
    """The reverse, with `fill` in the rows that no sequence has."""
    flat = np.full((shape[0] * shape[1], *x.shape[2:]), fill, x.dtype)
    flat[rows[rows != NO_ROW]] = x[rows != NO_ROW]
    return flat.reshape(*shape, *x.shape[2:])


def _query_rows(starts, counts, offsets):
    """Sequence s has counts[s] rows from starts[s] on, the first at the position offsets[s]."""
    steps = np.arange(counts.max(initial=0))
    positions = offsets[:, None] + steps
    exists = (steps < counts[:, None]) & (positions >= 0)
    return np.where(exists, starts[:, None] + steps, NO_ROW), np.where(exists, positions, 0)


def _key_rows(starts, counts, offsets):
    j = np.arange((offsets + counts).max(initial=0))
    exists = (offsets[:, None] <= j) & (j < (offsets + counts)[:, None])
    return np.where(exists, starts[:, None] + j - np.maximum(offsets, -counts)[:, None], NO_ROW)


def _samples(batch, length, offsets):
    return length * np.arange(batch), np.full(batch, length), np.broadcast_to(offsets, batch)


def _layout_lengths(case, queries, keys):
    return max(1, queries + case.spare_queries), max(1, keys + case.spare_keys)


def _random_offsets(case, rng, sequences):
    return rng.integers(0, case.spare_queries + 1, sequences if case.q_offset == "each" else 1)


@dataclass(frozen=True)
class Samples:
    """A sequence in each sample, whose keys start at position 0."""

    def place(self, case, rng):
        lengths, options = _layout_lengths(case, case.q_len, case.k_len), {}
        if case.q_offset or (lengths[0] == lengths[1] and case.q_len != case.k_len):
            options["q_offset"] = _random_offsets(case, rng, case.batch)
        return Placed(
            options,
            lengths,
            (case.batch, case.q_len),
            (case.batch, case.k_len),
            *_query_rows(*_samples(case.batch, case.q_len, options.get("q_offset", 0))),
            _key_rows(*_samples(case.batch, case.k_len, 0)),
        )


@dataclass(frozen=True)
class Shifted:
    """Each has one offset, or one for each sample. The layout holds just what they reach."""

    q_offset: tuple[int, ...]
    k_offset: tuple[int, ...]
    is_far: bool = False  # the reference starts at each sample's first key; not for a layout

    def place(self, case, rng):
        q_offset, k_offset = (np.array(x, np.int64) for x in (self.q_offset, self.k_offset))
        (batch,) = np.broadcast_shapes(q_offset.shape, k_offset.shape)
        batch = case.batch if batch == 1 else batch
        ends = (q_offset + case.q_len).max(initial=0), (k_offset + case.k_len).max(initial=0)
        first_keys = k_offset.clip(0) * self.is_far
        return Placed(
            {"q_offset": q_offset, "k_offset": k_offset},
            _layout_lengths(case, *map(int, ends)),
            (batch, case.q_len),
            (batch, case.k_len),
            *_query_rows(*_samples(batch, case.q_len, q_offset)),
            _key_rows(*_samples(batch, case.k_len, k_offset - first_keys)),
            first_keys,
        )


@dataclass(frozen=True)
class Packed:
    """Sequences of these lengths in one sample. The case's own lengths and batch do not count."""

    q_lengths: tuple[int, ...]
    k_lengths: tuple[int, ...] | None = None  # or the same
    padding: tuple[int, int] = (0, 0)  # rows of queries and of keys past the last bound

    def place(self, case, rng):
        q_counts = np.array(self.q_lengths, np.int64)
        k_counts = q_counts if self.k_lengths is None else np.array(self.k_lengths, np.int64)
        q_bounds, k_bounds = (np.append(0, x.cumsum()) for x in (q_counts, k_counts))
        options, zeros = {"q_bounds": q_bounds, "k_bounds": k_bounds}, np.zeros_like(q_counts)
        lengths = _layout_lengths(case, *(int(x.max(initial=0)) for x in (q_counts, k_counts)))
        if case.q_offset == "each":
            options["q_offset"] = rng.integers(0, lengths[0] - q_counts + 1)
        elif case.q_offset:
            options["q_offset"] = _random_offsets(case, rng, 1)
        return Placed(
            options,
            lengths,
            (1, q_bounds[-1] + self.padding[0]),
            (1, k_bounds[-1] + self.padding[1]),
            *_query_rows(q_bounds[:-1], q_counts, zeros + options.get("q_offset", 0)),
            _key_rows(k_bounds[:-1], k_counts, zeros),
        )


@dataclass(frozen=True)
class Paged:
    """A sample for each of `k_lengths`. The case's own k_len and batch do not count."""

    k_lengths: tuple[int, ...]
    page_blocks: int = 1
    missing: float = 0.0  # the share of negative pages
    shared_pages: int = 0  # at the start of every sample
    spare_entries: int = 1  # of the table, past the longest sample; all unused ones hold garbage

    def place(self, case, rng):
        counts, size = np.array(self.k_lengths, np.int64), self.page_blocks * case.block_size
        batch, longest = len(counts), int(counts.max(initial=0))
        width = -(-longest // size) + self.spare_entries
        pages = batch * width + 2
        table = rng.permutation(pages)[2:].reshape(batch, width)
        table[:, : self.shared_pages] = table[:1, : self.shared_pages]
        absent = rng.choice([-1, -2, -(2**32), -(2**63)], table.shape)
        table = np.where(rng.random(table.shape) < self.missing, absent, table)

        j = np.arange(longest)
        page = table[:, j // size]
        exists = (j < counts[:, None]) & (page >= 0)
        unused = size * np.arange(width) >= counts[:, None]
        table = np.where(unused, rng.choice([*GARBAGE, pages], table.shape), table)
        offsets = _random_offsets(case, rng, batch)
        return Placed(
            {"page_table": table, "k_lengths": counts, "q_offset": offsets},
            _layout_lengths(case, case.q_len, longest),
            (batch, case.q_len),
            (pages, size),
            *_query_rows(*_samples(batch, case.q_len, offsets)),
            np.where(exists, page.clip(0) * size + j % size, NO_ROW),
        )
