"""A Keras attention layer on the fused op."""

from __future__ import annotations

import functools as _functools
import inspect as _inspect
import math as _math
import numbers as _numbers
import string as _string
import warnings as _warnings
from typing import TYPE_CHECKING

import keras as _keras
from keras import ops as _ops

from blocksparse import _checks
from blocksparse._fused.attention import attention as _attention
from blocksparse._keras import arguments as _arguments
from blocksparse._keras import dense as _dense
from blocksparse._keras import lengths as _lengths
from blocksparse._keras import pages as _pages
from blocksparse._keras import recomputing as _recomputing
from blocksparse._keras import releases as _releases
from blocksparse._keras import rolling as _rolling
from blocksparse._keras import rows as _rows
from blocksparse._keras import steps as _steps
from blocksparse._keras import stock as _stock
from blocksparse._keras.attributes import Attribute as _Attribute
from blocksparse._keras.attributes import WithAttributes as _WithAttributes
from blocksparse._keras.causal import causal_part as _causal_part
from blocksparse._layout import Layout as _Layout
from blocksparse.patterns import _stored as _stored_pattern

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from blocksparse._backends.interface import Tensor

    _Shape = Sequence[int | None]
    _Cache = tuple[Tensor, ...]

__all__ = ["BlocksparseAttention"]

_MASKS = ("mask", "query_mask", "value_mask", "key_mask")

_recomputing.keep_seeds_in_remat()


def _size(name: str, value: int | None, default: int = 0) -> int:
    return default if value is None and default else _checks.whole_number(name, value, 1, 2**31 - 1)


def _results(output: Any, scores: Any, cache: Any) -> Any:
    others = [x for x in (scores, cache) if x is not None]
    return (output, *others) if others else output


