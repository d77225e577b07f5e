"""Runs a cell of ours on each kind of kernel that takes it, and names the kind in its row."""

from collections.abc import Callable, Sequence
from functools import partial

from blocksparse import _kernels
from tools.harness.isolation import Cell
from tools.harness.report import Row

WGMMA, MMA_SYNC = "wgmma", "mma.sync"
KINDS = WGMMA, MMA_SYNC


def _measure(measure: Callable[[], Row], allows_wgmma: bool) -> Row:
    _kernels.allow_hopper_kernels(allows_wgmma)
    before = _kernels.hopper_launches()
    row = measure()
    return {"kernels": WGMMA if _kernels.hopper_launches() > before else MMA_SYNC, **row}


def _has_run_on_mma_sync(cell: Cell, rows: Sequence[Row]) -> bool:
    wanted = {**cell.labels, "kernels": MMA_SYNC}
    return any(wanted.items() <= row.items() for row in rows)


def on_each_kind(cell: Cell, kinds: Sequence[str] = KINDS) -> list[Cell]:
    """A call that no `wgmma` kernel takes, as on any other chip than Hopper, runs only once."""
    return [
        Cell(
            {**cell.labels, "wgmma": "allowed" if kind == WGMMA else "barred"},
            partial(_measure, cell.measure, kind == WGMMA),
            cell.seconds,
            f"{cell.family} {kind}",
            partial(_has_run_on_mma_sync, cell),
        )
        for kind in kinds
    ]
