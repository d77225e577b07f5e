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
    """Dense attention: every query sees every key."""
    return _call(full)


@_named(lambda _: _shapes.Band(MAX_LENGTH, 0))
def causal() -> Pattern:
    """Causal attention: query `i` sees key `j` if `j <= i`."""
    return _call(causal)


@_named(lambda _, left, right: _shapes.Band(left, right))
def window(left: int, right: int) -> Pattern:
    """A sliding window: query `i` sees key `j` if `i - left <= j <= i + right`.

    Args:
        left: the number of keys before the query.
        right: the number of keys after it. A causal window of `W` keys is `window(W - 1, 0)`.
    """
    return _call(window, _count("left", left), _count("right", right))


@_named(lambda _, stride: _shapes.Diagonals(stride))
def strided(stride: int) -> Pattern:
    """Strided attention: query `i` sees key `j` if `(i - j) % stride == 0`."""
    return _call(strided, _count("stride", stride, 1))


def _fixed(_: _Lengths, stride: int, summary: int, offset: int) -> Rule:
    return union([_shapes.Band(0, 0, stride), _shapes.Columns(-summary - offset, summary, stride)])


@_named(_fixed)
def fixed(stride: int, summary: int, offset: int = 0) -> Pattern:
    """The Sparse Transformer's fixed pattern: a query sees its own group and all summary keys.

    Query `i` sees key `j` if `i // stride == j // stride` or
    `(j + offset) % stride >= stride - summary`.

    Args:
        stride: the number of tokens in a group.
        summary: the number of summary keys, which are the last keys of each group.
        offset: moves the summary keys this many positions earlier.
    """
    stride, offset = _count("stride", stride, 1), _count("offset", offset, -_LARGEST)
    return _call(fixed, stride, _whole("summary", summary, 0, stride), offset)


@_named(lambda _, size: _shapes.Band(0, 0, size))
def block_diagonal(size: int) -> Pattern:
    """Groups of `size` tokens: query `i` sees key `j` if `i // size == j // size`."""
    return _call(block_diagonal, _count("size", size, 1))


def _global_tokens(_: _Lengths, n: int) -> Rule:
    return union([_shapes.FirstQueries(n), _shapes.FirstKeys(n)])


@_named(_global_tokens)
def global_tokens(n: int) -> Pattern:
    """The first `n` tokens see every token and are seen by every token: `i < n or j < n`."""
    return _call(global_tokens, _count("n", n))


@_named(lambda _, n: _shapes.FirstKeys(n))
def sinks(n: int) -> Pattern:
    """Attention sinks: every query sees the first `n` keys, `j < n`."""
    return _call(sinks, _count("n", n))


def _random_blocks(lengths: _Lengths, count: int, size: int, seed: int) -> Rule:
    rows, columns = (-(-length // size) for length in lengths)
    if count >= columns:
        return _shapes.FirstKeys(MAX_LENGTH)
    return _shapes.Squares(Draws(seed, np.full(rows, columns), count, columns), size)


@_named(_random_blocks)
def random_blocks(count: int, size: int, seed: int = 0) -> Pattern:
    """Random attention: each group of queries sees a few randomly drawn groups of keys.

    Args:
        count: the number of distinct key groups per query group. If there are fewer, all are seen.
        size: the number of tokens in a group.
        seed: the draw depends on it and on the lengths, never on a library's version.
    """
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
    """BigBird's pattern: a sliding window, global tokens and random keys, in groups of tokens.

    Args:
        size: the number of tokens in a group.
        window: the width of the centred window, as an odd number of groups.
        global_blocks: the number of leading groups that see, and are seen by, every token.
        random: the number of further key groups that are drawn for each query group.
        seed: the seed of that draw.
    """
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
    """Local attention for images and video: each query sees a window around itself on a grid.

    `kernel`, `dilation` and `stride` take one number, or one per axis.

    Args:
        grid: the shape of the grid, with 1 to 3 axes. Its tokens are in row-major order.
        kernel: the size of the window, in tokens.
        border: "clip" centres the window, whose size must be odd, and cuts it off at the grid's
            edge. "shift" moves it inwards, as NATTEN does, so every query sees equally many keys.
        dilation: the distance between the keys of a window.
        stride: with "shift", this many adjacent queries share the window of the middle one.
        prefix: the number of tokens before the grid, such as a class token. They are masked as
            queries and as keys; add `| global_tokens(prefix)` to make them global.
        suffix: the number of tokens after the grid, such as a video's text. They are masked too.
            If `n` tokens precede them, add `| ~(block_diagonal(n) & sinks(n))` to make them global.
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
    """A different pattern for each attention head: head `h` uses `patterns[h]`."""
    if not patterns:
        raise ValueError("per_head needs at least one pattern")
    for pattern in patterns:
        if not isinstance(pattern, Pattern):
            raise TypeError(f"per_head takes patterns, got {pattern!r}")
    return Pattern("per_head", patterns)


def from_function(f: Callable[[np.ndarray, np.ndarray], Any]) -> Pattern:
    """A pattern of your own: query `i` sees key `j` if `f(i, j)` is true.

    Building its layout evaluates `f` on every pair that the rest of the expression does not settle,
    so prefer the named patterns where they suffice.

    Args:
        f: takes two NumPy integer arrays that broadcast, and returns a bool array of their
            broadcast shape. It must always give the same answer for the same pair.
    """
    if not callable(f):
        raise TypeError(f"f must be a function of i and j, got {f!r}")
    name = printable(getattr(f, "__name__", "function")).strip("<>")
    return Pattern("from_function", (), (f,), f"<{name}>")


BY_NAME["per_head"] = per_head
RULES["from_function"] = lambda _, f: _shapes.Function(f)
