"""Checks of `tolerance` against the oracle, and inputs that are made to break its bound."""

import numpy as np

import blocksparse as bs
from tools.cases import oracle
from tools.cases.attention import TOLERANCES, AttentionCase, Dense, fused
from tools.cases.biases import Biases, Lookups
from tools.cases.inputs import normal
from tools.cases.masks import Mask
from tools.cases.orders import OrderCase, in_runs
from tools.cases.placements import Packed, Paged, Shifted, gathered
from tools.cases.selection import DenseCase, SelectionCase

RUN, SEEDS = 16, 8


def marks(shape, dtype):
    """Values for keys [samples, rows, heads] with which the output shows each row's weight.

    The first row has the last column. They all share one vector of memory.
    """
    count, size = shape[0] * shape[1], np.dtype(dtype).itemsize
    line = np.zeros(2 * count, dtype)
    line[count - 1] = 2**14  # which keeps small weights in float16
    return np.ndarray((*shape, count), dtype, line, strides=(shape[1] * size, size, 0, size))


def check(case, run, tolerance=0.1, **more_options):
    """That each query gets exact attention over some of its keys, which hold enough of its weight.

    Returns how much of the tolerance a query uses, on average.
    """
    rng = np.random.default_rng(case.seed)
    placed = case.placement.place(case, rng)
    layout, allowed, live = case._sparsity(placed)
    options = case._options(rng, placed) | more_options | {"tolerance": np.float32(tolerance)}
    keys = *placed.k_shape, case.kv_heads
    shapes = (*placed.q_shape, case.heads, case.d), (*keys, case.d), (*keys, case.dv)
    q, k, v = normal(case.seed, *shapes, dtype=case.dtype)
    q *= q.dtype.type(4)  # so that a few keys hold most of the weight

    visible = case._visible(placed, allowed, options)
    bias = Lookups(placed, options, visible).total() if case.biases else 0.0
    if case.alibi:
        distances = abs(placed.positions[:, None, :, None] - placed.key_positions[:, None, None])
        bias = bias - oracle.float64(options["alibi_slopes"])[:, None, None] * distances
    own = gathered(q, placed.queries), gathered(k, placed.keys), gathered(v, placed.keys)

    def exact(visible):
        scale = float(options.get("scale", case.d**-0.5))
        d_out = np.zeros((*own[0].shape[:3], case.dv))
        out, *_, lse = oracle.attention(*own, d_out, visible, scale, case.softcap, bias)
        return out, lse

    shielded = case._shielded_keys(placed, live, options)[..., None, None]
    k, v = (np.where(shielded, x.dtype.type(np.nan), x) for x in (k, v))

    def results(v):
        call = case.reordering(run) if isinstance(case, OrderCase) else run
        out, lse = fused(call, layout, q, k, v, softcap=case.softcap, **options)
        return gathered(out, placed.queries), gathered(lse, placed.queries)

    weighed = results(marks(keys, v.dtype))[0][..., ::-1].swapaxes(1, 2) != 0
    kept = (
        np.take_along_axis(weighed, placed.keys[:, None, None], 3)
        & (placed.keys >= 0)[:, None, None]
    )
    assert kept.sum() == weighed.sum() and not (kept & ~visible).any()

    (out, lse), (want, want_lse), whole_lse = results(v), exact(kept), exact(visible)[1]
    sees = np.isfinite(whole_lse)
    oracle.assert_close(out, want, TOLERANCES[case.dtype])
    oracle.assert_close(lse[sees], want_lse[sees], 2e-5)
    left_out = -np.expm1(want_lse[sees] - whole_lse[sees])
    assert left_out.max() <= tolerance
    return left_out.mean() / tolerance


_WINDOW = bs.patterns.window(700, 100) | bs.patterns.sinks(5)
_END = Shifted((870,), (0,))

# Each leaves out some keys. A prompt does so only if it has more than 128 queries.
CASES = {
    "no layout": DenseCase(64, 130, 700, 64, 64),
    "causal": DenseCase(64, 130, 1000, 21, 70, causal=True, placement=_END, kv_heads=2),
    "bfloat16": DenseCase(64, 130, 600, 70, 21, "bfloat16"),
    "float16, wide": DenseCase(32, 130, 600, 256, 136, "float16", group=4),
    "a head of 2": DenseCase(16, 130, 600, 2, 1, scale=-3.0),
    "blocks of 8": AttentionCase(8, 130, 1000, pattern=_WINDOW, placement=_END),
    "blocks of 16, by head": AttentionCase(16, 130, 2500, density=0.9),
    "softcap and ALiBi": AttentionCase(
        32, 130, 1000, pattern=_WINDOW, placement=_END, softcap=9.0, alibi=True
    ),
    "relative_bias": DenseCase(64, 130, 600, dtype="bfloat16", biases=Biases(300)),
    "bias": DenseCase(64, 130, 3500, biases=Biases(30, broadcast=(0,))),
    "mask": DenseCase(16, 130, 3000, mask=Mask()),
    "segments": DenseCase(64, 130, 2000, segments=True),
    "offsets": DenseCase(16, 130, 800, causal=True, placement=Shifted((-9, 777), (-600, 37))),
    "packed": DenseCase(64, placement=Packed((130, 0, 1, 129, 9), (600, 5, 300, 711, 90), (3, 9))),
    "pages": DenseCase(16, 130, placement=Paged((900, 45, 811), 2, missing=0.2)),
    "selection": SelectionCase(32, 130, 900, count=60),
    "selection in pages": SelectionCase(16, 130, count=200, placement=Paged((900,))),
    "reordered": OrderCase(16, 130, 900, pattern=bs.patterns.full(), order=in_runs, alibi=True),
}
DECODING_CASES = {
    "one query": DenseCase(64, 1, 4200, 64, 64, kv_heads=3, group=3),
    "odd sizes": DenseCase(64, 3, 4100, 21, 70, "bfloat16", kv_heads=2),
    "every option": DenseCase(
        16, 5, 9000, key_mask=True, softcap=9.0, alibi=True, biases=Biases(30, broadcast=())
    ),
    "slices of heads": DenseCase(64, 15, 4100, 9, 33, "bfloat16", group=9),
    "by head": AttentionCase(8, 2, 7000, dtype="float16", density=0.9),
    "pages": DenseCase(16, 1, placement=Paged((4800, 45), 2, missing=0.1), group=1),
    "selection": SelectionCase(64, 4, 4500, count=600),
}


