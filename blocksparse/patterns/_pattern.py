"""Patterns as immutable expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blocksparse._checks import MAX_LENGTH, block_size_of, whole_number
from blocksparse._layout import Layout
from blocksparse._structure.passes import TokenGrid
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Grid
from blocksparse.patterns._build.search import search
from blocksparse.patterns._reorder.planner import plan
from blocksparse.patterns._rules.neighbors import Neighbors
from blocksparse.patterns._rules.rule import All, Rule, leaves, negation, union

MAX_LEVELS = 100

# By name: functions from the lengths and a pattern's arguments to its rule.
RULES: dict[str, Callable[..., Rule]] = {}

_BINDING = {"|": 0, "&": 1, "~": 2}  # how tightly; a call binds tighter than all


def _token_grid(rules: Sequence[Rule]) -> TokenGrid | None:
    """That of the first neighborhood."""
    for leaf in leaves(All(rules)):
        if isinstance(leaf, Neighbors):
            return TokenGrid(tuple(axis.extent for axis in leaf.axes), leaf.prefix)
    return None


@dataclass(frozen=True, repr=False)
class Pattern:
    """A rule for which keys each query sees, at any length. Combine rules with `&`, `|` and `~`.

    Make patterns with the functions of `patterns`. The class is public only for type annotations
    and `isinstance`.
    """

    # Pickles of the first release name this module and these fields.
    _name: str  # an operator, "per_head", or a key of RULES
    _parts: tuple[Pattern, ...] = ()
    _arguments: tuple[Any, ...] = ()
    _spelling: str = field(default="", compare=False)  # of the arguments
    _heads: int = field(init=False, compare=False)
    _levels: int = field(init=False, compare=False)  # of nesting in the text
    _has_text: bool = field(init=False, compare=False)

    def __post_init__(self) -> None:
        counts = {part._heads for part in self._parts} - {1}
        if counts and self._name == "per_head":
            raise ValueError("per_head takes one pattern for each head, got a per_head among them")
        if len(counts) > 1:
            raise ValueError(f"per_head patterns must agree in their heads, got {sorted(counts)}")
        levels = max((part._levels + self._brackets(part) for part in self._parts), default=0)
        levels += self._name in ("~", "per_head")
        if levels > MAX_LEVELS:
            raise ValueError(f"a pattern may be nested at most {MAX_LEVELS} levels deep")
        vars(self).update(
            _heads=len(self._parts) if self._name == "per_head" else max(counts, default=1),
            _levels=levels,
            _has_text=self._name != "from_function" and all(p._has_text for p in self._parts),
        )

    def layout(
        self, q_len: int, k_len: int | None = None, block_size: int = 64, *, reorder: bool = False
    ) -> Layout:
        """Builds the layout of this pattern at the given lengths.

        Args:
            q_len: the largest number of queries. Shorter inputs can use the same layout.
            k_len: the largest number of keys; `q_len` by default.
            block_size: 8, 16, 32 or 64.
            reorder: lets `attention` visit the tokens in another order if that is faster, as it
                often is for strides and grids. Results change only by rounding.

        Returns:
            A layout in which a block is live (computed) if any of its pairs is visible.

        Raises:
            ValueError: the layout would have more than 2^24 live blocks.
        """
        q_len = whole_number("q_len", q_len, 1, MAX_LENGTH)
        k_len = q_len if k_len is None else whole_number("k_len", k_len, 1, MAX_LENGTH)
        if not isinstance(reorder, (bool, np.bool_)):
            raise TypeError(f"reorder must be True or False, got {reorder!r}")
        grid = Grid(block_size_of(block_size), self._heads, q_len, k_len)
        rules = [self._rule(head, q_len, k_len) for head in range(self._heads)]
        plain = Plain(grid, functools.partial(search, grid, rules))
        passes = plan(plain, rules) if reorder else ()
        if not passes and plain.if_it_fits() is None:
            raise ValueError(plain.excess)
        return Layout._of(plain, None, passes, _token_grid(rules))

    def _calls(self) -> Iterator[Pattern]:
        """The named patterns that it is made of."""
        if self._name in RULES:
            yield self
        for part in self._parts:
            yield from part._calls()

    @property
    def _is_drawn(self) -> bool:
        """Whether it has random blocks, which are others at another length."""
        place_of_count = {"random_blocks": 0, "bigbird": 3}
        return any(
            x._name in place_of_count and x._arguments[place_of_count[x._name]] > 0
            for x in self._calls()
        )

    @property
    def _grid_tokens(self) -> int | None:
        """The most tokens that all its grids hold, if it has any."""
        grids = [x._rule(0, 1, 1) for x in self._calls() if x._name == "neighborhood"]
        return min((x.end + x.suffix for x in grids if isinstance(x, Neighbors)), default=None)

    def _rule(self, head: int, q_len: int, k_len: int) -> Rule:
        if self._name in RULES:
            return RULES[self._name]((q_len, k_len), *self._arguments)
        if self._name == "per_head":
            return self._parts[head % len(self._parts)]._rule(0, q_len, k_len)
        rules = [part._rule(head, q_len, k_len) for part in self._parts]
        return {"&": All, "|": union, "~": lambda rules: negation(rules[0])}[self._name](rules)

    def _joined(self, operator: str, other: Pattern) -> Pattern:
        if not isinstance(other, Pattern):
            return NotImplemented
        left, right = (side._parts if side._name == operator else (side,) for side in (self, other))
        return Pattern(operator, left + right)

    def __and__(self, other: Pattern) -> Pattern:
        return self._joined("&", other)

    def __or__(self, other: Pattern) -> Pattern:
        return self._joined("|", other)

    def __invert__(self) -> Pattern:
        return Pattern("~", (self,))

    def __bool__(self) -> bool:
        raise TypeError("combine patterns with &, | and ~, not with `and`, `or` and `not`")

    def _brackets(self, part: Pattern) -> bool:
        return _BINDING.get(part._name, 3) < _BINDING.get(self._name, 0)

    def __repr__(self) -> str:
        parts = [f"({part!r})" if self._brackets(part) else repr(part) for part in self._parts]
        if self._name == "~":
            return f"~{parts[0]}"
        if self._name in _BINDING:
            return f" {self._name} ".join(parts)
        return f"{self._name}({self._spelling}{', '.join(parts)})"


Pattern.__init__.__doc__ = "@private"  # keeps the constructor out of pdoc's reference
