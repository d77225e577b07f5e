"""Which keys `j` a query `i` sees, as arithmetic, for FlexAttention and the float64 check."""

from collections.abc import Callable
from typing import Any

Rule = Callable[[Any, Any, Any, Any], Any]  # of the sample, the head, i and j
SINKS, SINKS_WINDOW = 4, 1024


def causal(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return j <= i


def everything(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (i >= 0) & (j >= 0)


def _fixed(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & ((i // 128 == j // 128) | (j % 128 >= 96))


def _window(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & (i // 64 - j // 64 <= 8)


def _sinks(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & ((j > i - SINKS_WINDOW) | (j < SINKS))


def _strided(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & ((j >= i - 64) | (i % 64 == j % 64))


# By workload. Arithmetic costs FlexAttention less than a look-up in the layout's blocks.
RULES: dict[str, Rule] = {
    "causal": causal,
    "cache": causal,
    "fixed": _fixed,
    "window": _window,
    "sinks": _sinks,
    "strided": _strided,
}