def _outliers(rng, q, k):
    """A few channels are so large that 8 bits leave nothing of the others."""
    channels = rng.choice(q.shape[1], 2, replace=False)
    factors = 10 ** rng.uniform(1, 5, 2)
    k[:, channels[0]] *= factors[0]
    q[:, channels[0]] /= factors[0]
    k[:, channels[1]] /= factors[1]
    q[:, channels[1]] *= factors[1] * (rng.random(len(q)) < 0.5)


def _huge_norms(rng, q, k):
    """The scores stay moderate, but no square of an element is a normal float32."""
    factor = 10.0 ** rng.choice([-25, -12, 12, 25])
    q *= factor
    k /= factor


def _huge_scores(rng, q, k):
    q *= 10 ** rng.uniform(1, 8)


def _offset(rng, q, k):
    k += rng.uniform(10, 300) * rng.standard_normal(k.shape[1])


def _ties(rng, q, k):
    """Many runs are the same, and a run's keys may be too."""
    k[:] = np.resize(k[: rng.choice([1, 3, RUN, 3 * RUN])], k.shape)
    k[0] *= 3


def _flat_tail(rng, q, k):
    """Each run is negligible, but together they hold from a hundredth to most of the weight."""
    q *= 0.01
    k *= 0.01
    q[:, 0], k[0, 0] = np.log(len(k)) + rng.uniform(-1, 5, len(q)), 1


def _on_the_edge(rng, q, k):
    """The direction of all queries, in which their products with the keys' errors are largest."""
    direction = rng.choice([-1.0, 1.0], q.shape[1])
    direction[0] = 0
    k[:] = 0
    return direction, direction @ direction


def _needle_in_the_keys_rounding(rng, q, k):
    """One key in a late run has much of the weight, but all its digits are 0."""
    direction, squares = _on_the_edge(rng, q, k)
    q[:] = direction * rng.uniform(0.5, 1, (len(q), 1))
    k[0] = k[-2 * RUN] = 40 * direction / squares
    k[-2 * RUN + 1] = -k[0]
    k[-2 * RUN + 2 : -2 * RUN + 4, 0] = np.array([127, -127]) * (40 / squares / 0.49)


def _needle_in_the_queries_rounding(rng, q, k):
    """Likewise, but it is the queries' digits that are 0."""
    direction, squares = _on_the_edge(rng, q, k)
    q[:] = direction * rng.uniform(0.5, 1, (len(q), 1))
    q[:, 0] = 127 * abs(q[:, 1]) / 0.49
    k[0] = k[-2 * RUN] = 40 * direction / squares
    k[-2 * RUN + 1] = -k[0]


def _decoy(rng, q, k):
    """One key's digits make it look twice as good as it is, and much better than any other."""
    direction, squares = _on_the_edge(rng, q, k)
    q[:] = direction * rng.uniform(0.5, 1, (len(q), 1))
    k[:] = rng.uniform(38, 40, (len(k) // RUN, 1)).repeat(RUN, axis=0) * direction / squares
    k[-2 * RUN : -RUN] = 0
    k[-2 * RUN : -2 * RUN + 2] = np.array([[40], [-40]]) * direction / squares
    k[-2 * RUN + 2 : -2 * RUN + 4, 0] = np.array([127, -127]) * (40 / squares / 0.51)


HOSTILE = {
    x.__name__.strip("_").replace("_", " "): x
    for x in (
        *(_outliers, _huge_norms, _huge_scores, _offset, _ties, _flat_tail),
        *(_needle_in_the_keys_rounding, _needle_in_the_queries_rounding, _decoy),
    )
}


def check_hostile(run, kind, seed, queries=130):
    """The bound, through the lse, on inputs of one of the HOSTILE kinds."""
    rng = np.random.default_rng(seed)
    size, keys = rng.choice([7, 32, 64, 100]), RUN * (rng.integers(40, 140) + 256 * (queries <= 16))
    tolerance = rng.choice([0.001, 0.05, 0.3, 0.9])
    q, k = rng.standard_normal((queries, size)) * 4 / size**0.5, rng.standard_normal((keys, size))
    HOSTILE[kind](rng, q, k)
    q, k = (x.astype(np.float32) for x in (q, k))
    options = {"scale": np.float32(1), "tolerance": np.float32(tolerance)}
    lse = fused(run, Dense(), *(x[None, :, None] for x in (q, k, k[:, :1])), **options)[1][0, :, 0]

    q, k = oracle.float64(q), oracle.float64(k)
    lost = np.logaddexp.reduce(q @ k.T, axis=1) - lse
    rounding = 1e-5 + (size + 4) * 2.0**-24 * (abs(q) @ abs(k).T).max(axis=1)  # of a float32 score
    assert (lost >= -rounding).all()
    assert (lost <= rounding - np.log1p(-tolerance)).all(), f"left out {-np.expm1(-lost.max())}"
