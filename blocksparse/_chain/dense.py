"""The dense helpers that attention code written for openai/blocksparse also calls."""

from typing import Any

from blocksparse._backends.interface import Tensor, untraced


@untraced
def float_cast(x: Tensor, dtype: Any, dx_dtype: Any = None, name: str | None = None) -> Tensor:
    """Casts a TensorFlow tensor to another float dtype.

    Args:
        x: the tensor.
        dtype: the dtype of the result.
        dx_dtype: if given, the gradient is rounded to this dtype, and then cast to that of `x`.
        name: a name for the op.

    Returns:
        `x` in `dtype`.
    """
    from blocksparse._chain.tensorflow import dense

    return dense.float_cast(x, dtype, dx_dtype, name)


@untraced
def transpose_0213(x: Tensor) -> Tensor:
    """Swaps the two middle axes of a 4-D tensor: `[a, b, c, d]` becomes `[a, c, b, d]`."""
    from blocksparse._chain.tensorflow import dense

    return dense.transpose_0213(x)


@untraced
def softmax(x: Tensor, scale: Tensor = 1.0) -> Tensor:
    """Returns the softmax of `scale * x` over the last axis of a dense TensorFlow tensor."""
    from blocksparse._chain.tensorflow import dense

    return dense.masked_softmax(x, None, scale)


@untraced
def masked_softmax(x: Tensor, mask: Tensor = None, scale: Tensor = 1.0) -> Tensor:
    """Computes the softmax of `scale * mask * x` over the last axis of a dense TensorFlow tensor.

    Args:
        x: the scores.
        mask: 0 masks a position, and a positive value multiplies its score. Additive masks are not
            supported, so a negative value is an error, or gives NaN under XLA.
            The mask broadcasts to the shape of `x`.
        scale: the factor on the scores.

    Returns:
        Weights of the shape of `x`, with 0 at masked positions.
    """
    from blocksparse._chain.tensorflow import dense

    return dense.masked_softmax(x, mask, scale)


@untraced
def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Computes the cross-entropy loss for integer labels.

    Args:
        logits: `[..., classes]`.
        labels: int `[...]`, the shape of `logits` without its last axis.

    Returns:
        The float32 loss for each label.
    """
    from blocksparse._chain.tensorflow import dense

    return dense.softmax_cross_entropy(logits, labels)


def clear_bst_constants() -> None:
    """Does nothing, and exists for openai/blocksparse code. Tables are freed with their layout."""
