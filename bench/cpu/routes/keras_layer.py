"""The Keras layer and `MultiHeadAttention`, on any backend, with only their attention left.

The other routes are handed q, k and v, and a cache that is already written. So here the four
projections return those tensors, and a step leaves the cache's keys and values as they are. All
else in the layer's call is timed. The part `keras_cache` times whole steps.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np

from bench.cpu.routes.features import DECODING, TRAINING, Options, Problem
from bench.cpu.routes.route import Call, is_causal
from blocksparse._keras import rows
from blocksparse.keras import BlocksparseAttention
from tools.harness.workloads import HEAD_SIZE

_KEYWORDS = {
    "causal": "use_causal_mask",
    "mask": "attention_mask",
    "key_mask": "mask",
    "segment_ids": "segment_ids",
    "q_offset": "cache_update_index",
}
_OF_THE_CONSTRUCTOR = "dropout", "tolerance"
_LACKING = {"cu_seqlens", "page_table"}
_written = rows.written


def _only_flags_written(olds: tuple[Any, ...], *others: Any) -> tuple[Any, ...]:
    return olds if len(olds[0].shape) == 4 else _written(olds, *others)


def _project_to(layer: Any, q: Any, k: Any, v: Any) -> None:
    vars(layer).update(
        _query_dense=lambda _: q,
        _key_dense=lambda _: k,
        _value_dense=lambda _: v,
        _output_dense=lambda heads: heads,
    )


def _tokens(problem: Problem, count: int) -> np.ndarray:
    return np.zeros((problem.shape.batch, count, 1), problem.dtype)


def _class_for(problem: Problem, added: Options) -> Callable[..., Any]:
    """What the layer has no argument for goes into a subclass's `attend`."""

    class WithMore(BlocksparseAttention):
        def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
            return problem.attend(q, k, v, **options, **added)

    return WithMore if added or problem.top_blocks else BlocksparseAttention


def ours(problem: Problem) -> Call | None:
    if _LACKING & problem.options.keys():
        return None
    (batch, length, heads), options = problem.shape, dict(problem.options)
    options.pop("seed", None)  # the layer draws its own
    settings = {name: options.pop(name) for name in _OF_THE_CONSTRUCTOR if name in options}
    added = dict.fromkeys(options.keys() - _KEYWORDS.keys())
    layer = _class_for(problem, added)(
        heads, HEAD_SIZE, problem.layout, max_length=length, dtype=problem.dtype, **settings
    )
    layer.build((None, None, 1))
    trains = problem.step == TRAINING

    def attend(q: Any, k: Any, v: Any, tokens: Any, **options: Any) -> Any:
        flags, kinds = options.pop("flags", None), options.pop("kinds", None)
        added.update({name: options.pop(name) for name in added})
        keywords = {_KEYWORDS[name]: x for name, x in options.items()}
        if flags is None:
            _project_to(layer, q, k, v)
            return layer(tokens, training=trains, **keywords)
        _project_to(layer, q, q, q)
        return layer(tokens, cache=(k, v, flags, kinds), **keywords)[0]

    if problem.step != DECODING:
        return Call(attend, {"tokens": _tokens(problem, length), **options})

    def decode(*inputs: Any, **options: Any) -> Any:
        with mock.patch.object(rows, "written", _only_flags_written):
            return attend(*inputs, **options)

    real = {"flags": np.ones((batch, length), bool), "kinds": np.ones((batch, length), np.int32)}
    return Call(decode, {"tokens": _tokens(problem, 1), **real, **options})


def dense(problem: Problem) -> list[Call]:
    layer = keras.layers.MultiHeadAttention(problem.shape.heads, HEAD_SIZE, dtype=problem.dtype)
    layer.build((None, None, 1), (None, None, 1))

    def attend(q: Any, k: Any, v: Any, tokens: Any) -> Any:
        _project_to(layer, q, k, v)
        return layer(tokens, tokens, use_causal_mask=is_causal(problem))

    return [Call(attend, {"tokens": _tokens(problem, problem.shape.length)})]
