"""Reads a mask function of Transformers, by calling it on symbols that note what it does.

Unlike a look into its closure, this goes by meaning, and `torch.compile` can trace it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule(NamedTuple):
    """No query sees more than this. A reach of None has no end."""

    left: int | None = None
    right: int | None = None
    segments: tuple[Tensor, Tensor] | None = None  # of the queries and the keys, [batch, rows]
    documents: Tensor | None = None  # likewise, but in runs, and the same for both
    is_exact: bool = True  # nor does any see less
    has_causal_part: bool = False  # it is causal, or a causal rule with more added

    @property
    def hides_nothing(self) -> bool:
        return self.is_exact and all(x is None for x in self[:4])


UNKNOWN = Rule(is_exact=False)


class _Unreadable(Exception):
    pass


def _nearer(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _both(a: Rule, b: Rule) -> Rule:
    loses_ids = (a.segments is not None and b.segments is not None) or (
        a.documents is not None and b.documents is not None
    )
    return Rule(
        _nearer(a.left, b.left),
        _nearer(a.right, b.right),
        b.segments if a.segments is None else a.segments,
        b.documents if a.documents is None else a.documents,
        a.is_exact and b.is_exact and not loses_ids,
        a.has_causal_part or b.has_causal_part,
    )


class _Truth:
    """Stands for a bool tensor."""

    device = None

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def to(self, _: Any) -> _Truth:
        return self

    def __and__(self, other: Any) -> _Truth:
        return _Truth(_both(self.rule, other.rule if isinstance(other, _Truth) else UNKNOWN))

    def __or__(self, other: Any) -> _Truth:
        sides = [x.rule for x in (self, other) if isinstance(x, _Truth)]
        return _Truth(Rule(is_exact=False, has_causal_part=any(x.has_causal_part for x in sides)))

    def __eq__(self, other: Any) -> Any:
        raise _Unreadable

    __ne__ = __eq__

    def __bool__(self) -> bool:
        raise _Unreadable


def _reach(lesser: _Index, greater: _Index, most: int) -> _Truth:
    """Of `lesser - greater <= most`."""
    if not lesser.counts_like(greater) or lesser.chunk is not None:
        return _Truth(UNKNOWN)
    reach = most - lesser.added + greater.added
    if reach < 0 or lesser.is_shifted or greater.is_shifted:
        return _Truth(UNKNOWN)
    if lesser.axis == "key":
        return _Truth(Rule(right=reach, has_causal_part=reach == 0))
    return _Truth(Rule(left=reach))


class _Index:
    """Stands for a number that follows from a sample and a query alone, or a key alone."""

    def __init__(self, axis: str, values: Tensor, is_library: bool) -> None:
        self.axis, self.values, self.is_library = axis, values, is_library
        # It is `(table[sample, position] + added - a sample's shift) // chunk`, or not known.
        self.table: Tensor | None = None
        self.added, self.is_shifted, self.is_known = 0, False, True
        self.chunk: int | None = None

    def _with(self, values: Tensor) -> _Index:
        new = _Index(self.axis, values, self.is_library)
        new.table, new.added, new.is_shifted = self.table, self.added, self.is_shifted
        new.is_known = self.is_known and self.chunk is None
        return new

    @property
    def is_plain(self) -> bool:
        return self.is_known and self.added == 0 and not self.is_shifted and self.chunk is None

    def counts_like(self, other: _Index) -> bool:
        """Whether they are a query's and a key's, and go up by one with each position."""
        # The library orders by a table only within packed documents, where it does go up by one.
        return (
            (self.axis, other.axis) in (("query", "key"), ("key", "query"))
            and self.is_known
            and other.is_known
            and self.table is other.table
            and self.chunk == other.chunk
            and (self.table is None or self.is_library)
        )

    def new_ones(self, *_: Any, **__: Any) -> _Truth:
        return _Truth(Rule())

    def new_zeros(self, *_: Any, **__: Any) -> _Truth:
        return _Truth(UNKNOWN)

    def __sub__(self, other: Any) -> _Index | _Distance:
        if isinstance(other, int):
            new = self._with(self.values - other)
            new.added -= other
            return new
        if not isinstance(other, _Index):
            raise _Unreadable
        if other.axis != "sample":
            return _Distance(self, other)
        new = self._with(self.values - other.values)
        new.is_shifted, new.is_known = True, new.is_known and self.is_library
        return new

    def __floordiv__(self, other: Any) -> _Index:
        if not isinstance(other, int) or other < 1:
            raise _Unreadable
        new = self._with(self.values // other)
        new.chunk = other
        return new

    def __le__(self, other: Any) -> _Truth:
        return _reach(self, other, 0) if isinstance(other, _Index) else _Truth(UNKNOWN)

    def __gt__(self, other: Any) -> _Truth:
        return _reach(other, self, -1) if isinstance(other, _Index) else _Truth(UNKNOWN)

    def __ge__(self, other: Any) -> _Truth:
        if isinstance(other, _Index):
            return _reach(other, self, 0)
        is_position = self.is_plain and (self.table is None or self.is_library)
        return _Truth(Rule() if is_position and isinstance(other, int) and other <= 0 else UNKNOWN)

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, _Index) or {self.axis, other.axis} != {"query", "key"}:
            return _Truth(UNKNOWN)
        query, key = (self, other) if self.axis == "query" else (other, self)
        if query.counts_like(key) and query.added == key.added:
            if query.chunk is not None:
                return _Truth(Rule(query.chunk - 1, query.chunk - 1, (query.values, key.values)))
            if query.table is not None and query.is_plain and key.is_plain:
                return _Truth(Rule(documents=key.values))
        return _Truth(Rule(segments=(query.values, key.values)))

    def __ne__(self, other: Any) -> Any:
        return _Truth(UNKNOWN)

    def __bool__(self) -> bool:
        raise _Unreadable


class _Distance:
    """Stands for `a - b`, and for its absolute value."""

    def __init__(self, a: _Index, b: _Index, is_absolute: bool = False) -> None:
        self.a, self.b, self.is_absolute = a, b, is_absolute

    def __abs__(self) -> _Distance:
        return _Distance(self.a, self.b, True)

    def __le__(self, most: Any) -> _Truth:
        if not isinstance(most, int):
            return _Truth(UNKNOWN)
        one_way = _reach(self.a, self.b, most)
        return one_way & _reach(self.b, self.a, most) if self.is_absolute else one_way

    def __eq__(self, other: Any) -> Any:
        return _Truth(UNKNOWN)

    __ne__ = __eq__

    def __bool__(self) -> bool:
        raise _Unreadable


def _looked_up(table: Tensor, indices: tuple[Any, ...]) -> _Index:
    """`table[sample]`, or `table[sample, position]`."""
    if not all(isinstance(x, _Index) for x in indices):
        raise _Unreadable
    sample, last = indices[0], indices[-1]
    if table.ndim != len(indices) or table.ndim > 2 or sample.axis != "sample":
        raise _Unreadable
    found = _Index(last.axis, table[tuple(x.values for x in indices)], last.is_library)
    found.table = table
    found.is_known = all(x.is_plain and x.table is None for x in indices)
    return found


class _Lookups(TorchFunctionMode):
    """Lets symbols index a tensor. The compiler would not ask them themselves."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(x, _Index) for x in indices):
                return _looked_up(args[0], indices)
        return function(*args, **(kwargs or {}))


def read(
    function: Callable[..., Any], samples: Tensor, queries: Tensor, keys: Tensor, is_library: bool
) -> Rule:
    """The tensors are indices. `is_library` says that no model has added a function of its own."""
    batch = samples.shape[0]
    symbols = (
        _Index("sample", samples[:, None], is_library),
        _Index("head", samples[:1, None], is_library),
        _Index("query", queries.expand(batch, -1), is_library),
        _Index("key", keys.expand(batch, -1), is_library),
    )
    try:
        with _Lookups():
            truth = function(*symbols)
    except Exception:  # a real fault shows again when the dense mask is made
        return UNKNOWN
    return truth.rule if isinstance(truth, _Truth) else UNKNOWN
