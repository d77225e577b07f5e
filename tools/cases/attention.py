"""The fused kernels against the oracle, through any function that runs a raw op on arrays."""

from dataclasses import dataclass

import numpy as np

import blocksparse as bs
from blocksparse import _kernels
from blocksparse._backends.ops import layout_attributes
from blocksparse._fused.tables import attention_inputs
from tools.cases import masks, oracle, strides
from tools.cases.biases import Biases, Lookups
from tools.cases.inputs import normal, random_mask
from tools.cases.placements import NO_ROW, Packed, Paged, Samples, Shifted, gathered, scattered

TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
EVERY_OPTION = {
    **{"q_offset": "each", "spare_queries": 40, "spare_keys": 9, "scale": 0.8, "softcap": 3.0},
    **{"key_mask": True, "segments": True, "alibi": True, "dropout": 0.25, "batch": 2},
}


@dataclass(frozen=True)
class Selected:
    """A selection as the raw ops take it."""

    ids: np.ndarray  # of any integer type; they go with their lowest 32 bits
    block_size: int
    causal: bool = False
    per_query: bool = False

    @property
    def inputs(self):
        return {"blocks": np.asarray(self.ids).astype(np.uint32)}

    @property
    def attributes(self):
        flags = {"causal": int(self.causal), "per_query": int(self.per_query)}
        return {"version": _kernels.FORMAT_VERSION, "block_size": self.block_size, **flags}


@dataclass(frozen=True)
class Dense:
    """No layout, as the raw ops take that."""

    block_size: int = 64
    causal: bool = False

    @property
    def attributes(self):
        sizes = {"block_size": self.block_size, "causal": int(self.causal)}
        return {"version": _kernels.FORMAT_VERSION, **sizes}


