"""Chooses the passes of a reordered layout.

Each head's rule is written as a union of terms, and the terms suggest orders. A head takes one of
the chosen orders, or gives each term to the one that suits it best. Orders are added while they
save more scores than their passes cost. The choice rests on samples. Where it is close, the
plain form is built and counted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from blocksparse._checks import TooManyBlocks
from blocksparse._structure.passes import FURTHER_PASS_KEYS, Orders, Pass, check_passes
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Grid
from blocksparse.patterns._build.estimate import live_blocks
from blocksparse.patterns._build.search import search
from blocksparse.patterns._reorder.orders import Term, candidates, suggestions
from blocksparse.patterns._reorder.slots import Slots, needs_plain_order
from blocksparse.patterns._rules.rule import All, Not, Rule, distinct_rules, leaves, negation, union
from blocksparse.patterns._rules.shapes import FirstKeys, Function

_GATHER_KEYS = 32  # as FURTHER_PASS_KEYS, for reading and writing through an order
_MOST_TERMS = 16
_NOISE = 0.08  # of an estimate: a head is split only if that saves more than this share
# Unlike heads share one sample's worth of work, since their errors average out, up to this many.
_MOST_THINNING = 8
_CLEAR_GAIN = 0.6  # passes that cost this share of the plain form's estimate surely beat it

_Option = TypeVar("_Option")


def _cheapest(
    options: Sequence[_Option], cost: Callable[[_Option], float], least: Callable[[_Option], float]
) -> _Option:
    """The first of the cheapest. `least` bounds the cost from below, and is quicker to find."""
    best = (np.inf, 0)
    for bound, n in sorted((least(x), n) for n, x in enumerate(options)):
        if (bound, n) < best:
            best = min(best, (cost(options[n]), n))
    return options[best[1]]


def _terms(rule: Rule) -> list[Term]:
    """Terms whose union is the rule. A part that would make too many stays whole."""
    if isinstance(rule, All):
        terms: list[Term] = [[]]
        for part in rule.rules:
            factors = _terms(part)
            factors = factors if len(terms) * len(factors) <= _MOST_TERMS else [[part]]
            terms = [[*term, *factor] for term in terms for factor in factors]
        return terms
    if isinstance(rule, Not) and isinstance(rule.rule, All):
        terms = [term for part in rule.rule.rules for term in _terms(negation(part))]
        return terms if len(terms) <= _MOST_TERMS else [[rule]]
    return [[rule]]


class _Order:
    """An order of the tokens, or the plain one, as a place in which to build a pass."""

    def __init__(self, grid: Grid, orders: Orders | None) -> None:
        self.orders, self.grid, self._slots = orders, grid, None
        if orders is not None:
            self.grid = Grid(grid.block_size, grid.heads, len(orders[0]), len(orders[1]))
            self._slots = Slots(orders, grid.block_size)

    def _own(self, rule: Rule) -> Rule:
        return rule if self._slots is None else self._slots.rule(rule)

    def scores(self, rule: Rule, thinning: int) -> float:
        """About how many one head computes."""
        if self._slots is not None and needs_plain_order(rule):
            return np.inf
        return live_blocks(self._own(rule), self.grid, thinning) * self.grid.block_size**2

    def build(self, rules: Sequence[Rule]) -> Pass:
        return Pass(search(self.grid, [self._own(rule) for rule in rules]), self.orders)


_Shares = dict[_Order, tuple[int, ...]]  # the terms that each order takes


class _Head:
    def __init__(self, rule: Rule, length: int, thinning: int = 1) -> None:
        self.rule, self.terms, self._thinning = rule, _terms(rule), thinning
        # The terms to estimate in every order. One that suggests no order, such as a window, gains
        # little in another, so that is tried only while there are few heads to plan.
        self._movable = {
            n for n, term in enumerate(self.terms) if thinning == 1 or suggestions([term], length)
        }
        self._scores: dict[tuple[_Order, tuple[int, ...]], float] = {}

    def _union(self, terms: tuple[int, ...]) -> Rule:
        if len(terms) == len(self.terms):
            return self.rule
        return union([All(self.terms[n]) for n in terms])

    def scores(self, shares: _Shares) -> float:
        for order, terms in shares.items() - self._scores.keys():
            self._scores[order, terms] = order.scores(self._union(terms), self._thinning)
        return sum(self._scores[share] for share in shares.items())

    def least_scores(self, shares: _Shares) -> float:
        """A union has at least the blocks of each of its terms."""
        return sum(
            max((self.scores({order: (n,)}) for n in self._movable & {*terms}), default=0)
            for order, terms in shares.items()
        )

    def whole(self, order: _Order) -> _Shares:
        return {order: tuple(range(len(self.terms)))}

    def best_shares(self, orders: Sequence[_Order]) -> _Shares:
        """The last of `orders` is on trial. Of a split head, it may take only movable terms."""
        choices = [self.whole(order) for order in orders]
        if len(orders) > 1:
            for_others = [x for x in orders if x.orders is None] or orders[:-1]
            split: _Shares = {}
            for term in range(len(self.terms)):
                own = orders if term in self._movable else for_others
                order = own[int(np.argmin([self.scores({x: (term,)}) for x in own]))]
                split[order] = (*split.get(order, ()), term)
            choices.append(split)
        return _cheapest(
            choices, lambda x: self.scores(x) * (1 + _NOISE * (len(x) > 1)), self.least_scores
        )

    def disjoint_rules(self, shares: _Shares) -> dict[_Order, Rule]:
        """What terms have in common goes to the plain order, whose full blocks then stay full."""
        rules = {order: self._union(terms) for order, terms in shares.items()}
        turns = sorted(rules, key=lambda x: (needs_plain_order(rules[x]), x.orders is not None))
        return {
            order: All([rules[order], *(negation(rules[earlier]) for earlier in turns[:n])])
            for n, order in enumerate(turns)
        }


def _overhead(grid: Grid, passes: Sequence[Orders | None]) -> float:
    """In scores."""
    keys = FURTHER_PASS_KEYS * (len(passes) - 1) * grid.q_len
    gathered = sum(orders is not None for orders in passes)
    return grid.heads * (keys + _GATHER_KEYS * gathered * (grid.q_len + grid.k_len) / 2)


class _Choice(NamedTuple):
    cost: float  # in scores
    orders: list[_Order]
    shares: list[_Shares]  # of each head


def _choose(grid: Grid, heads: Sequence[_Head], orders: Sequence[_Order]) -> _Choice:
    """`orders` begins with the plain one."""

    def among(allowed: Sequence[_Order]) -> _Choice:
        shares = [head.best_shares(allowed) for head in heads]
        used = [order for order in orders if any(order in own for own in shares)]
        scores = sum(map(_Head.scores, heads, shares))
        return _Choice(scores + _overhead(grid, [x.orders for x in used]), used, shares)

    def cheapest(choices: Sequence[_Choice]) -> _Choice:
        return min(choices, key=lambda choice: choice.cost)

    def grown(choice: _Choice) -> _Choice:
        larger = [among([*choice.orders, x]) for x in orders if x not in choice.orders]
        best = cheapest([choice, *larger])
        return choice if best is choice else grown(best)

    def least_alone(order: _Order) -> float:
        scores = sum(head.least_scores(head.whole(order)) for head in heads)
        return scores + _overhead(grid, [order.orders])

    single = _cheapest(orders, lambda order: among([order]).cost, least_alone)
    return cheapest([grown(among([order])) for order in (orders[0], single)])


def _build(heads: Sequence[_Head], choice: _Choice) -> list[Pass]:
    rules = list(map(_Head.disjoint_rules, heads, choice.shares))
    passes = [x.build([own.get(x, FirstKeys(0)) for own in rules]) for x in choice.orders]
    return [one for one in passes if len(one.structure.key_blocks)]


def _beats_plain(passes: Sequence[Pass], plain: Plain, estimate: float) -> bool:
    """`estimate` is of the plain form's scores, in whole blocks."""
    grid = plain.grid
    cost = sum(one.num_computed() for one in passes) + _overhead(grid, [x.orders for x in passes])
    in_blocks = grid.q_blocks * grid.k_blocks * grid.block_size**2
    past_the_lengths = grid.heads * (in_blocks - grid.q_len * grid.k_len)
    if cost < _CLEAR_GAIN * (estimate - past_the_lengths):
        return True
    structure = plain.if_it_fits()
    return structure is None or cost < Pass(structure, None).num_computed()


