"""The cells of the timing tables, in the order in which they are measured."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from bench.gpu import chain, contenders, fused, selections
from bench.gpu.cases import AIMED, COMMON, OTHERS, Case
from bench.gpu.summary import CHAIN, CUDNN, FLASH, FLEX, FUSED, GRAPH, OURS, PYTORCH, SELECTIONS
from tools.harness.device import DRY_RUN
from tools.harness.isolation import Cell
from tools.harness.kinds import on_each_kind
from tools.harness.report import Row

_SECONDS = {OURS: 30, GRAPH: 30, FLASH: 40, CUDNN: 40, PYTORCH: 40, FLEX: 120}
_DRY_RUN_SECONDS = 300
_CHAINED = (
    {"enwik8"} if DRY_RUN else {"fixed", "window", "bigbird", "causal", "random16", "random8"}
)


def _cell(table: str, case: str, contender: str, measure: Callable[[], Row], **more: str) -> Cell:
    labels = {"table": table, "case": case, "contender": contender, **more}
    return Cell(labels, measure, _DRY_RUN_SECONDS if DRY_RUN else _SECONDS[contender], contender)


def _fused(case: Case, contender: str, enter: fused.Enter, **more: str) -> Cell:
    return _cell(FUSED, case.name, contender, partial(fused.measure, case, enter), **more)


def _uncompiled(cases: Sequence[Case]) -> Iterator[Cell]:
    for case in cases:
        yield _fused(case, OURS, contenders.ours)
        if case.dtype != "float32":  # which these peers do not take
            yield _fused(case, CUDNN, contenders.cudnn)
            yield _fused(case, FLASH, contenders.flash)


def _flex(cases: Sequence[Case]) -> Iterator[Cell]:
    for case in cases:
        for block in case.flex_blocks:
            enter = partial(contenders.flex_at, block)
            yield _fused(case, FLEX, enter, block=f"{block[0]}x{block[1]}")


def _graphs(cases: Sequence[Case]) -> Iterator[Cell]:
    return (_cell(FUSED, x.name, GRAPH, partial(fused.measure_graph, x)) for x in cases)


def _every_cell() -> Iterator[Cell]:
    """The most telling cases get all their contenders first."""
    for cases in (AIMED, COMMON):  # for which `flex_ahead` may have compiled
        yield from _uncompiled(cases)
        yield from _flex(cases)
    for x in selections.CASES:
        yield _cell(SELECTIONS, x.name, OURS, partial(selections.measure, x))
        yield _cell(SELECTIONS, x.name, FLASH, partial(selections.measure_flash, x))
    yield from _graphs(COMMON)
    yield from _uncompiled(OTHERS)
    for case in (*AIMED, *OTHERS):
        if case.name in _CHAINED:
            yield _cell(CHAIN, case.name, OURS, partial(chain.measure, case))
            yield _cell(CHAIN, case.name, PYTORCH, partial(chain.measure_pytorch, case))
    yield from _graphs([*AIMED, *OTHERS])
    yield from _flex(OTHERS)


def cells(cases: Collection[str], contenders: Collection[str], kinds: Sequence[str]) -> list[Cell]:
    chosen = []
    for cell in _every_cell():
        if cell.labels["case"] in cases and cell.family in contenders:
            chosen += on_each_kind(cell, kinds) if cell.family in (OURS, GRAPH) else [cell]
    return chosen
