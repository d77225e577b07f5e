"""KerasHub's attention layers. We import none of them, so they are known by their names."""

from typing import Any

import keras
from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, dense, order, padding, rows, steps, values
from blocksparse._keras.layer import BlocksparseAttention

_PADDING = float("-inf")


def _is_of_the_hub(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras_hub.")


def is_cached(layer: Any) -> bool:
    return _is_of_the_hub(layer) and type(layer).__name__ == "CachedMultiHeadAttention"


def is_other_attention(layer: Any) -> bool:
    """One that has weights, which a layer that only makes masks has not."""
    is_named_so = "Attention" in type(layer).__name__ and not is_cached(layer)
    return _is_of_the_hub(layer) and is_named_so and bool(layer.weights)


def refuse_preset(model: Any, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        f"{model.name} is sparse, and KerasHub could not load it from a preset; use model.save"
    )


@keras.saving.register_keras_serializable("blocksparse")
class CachedBlocksparseAttention(BlocksparseAttention):
    """For `CachedMultiHeadAttention`, whose cache is `[batch, 2, length, heads, size]`."""

    __module__ = "blocksparse.keras"

    def call(  # type: ignore[override]
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor = None,
        attention_mask: Tensor = None,
        cache: Tensor = None,
        cache_update_index: Tensor = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        if (cache is None) != (cache_update_index is None):
            raise ValueError("cache and cache_update_index go together, but only one was given")
        options = {"attention_mask": attention_mask, "training": training}
        if cache is None or arguments.has_made_up_lengths():
            results = super().call(
                query, value, key, return_attention_scores=return_attention_scores, **options
            )
            return results if cache is None else (*keras.tree.flatten(results), cache)
        visible, poison = dense.visible_and_poison(attention_mask, query, cache[:, 0, :, 0, 0])
        step = _InCache(cache, cache_update_index, value, poison)
        if self._finds_padding_in_attention_masks():
            step.skip_the_padding(query, value, visible)
        return self._through(
            step, (query, value, key), None, visible, return_attention_scores, training
        )

    def compute_output_spec(self, *args: Any, cache: Any = None, **kwargs: Any) -> Any:
        results = super().compute_output_spec(*args, **kwargs)
        if cache is None:
            return results
        output, *scores = keras.tree.flatten(results)
        scores = [keras.KerasTensor((*x.shape[:3], cache.shape[2]), x.dtype) for x in scores]
        return output, *scores, keras.KerasTensor(cache.shape, cache.dtype)


class _InCache(steps.Step):
    """This cache has no place for flags, so a row of padding is marked by a key of `_PADDING`."""

    def __init__(self, cache: Tensor, index: Tensor, value: Tensor, poison: Tensor) -> None:
        last = ops.shape(cache)[2] - ops.shape(value)[1]
        start, outside = arguments.start_and_poison(index, last)
        super().__init__([x for x in (poison, outside) if x is not None])
        self._old, self._start, self.options = cache, start, {"q_offset": start}
        self._new_tokens: Tensor = None

    def skip_the_padding(self, query: Tensor, value: Tensor, visible: Tensor) -> None:
        """Every key stays in its row, so only offsets can tell the op of the padding."""
        marks = self._old[:, 0, :, 0, 0]
        row, entries = rows.counting(ops.shape(marks)[1]), rows.numbered(self._start, value)
        is_marked, is_earlier = ops.equal(marks, _PADDING), row < self._start
        real = ops.logical_and(is_earlier, ops.logical_not(is_marked))
        visible = ops.ones((1, 1, 1, 1), "bool") if visible is None else visible
        shown = padding.InCache(visible, marks, entries)
        self.poisons += shown.refuse_to_show(ops.logical_and(is_earlier, is_marked))
        self._new_tokens, more = shown.tokens(query, value, None, ops.any(real, 1, keepdims=True))
        new = (
            ops.ones(ops.shape(value)[:2], "bool") if self._new_tokens is None else self._new_tokens
        )
        (real,) = rows.written((real,), entries, (new,))
        is_hole = ops.logical_and(order.from_the_first(real), ~order.real_or_last(real))
        self.poisons += more + values.refuse_or_poison(
            ops.any(is_hole, axis=1),
            "attention_mask has padding between real tokens, which KerasHub's cache cannot skip; "
            "pad on the left, or sparsify with left_padding=False",
        )
        left = ops.minimum(rows.leading_padding(real), self._start + ops.shape(value)[1])
        self.options = {"key_mask": real, "q_offset": self._start - left, "k_offset": -left}

    def keys_and_values(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._new_tokens is not None:
            k = ops.where(self._new_tokens[:, :, None, None], k, ops.full((), _PADDING, k.dtype))
        start = [0, self._start, 0, 0]
        k, v = (ops.slice_update(self._old[:, n], start, x) for n, x in enumerate((k, v)))
        self.cache = ops.stack((k, v), axis=1)
        return k, v