def fused(
    run, layout, q, k, v, d_out=None, d_lse=None, softcap=0.0, dropout=0.0, learned=False, **options
):
    """[out, lse], and with `d_out` also [dq, dk, dv, d_scale].

    `layout` may be `Selected` or `Dense`. If `learned`, then also [d_relative_bias,
    d_alibi_slopes], and d_bias if there is a `bias`.
    """
    kind = "Paged" if "page_table" in options else "Packed" if "q_bounds" in options else ""
    if isinstance(layout, Selected):
        kind, tables, attributes = f"Selected{kind}", layout.inputs, layout.attributes
    elif isinstance(layout, Dense):
        kind, tables, attributes = f"Dense{kind}", {}, layout.attributes
    else:
        tables, attributes = attention_inputs(layout), layout_attributes(layout)
    inputs = {"q": q, "k": k, "v": v, **tables, **options}
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    attributes = {**attributes, "softcap": softcap, "dropout": dropout}
    out, lse = run(f"Blocksparse{kind}Attention", inputs, attributes)
    if d_out is None:
        return [out, lse]
    d_lse = np.zeros_like(lse) if d_lse is None else d_lse
    results = {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
    suffixes = ["TablesGrad", *["BiasGrad"] * ("bias" in options)] if learned else ["Grad"]
    ops = [f"Blocksparse{kind}Attention{suffix}" for suffix in suffixes]
    return [out, lse, *(x for op in ops for x in run(op, inputs | results, attributes))]


def kept_by_dropout(rate, seed, heads, positions, k_len, first_keys=0):
    """bool [batch, heads, q_len, k_len], by the hash of the kernels' dropout.h, written anew."""

    def mix_64(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x = (x % 2**64 ^ x % 2**64 >> shift) * factor
        return x

    def mix_32(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
        return x

    kept = np.empty((len(positions), heads, positions.shape[1], k_len), bool)
    key_positions = np.resize(first_keys, len(positions))[:, None] + np.arange(k_len)
    for sample, head in np.ndindex(kept.shape[:2]):
        state = 0
        for word in (*seed, sample, head):
            state = mix_64(state + word + 0x9E3779B97F4A7C15)
        i = mix_32(positions[sample].astype(np.uint32) ^ np.uint32(state % 2**32))
        j = mix_32(key_positions[sample].astype(np.uint32) ^ np.uint32(state >> 32))
        kept[sample, head] = mix_32(i[:, None] + j) >= int(rate * 2**32)
    return kept


@dataclass(frozen=True)
class AttentionCase:
    block_size: int = 16
    q_len: int = 50
    k_len: int = 70
    d: int = 24
    dv: int = 24
    dtype: str = "float32"
    batch: int = 1
    kv_heads: int = 1
    group: int = 2
    shared: bool = False
    density: float = 0.6
    spare_queries: int = 0  # by which the layout is longer
    spare_keys: int = 0
    q_offset: str | None = None  # "one" for all samples, or "each"
    scale: float | None = None
    key_mask: bool = False
    segments: bool = False
    softcap: float = 0.0
    alibi: bool = False
    dropout: float = 0.0
    seed: int = 0
    placement: Samples | Shifted | Packed | Paged = Samples()  # noqa: RUF009 (it is frozen)
    memory: str | None = None  # one of strides.ORDERS, or "mixed" for a random one for each input
    pattern: bs.patterns.Pattern | None = None  # in place of a random mask
    biases: Biases | None = None
    mask: masks.Mask | None = None

    @property
    def heads(self):
        return self.kv_heads * self.group

    def _layout(self, lengths):
        if self.pattern is not None:
            layout = self.pattern.layout(*lengths, block_size=self.block_size)
            return layout, layout.to_mask()
        heads = 1 if self.shared else self.heads
        mask = random_mask(self.seed, heads, *lengths, self.block_size, self.density)
        return bs.Layout.from_mask(mask, self.block_size), mask

    def _sparsity(self, placed):
        """What `fused` takes, the scores that it allows, and the keys that lie in its live blocks.

        Those broadcast to [sequences, heads, queries, keys] and to [sequences, keys].
        """
        layout, mask = self._layout(placed.layout_lengths)
        columns = layout.to_blocks().any(axis=(0, 1)).repeat(self.block_size)
        keys = placed.keys.shape[1]
        return layout, mask[:, placed.positions, :keys].swapaxes(0, 1), columns[:keys]

    def _options(self, rng, placed):
        options = dict(placed.options)
        if self.scale is not None:
            options["scale"] = np.float32(self.scale * self.d**-0.5)
        if self.key_mask:
            options["key_mask"] = rng.random(placed.k_shape) < 0.8
            options["key_mask"][:, : placed.k_shape[1] // 3] = False
        if self.segments and "page_table" not in options:
            for name, shape in (("q_segments", placed.q_shape), ("k_segments", placed.k_shape)):
                steps = rng.random(shape) < 3 / max(shape[1], 1)
                options[name] = (steps.cumsum(axis=1) % 3) << 40
        if self.alibi:
            options["alibi_slopes"] = 0.1 * rng.random(self.heads, np.float32)
        if self.dropout:
            options["seed"] = np.array([self.seed, -5])
        if self.biases:
            options |= self.biases.inputs(self, placed, rng)
        if self.mask:
            options |= self.mask.inputs(self, placed, rng)
        return options

    def _visible(self, placed, allowed, options):
        """bool [sequences, heads, queries, keys]"""
        queries, keys = placed.queries, placed.keys
        real_keys = gathered(options.get("key_mask", np.ones(placed.k_shape, bool)), keys)
        visible = allowed & real_keys[:, None, None]
        visible = visible & (queries != NO_ROW)[:, None, :, None]
        if "mask" in options:
            visible = visible & masks.of_sequences(options["mask"], placed, self.heads)
        if "q_segments" in options:
            of_queries = gathered(options["q_segments"], queries)[:, None, :, None]
            visible = visible & (of_queries == gathered(options["k_segments"], keys)[:, None, None])
        return np.broadcast_to(visible, (len(visible), self.heads, *visible.shape[2:]))

    def _reference(self, placed, visible, bias, options, scale, q, k, v, d_out, d_lse):
        """[out, dq, dk, dv, lse] of each sequence alone, and the sizes of the terms of four.

        Last come the gradients of the scores' biases, and their second terms.
        """
        queries, i, keys = placed.queries, placed.positions, placed.keys
        j, extras = placed.key_positions, {"bias": bias}
        if self.alibi:
            distances = abs(i[:, None, :, None] - j[:, None, None])
            extras["bias"] = (
                bias - oracle.float64(options["alibi_slopes"])[:, None, None] * distances
            )
        if self.dropout:
            keys_at = keys.shape[1], placed.first_keys
            kept = kept_by_dropout(self.dropout, (self.seed, -5), self.heads, i, *keys_at)
            extras["kept"] = kept / (1 - self.dropout)
        q, d_out, d_lse = (gathered(oracle.float64(x), queries) for x in (q, d_out, d_lse))
        inputs, rules = (q, gathered(k, keys), gathered(v, keys)), (visible, scale, self.softcap)
        out, dq, dk, dv, lse, d_bias = oracle.biased_attention(
            *inputs, d_out, *rules, d_lse=d_lse, **extras
        )

        # dq and dk are differences, of which this is the second term. With one key they cancel.
        means = (out * d_out).sum(axis=3)
        terms = oracle.biased_attention(*inputs, 0 * d_out, *rules, d_lse=means, **extras)
        results = [
            *(scattered(x, queries, placed.q_shape) for x in (out, dq)),
            *(scattered(x, keys, placed.k_shape) for x in (dk, dv)),
            scattered(lse, queries, placed.q_shape, -np.inf),
        ]
        return results, [max(1.0, np.linalg.norm(x)) for x in terms[:4]], (d_bias, terms[5])

    def _shielded_keys(self, placed, live, options):
        """bool [samples, rows]: those that may hold anything."""
        used = np.where(live, placed.keys, NO_ROW)
        exposed = scattered(np.ones(used.shape, bool), used, placed.k_shape)
        return ~(exposed & options.get("key_mask", True))

    def check(self, run, tolerance=None):
        """Runs forward and, without pages, backward. Returns all results."""
        rng = np.random.default_rng(self.seed)
        placed = self.placement.place(self, rng)
        layout, allowed, live = self._sparsity(placed)
        options = self._options(rng, placed)
        queries, keys = (*placed.q_shape, self.heads), (*placed.k_shape, self.kv_heads)
        shapes = (*queries, self.d), (*keys, self.d), (*keys, self.dv), (*queries, self.dv)
        d_lse = rng.standard_normal(queries, np.float32)
        orders = rng.choice(strides.ORDERS, 4) if self.memory == "mixed" else [self.memory] * 4
        shared = list(map(strides.shared_axes, ("q", "k", "v", "d_out"), orders))
        inputs = list(map(strides.repeated, normal(self.seed, *shapes, dtype=self.dtype), shared))
        scale = float(options.get("scale", self.d**-0.5))
        visible = self._visible(placed, allowed, options)
        lookups = self.biases and Lookups(placed, options, visible)
        bias = lookups.total() if lookups else 0.0
        (*want, want_lse), floors, of_biases = self._reference(
            placed, visible, bias, options, scale, *inputs, d_lse
        )

        shielded = self._shielded_keys(placed, live, options)
        padding = ~scattered(np.ones(placed.queries.shape, bool), placed.queries, placed.q_shape)
        hidden, poisons = (padding, shielded, shielded, padding), (np.nan, np.nan, np.inf, np.nan)
        q, k, v, d_out = map(_poisoned, inputs, hidden, poisons, orders, shared)
        d_lse[padding] = np.nan
        d_out = None if "page_table" in options else d_out
        if lookups:
            options |= {"learned": True, **self.biases.poisoned(lookups)}
        results = fused(run, layout, q, k, v, d_out, d_lse, self.softcap, self.dropout, **options)

        out, lse, *gradients = results
        tolerance, blind = tolerance or TOLERANCES[self.dtype], np.isinf(want_lse)
        zeros = blind, blind, shielded, shielded
        for n, got in enumerate([out, *gradients[:3]]):
            oracle.assert_close(got, want[n], tolerance, floors[n])
            assert got.dtype.name == self.dtype and not oracle.float64(got)[zeros[n]].any()
        assert (lse[blind] == -np.inf).all()
        oracle.assert_close(lse[~blind], want_lse[~blind], tolerance, floor=1.0)
        if gradients:
            d_scale, terms = gradients[3], want[1] * oracle.float64(inputs[0])
            floor = floors[1] + np.linalg.norm(terms)
            oracle.assert_close(d_scale * scale, terms.sum(axis=3), tolerance, floor)
            assert not d_scale[padding].any()
        if gradients and lookups:
            lookups.check(gradients[4:], *of_biases, self.alibi, tolerance)
        return results


def _poisoned(x, rows, poison, order, shared_axes):
    """A copy in that order, with `poison` in those of `rows` whose memory no other row has."""
    x = np.where(rows[:, :, None, None].all(shared_axes, keepdims=True), x.dtype.type(poison), x)
    return strides.repeated(x, shared_axes) if shared_axes else strides.stored(x, order)
