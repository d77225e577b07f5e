"""The cells of the timing tables, in the order in which they are measured."""

from collections.abc import Callable, Sequence
from functools import partial

from bench.gpu import chain, contenders, fused, selections
from bench.gpu.cases import Case
from bench.gpu.device import DRY_RUN
from bench.gpu.summary import CHAIN, CUDNN, FLASH, FLEX, FUSED, GRAPH, OURS, PYTORCH, SELECTIONS
from bench.isolation import Cell
from bench.report import Row

_SECONDS, _COMPILING_SECONDS = (300, 300) if DRY_RUN else (40, 100)
_CHAIN_WORKLOADS = (
    {"enwik8"} if DRY_RUN else {"fixed", "window", "bigbird", "causal", "random16", "random8"}
)


def _cell(
    table: str,
    case: Case | selections.Choosing,
    contender: str,
    measure: Callable[[], Row],
    **more: str,
) -> Cell:
    labels = {"table": table, "case": case.name, "contender": contender, **more}
    seconds = _COMPILING_SECONDS if contender == FLEX else _SECONDS
    return Cell(labels, measure, seconds, "" if contender in (OURS, GRAPH) else contender)


def _fused(case: Case, contender: str, enter: fused.Enter, **more: str) -> Cell:
    return _cell(FUSED, case, contender, partial(fused.measure, case, enter), **more)


def cells(cases: Sequence[Case], choosing: Sequence[selections.Choosing]) -> list[Cell]:
    """Ours come first, and last FlexAttention, which compiles and tunes itself for each cell."""
    in_16_bits = [case for case in cases if case.dtype != "float32"]  # all that these peers take
    chained = [case for case in cases if case.name in _CHAIN_WORKLOADS]
    return [
        *(_fused(case, OURS, contenders.ours) for case in cases),
        *(_cell(SELECTIONS, x, OURS, partial(selections.measure, x)) for x in choosing),
        *(_fused(case, FLASH, contenders.flash) for case in in_16_bits),
        *(_cell(SELECTIONS, x, FLASH, partial(selections.measure_flash, x)) for x in choosing),
        *(_cell(CHAIN, case, OURS, partial(chain.measure, case.workload)) for case in chained),
        *(_cell(FUSED, case, GRAPH, partial(fused.measure_graph, case)) for case in cases),
        *(_cell(CHAIN, x, PYTORCH, partial(chain.measure_pytorch, x.workload)) for x in chained),
        *(_fused(case, CUDNN, contenders.cudnn) for case in in_16_bits),
        *(
            _fused(case, FLEX, partial(contenders.flex_at, block), block=f"{block[0]}x{block[1]}")
            for case in cases
            for block in case.flex_blocks
        ),
    ]
