"""What is timed: each feature as arguments of `bs.attention`, at two sizes. All are causal."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16")
import numpy as np

import blocksparse as bs
from blocksparse.patterns import Pattern, causal, strided, window
from tools.harness.workloads import HEAD_SIZE

FORWARD, TRAINING, DECODING = "forward", "training", "decoding"
BLOCK_SIZE = 32
Options = dict[str, Any]  # arrays become a route's tensors, and the rest are constants


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int

    @property
    def reach(self) -> int:
        """Of the window."""
        return self.length // 4


SHAPES = {
    "small": {FORWARD: Shape(2, 128, 4), TRAINING: Shape(2, 128, 4), DECODING: Shape(2, 256, 4)},
    "large": {
        FORWARD: Shape(2, 2048, 16),
        TRAINING: Shape(2, 2048, 6),
        DECODING: Shape(8, 8192, 16),
    },
}


def _window(shape: Shape) -> Pattern:
    return window(shape.reach - 1, 0)


def _window_or_stride(shape: Shape) -> Pattern:
    return causal() & (window(shape.reach // 2, 0) | strided(8))


def _normal(seed: int, *shape: int) -> np.ndarray:
    """It repeats after a prime count of numbers, since drawing a whole cache takes seconds."""
    some = np.random.default_rng(seed).standard_normal(min(math.prod(shape), 500_009), np.float32)
    return np.resize(some, shape)


def _mask(shape: Shape) -> Options:
    return {"mask": _window(shape).layout(shape.length).to_mask()[None]}


def _padding(shape: Shape) -> Options:
    """The first sample is padded on the left, and the second on the right."""
    real = np.ones((shape.batch, shape.length), bool)
    real[0, : shape.length // 8] = real[1, -shape.length // 8 :] = False
    return {"key_mask": real}


def _segments(shape: Shape) -> Options:
    ids = (np.arange(shape.length) * 2.5 // shape.length).astype(np.int32)
    return {"segment_ids": np.tile(ids, (shape.batch, 1))}


def _bounds(shape: Shape) -> Options:
    return {"cu_seqlens": np.linspace(0, shape.batch * shape.length, 6).astype(np.int32)}


def _learned_biases(shape: Shape) -> Options:
    slopes = np.geomspace(2**-4, 2**-8, shape.heads, dtype=np.float32)
    return {"alibi_slopes": slopes, "relative_bias": _normal(2, shape.heads, 65)}


def _last_query(shape: Shape) -> Options:
    return {"causal": True, "q_offset": np.array(shape.length - 1, np.int32)}


def _pages(shape: Shape) -> Options:
    count = shape.batch * shape.length // BLOCK_SIZE
    table = np.random.default_rng(0).permutation(count).astype(np.int32).reshape(shape.batch, -1)
    lengths = np.full(shape.batch, shape.length, np.int32)
    return {**_last_query(shape), "page_table": table, "k_lengths": lengths}


class Feature(NamedTuple):
    options: Callable[[Shape], Options] = lambda shape: {}
    pattern: Callable[[Shape], Pattern] | None = _window
    steps: tuple[str, ...] = (FORWARD, TRAINING)
    dtype: str = "float32"
    reorder: bool = False
    chooses_blocks: bool = False  # by `top_blocks`, within the timed step


FEATURES = {
    "layout": Feature(),
    "bfloat16": Feature(dtype="bfloat16"),
    "causal": Feature(lambda shape: {"causal": True}, None),
    "mask": Feature(_mask, None),
    "reordered": Feature(pattern=_window_or_stride, reorder=True),
    "key_mask": Feature(_padding),
    "segment_ids": Feature(_segments),
    "cu_seqlens": Feature(_bounds),
    "softcap": Feature(lambda shape: {"softcap": 20.0}),
    "sink_logits": Feature(lambda shape: {"sink_logits": _normal(2, shape.heads)}),
    "alibi_and_relative": Feature(_learned_biases),
    "bias": Feature(lambda shape: {"bias": _normal(2, 1, 1, shape.length, shape.length)}),
    "dropout": Feature(
        lambda shape: {"dropout": 0.1, "seed": np.array([1, 2], np.int32)}, steps=(TRAINING,)
    ),
    "top_blocks": Feature(pattern=None, chooses_blocks=True),
    "tolerance": Feature(lambda shape: {"tolerance": 0.05}, steps=(FORWARD,)),
    "cache": Feature(_last_query, None, (DECODING,)),
    "pages": Feature(_pages, None, (DECODING,)),
}


class Case(NamedTuple):
    feature: str
    step: str
    size: str


class Problem:
    """A case's inputs."""

    def __init__(self, case: Case) -> None:
        feature, shape = FEATURES[case.feature], SHAPES[case.size][case.step]
        self.step, self.dtype, self.options = case.step, feature.dtype, feature.options(shape)
        self.pattern = feature.pattern and feature.pattern(shape)
        self.top_blocks = max(shape.reach // BLOCK_SIZE, 3) if feature.chooses_blocks else None
        self._reorder = feature.reorder
        if "cu_seqlens" in self.options:
            shape = Shape(1, shape.batch * shape.length, shape.heads)
        self.shape = shape

    @functools.cached_property
    def layout(self) -> bs.Layout | None:
        if self.pattern is None:
            return None
        return self.pattern.layout(self.shape.length, block_size=BLOCK_SIZE, reorder=self._reorder)

    @functools.cached_property
    def real_queries(self) -> np.ndarray:
        """`[batch, length, 1, 1]`. The routes differ in what they give to the padding."""
        return self.options.get("key_mask", np.ones((1, 1), bool))[:, :, None, None]

    def arrays(self) -> list[np.ndarray]:
        """q, k, v and the output's gradient."""
        batch, length, heads = self.shape
        rows = BLOCK_SIZE if "page_table" in self.options else length
        q, d_out = _normal(0, 2, batch, 1 if self.step == DECODING else length, heads, HEAD_SIZE)
        k, v = _normal(1, 2, batch * length // rows, rows, heads, HEAD_SIZE)
        return [x.astype(self.dtype, copy=False) for x in (q, k, v, d_out * self.real_queries)]

    def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        if self.top_blocks is None:
            return bs.attention(q, k, v, self.layout, **options)
        chosen = bs.top_blocks(q, k, BLOCK_SIZE, self.top_blocks, causal=True)
        return bs.attention(q, k, v, chosen, **options)
