"""The layer's call: from its arguments, through a step, to the fused op."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from blocksparse import _checks
from blocksparse._backends.interface import Tensor
from blocksparse._fused.attention import attention
from blocksparse._keras import (
    arguments,
    dense,
    lengths,
    pages,
    private,
    recomputing,
    rows,
    steps,
    stock,
)
from blocksparse._keras.causal import causal_part
from blocksparse._keras.projections import Projections
from blocksparse._keras.rolling import InRollingCache

_MASKS = ("mask", "query_mask", "value_mask", "key_mask")


def _results(output: Any, scores: Any, cache: Any) -> Any:
    others = [x for x in (scores, cache) if x is not None]
    return (output, *others) if others else output


@keras.saving.register_keras_serializable("blocksparse")
class BlocksparseAttention(Projections):
    """Multi-head attention under a block-sparse pattern, on `[batch, length, width]`.

    With the default `num_key_value_heads`, its weights are those of `MultiHeadAttention`.

    Args:
        num_heads: of the queries.
        key_dim: the size of each query and key head.
        pattern: a pattern, its text, or a `Layout`.
        block_size: for a pattern, 64 by default. A `Layout` has its own.
        max_length: the longest input, and the length of a cache. A pattern needs it.
        value_dim: the size of each value head; `key_dim` by default.
        num_key_value_heads: a divisor of `num_heads`, for grouped queries.
        dropout: of the attention weights, in training.
        output_shape: of each position's output; by default the query's width.
        seed: of the dropout.
        reorder: as for a pattern's `layout`, so that strides and grids fill their blocks.
        left_padding: positions count from each sample's first real token. By default they do,
            except on a two-way grid, and with weights that were stored under the old default.
    """

    __module__ = "blocksparse.keras"  # as stored files name it

    @classmethod
    def from_layer(cls, layer: Any, pattern: Any, **options: Any) -> "BlocksparseAttention":
        """A copy of a built `MultiHeadAttention` or `GroupQueryAttention`.

        It has the same name, weights and LoRA, and the same weights are frozen.

        Args:
            pattern, options: as for the constructor, such as `max_length`.
        """
        found, shapes = stock.read(layer, pattern)
        copy = cls(**found | options)
        copy.build(*shapes)
        stock.copy_weights(layer, copy, options)
        return copy

    def transform_qk(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Override this for rotary embeddings in self-attention.

        Args:
            q, k: the projected new rows, `[batch, length, heads, key_dim]`.
            positions: of the queries, int32 `[length]`; `[batch, length]` with a mask or a cache.
        """
        return q, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Override this to add a bias, a selection or global tokens.

        Args:
            q, k, v: `[batch, length, heads, size]`. With a cache, `k` and `v` are all of it; with a
                rolling one, they are pools of pages that hold only what `layout` sees. Without
                a cache, any left padding has been moved to the end, in `options` too.
            options: those of `blocksparse.attention` that this call needs. Pass them on. A `bias`
                among them carries `attention_mask` and `use_causal_mask`, so add yours to it.
        """
        return attention(q, k, v, self._layout, **options)

    def empty_cache(self, batch: int, rolling: bool = False) -> steps.Cache:
        """The keys, the values, and which of them are real, for `max_length` positions.

        Args:
            rolling: hold only the keys that later queries can still see. Calls must then come in
                order, and the cache has two more tensors that keep count.
        """
        length, counts = self._max_length, []
        if _checks.flag("rolling", rolling):
            length = pages.page_count(self._layout, length) * self._layout.block_size
            counts = [ops.zeros((batch,), "int32") for _ in range(2)]
        shape = (batch, length, self._key_heads)
        keys, values = (
            ops.zeros((*shape, n), self.compute_dtype) for n in (self._key_dim, self._value_dim)
        )
        return keys, values, ops.zeros(shape[:2], "bool"), *counts

    def _overrides(self, method: str) -> bool:
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(BlocksparseAttention, method)

    def _holds(self, query: Tensor, value: Tensor) -> bool:
        return query.shape[1] <= self._layout.shape[1] and value.shape[1] <= self._max_length

    def _uncached_step(
        self,
        query: Tensor,
        value: Tensor,
        real_queries: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
        is_causal: bool,
    ) -> steps.Step:
        is_early, has_own_attend = self._has_early_weights, self._overrides("attend")
        # Keras finds a loaded model's shapes before it reads the weights, which may be early.
        if not (is_early or private.only_finds_shapes()):
            poisons = [*poisons, *lengths.refuse_or_poison(self._demands, query, value, is_causal)]
        has_hooks = has_own_attend or self._overrides("transform_qk")
        reads_positions = is_causal or has_hooks or not self._sees_all
        if not (self._skips_left_padding() and (reads_positions or is_early)):
            real_queries = real_keys = None
        elif value is query:
            if real_queries is not None and real_keys is not None and not is_early:
                real_keys = ops.logical_or(real_queries, real_keys)  # padding is hidden in both
            real_queries = real_keys = real_queries if is_early and real_keys is None else real_keys
        has_mask = real_queries is not None or real_keys is not None
        moves = has_mask and not is_early and (has_own_attend or self._layout._passes)
        kind = steps.PaddingLast if moves else steps.Uncached
        return kind(query, value, real_queries, real_keys, poisons)

    def _cached_step(
        self,
        query: Tensor,
        value: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
        cache: steps.Cache,
        index: Tensor,
    ) -> steps.Step:
        real = ops.ones(ops.shape(value)[:2], "bool") if real_keys is None else real_keys
        common = cache, index, query, real, poisons, self._skips_left_padding()
        if arguments.is_rolling(cache):
            return InRollingCache(*common, self._layout, self._max_length)
        return steps.InWholeCache(*common)

    def _projected(
        self, query: Tensor, value: Tensor, key: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        v = self._value_dense(value)
        q, k = self._query_dense(query), self._key_dense(value if key is None else key)
        q, k = (ops.cast(x, v.dtype) for x in self.transform_qk(q, k, positions))
        return q, k, v

    def _attend_with_masks(
        self, q: Tensor, k: Tensor, options: dict[str, Any], visible: Tensor, is_causal: bool
    ) -> Callable[..., Tensor]:
        """`attend` as a function of the values and of further options."""
        attend, options = self.attend, {name: x for name, x in options.items() if x is not None}
        if is_causal and not self._overrides("attend"):
            attend = functools.partial(attention, layout=causal_part(self._layout))
        elif is_causal and "page_table" not in options:
            # An override may use any layout, so only an option is sure to reach the op.
            causal = dense.causal(q, k, options)
            visible = causal if visible is None else ops.logical_and(visible, causal)
        elif is_causal and causal_part(self._layout) is not self._layout:
            raise ValueError(
                "with a rolling cache and your own attend, use_causal_mask needs a causal pattern"
            )
        if visible is not None:
            options["bias"] = dense.as_bias(visible, k)
        return functools.partial(attend, q, k, **options)

    def _of_the_right_shape(self, query: Tensor, value: Tensor, key: Tensor) -> Tensor:
        """It runs all but the attention, so that the layers in `transform_qk` get built."""
        q, _, v = self._projected(query, value, key, rows.counting(query.shape[1]))
        return self._output_dense(ops.zeros((*q.shape[:3], self._value_dim), v.dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments.refuse_keras_2((args, kwargs))
        parameters = inspect.signature(self.call).parameters  # a subclass may have others
        given = dict(zip(parameters, args, strict=False)) | kwargs
        query, value = given.get("query"), given.get("value") if "query" in given else None
        masks = {name for name in _MASKS if kwargs.get(name) is not None}
        if value is not None and value is not query and "mask" in masks:
            raise ValueError("mask is for one input; with several, pass query_mask and value_mask")
        if value is not None and value is query and masks == {"query_mask"}:
            warnings.warn(
                "beside a value, query_mask hides no keys, as in MultiHeadAttention. "
                "To hide them too, pass value_mask, or mask in the place of both.",
                stacklevel=2,
            )
        if value is not None and value is query:
            cast = arguments.cast_once(self, query)
            args = tuple(cast if x is query else x for x in args)
            kwargs = {name: cast if x is query else x for name, x in kwargs.items()}
        return super().__call__(*args, **kwargs)

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        of_keras = super().rematerialized_call
        return recomputing.of_floats_alone(lambda f: of_keras(f, *args, **kwargs), layer_call)

    def call(
        self,
        query: Tensor,
        value: Tensor = None,
        key: Tensor = None,
        *,
        attention_mask: Tensor = None,
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        segment_ids: Tensor = None,
        cache: steps.Cache | None = None,
        cache_update_index: Tensor = None,
        training: bool | None = None,
        mask: Tensor = None,
        query_mask: Tensor = None,
        value_mask: Tensor = None,
        key_mask: Tensor = None,
    ) -> Tensor:
        """Returns the output; or a tuple, with the scores and then the cache, if there are any.

        Keras supplies the masks of `[batch, length]`. `attention_mask`, `use_causal_mask` and
        `return_attention_scores` are those of `MultiHeadAttention`, on top of the pattern.
        """
        has_one_input, wants_scores = value is None, return_attention_scores
        value = query if has_one_input else value
        # An override of `attend` must run even on made-up lengths, so that its layers get built.
        must_run = self._overrides("attend") and cache is None
        if arguments.has_made_up_lengths() and not (must_run and self._holds(query, value)):
            output = self._of_the_right_shape(query, value, key)
            shape = self._shape_of_scores(query, value, cache)
            scores = ops.zeros(shape, output.dtype) if wants_scores else None
            return _results(output, scores, cache)
        if isinstance(n := value.shape[1], int) and n > self._max_length:
            raise ValueError(f"the input may have max_length={self._max_length} positions, got {n}")
        arguments.check_cache(cache, cache_update_index, segment_ids, attention_mask, wants_scores)
        checked = map(arguments.flags_and_poison, _MASKS, (mask, query_mask, value_mask, key_mask))
        (mask, query_mask, value_mask, key_mask), factors = zip(*checked, strict=True)
        if value_mask is None and has_one_input:
            value_mask = query_mask
        query_mask = arguments.all_of(mask, query_mask)
        real = arguments.all_of(mask, value_mask, key_mask)
        visible, factor = dense.visible_and_poison(attention_mask)
        poisons = [x for x in (*factors, factor) if x is not None]

        if any(x is not None for x in (query_mask, real, cache, self._activity_penalty)):
            self._rules_are_traced |= arguments.is_in_a_lasting_trace(query)
        if cache is None:
            step = self._uncached_step(query, value, query_mask, real, poisons, use_causal_mask)
        else:
            step = self._cached_step(query, value, real, poisons, cache, cache_update_index)
        q, k, v, options = step.operands(*self._projected(query, value, key, step.positions))
        segment_ids, visible = step.masks(segment_ids, visible)
        options = {**options, "segment_ids": segment_ids}
        if cache is None and real is not None:
            options["key_mask"] = step.like_keys(real)
        attend_to = self._attend_with_masks(q, k, options, visible, use_causal_mask)
        drops = {}
        if training and self._dropout:
            drops = {"dropout": self._dropout, "seed": recomputing.next_seed(self._seed_generator)}

        def finished(attended: Tensor) -> Tensor:
            attended = step.in_own_rows(attended)
            if query_mask is not None:
                attended = ops.where(query_mask[:, :, None, None], attended, 0)
            return arguments.poisoned(attended, step.poisons)

        output = self._output_dense(finished(attend_to(v, **drops)))
        scores = None
        if wants_scores:
            scores = dense.weights(lambda marks: finished(attend_to(step.like_keys(marks))), v)
        return _results(output, scores, step.cache)

    def _shape_of_scores(self, query: Any, value: Any, cache: Any) -> tuple[int | None, ...]:
        keys = cache[0] if cache is not None else query if value is None else value
        return query.shape[0], self._heads, query.shape[1], keys.shape[1]

    def compute_output_spec(
        self,
        query: Any,
        value: Any = None,
        *_: Any,
        cache: Any = None,
        return_attention_scores: bool = False,
        **__: Any,
    ) -> Any:
        output = keras.KerasTensor(self.compute_output_shape(query.shape), self.compute_dtype)
        scores = None
        if return_attention_scores:
            shape = self._shape_of_scores(query, value, cache)
            scores = keras.KerasTensor(shape, self.compute_dtype)
        if cache is not None:
            cache = tuple(keras.KerasTensor(x.shape, x.dtype) for x in cache)
        return _results(output, scores, cache)
