"""The layouts of a model's layers, which grow with its inputs.

`torch.compile` runs the functions marked constant while it traces, and gives them only plain
values. So a pattern goes by the number of its setting, and by its layer.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch

from blocksparse import patterns
from blocksparse._backends.torch.private import holds_for_all_sizes
from blocksparse._checks import MAX_LENGTH
from blocksparse._layout import Layout
from blocksparse._transformers import settings
from blocksparse.patterns import Pattern

# Under a model's own window, the block size changes only the speed, and this one is the fastest.
_OWN_BLOCK_SIZE = 64
_LEAST_LENGTH = 1024
_LONGEST_DECLARED_LENGTH = 2**17
_PROBED_LENGTH = 2**14


@functools.lru_cache(256)
def _is_one_way(pattern: Pattern) -> bool:
    """Whether no query sees a later key, other than keys at the start, which are sinks."""
    # A user's function is asked about no more positions than any layout would ask about.
    length = pattern._grid_tokens or (_PROBED_LENGTH if pattern._has_text else _LEAST_LENGTH)
    ahead = pattern & ~patterns.causal() & ~patterns.sinks(length // 2)
    return ahead.layout(length).num_visible == 0


@functools.lru_cache(4096)
def _facts_of(number: int, layer: int | None) -> tuple[bool, int | None]:
    pattern = _pattern(number, layer)
    return pattern._is_drawn, pattern._grid_tokens


def _pattern(number: int, layer: int | None) -> Pattern:
    pattern = settings.by_number[number].pattern_of(layer)
    assert pattern is not None
    return pattern


@torch.compiler.assume_constant_result
def is_one_way(number: int, layer: int | None) -> bool:
    return _is_one_way(_pattern(number, layer))


@torch.compiler.assume_constant_result
def _facts(number: int, layer: int | None) -> tuple[bool, int | None]:
    """Whether the pattern is drawn, and the tokens of its grid."""
    return _facts_of(number, layer)


@functools.lru_cache(256)
def _built(
    pattern: Pattern | None, left: int | None, right: int | None, length: int, block_size: int
) -> Layout:
    own = patterns.window(*(MAX_LENGTH if x is None else x for x in (left, right)))
    return (own if pattern is None else own & pattern).layout(
        length, length, block_size, reorder=True
    )


def _build(number: int | None, layer: int | None, *others: Any) -> Layout:
    return _built(None if number is None else _pattern(number, layer), *others)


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
    if holds_for_all_sizes(length <= _LONGEST_DECLARED_LENGTH):
        # A graph with a declared range of lengths gets one layout for all of them.
        while not holds_for_all_sizes(length <= size):
            size *= 2
    while size < length:
        size *= 2
    return size


def of_model(left: int | None, right: int | None, length: int) -> Layout:
    """For the model's own window, in a layer that has no pattern."""
    return _layout(None, None, left, right, rounded(length), _OWN_BLOCK_SIZE)


class LayerPattern(NamedTuple):
    number: int
    layer: int | None
    block_size: int

    @property
    def is_drawn(self) -> bool:
        return _facts(self.number, self.layer)[0]

    def check_grid(self, length: int) -> None:
        """For two-way attention, whose input cannot be the first part of a longer one."""
        tokens = _facts(self.number, self.layer)[1]
        if tokens is not None and length < tokens and not is_one_way(self.number, self.layer):
            raise ValueError(
                f"the grid of the pattern's neighborhood has {tokens} tokens, but the input has "
                f"{length}. Give the pattern the input's own grid."
            )

    def layout(self, left: int | None, right: int | None, length: int) -> Layout:
        """Of what both the pattern and the model's own reach allow."""
        is_drawn, tokens = _facts(self.number, self.layer)
        most = min(tokens or MAX_LENGTH, MAX_LENGTH)
        # Past `most`, the pattern's own error names the length.
        is_exact = is_drawn or length > most
        size = operator.index(length) if is_exact else min(rounded(length), most)
        return _layout(self.number, self.layer, left, right, size, self.block_size)
