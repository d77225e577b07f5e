"""The named patterns. Each checks its arguments, and stands beside the rule that it becomes."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from blocksparse._checks import MAX_LENGTH, printable, whole_number
from blocksparse.patterns._pattern import RULES, Pattern
from blocksparse.patterns._rules import shapes as _shapes
from blocksparse.patterns._rules.draws import Draws
from blocksparse.patterns._rules.neighbors import Axis, Neighbors
from blocksparse.patterns._rules.rule import Rule, union

_Lengths = tuple[int, int]
_Maker = TypeVar("_Maker", bound=Callable[..., Pattern])
_LARGEST = 2**40  # of any argument: past every length, and far from overflowing

# The functions that a pattern's text may name.
BY_NAME: dict[str, Callable[..., Pattern]] = {}


def _named(rule: Callable[..., Rule]) -> Callable[[_Maker], _Maker]:
    def register(maker: _Maker) -> _Maker:
        BY_NAME[maker.__name__], RULES[maker.__name__] = maker, rule
        return maker

    return register


def _call(maker: Callable[..., Pattern], *arguments: Any) -> Pattern:
    parameters = inspect.signature(maker).parameters.values()
    words = [
        repr(value) if parameter.default is parameter.empty else f"{parameter.name}={value!r}"
        for parameter, value in zip(parameters, arguments, strict=False)
        if value != parameter.default
    ]
    return Pattern(maker.__name__, (), arguments, ", ".join(words))


def _whole(name: str, value: int, low: int, high: int) -> int:
    return int(whole_number(name, value, low, high))  # an enum's own spelling would not parse


def _count(name: str, value: int, least: int = 0) -> int:
    return _whole(name, value, least, _LARGEST)


def _odd(name: str, value: int) -> int:
    if _count(name, value, 1) % 2 == 0:
        raise ValueError(f"{name} must be odd, so that it has a centre, got {value}")
    return int(value)


def _seed(value: int) -> int:
    return _whole("seed", value, 0, 2**64 - 1)


@_named(lambda _: _shapes.FirstKeys(MAX_LENGTH))
def full() -> Pattern:
    """Every position."""
    return _call(full)


@_named(lambda _: _shapes.Band(MAX_LENGTH, 0))
def causal() -> Pattern:
    """`j <= i`"""
    return _call(causal)


@_named(lambda _, left, right: _shapes.Band(left, right))
def window(left: int, right: int) -> Pattern:
    """`i - left <= j <= i + right`. A causal window of `W` keys is `window(W - 1, 0)`."""
    return _call(window, _count("left", left), _count("right", right))


@_named(lambda _, stride: _shapes.Diagonals(stride))
def strided(stride: int) -> Pattern:
    """`(i - j) % stride == 0`"""
    return _call(strided, _count("stride", stride, 1))


def _fixed(_: _Lengths, stride: int, summary: int, offset: int) -> Rule:
    return union([_shapes.Band(0, 0, stride), _shapes.Columns(-summary - offset, summary, stride)])


@_named(_fixed)
def fixed(stride: int, summary: int, offset: int = 0) -> Pattern:
    """`i // stride == j // stride or (j + offset) % stride >= stride - summary`"""
    stride, offset = _count("stride", stride, 1), _count("offset", offset, -_LARGEST)
    return _call(fixed, stride, _whole("summary", summary, 0, stride), offset)


@_named(lambda _, size: _shapes.Band(0, 0, size))
def block_diagonal(size: int) -> Pattern:
    """`i // size == j // size`"""
    return _call(block_diagonal, _count("size", size, 1))


def _global_tokens(_: _Lengths, n: int) -> Rule:
    return union([_shapes.FirstQueries(n), _shapes.FirstKeys(n)])


@_named(_global_tokens)
def global_tokens(n: int) -> Pattern:
    """`i < n or j < n`"""
    return _call(global_tokens, _count("n", n))


@_named(lambda _, n: _shapes.FirstKeys(n))
def sinks(n: int) -> Pattern:
    """`j < n`"""
    return _call(sinks, _count("n", n))


def _random_blocks(lengths: _Lengths, count: int, size: int, seed: int) -> Rule:
    rows, columns = (-(-length // size) for length in lengths)
    if count >= columns:
        return _shapes.FirstKeys(MAX_LENGTH)
    return _shapes.Squares(Draws(seed, np.full(rows, columns), count, columns), size)


@_named(_random_blocks)
def random_blocks(count: int, size: int, seed: int = 0) -> Pattern:
    """Each run of `size` queries sees `count` distinct runs of `size` keys, or all there are."""
    return _call(random_blocks, _count("count", count), _count("size", size, 1), _seed(seed))


def _bigbird(
    lengths: _Lengths, size: int, window: int, global_blocks: int, random: int, seed: int
) -> Rule:
    rows, columns = (-(-length // size) for length in lengths)
    reach, first = window // 2, min(global_blocks, columns)
    # The random runs are drawn from those after the global ones, less the window.
    start, stop = (np.clip(np.arange(rows) + step, first, columns) for step in (-reach, reach + 1))
    width = stop - start

    def column_of(row: np.ndarray, number: np.ndarray) -> np.ndarray:
        return first + number + width[row] * (first + number >= start[row])

    return union(
        [
            _shapes.Band(reach, reach, size),
            _global_tokens(lengths, min(global_blocks * size, MAX_LENGTH)),
            _shapes.Squares(Draws(seed, columns - first - width, random, columns, column_of), size),
        ]
    )


@_named(_bigbird)
def bigbird(
    size: int = 64, window: int = 3, global_blocks: int = 2, random: int = 3, seed: int = 0
) -> Pattern:
    """In runs of `size`: a centred window, global rows and columns, and further random runs."""
    counts = _count("global_blocks", global_blocks), _count("random", random)
    return _call(bigbird, _count("size", size, 1), _odd("window", window), *counts, _seed(seed))


def _each_axis(value: Any, axes: int) -> list[Any]:
    several = isinstance(value, Sequence) or np.ndim(value) > 0
    return list(value) if several else [value] * axes


def _counts_like_grid(name: str, value: Any, axes: int) -> tuple[int, ...]:
    counts = tuple(_count(name, n, 1) for n in _each_axis(value, axes))
    if len(counts) != axes:
        raise ValueError(f"{name} must be a number or have {axes} like grid, got {counts}")
    return counts


def _check_axis(extent: int, kernel: int, dilation: int, stride: int, border: str) -> None:
    if border == "clip":
        if kernel % 2 == 0:
            raise ValueError(
                f"kernel must be odd, so that it has a centre, got {kernel}; "
                "border='shift' takes any"
            )
        if stride != 1:
            raise ValueError(f"stride must be 1 unless border='shift', got {stride}")
    elif stride > kernel:
        raise ValueError(f"stride must be at most kernel, got {stride} and {kernel}")
    elif kernel * dilation > extent:
        raise ValueError(
            "with border='shift', kernel times dilation must be at most the grid's axis, "
            f"got {kernel} x {dilation} on an axis of {extent}"
        )


def _neighborhood(
    lengths: _Lengths,
    grid: Sequence[int],
    kernel: Sequence[int],
    border: str = "clip",
    dilation: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    prefix: int = 0,
    suffix: int = 0,
) -> Rule:
    if max(lengths) > prefix + math.prod(grid) + suffix:
        before = f" after a prefix of {prefix}" if prefix else ""
        after = f" and a suffix of {suffix}" if suffix else ""
        raise ValueError(
            f"neighborhood's grid {grid} has {math.prod(grid)} tokens{before}{after}, "
            f"got a length of {max(lengths)}; suffix counts the tokens after the grid"
        )
    steps = (_each_axis(x, len(grid)) for x in (dilation, stride))
    axes = (
        Axis(extent, min(width, 2 * extent + 1), min(gap, extent), step, border == "shift")
        for extent, width, gap, step in zip(grid, kernel, *steps, strict=True)
    )
    return Neighbors(tuple(axes), prefix, suffix)


@_named(_neighborhood)
def neighborhood(
    grid: int | Sequence[int],
    kernel: int | Sequence[int],
    *,
    border: str = "clip",
    dilation: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    prefix: int = 0,
    suffix: int = 0,
) -> Pattern:
    """A window of `kernel` tokens on each axis of a row-major grid of 1 to 3 axes.

    `kernel`, `dilation` and `stride` are one number, or one for each axis.

    Args:
        border: "clip" centres an odd window and cuts it short at the grid's edge. "shift" moves
            it inwards, as NATTEN does, so that every query sees as many keys.
        dilation: the distance between a window's keys.
        stride: with "shift", so many adjacent queries share the window of their middle one.
        prefix: tokens before the grid, such as a class token. They neither see nor are seen, so
            add `global_tokens(prefix)`.
        suffix: tokens after the grid, such as a video's text. They too neither see nor are seen.
            With `n` tokens before them, `~(block_diagonal(n) & sinks(n))` makes them global.
    """
    extents = tuple(_whole("grid", n, 1, MAX_LENGTH) for n in _each_axis(grid, 1))
    if not 1 <= len(extents) <= 3 or math.prod(extents) > _LARGEST:
        raise ValueError(f"grid must have 1 to 3 axes and at most 2^40 tokens, got {extents}")
    if not isinstance(border, str) or border not in ("clip", "shift"):
        error = ValueError if isinstance(border, str) else TypeError
        raise error(f"border must be 'clip' or 'shift', got {border!r}")
    border = "clip" if border == "clip" else "shift"  # an enum's own spelling would not parse
    widths, gaps, steps = (
        _counts_like_grid(name, value, len(extents))
        for name, value in (("kernel", kernel), ("dilation", dilation), ("stride", stride))
    )
    for axis in zip(extents, widths, gaps, steps, strict=True):
        _check_axis(*axis, border)
    shortest = (x[0] if len(set(x)) == 1 else x for x in (gaps, steps))
    outside = _whole("prefix", prefix, 0, MAX_LENGTH), _whole("suffix", suffix, 0, MAX_LENGTH)
    options = border, *shortest, *outside
    # Pickles of the first release hold two arguments, and must equal new patterns.
    is_plain = options == ("clip", 1, 1, 0, 0)
    return _call(neighborhood, extents, widths, *(() if is_plain else options))


def per_head(*patterns: Pattern) -> Pattern:
    """Head `h` follows `patterns[h]`."""
    if not patterns:
        raise ValueError("per_head needs at least one pattern")
    for pattern in patterns:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"per_head takes patterns, got {pattern!r}")
    return Pattern("per_head", patterns)


def from_function(f: Callable[[np.ndarray, np.ndarray], Any]) -> Pattern:
    """Where `f(i, j)` is true, for index arrays that broadcast. Its layout visits every pair."""
    if not callable(f):
        raise TypeError(f"f must be a function of i and j, got {f!r}")
    name = printable(getattr(f, "__name__", "function")).strip("<>")
    return Pattern("from_function", (), (f,), f"<{name}>")


BY_NAME["per_head"] = per_head
RULES["from_function"] = lambda _, f: _shapes.Function(f)
