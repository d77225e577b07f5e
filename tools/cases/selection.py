"""AttentionCases whose blocks come from a selection or are all there, and cases of choosing."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from blocksparse._kernels import FORMAT_VERSION
from tools.cases.attention import AttentionCase, Dense, Selected
from tools.cases.biases import Biases
from tools.cases.masks import Mask
from tools.cases.placements import NO_ROW, Packed, Paged, Shifted

# "wild" ids repeat and may name no block, "ascending" ones are as top_blocks gives them, and
# "local" ones change slowly from row to row, so that rows share tiles.
ID_KINDS = ("wild", "ascending", "local")
NO_BLOCKS = [-1, -2, -(2**31), 2**31 - 1, 2**21, 2**24, 2**26, 2**29]


@dataclass(frozen=True)
class SelectionCase(AttentionCase):
    """`Packed` needs `per_query`. `shared`, `density` and `pattern` do not count."""

    causal: bool = False
    per_query: bool = False
    count: int = 3
    id_heads: str = "heads"  # or "kv_heads", or "one"
    shared_ids: bool = False  # by all samples
    ids: str = "wild"  # one of ID_KINDS
    scramble: int = 0  # if not 0, a seed by which the same ids are repeated and shuffled
    spare_ids: int = 0  # of -1 at the end of each row; `scramble` adds 3 ids too

    @property
    def _queries_per_row(self):
        return 1 if self.per_query else self.block_size

    def _ids(self, placed):
        rng = np.random.default_rng(self.seed + 1)
        samples = 1 if self.shared_ids else placed.q_shape[0]
        heads = {"heads": self.heads, "kv_heads": self.kv_heads, "one": 1}[self.id_heads]
        shape = samples, -(-placed.q_shape[1] // self._queries_per_row), heads, self.count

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
        return np.pad(ids, [(0, 0)] * 3 + [(0, self.spare_ids)], constant_values=-1)

    def _sparsity(self, placed):
        ids, j = self._ids(placed), placed.key_positions
        key_blocks = j[:, None, None, None] // self.block_size
        chosen = (ids[..., None] == key_blocks).any(axis=3)  # [sequences, rows, heads, keys]
        rows = np.arange(placed.queries.shape[1]) // self._queries_per_row
        if isinstance(self.placement, Packed):
            rows = placed.queries.clip(0)
        allowed = chosen[np.arange(len(chosen))[:, None], rows]
        allowed = allowed.swapaxes(1, 2).repeat(self.heads // ids.shape[2], axis=1)
        if self.causal:
            allowed = allowed & (j[:, None, None] <= placed.positions[:, None, :, None])
        selected = Selected(ids, self.block_size, self.causal, self.per_query)
        return selected, allowed, chosen.any(axis=(1, 2))

    def _options(self, rng, placed):
        needs_offset = self.causal and placed.q_shape[1] != placed.k_shape[1]
        first = {"q_offset": np.zeros(1, np.int64)} if needs_offset else {}
        return first | super()._options(rng, placed)


@dataclass(frozen=True)
class DenseCase(SelectionCase):
    """Without a layout. Of a selection's fields, only `causal` counts."""

    def _sparsity(self, placed):
        i, j = placed.positions[:, None, :, None], placed.key_positions[:, None, None]
        allowed = (j <= i) | (not self.causal)
        return Dense(self.block_size, self.causal), allowed, np.ones(placed.keys.shape, bool)


PerQuery = partial(SelectionCase, per_query=True, causal=True)
_MASKED = {"batch": 2, "key_mask": True, "scale": 0.8, "count": 2, "group": 1}
_LAST = 2**24

# Cases with so few ids that a GPU gathers the queries of each key block, forward and backward.
GATHERED = {
    "block 8": PerQuery(8, 260, 260, 64, 64, "bfloat16", count=2, group=2),
    "block 16": PerQuery(16, 300, 300, 64, 64, "float16", count=2, group=1, softcap=3.0),
    "block 32": PerQuery(32, 150, 500, 64, 64, "bfloat16", causal=False, ids="local"),
    "block 64": PerQuery(64, 600, 600, 64, 64, "bfloat16", group=1, ids="ascending"),
    "wide, block 8": PerQuery(8, 260, 260, 128, 128, "float16", count=2, group=2),
    "wide, block 16": PerQuery(16, 250, 300, 72, 128, "bfloat16", count=2, group=1, softcap=3.0),
    "wide, block 32": PerQuery(32, 150, 400, 128, 40, "bfloat16", count=2, causal=False),
    "wide, block 64": PerQuery(64, 400, 400, 128, 128, "float16", count=2, group=1),
    "float32": PerQuery(32, 300, 300, 64, 48, count=2, group=1, softcap=3.0),
    "float32, block 8": PerQuery(8, 300, 128, 8, 24, count=1, group=2, causal=False),
    "ids of key heads": PerQuery(
        32, 200, 200, 16, 16, "float16", count=1, kv_heads=2, group=3, id_heads="kv_heads"
    ),
    "the same ids for all": PerQuery(
        32, 200, 200, 16, 16, count=1, batch=2, kv_heads=2, id_heads="one", shared_ids=True
    ),
    "strides": PerQuery(32, 300, 300, 32, 32, "bfloat16", count=2, memory="heads first"),
    "long lists": PerQuery(64, 2500, 192, 8, 8, "float16", count=1, group=3, causal=False),
    **{
        name: PerQuery(32, 200, 300, 32, 32, "float16", placement=placement, **_MASKED)
        for name, placement in {
            "left padding": Shifted((-37, 0), (-37, 0)),
            "dropped keys": Shifted((175, 230), (83, 64)),
            "opposite signs": Shifted((-1, 70), (43, -71)),
            "only padding": Shifted((-200, 3), (2, -(2**63))),
            "far": Shifted((_LAST - 200, 10**6 + 51), (_LAST - 301, 10**6 + 3), is_far=True),
        }.items()
    },
}

