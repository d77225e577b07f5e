"""An AttentionCase whose blocks come from a selection."""

from dataclasses import dataclass

import numpy as np

from tests.support.attention_cases import AttentionCase, Selected
from tests.support.placements import NO_ROW

# "wild" ids repeat and may name no block, "ascending" ones are as top_blocks gives them, and
# "local" ones change slowly from row to row, so that rows share tiles.
ID_KINDS = ("wild", "ascending", "local")
NO_BLOCKS = [-1, -2, -(2**31), 2**31 - 1, 2**21, 2**24, 2**26, 2**29]


@dataclass(frozen=True)
class SelectionCase(AttentionCase):
    """Not for `Packed`. `shared`, `density` and `pattern` do not count."""

    causal: bool = False
    per_query: bool = False
    count: int = 3
    id_heads: str = "heads"  # or "kv_heads", or "one"
    shared_ids: bool = False  # by all samples
    ids: str = "wild"  # one of ID_KINDS
    scramble: int = 0  # if not 0, a seed by which the same ids are repeated and shuffled

    @property
    def _queries_per_row(self):
        return 1 if self.per_query else self.block_size

    def _ids(self, placed):
        rng = np.random.default_rng(self.seed + 1)
        samples = 1 if self.shared_ids else len(placed.keys)
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "one": 1}[self.id_heads]
        shape = samples, -(-self.q_len // self._queries_per_row), heads, self.count

        # Around each sample's own keys, and a block past either end.
        positions = np.ma.array(placed.key_positions, mask=placed.keys == NO_ROW)
        low = np.ma.filled(positions.min(axis=1), 0) if positions.size else np.zeros(samples, int)
        low = np.resize(low, samples)[:, None, None, None] // self.block_size
        span = int(positions.count(axis=1).max(initial=0)) // self.block_size + 3
        ids = rng.integers(0, span, shape)
        if self.ids == "local":
            ids = np.where(rng.random(shape) < 0.85, ids[:, :1], ids)
        ids += low - 1
        if self.ids == "wild":
            ids = np.where(rng.random(shape) < 0.15, rng.choice(NO_BLOCKS, shape), ids)
        if self.ids == "ascending":
            ids.sort(axis=3)
            ids[..., 1:][np.diff(ids, axis=3) == 0] = -1
            ids = np.sort(ids.astype(np.uint32), axis=3).astype(np.int32)
        if self.scramble:
            rng = np.random.default_rng(self.scramble)
            more = rng.permuted(ids, axis=3)[..., :2], rng.choice(NO_BLOCKS, (*shape[:3], 1))
            ids = rng.permuted(np.concatenate([ids, *more], axis=3), axis=3)
        return ids

    def _sparsity(self, placed):
        ids, j = self._ids(placed), placed.key_positions
        key_blocks = j[:, None, None, None] // self.block_size
        chosen = (ids[..., None] == key_blocks).any(axis=3)  # [sequences, rows, heads, keys]
        allowed = chosen[:, np.arange(placed.queries.shape[1]) // self._queries_per_row]
        allowed = allowed.swapaxes(1, 2).repeat(self.heads // ids.shape[2], axis=1)
        if self.causal:
            allowed = allowed & (j[:, None, None] <= placed.positions[:, None, :, None])
        selected = Selected(ids, self.block_size, self.causal, self.per_query)
        return selected, allowed, chosen.any(axis=(1, 2))

    def _options(self, rng, placed):
        needs_offset = self.causal and self.q_len != self.k_len
        first = {"q_offset": np.zeros(1, np.int64)} if needs_offset else {}
        return first | super()._options(rng, placed)
