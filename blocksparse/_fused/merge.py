"""`merge`, in whichever framework made the results."""

from collections.abc import Iterable
from typing import Any

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor, untraced
from blocksparse._backends.join import join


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


@untraced
def merge(results: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One `(out, lse)` from those that `attention(..., return_lse=True)` gave on disjoint keys."""
    pairs = list(results)
    if not pairs or not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        raise ValueError("results must be one or more (out, lse) pairs, as return_lse=True gives")
    to = backend_of(*pairs[0])
    pairs = [
        (to.tensor("out", out), to.cast(to.tensor("lse", lse), "float32")) for out, lse in pairs
    ]
    _check_shapes(pairs)
    return join(to, pairs)
