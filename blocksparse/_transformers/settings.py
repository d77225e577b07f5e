"""What `register` was given, by name.

`torch.compile` runs the functions marked constant while it traces, and gives them only plain
values. So a setting goes by its number, which is new each time that a name is registered.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from blocksparse import _checks, patterns
from blocksparse.patterns import Pattern


class Setting(NamedTuple):
    pattern: Pattern | Callable[[int], Pattern | None] | None
    block_size: int
    top_blocks: int | None
    modules: tuple[str, ...] | None
    tolerance: float

    @property
    def restricts(self) -> bool:
        """Whether it changes which keys a query sees."""
        return self.pattern is not None or self.top_blocks is not None

    @property
    def is_sparse(self) -> bool:
        return self.restricts or self.tolerance > 0

    def unrestricted(self) -> "Setting":
        return self._replace(pattern=None, top_blocks=None)

    def pattern_of(self, layer: int | None) -> Pattern | None:
        if not callable(self.pattern):
            return self.pattern
        if layer is None:
            raise ValueError(
                "pattern is a function of the layer's index, but this attention module has no "
                "layer_idx, and lies in no model that was given the name"
            )
        return self.pattern(layer)


by_number: list[Setting] = []
numbers: dict[str, int] = {}


def _as_pattern(what: str, x: Any) -> Pattern | None:
    x = patterns.parse(x) if isinstance(x, str) else x
    if x is not None and not isinstance(x, Pattern):
        raise TypeError(f"{what} must be a pattern, its text or None, got {type(x).__name__}")
    return x


def _as_globs(modules: Any) -> tuple[str, ...]:
    globs = (modules,) if isinstance(modules, str) else modules
    if not isinstance(globs, (list, tuple)) or not all(isinstance(x, str) for x in globs):
        raise TypeError(f"modules must be a glob or a list of them, got {modules!r}")
    if not globs:
        raise ValueError("modules must have a glob, got an empty list")
    return tuple(globs)


def checked(
    pattern: Any, block_size: Any, top_blocks: Any, modules: Any, tolerance: Any = 0.0
) -> Setting:
    block_size = _checks.block_size_of(block_size)
    if top_blocks is not None:
        top_blocks = _checks.whole_number("top_blocks", top_blocks, 1, _checks.MAX_BLOCKS)
        if pattern is not None:
            raise ValueError("top_blocks takes the place of a pattern, but both were given")
    if callable(given := pattern):
        pattern = functools.cache(lambda layer: _as_pattern(f"pattern({layer})", given(layer)))
    else:
        pattern = _as_pattern("pattern, unless it is a function of the layer's index,", given)
    globs = None if modules is None else _as_globs(modules)
    return Setting(pattern, block_size, top_blocks, globs, _checks.tolerance_of(tolerance))


def enrol(name: str, setting: Setting) -> int:
    by_number.append(setting)
    numbers[name] = len(by_number) - 1
    return numbers[name]


def named(name: Any) -> Setting | None:
    """None for an implementation that is not ours."""
    return by_number[numbers[name]] if name in numbers else None