@_keras.saving.register_keras_serializable("blocksparse")
class BlocksparseAttention(_WithAttributes):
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

    num_heads = _Attribute("_heads", _numbers.Integral)
    key_dim = _Attribute("_key_dim", _numbers.Integral)
    value_dim = _Attribute("_value_dim", _numbers.Integral)
    use_bias = _Attribute("_use_bias", bool)
    attention_axes = _Attribute("_attention_axes", tuple)
    layout = _Attribute("_layout", _Layout, setter="_set_layout")
    dropout = _Attribute("_dropout", _numbers.Real, setter="_set_dropout")
    seed = _Attribute("_seed", _numbers.Integral, type(None), setter="_set_seed")
    query_dense = _Attribute("_query_dense")
    key_dense = _Attribute("_key_dense")
    value_dense = _Attribute("_value_dense")
    output_dense = _Attribute("_output_dense")
    _attention_axes = (1,)

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        pattern: Any,
        *,
        block_size: int | None = None,
        max_length: int | None = None,
        value_dim: int | None = None,
        num_key_value_heads: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        seed: int | None = None,
        reorder: bool = False,
        left_padding: bool | None = None,
        **layer_kwargs: Any,
    ) -> None:
        _arguments.check_backend()
        super().__init__(**layer_kwargs)
        self.supports_masking = True
        self._heads, self._key_dim = _size("num_heads", num_heads), _size("key_dim", key_dim)
        self._value_dim = _size("value_dim", value_dim, self._key_dim)
        self._key_heads = _size("num_key_value_heads", num_key_value_heads, self._heads)
        if self._heads % self._key_heads:
            raise ValueError(
                f"num_key_value_heads must divide num_heads={num_heads}, got {num_key_value_heads}"
            )
        self._reorder = _checks.flag("reorder", reorder)
        self._left_padding = (
            None if left_padding is None else _checks.flag("left_padding", left_padding)
        )
        self._has_early_weights = self._rules_are_traced = False
        self._use(*_stored_pattern.resolve(pattern, block_size, max_length, reorder), max_length)
        sizes: Any = output_shape if hasattr(output_shape, "__iter__") else [output_shape]
        self._output_sizes = (
            None if output_shape is None else [_size("output_shape", n) for n in sizes]
        )
        self._use_bias, self._seed = bool(use_bias), seed
        self._kernel_initializer = _keras.initializers.get(kernel_initializer)
        self._bias_initializer = _keras.initializers.get(bias_initializer)
        self._kernel_regularizer = _keras.regularizers.get(kernel_regularizer)
        self._bias_regularizer = _keras.regularizers.get(bias_regularizer)
        self._activity_penalty = _keras.regularizers.get(activity_regularizer)
        self._kernel_constraint = _keras.constraints.get(kernel_constraint)
        self._bias_constraint = _keras.constraints.get(bias_constraint)
        self._set_dropout(dropout)

    def _use(self, layout: _Layout, text: str | None, max_length: int | None) -> None:
        if layout.shape[0] not in (1, self._heads):
            raise ValueError(
                f"pattern must have 1 or num_heads={self._heads} heads, got {layout.shape[0]}"
            )
        self._layout, self._text = layout, text
        self._max_length = int(max_length or layout.shape[2])
        self._demands = _lengths.demands_of(layout)
        self._sees_all = layout.num_visible == _math.prod(layout.shape)

    def _set_layout(self, layout: _Layout) -> None:
        if not isinstance(layout, _Layout):
            raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
        self._use(layout, None, None)

    def _set_dropout(self, dropout: float) -> None:
        if not 0 <= _checks.finite_number("dropout", dropout) < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
        if dropout and not hasattr(self, "_seed_generator"):
            if self.built:
                raise AttributeError(
                    "a built layer cannot gain dropout; pass it to the constructor"
                )
            self._seed_generator = _recomputing.new_generator(self._seed)
        self._dropout = float(dropout)

    def _set_seed(self, seed: int | None) -> None:
        if hasattr(self, "_seed_generator"):
            self._seed_generator.state.assign(_keras.random.SeedGenerator(seed).state)
        self._seed = seed

    def _set_has_early_weights(self, is_early: bool) -> None:
        self._has_early_weights = is_early
        if hasattr(self, "_value_dense"):
            for projection in self._query_dense, self._key_dense, self._value_dense:
                projection.activity_regularizer = None if is_early else self._activity_penalty

    def _skips_left_padding(self) -> bool:
        if self._left_padding is not None:
            return self._left_padding
        # An input fills its grid, so a masked token there is a hole, and keeps its place.
        return not (self._has_early_weights or self._demands.grid_tokens)

    def _note_any_trace(self, query: Tensor) -> None:
        if _arguments.is_in_a_lasting_trace(query):
            self._rules_are_traced = True

    def _rules(self) -> tuple[bool, bool]:
        """What the age of the weights decides."""
        has_penalty = self._activity_penalty is not None
        return self._skips_left_padding(), has_penalty and self._has_early_weights

    @classmethod
    def from_layer(cls, layer: Any, pattern: Any, **options: Any) -> BlocksparseAttention:
        """A copy of a built `MultiHeadAttention` or `GroupQueryAttention`.

        It has the same name, weights and LoRA, and the same weights are frozen.

        Args:
            pattern, options: as for the constructor, such as `max_length`.
        """
        stock = _stock.read(layer, pattern)
        copy = cls(**stock.arguments | options)
        copy.build(*stock.shapes)
        _stock.copy_weights(layer, copy, options)
        return copy

    def _projection(self, name: str, shape: _Shape, sizes: Sequence[int | None]) -> Any:
        """From all axes of `shape` after the first two, to `sizes`."""
        inputs, outputs = "yz"[: len(shape) - 2], _string.ascii_lowercase[2 : 2 + len(sizes)]
        kernel, bias = (
            type(x).from_config(x.get_config())
            if hasattr(x, "get_config")
            else x  # else all draw alike
            for x in (self._kernel_initializer, self._bias_initializer)
        )
        layer = _keras.layers.EinsumDense(
            f"ab{inputs},{inputs}{outputs}->ab{outputs}",
            (None, *sizes),
            bias_axes=outputs if self._use_bias else None,
            kernel_initializer=kernel,
            bias_initializer=bias,
            kernel_regularizer=self._kernel_regularizer,
            bias_regularizer=self._bias_regularizer,
            activity_regularizer=self._activity_penalty,
            kernel_constraint=self._kernel_constraint,
            bias_constraint=self._bias_constraint,
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name=name,
        )
        layer.supports_masking = True
        layer._remat_mode = None  # under a RematScope, the whole call is recomputed already
        layer.build(shape)
        return layer

    def build(
        self,
        query_shape: _Shape,
        value_shape: _Shape | None = None,
        key_shape: _Shape | None = None,
    ) -> None:
        value_shape = value_shape or query_shape
        shapes = {"query": query_shape, "key": key_shape or value_shape, "value": value_shape}
        for name, shape in shapes.items():
            if len(shape) != 3 or shape[2] is None:
                raise ValueError(f"{name} must be [batch, length, a known width], got {shape}")
        # The names of these attributes are the paths of their weights in a .keras file.
        self._query_dense = self._projection("query", query_shape, (self._heads, self._key_dim))
        self._key_dense = self._projection("key", shapes["key"], (self._key_heads, self._key_dim))
        self._value_dense = self._projection(
            "value", value_shape, (self._key_heads, self._value_dim)
        )
        attended = (None, None, self._heads, self._value_dim)
        sizes = self.compute_output_shape(query_shape)[2:]
        self._output_dense = self._projection("attention_output", attended, sizes)
        self._set_has_early_weights(self._has_early_weights)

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
        return _attention(q, k, v, self._layout, **options)

    def empty_cache(self, batch: int, rolling: bool = False) -> _Cache:
        """The keys, the values, and which of them are real, for `max_length` positions.

        Args:
            rolling: hold only the keys that later queries can still see. Calls must then come in
                order, and the cache has two more tensors that keep count.
        """
        length, counts = self._max_length, []
        if _checks.flag("rolling", rolling):
            length = _pages.page_count(self._layout, length) * self._layout.block_size
            counts = [_ops.zeros((batch,), "int32") for _ in range(2)]
        shape = (batch, length, self._key_heads)
        keys, values = (
            _ops.zeros((*shape, n), self.compute_dtype) for n in (self._key_dim, self._value_dim)
        )
        return keys, values, _ops.zeros(shape[:2], "bool"), *counts

    def _overrides(self, method: str) -> bool:
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(BlocksparseAttention, method)

    def _holds(self, query: Tensor, value: Tensor) -> bool:
        return query.shape[1] <= self._layout.shape[1] and value.shape[1] <= self._max_length

    def _check_length(self, keys: Any) -> None:
        if isinstance(keys, int) and keys > self._max_length:
            raise ValueError(
                f"the input may have max_length={self._max_length} positions, got {keys}"
            )

    def _uncached_step(
        self,
        query: Tensor,
        value: Tensor,
        real_queries: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
        is_causal: bool,
    ) -> _steps.Step:
        is_early, has_own_attend = self._has_early_weights, self._overrides("attend")
        # Keras finds a loaded model's shapes before it reads the weights, which may be early.
        if not (is_early or _arguments.only_finds_shapes()):
            poisons = [*poisons, *_lengths.refuse_or_poison(self._demands, query, value, is_causal)]
        has_hooks = has_own_attend or self._overrides("transform_qk")
        reads_positions = is_causal or has_hooks or not self._sees_all
        if not (self._skips_left_padding() and (reads_positions or is_early)):
            real_queries = real_keys = None
        elif value is query:
            if real_queries is not None and real_keys is not None and not is_early:
                real_keys = _ops.logical_or(real_queries, real_keys)  # padding is hidden in both
            real_queries = real_keys = real_queries if is_early and real_keys is None else real_keys
        has_mask = real_queries is not None or real_keys is not None
        moves = has_mask and not is_early and (has_own_attend or self._layout._passes)
        kind = _steps.PaddingLast if moves else _steps.Uncached
        return kind(query, value, real_queries, real_keys, poisons)

    def _cached_step(
        self,
        query: Tensor,
        value: Tensor,
        real_keys: Tensor,
        poisons: Sequence[Tensor],
        cache: _Cache,
        index: Tensor,
    ) -> _steps.Step:
        real = _ops.ones(_ops.shape(value)[:2], "bool") if real_keys is None else real_keys
        common = cache, index, query, real, poisons, self._skips_left_padding()
        if _arguments.is_rolling(cache):
            return _rolling.InRollingCache(*common, self._layout, self._max_length)
        return _steps.InWholeCache(*common)

    def _projected(
        self, query: Tensor, value: Tensor, key: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        v = self._value_dense(value)
        q, k = self._query_dense(query), self._key_dense(value if key is None else key)
        q, k = (_ops.cast(x, v.dtype) for x in self.transform_qk(q, k, positions))
        return q, k, v

    def _attend_with_masks(
        self, q: Tensor, k: Tensor, options: dict[str, Any], visible: Tensor, is_causal: bool
    ) -> Callable[..., Tensor]:
        """`attend` as a function of the values and of further options."""
        attend, options = self.attend, {name: x for name, x in options.items() if x is not None}
        if is_causal and not self._overrides("attend"):
            attend = _functools.partial(_attention, layout=_causal_part(self._layout))
        elif is_causal and "page_table" not in options:
            # An override may use any layout, so only an option is sure to reach the op.
            causal = _dense.causal(q, k, options)
            visible = causal if visible is None else _ops.logical_and(visible, causal)
        elif is_causal and _causal_part(self._layout) is not self._layout:
            raise ValueError(
                "with a rolling cache and your own attend, use_causal_mask needs a causal pattern"
            )
        if visible is not None:
            options["bias"] = _dense.as_bias(visible, k)
        return _functools.partial(attend, q, k, **options)

    def _of_the_right_shape(self, query: Tensor, value: Tensor, key: Tensor) -> Tensor:
        """It runs all but the attention, so that the layers in `transform_qk` get built."""
        q, _, v = self._projected(query, value, key, _rows.counting(query.shape[1]))
        return self._output_dense(_ops.zeros((*q.shape[:3], self._value_dim), v.dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _arguments.refuse_keras_2((args, kwargs))
        parameters = _inspect.signature(self.call).parameters  # a subclass may have others
        given = dict(zip(parameters, args, strict=False)) | kwargs
        query, value = given.get("query"), given.get("value") if "query" in given else None
        masks = {name for name in _MASKS if kwargs.get(name) is not None}
        if value is not None and value is not query and "mask" in masks:
            raise ValueError("mask is for one input; with several, pass query_mask and value_mask")
        if value is not None and value is query and masks == {"query_mask"}:
            _warnings.warn(
                "beside a value, query_mask hides no keys, as in MultiHeadAttention. "
                "To hide them too, pass value_mask, or mask in the place of both.",
                stacklevel=2,
            )
        if value is not None and value is query:
            cast = _arguments.cast_once(self, query)
            args = tuple(cast if x is query else x for x in args)
            kwargs = {name: cast if x is query else x for name, x in kwargs.items()}
        return super().__call__(*args, **kwargs)

    def rematerialized_call(self, layer_call: Any, *args: Any, **kwargs: Any) -> Any:
        of_keras = super().rematerialized_call
        return _recomputing.of_floats_alone(lambda f: of_keras(f, *args, **kwargs), layer_call)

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
        cache: _Cache | None = None,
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
        has_one_input = value is None
        value = query if has_one_input else value
        # An override of `attend` must run even on made-up lengths, so that its layers get built.
        must_run = self._overrides("attend") and cache is None
        if _arguments.has_made_up_lengths() and not (must_run and self._holds(query, value)):
            output = self._of_the_right_shape(query, value, key)
            shape = self._shape_of_scores(query, value, cache)
            scores = _ops.zeros(shape, output.dtype) if return_attention_scores else None
            return _results(output, scores, cache)
        self._check_length(value.shape[1])
        dense = {
            "attention_mask": attention_mask is not None,
            "return_attention_scores": return_attention_scores,
        }
        _arguments.check_cache(cache, cache_update_index, segment_ids, dense)
        checked = map(_arguments.flags_and_poison, _MASKS, (mask, query_mask, value_mask, key_mask))
        (mask, query_mask, value_mask, key_mask), factors = zip(*checked, strict=True)
        if value_mask is None and has_one_input:
            value_mask = query_mask
        query_mask = _arguments.all_of(mask, query_mask)
        real = _arguments.all_of(mask, value_mask, key_mask)
        visible, factor = _dense.visible_and_poison(attention_mask)
        poisons = [x for x in (*factors, factor) if x is not None]

        if any(x is not None for x in (query_mask, real, cache, self._activity_penalty)):
            self._note_any_trace(query)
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
            drops = {"dropout": self._dropout, "seed": _recomputing.next_seed(self._seed_generator)}

        def finished(attended: Tensor) -> Tensor:
            attended = step.in_own_rows(attended)
            if query_mask is not None:
                attended = _ops.where(query_mask[:, :, None, None], attended, 0)
            return _arguments.poisoned(attended, step.poisons)

        output = self._output_dense(finished(attend_to(v, **drops)))
        scores = None
        if return_attention_scores:
            scores = _dense.weights(lambda marks: finished(attend_to(step.like_keys(marks))), v)
        return _results(output, scores, step.cache)

    def _shape_of_scores(self, query: Any, value: Any, cache: Any) -> tuple[int | None, ...]:
        keys = cache[0] if cache is not None else query if value is None else value
        return query.shape[0], self._heads, query.shape[1], keys.shape[1]

    def compute_output_shape(
        self,
        query_shape: _Shape,
        value_shape: _Shape | None = None,
        key_shape: _Shape | None = None,
    ) -> tuple[int | None, ...]:
        return (*query_shape[:2], *(self._output_sizes or query_shape[2:]))

    def compute_output_spec(
        self,
        query: Any,
        value: Any = None,
        *_: Any,
        cache: Any = None,
        return_attention_scores: bool = False,
        **__: Any,
    ) -> Any:
        output = _keras.KerasTensor(self.compute_output_shape(query.shape), self.compute_dtype)
        scores = None
        if return_attention_scores:
            shape = self._shape_of_scores(query, value, cache)
            scores = _keras.KerasTensor(shape, self.compute_dtype)
        if cache is not None:
            cache = tuple(_keras.KerasTensor(x.shape, x.dtype) for x in cache)
        return _results(output, scores, cache)

    def get_config(self) -> dict[str, Any]:
        first_release = {
            "num_heads": self._heads,
            "key_dim": self._key_dim,
            "pattern": _stored_pattern.config_of(self._layout, self._text),
            "block_size": self._layout.block_size,
            "max_length": self._max_length,
            "value_dim": self._value_dim,
            "num_key_value_heads": self._key_heads,
            "dropout": self._dropout,
            "use_bias": self._use_bias,
            "output_shape": self._output_sizes and list(self._output_sizes),
            "kernel_initializer": _keras.initializers.serialize(self._kernel_initializer),
            "bias_initializer": _keras.initializers.serialize(self._bias_initializer),
            "seed": self._seed,
        }
        later = {
            "kernel_regularizer": _keras.regularizers.serialize(self._kernel_regularizer),
            "bias_regularizer": _keras.regularizers.serialize(self._bias_regularizer),
            "activity_regularizer": _keras.regularizers.serialize(self._activity_penalty),
            "kernel_constraint": _keras.constraints.serialize(self._kernel_constraint),
            "bias_constraint": _keras.constraints.serialize(self._bias_constraint),
            "reorder": self._reorder and self._text is not None,  # a stored layout has its order
        }
        # Only those in use, since a subclass's constructor may list the arguments that it knew.
        in_use = {name: x for name, x in later.items() if x}
        if self._left_padding or not self._has_early_weights:  # as early configs have it
            in_use["left_padding"] = self._left_padding
        return super().get_config() | first_release | in_use

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlocksparseAttention:
        given = dict(config)
        if "left_padding" not in _inspect.signature(cls.__init__).parameters:
            given.pop("left_padding", None)
        layer = super().from_config(given)
        if "left_padding" in config:
            layer._left_padding = config["left_padding"]
        elif "pattern" in config:  # else a subclass wrote all of it, and it tells nothing
            layer._set_has_early_weights(True)
        return layer

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if not self._has_early_weights:
            _releases.mark(store)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(_releases.without_mark(store))
        if _releases.is_in_the_file(store):
            was_early, before = self._has_early_weights, self._rules()
            self._set_has_early_weights(_releases.is_early(store))
            if self._rules_are_traced and self._rules() != before:
                self._set_has_early_weights(was_early)  # Keras tries a failed layer again
                raise ValueError(
                    "these weights are of a release with other defaults, which a function that is "
                    "already traced would not follow; load them into a new model, before its "
                    "first predict, evaluate or fit"
                )
