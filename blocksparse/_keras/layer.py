"""The layer's call: from its arguments, through a step, to the fused op."""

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
    host,
    lengths,
    order,
    padding,
    pages,
    private,
    recomputing,
    rows,
    steps,
    stock,
    whole,
)
from blocksparse._keras.documents import Documents
from blocksparse._keras.projections import Projections
from blocksparse._keras.rolling import InRollingCache

_MASKS = ("mask", "query_mask", "value_mask", "key_mask")


def _results(output: Any, scores: Any, cache: Any) -> Any:
    others = [x for x in (scores, cache) if x is not None]
    return (output, *others) if others else output


def _of_each_side(
    count: Callable[..., Tensor], query: Tensor, value: Tensor, real: Sequence[Tensor]
) -> Sequence[Tensor]:
    """`count` gets a side's mask, the other side's mask, and the other side's length."""
    return [
        None if own is None else count(own, other, host.shape(x)[1])
        for own, other, x in ((real[0], real[1], value), (real[1], real[0], query))
    ]


@keras.saving.register_keras_serializable("blocksparse")
class BlocksparseAttention(Projections):
    """A block-sparse replacement for `keras.layers.MultiHeadAttention`.

    Inputs are `[batch, length, width]`. With the default `num_key_value_heads`, the weights are
    interchangeable with those of `MultiHeadAttention`. `use_bias` and the initializers,
    regularizers and constraints mean the same as there.

    Args:
        num_heads: the number of query heads.
        key_dim: the size of each query and key head.
        pattern: which keys each query sees: a pattern, a pattern's text, or a `Layout`. By
            default, all keys.
        block_size: 8, 16, 32 or 64. The default is a `Layout`'s own, or else 64.
        max_length: the longest input, and the capacity of a KV cache. Required with a pattern.
        value_dim: the size of each value head; `key_dim` by default.
        num_key_value_heads: for grouped-query attention, a divisor of `num_heads`.
        dropout: the dropout rate of the attention weights, in training.
        output_shape: the shape of each token's output; by default the query's width.
        seed: the seed for dropout.
        reorder: whether to reorder tokens internally, which speeds up strided and grid patterns.
        left_padding: if True, positions skip padding and restart in each packed document. If
            False, a token's position is its index. The default is True, except for a bidirectional
            `neighborhood`.
        tolerance: outside training, each query may skip keys that together hold at most this share
            of its softmax weight.
        rules: 1, 2 or 3: how the release that trained the weights counted positions. Files record
            this, so pass it only for old weights that arrive as bare arrays, as in `set_weights`.
    """

    __module__ = "blocksparse.keras"  # as stored files name it

    @classmethod
    def from_layer(cls, layer: Any, pattern: Any = None, **options: Any) -> "BlocksparseAttention":
        """Creates a sparse copy of a built `MultiHeadAttention` or `GroupQueryAttention`.

        Args:
            layer: the layer to copy. It is not changed.
            pattern: as for the constructor. The layer's `sliding_window` still applies.
            options: other arguments of the constructor, such as `max_length`.

        Returns:
            A built layer with the same name, weights and LoRA. Frozen weights stay frozen.
        """
        found, shapes = stock.read(layer, pattern)
        copy = cls(**found | options)
        copy.build(*shapes)
        stock.copy_weights(layer, copy, options)
        return copy

    def transform_qk(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Override this to apply rotary embeddings in self-attention. By default it does nothing.

        Args:
            q: the new tokens' projected queries, `[batch, length, heads, key_dim]`.
            k: their projected keys, `[batch, length, kv_heads, key_dim]`.
            positions: the queries' positions, int32 `[length]`. With any mask, a cache or
                `segment_ids`, they may be `[batch or 1, length]`, so add axes with `...`, as in
                `positions[..., None]`.

        Returns:
            The transformed `(q, k)`.
        """
        return q, k

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Runs `blocksparse.attention`. Override this to add a bias, a selection or global tokens.

        With a cache, `k` and `v` are the whole cache. With a rolling cache, they are page pools
        that hold only the keys visible under `layout`. Without a cache, each sample's padding has
        been moved to the end, also in the masks and ids in `options`.

        Args:
            q: `[batch, q_len, heads, key_dim]`.
            k: `[batch, k_len, kv_heads, key_dim]`.
            v: `[batch, k_len, kv_heads, value_dim]`.
            options: keyword arguments for `blocksparse.attention`. Pass them on.

        Returns:
            `[batch, q_len, heads, value_dim]`.
        """
        ids = options.get("segment_ids")
        is_pair = isinstance(ids, tuple | list)
        if ids is None or not (self._counts_tokens() and (is_pair or self._reads_positions())):
            return attention(q, k, v, self._layout, **options)
        ids = arguments.ids_of(options.pop("segment_ids"), q, k)
        documents = Documents(*ids, options.pop("q_offset", None))
        return documents.attend(q, k, v, self._layout, **options)

    def empty_cache(self, batch: int, rolling: bool = False) -> steps.Cache:
        """Creates a KV cache for up to `max_length` tokens, to pass to the layer as `cache`.

        Args:
            batch: the batch size.
            rolling: whether to store only the keys that later queries can still see. This needs a
                pattern, and each call must continue where the last one ended.

        Returns:
            A tuple of fixed-shape tensors with the batch axis first: the keys, the values, and
            the layer's bookkeeping.
        """
        if (length := self._max_length) is None:
            raise ValueError("a cache needs the layer's max_length")
        counts = [ops.zeros((batch, length), "int32")] if self._counts_tokens() else []
        if _checks.flag("rolling", rolling):
            layout = self._layout_for_pages()
            length = pages.page_count(layout, length) * layout.block_size
            counts = [ops.zeros((batch,), "int32") for _ in range(2)]
        shape = (batch, length, self._key_heads)
        keys, values = (
            ops.zeros((*shape, n), self.compute_dtype) for n in (self._key_dim, self._value_dim)
        )
        return keys, values, ops.zeros(shape[:2], "bool"), *counts

    def _layout_for_pages(self) -> Any:
        if self._layout is None:
            raise ValueError("a rolling cache needs a pattern, which says what it may forget")
        return self._layout

    def _overrides(self, method: str) -> bool:
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(BlocksparseAttention, method)

    def _reads_positions(self) -> bool:
        return not self._sees_all or self._overrides("attend") or self._overrides("transform_qk")

    def _finds_padding_in_attention_masks(self, moves_causal_queries: bool = False) -> bool:
        """If only the queries skipped their padding, a causal mask would hide the wrong keys."""
        return self._counts_tokens() and (self._reads_positions() or moves_causal_queries)

    def _holds(self, query: Tensor, value: Tensor) -> bool:
        fits = self._layout is None or query.shape[1] <= self._layout.shape[1]
        return fits and value.shape[1] <= (self._max_length or value.shape[1])

    def _uncached_step(
        self,
        query: Tensor,
        value: Tensor,
        real: Sequence[Tensor],
        visible: Tensor,
        poisons: Sequence[Tensor],
        is_causal: bool,
        has_documents: bool,
    ) -> steps.Step:
        """`real` has the masks of the queries and of the keys, and `visible` is the dense one."""
        is_early = self._rules == 1
        # Keras finds a loaded model's shapes before it reads the weights, which may be early.
        if not (is_early or private.only_finds_shapes()):
            poisons = [*poisons, *lengths.refuse_or_poison(self._demands, query, value, is_causal)]
        looks_ahead = not (is_causal or self._demands.is_one_way)  # else left padding sees no key
        moves_queries = value is not query and real[0] is not None
        finds_padding = self._finds_padding_in_attention_masks(is_causal and moves_queries)
        if visible is not None and real[1] is None and finds_padding:
            return padding.uncached(query, value, real[0], visible, poisons, looks_ahead)
        reads_positions = self._reads_positions() or (is_causal and value is not query)
        counted: Sequence[Tensor] = None, None
        if self._skips_left_padding() and (reads_positions or is_early):
            counted = self._counted(query, value, real)
        has_unmasked_padding = real[0] is None and counted[0] is not None
        has_the_rest = self._counts_tokens() and has_unmasked_padding and looks_ahead
        stays = not (has_the_rest or has_documents) and self._offsets_will_do(counted)
        step = steps.uncached(query, value, counted, poisons, moves=not (is_early or stays))
        if real[1] is not None:
            step.options["key_mask"] = step.keys.moved(real[1])
        if has_the_rest:
            step.for_the_rest = steps.for_leading_queries(real[1], poisons)
        return step

    def _offsets_will_do(self, counted: Sequence[Tensor]) -> bool:
        """In place of moving the rows, if only padding on the left takes no position."""
        takes_passes = self._layout is not None and bool(self._layout._passes)
        if takes_passes or self._overrides("attend") or not all(map(host.is_array, counted)):
            return False
        return all((x == order.from_the_first(x)).all() for x in counted) and not counted[1].all()

    def _counted(self, query: Tensor, value: Tensor, real: Sequence[Tensor]) -> Sequence[Tensor]:
        """The queries and the keys that take a position, without a cache."""
        if value is not query and self._counts_tokens():
            return _of_each_side(order.but_for_padding, query, value, real)
        if value is not query:
            return [None if x is None else order.from_the_first(x) for x in real]
        shared = arguments.no_padding(*real)
        if self._rules == 1:
            shared = real[0] if real[1] is None else real[1]
        # Without a mask of the queries, a hidden key after a real one is a token all the same.
        has_holes = self._counts_tokens() and real[0] is not None
        count = order.real_or_last if has_holes else order.from_the_first
        return [None if shared is None else count(shared)] * 2

    def _cached_step(
        self,
        query: Tensor,
        value: Tensor,
        real: Sequence[Tensor],
        visible: Tensor,
        poisons: Sequence[Tensor],
        is_causal: bool,
        cache: steps.Cache,
        index: Tensor,
    ) -> steps.Step:
        keys = real[1]
        if keys is None:
            keys = host.ops_for(cache[2]).ones(host.shape(value)[:2], "bool")
        common, skips = (cache, index, keys, poisons), self._skips_left_padding()
        counted: Sequence[Tensor] = None, None
        is_shifted = skips and not self._counts_tokens() and real[1] is not None
        if self._counts_tokens() and arguments.are_as_long(query, value):
            counted = [arguments.no_padding(*real)] * 2
            is_shifted = real[0] is None and real[1] is not None
        elif self._counts_tokens():
            counted = real
            if real[0] is not None:  # a trace may not know yet that the two are as long
                counted = _of_each_side(order.real_on_either_side, query, value, real)
            elif real[1] is not None and (is_causal or self._reads_positions()):
                open_ = steps.refuse_or_poison(query, value, order.real_or_last(keys))
                common = cache, index, keys, [*poisons, *open_]
        if arguments.is_rolling(cache):
            sizes: tuple[Any, Any] = self._layout_for_pages(), self._max_length
            return InRollingCache(*common, counted, query if is_shifted else None, *sizes)
        moves_only_queries = counted[0] is not None and counted[1] is None
        finds_padding = self._finds_padding_in_attention_masks(is_causal and moves_only_queries)
        if visible is not None and finds_padding:
            unmasked = (query, value, real[0]) if real[1] is None else None
            return whole.ByPosition(*common, counted, is_shifted, visible, unmasked)
        if self._counts_tokens():
            return whole.ByPosition(*common, counted, is_shifted)
        return whole.ByRow(*common, skips)

    def _positions(self, step: steps.Step, query: Tensor) -> Tensor:
        ids = step.options.get("segment_ids")
        # An `attend` that names the ids may give them another meaning than documents.
        if (
            ids is None
            or not self._counts_tokens()
            or "segment_ids" in inspect.signature(self.attend).parameters
        ):
            return step.positions(query)
        q_ids, k_ids = ids if isinstance(ids, tuple) else (ids, ids)
        documents = Documents(q_ids, k_ids, step.options.get("q_offset"))
        return step.queries.moved_back(documents.positions())

    def _projected(self, query: Tensor, value: Tensor, key: Tensor) -> Sequence[Tensor]:
        v = self._value_dense(value)
        return self._query_dense(query), self._key_dense(value if key is None else key), v

    def _of_the_right_shape(self, query: Tensor, value: Tensor, key: Tensor) -> Tensor:
        """It runs all but the attention, so that the layers in `transform_qk` get built."""
        q, k, v = self._projected(query, value, key)
        q, _ = self.transform_qk(q, k, rows.counting(query.shape[1]))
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
        """Computes attention. A query sees a key only if the pattern and every mask allow it.

        Masks are true or positive where a token is visible. Keras passes the padding masks that
        its tensors carry automatically.

        Args:
            query: `[batch, q_len, width]`.
            value: `[batch, k_len, width]`; by default `query`, for self-attention.
            key: `[batch, k_len, width]`; by default `value`.
            attention_mask: `[q_len, k_len]`, `[batch, q_len, k_len]` or
                `[batch, heads, q_len, k_len]`. Fully masked blocks are skipped.
            use_causal_mask: whether to mask the keys after each query.
            return_attention_scores: whether to also return the weights before dropout,
                `[batch, heads, q_len, k_len]`. This is slow, and meant for inspection.
            segment_ids: int `[batch, length]`, a document id for each token. With a cache, a pair:
                ids for the new tokens, and ids for the whole cache.
            cache: a KV cache, from `empty_cache` or from the previous call.
            cache_update_index: where to write into the cache: an int, a scalar tensor or `[batch]`.
            training: if True, dropout applies and `tolerance` does not.
            mask: the padding mask `[batch, length]` of self-attention, for both queries and keys.
            query_mask: `[batch, q_len]`. Without a `value`, it masks the same keys too.
            value_mask: `[batch, k_len]`, which masks keys.
            key_mask: the same as `value_mask`.

        Returns:
            The output, by default `[batch, q_len, width]`. With scores or a cache, a tuple:
            `(output, scores)`, `(output, cache)` or `(output, scores, cache)`.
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
        if isinstance(n := value.shape[1], int) and n > (self._max_length or n):
            raise ValueError(f"the input may have max_length={self._max_length} positions, got {n}")
        arguments.check_cache(cache, cache_update_index, segment_ids, attention_mask, wants_scores)
        checked = map(arguments.flags_and_poison, _MASKS, (mask, query_mask, value_mask, key_mask))
        (mask, query_mask, value_mask, key_mask), factors = zip(*checked, strict=True)
        keys = value if cache is None else cache[0]
        visible, factor = dense.visible_and_poison(attention_mask, query, keys)
        poisons = [x for x in (*factors, factor) if x is not None]
        if visible is None and not poisons and all(map(host.has_known_shape, (query, value, keys))):
            masks = mask, query_mask, value_mask, key_mask
            small = host.arrays_or_tensors(*masks, cache_update_index, *(cache or ())[2:])
            mask, query_mask, value_mask, key_mask, cache_update_index, *counts = small
            cache = None if cache is None else (*cache[:2], *counts)
        if value_mask is None and has_one_input:
            value_mask = query_mask
        query_mask = arguments.all_of(query, mask=mask, query_mask=query_mask)
        real = (
            query_mask,
            arguments.all_of(value, mask=mask, value_mask=value_mask, key_mask=key_mask),
        )

        if any(x is not None for x in (*real, visible, segment_ids, cache, self._activity_penalty)):
            self._rules_are_traced |= arguments.is_in_a_lasting_trace(query)
        common = query, value, real, visible, poisons, use_causal_mask
        if cache is None:
            step = self._uncached_step(*common, segment_ids is not None)
        else:
            step = self._cached_step(*common, cache, cache_update_index)
        for each in filter(None, (step, step.for_the_rest)):
            if segment_ids is not None:
                ids = arguments.ids_of(segment_ids, query, keys)
                each.options["segment_ids"] = each.moved_ids(*ids)
            if use_causal_mask:
                each.options["causal"] = True
        return self._through(step, (query, value, key), query_mask, visible, wants_scores, training)

    def _through(
        self,
        step: steps.Step,
        inputs: tuple[Tensor, Tensor, Tensor],
        query_mask: Tensor,
        visible: Tensor,
        wants_scores: bool,
        training: bool | None,
    ) -> Tensor:
        """The results of a call whose `step` is known."""
        projected, drops = self._projected(*inputs), {}
        if training and self._dropout:
            drops = {"dropout": self._dropout, "seed": recomputing.next_seed(self._seed_generator)}

        def heads_and_scores(step: steps.Step) -> tuple[Tensor, Tensor]:
            q, k, v = projected
            if self._overrides("transform_qk"):
                q, k = self.transform_qk(q, k, host.as_tensor(self._positions(step, inputs[0])))
            q, k = (x if x.dtype == v.dtype else ops.cast(x, v.dtype) for x in (q, k))
            q, (k, v) = step.queries.moved(q), step.keys_and_values(k, v)
            if visible is not None:
                step.options["mask"] = step.moved_mask(visible)
            if self._tolerance and not training:
                step.options["tolerance"] = self._tolerance
            options = {name: host.as_tensor(x) for name, x in step.options.items()}

            def attended(v: Tensor, **more: Any) -> Tensor:
                result = self.attend(q, k, v, **options, **more)
                return arguments.poisoned(step.queries.moved_back(result, query_mask), step.poisons)

            heads, scores = attended(v, **drops), None
            if wants_scores:
                scores = dense.weights(lambda marks: attended(step.keys.moved(marks)), v)
            return heads, scores

        heads, scores = heads_and_scores(step)
        if step.for_the_rest is not None:
            counted, rest = step.queries.counted, heads_and_scores(step.for_the_rest)
            heads = ops.where(counted[:, :, None, None], heads, rest[0])
            if wants_scores:
                scores = ops.where(counted[:, None, :, None], scores, rest[1])
        cache = step.cache
        if isinstance(cache, tuple):
            cache = tuple(map(host.as_tensor, cache))
        return _results(self._output_dense(heads), scores, cache)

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