_FEW = {"kv_heads": 2, "group": 6, "count": 5, "key_mask": True}
_CUT = Shifted((-3, 50), (-13, 21))

# The CPU's gathering kernel with what it reads cell by cell, and with its fewest queries.
GATHERED_ON_THE_CPU = {
    "mask": PerQuery(64, 70, 150, 21, 7, batch=2, placement=_CUT, mask=Mask()),
    "bias": PerQuery(8, 90, 45, batch=2, placement=_CUT, biases=Biases(5, broadcast=())),
    "narrow bias and mask in a pack": PerQuery(
        *(32, 70, 90, 40, 24, "bfloat16"),
        placement=Packed((70, 0, 19), (90, 5, 33), padding=(3, 9)),
        biases=Biases(broadcast=(1,), narrow=True),
        mask=Mask((1,)),
    ),
    "few queries with a mask": PerQuery(16, 4, 99, 21, 40, "bfloat16", mask=Mask(), **_FEW),
    "few queries with pages": PerQuery(
        16, 5, 200, 64, 7, "float16", placement=Paged((200, 45), missing=0.2), **_FEW
    ),
}


@dataclass(frozen=True)
class ChoosingCase:
    """`top_blocks` for each of the last queries, in blocks of 8. All its scores are exact."""

    q_len: int
    k_len: int
    d: int
    count: int
    causal: bool = True
    kv_heads: int = 1
    group: int = 1
    most: int = 20  # of an element of q. The less, the more scores tie.
    run_length: int = 0  # if not 0, about that of segments, whose ids recur in any order
    hidden: float = 0.0  # the share of the keys
    seed: int = 0

    def _inputs(self):
        rng = np.random.default_rng(self.seed)
        heads = self.kv_heads * self.group
        q = rng.integers(-self.most, self.most + 1, (1, self.q_len, heads, self.d))
        # The mean of up to 8 such keys is a whole number.
        k = 840 * rng.integers(-3, 4, (1, self.k_len, self.kv_heads, self.d))
        inputs = {"q": np.float32(q), "k": np.float32(k)}
        inputs["q_offset"] = np.array([self.k_len - self.q_len])
        if self.hidden:
            inputs["key_mask"] = rng.random((1, self.k_len)) >= self.hidden
            inputs["k"][~inputs["key_mask"]] = np.nan
        if self.run_length:
            runs = np.cumsum(rng.random(self.k_len) < 1 / self.run_length)
            ids = rng.integers(-2, 3, runs[-1] + 1)[None, runs]
            inputs |= {"q_segments": ids[:, -self.q_len :], "k_segments": ids}
        return inputs

    def _best(self, inputs):
        i, j = np.arange(self.k_len - self.q_len, self.k_len)[:, None], np.arange(self.k_len)
        seen = ((j <= i) | (not self.causal)) & inputs.get("key_mask", True)
        if self.run_length:
            seen &= inputs["k_segments"] == inputs["q_segments"].T
        keys = np.nan_to_num(inputs["k"][0]).repeat(self.group, 1)
        dots = np.float64(inputs["q"][0].swapaxes(0, 1) @ keys.transpose(1, 2, 0))
        sizes = np.add.reduceat(seen, j[::8], axis=1, dtype=int)
        scores = np.add.reduceat(dots * seen, j[::8], axis=2) / sizes.clip(1)
        if self.causal:
            blocks = j[::8] // 8
            first = (sizes > 0).argmax(1)[:, None] if self.run_length else 0
            scores[:, (blocks == first) | (blocks == i // 8)] = np.inf
        scores[:, sizes == 0] = -np.inf
        best = (-scores).argsort(kind="stable")[..., : self.count]
        best[np.take_along_axis(scores, best, 2) == -np.inf] = -1
        return np.sort(best.astype(np.uint32)).swapaxes(0, 1)[None]

    def check(self, run):
        inputs = self._inputs()
        attributes = {"version": FORMAT_VERSION, "block_size": 8, "count": self.count}
        attributes |= {"causal": int(self.causal), "per_query": 1, "per_key_head": 0}
        (ids,) = run("BlocksparseTopBlocks", inputs, attributes)
        np.testing.assert_array_equal(ids.view(np.uint32), self._best(inputs))


# Each takes another of the CPU's ways to score and rank.
CHOOSING = {
    "early scores": ChoosingCase(2, 2501, 21, 5, kv_heads=3, group=2),
    "early scores of segments": ChoosingCase(9, 2501, 40, 5, run_length=150),
    "stored means": ChoosingCase(35, 2501, 7, 40, causal=False, hidden=0.02),
    "ties": ChoosingCase(35, 2501, 1, 17, most=1),
    "segments": ChoosingCase(300, 900, 5, 4, run_length=40),
    "estimates": ChoosingCase(131, 1901, 255, 3, group=2),
    "estimates with hidden keys": ChoosingCase(65, 3601, 130, 9, False, 2, 4, hidden=0.02),
}
