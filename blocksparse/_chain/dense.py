"""The dense helpers that attention code written for openai/blocksparse also calls."""

from typing import Any

from blocksparse._backends.interface import Tensor, untraced


@untraced
def float_cast(x: Tensor, dtype: Any, dx_dtype: Any = None, name: str | None = None) -> Tensor:
    """`x` in `dtype`. Its gradient has the type of `x`, rounded through `dx_dtype` if given."""
    from blocksparse._chain.tensorflow import dense

    return dense.float_cast(x, dtype, dx_dtype, name)


@untraced
def transpose_0213(x: Tensor) -> Tensor:
    """Swaps the two middle axes of a tensor with four."""
    from blocksparse._chain.tensorflow import dense

    return dense.transpose_0213(x)


@untraced
def softmax(x: Tensor, scale: Tensor = 1.0) -> Tensor:
    """The softmax of `scale * x` over the last axis of a dense tensor."""
    from blocksparse._chain.tensorflow import dense

    return dense.masked_softmax(x, None, scale)


@untraced
def masked_softmax(x: Tensor, mask: Tensor = None, scale: Tensor = 1.0) -> Tensor:
    """The softmax of `scale * mask * x` over the last axis, with weight 0 where `mask` is 0.

    A negative value in `mask` is an error, since it marks an additive mask.
    """
    from blocksparse._chain.tensorflow import dense

    return dense.masked_softmax(x, mask, scale)


@untraced
def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The float32 loss of each integer label, for `logits` with one more axis, the classes."""
    from blocksparse._chain.tensorflow import dense

    return dense.softmax_cross_entropy(logits, labels)


def clear_bst_constants() -> None:
    """Does nothing: tables belong to their layout, and go when it goes."""
