"""KerasHub's attention layers. We import none of them, so they are known by their names."""

from typing import Any

import keras
from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._keras import arguments, dense, steps
from blocksparse._keras.layer import BlocksparseAttention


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
    """For `CachedMultiHeadAttention`, whose cache is `[batch, 2, length, heads, size]`.

    That cache has no place for padding, so every row takes a position, with and without it.
    """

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
        visible, poison = dense.visible_and_poison(attention_mask)
        step = _InCache(cache, cache_update_index, value, poison)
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
    def __init__(self, cache: Tensor, index: Tensor, value: Tensor, poison: Tensor) -> None:
        last = ops.shape(cache)[2] - ops.shape(value)[1]
        start, outside = arguments.start_and_poison(index, last)
        super().__init__([x for x in (poison, outside) if x is not None])
        self._old, self.options = cache, {"q_offset": start}

    def keys_and_values(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        start = [0, self.options["q_offset"], 0, 0]
        k, v = (ops.slice_update(self._old[:, n], start, x) for n, x in enumerate((k, v)))
        self.cache = ops.stack((k, v), axis=1)
        return k, v