def plan(plain: Plain, rules: Sequence[Rule]) -> list[Pass]:
    """The passes, or none if the plain form is best. `rules` has one for each head."""
    grid, (distinct, of_head) = plain.grid, distinct_rules(rules)
    # A user's function may change its answers, so it is asked now, and compared with itself.
    asks_a_function = any(isinstance(leaf, Function) for leaf in leaves(All(distinct)))
    if asks_a_function and plain.if_it_fits() is None:
        return []
    thinning = min(1 + len(distinct) // 4, _MOST_THINNING)
    unlike = [_Head(rule, max(grid.q_len, grid.k_len), thinning) for rule in distinct]
    heads = [unlike[n] for n in of_head]
    found = candidates(distinct, [term for head in unlike for term in head.terms], plain)
    if not found:
        return []
    orders = [_Order(grid, x) for x in (None, *found)]
    choice = _choose(grid, heads, orders)
    if all(order.orders is None for order in choice.orders):
        return []
    try:
        passes = _build(heads, choice)
    except TooManyBlocks:
        return []
    if asks_a_function:
        try:
            check_passes(plain.required(), passes)
        except ValueError:
            return []
    estimate = sum(head.scores(head.best_shares(orders[:1])) for head in heads)
    return passes if passes and _beats_plain(passes, plain, estimate) else []
