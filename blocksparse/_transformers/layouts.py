"""The layouts of a model's layers, which grow with its inputs.

`torch.compile` runs the functions marked constant while it traces, and gives them only plain
values. So a registered pattern goes by its number.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from blocksparse import patterns
from blocksparse._checks import MAX_LENGTH
from blocksparse._layout import Layout
from blocksparse.patterns import Pattern

# Without a pattern, the block size changes only the speed, and this one is the fastest.
DENSE_BLOCK_SIZE = 64
_LEAST_LENGTH = 1024

_sources: list[Callable[[int | None], Pattern | None]] = []


def _as_pattern(what: str, x: Any) -> Pattern | None:
    x = patterns.parse(x) if isinstance(x, str) else x
    if x is not None and not isinstance(x, Pattern):
        raise TypeError(f"{what} must be a pattern, its text or None, got {type(x).__name__}")
    return x


def enrol(pattern: Any) -> int:
    """The number of what `register` was given."""
    if not callable(pattern):
        for_all = _as_pattern("pattern, unless it is a function of the layer's index,", pattern)
        _sources.append(lambda _: for_all)
        return len(_sources) - 1

    @functools.cache
    def of_layer(layer: int | None) -> Pattern | None:
        if layer is None:
            raise ValueError(
                "pattern is a function of the layer's index, but this model's attention has no "
                "layer_idx. Set that attribute or pass one pattern; or, if this is another tower, "
                "call set_attn_implementation({'text_config': name})."
            )
        return _as_pattern(f"pattern({layer})", pattern(layer))

    _sources.append(of_layer)
    return len(_sources) - 1


@torch.compiler.assume_constant_result
def _facts(source: int, layer: int | None) -> tuple[bool, bool, int]:
    """Whether there is a pattern, whether it is drawn, and the most tokens that it holds."""
    return _facts_of(_sources[source](layer))


@functools.lru_cache(256)
def _facts_of(pattern: Pattern | None) -> tuple[bool, bool, int]:
    if pattern is None:
        return False, False, MAX_LENGTH
    return True, pattern._is_drawn, min(pattern._grid_tokens or MAX_LENGTH, MAX_LENGTH)


@functools.lru_cache(256)
def _built(pattern: Pattern | None, left: int | None, right: int | None, *sizes: int) -> Layout:
    own = patterns.window(*(MAX_LENGTH if x is None else x for x in (left, right)))
    q_len, k_len, block_size = sizes
    return (own if pattern is None else own & pattern).layout(
        q_len, k_len, block_size, reorder=True
    )


def _build(source: int | None, layer: int | None, *others: Any) -> Layout:
    return _built(None if source is None else _sources[source](layer), *others)


class _Compiled:
    """Has an attribute for each layout in a graph, since the compiler must find it by a name."""


@torch.compiler.assume_constant_result
def _attribute_name(*arguments: Any) -> str:
    layout = _build(*arguments)
    name = f"layout_{layout._key.replace('-', '_')}"
    if not hasattr(_Compiled, name):
        setattr(_Compiled, name, layout)
    return name


def _layout(*arguments: Any) -> Layout:
    if torch.compiler.is_dynamo_compiling():
        return getattr(_Compiled, _attribute_name(*arguments))
    return _build(*arguments)


def rounded(length: int) -> int:
    """Up to a power of two, so that a growing input needs few layouts, and few compilations."""
    size = _LEAST_LENGTH
    while size < length:
        size *= 2
    return size


def of_model(left: int | None, right: int | None, q_len: int, k_len: int) -> Layout:
    """For the model's own reach, in a layer that has no pattern."""
    return _layout(None, None, left, right, rounded(q_len), rounded(k_len), DENSE_BLOCK_SIZE)


class LayerPattern(NamedTuple):
    source: int
    layer: int | None
    block_size: int

    @property
    def exists(self) -> bool:
        return _facts(self.source, self.layer)[0]

    def layout(self, left: int | None, right: int | None, length: int, has_past: bool) -> Layout:
        """Of what both the pattern and the model's own reach allow."""
        _, is_drawn, most = _facts(self.source, self.layer)
        if is_drawn and has_past:
            raise ValueError(
                "pattern has random blocks, which are drawn anew for each length, so it cannot "
                "continue from a cache"
            )
        # Past `most`, the pattern's own error names the length.
        is_exact = is_drawn or length > most
        size = operator.index(length) if is_exact else min(rounded(length), most)
        return _layout(self.source, self.layer, left, right, size, size, self.block_size)
