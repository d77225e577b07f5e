"""`merge`, in whichever framework made the results, and the calls of the op that joins two."""

from collections.abc import Iterable, Sequence
from typing import Any

from blocksparse import _checks
from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Backend, Tensor, untraced
from blocksparse._backends.ops import MERGE, MERGE_ATTRIBUTES, MERGE_LABELS

Result = Sequence[Tensor]  # (out, lse), as the fused op gives them


def join(to: Backend, results: Sequence[Result]) -> Result:
    """One result from several over disjoint keys. It is rounded once, to the first one's type."""
    types = [to.type_name(result[0]) for result in results]
    is_one_step = len(types) == 2 and types[0] == types[1] and types[0] in _checks.FLOAT_TYPES
    (out, lse), *others = (
        results if is_one_step else [(to.cast(x, "float32"), y) for x, y in results]
    )
    for out_b, lse_b in others:
        inputs = {"out_a": out, "out_b": out_b, "lse_a": lse, "lse_b": lse_b}
        out, lse = to.run(MERGE, inputs, MERGE_ATTRIBUTES, MERGE_LABELS, 2)
    return out if is_one_step else to.cast(out, types[0]), lse


def _check_shapes(pairs: list[tuple[Tensor, Tensor]]) -> None:
    def differ(a: Any, b: Any) -> bool:
        if getattr(a, "rank", 0) is None or getattr(b, "rank", 0) is None:
            return False
        return len(a) != len(b) or any(
            None not in (m, n) and m != n for m, n in zip(a, b, strict=True)
        )

    for out, lse in pairs:
        joined = getattr(out.shape, "rank", None) == 3 == getattr(lse.shape, "rank", None)
        if differ(out.shape, pairs[0][0].shape) or differ(
            lse.shape[:2] if joined else lse.shape, out.shape[:-1]
        ):
            raise ValueError(
                f"each result must be an out of shape {pairs[0][0].shape} and an lse without its "
                f"last axis, got {out.shape} and {lse.shape}"
            )


def _join_at_any_rank(to: Backend, results: Sequence[Result]) -> Result:
    """The heads may also share the last axis of `out`, as `BlocksparseTransformer` has them."""
    of_out, of_lse = [[to.size(x, axis) for axis in range(len(x.shape))] for x in results[0]]
    size = of_out[-1] // of_lse[-1] if len(of_out) == len(of_lse) else of_out[-1]
    rows = [1, to.size(to.flatten(results[0][1]), 0), 1]
    out, lse = join(to, [(to.reshape(x, [*rows, size]), to.reshape(y, rows)) for x, y in results])
    return to.reshape(out, of_out), to.reshape(lse, of_lse)


@untraced
def merge(results: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Combines attention results over disjoint sets of keys into one result over all those keys.

    It takes TensorFlow, PyTorch or JAX tensors, computes in float32, and has first-order gradients.

    Args:
        results: one or more `(out, lse)` pairs for the same queries, as returned by
            `attention(..., return_lse=True)`. `lse` is the log-sum-exp of each query's scores.

    Returns:
        The combined `(out, lse)`. `out` has the dtype of the first `out`, and `lse` is float32.
    """
    pairs = list(results)
    if not pairs or not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise ValueError("results must be one or more (out, lse) pairs, as return_lse=True gives")
    to = backend_of(*pairs[0])
    pairs = [
        (to.tensor("out", out), to.cast(to.tensor("lse", lse), "float32")) for out, lse in pairs
    ]
    _check_shapes(pairs)
    shape = to.shape(pairs[0][0])
    out, lse = (join if shape is None or len(shape) == 4 else _join_at_any_rank)(to, pairs)
    return out, lse
