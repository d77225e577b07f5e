"""Attention patterns: rules for which keys `j` each query `i` sees, at any sequence length.

Each function here returns a `Pattern`. Combine patterns with `&`, `|` and `~`, and call
`Pattern.layout` to get a layout for `attention`:

    (causal() & (window(255, 0) | sinks(4))).layout(4096)

Patterns are not causal by default. For a decoder, write `causal() & ...`.
"""

from blocksparse.patterns import _pickling
from blocksparse.patterns._library import (
    bigbird,
    block_diagonal,
    causal,
    fixed,
    from_function,
    full,
    global_tokens,
    neighborhood,
    per_head,
    random_blocks,
    sinks,
    strided,
    window,
)
from blocksparse.patterns._parser import parse
from blocksparse.patterns._pattern import Pattern

__all__ = [
    "Pattern",
    "bigbird",
    "block_diagonal",
    "causal",
    "fixed",
    "from_function",
    "full",
    "global_tokens",
    "neighborhood",
    "parse",
    "per_head",
    "random_blocks",
    "sinks",
    "strided",
    "window",
]

_pickling.register()
