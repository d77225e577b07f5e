"""Runs the cells of a smoke test, and ends the process with their verdict."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tools.harness.isolation import OK, TIMED_OUT, Cell, measure_cells
from tools.harness.journal import record
from tools.harness.report import line

_MOST_HANGS = 2  # each costs its whole limit, and the verdict is known by then


def check_cells(cells: Sequence[Cell]) -> None:
    """The rows go to the file that the command line names."""
    faults = []
    for row in measure_cells(cells):
        record(Path(sys.argv[1]), row)
        faults += [] if row["status"] == OK else [row]
        if sum(x["status"] == TIMED_OUT for x in faults) == _MOST_HANGS:
            break
    sys.exit("\n".join(["These cases failed:", *map(line, faults)]) if faults else None)
