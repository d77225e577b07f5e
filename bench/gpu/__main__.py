"""Times the CUDA kernels and their peers. It fails if one of our own cells does."""

import argparse
import math
import sys
import time
from pathlib import Path

from bench.gpu import summary
from bench.gpu.cases import CASES
from tools.harness.device import DRY_RUN
from tools.harness.isolation import NOT_REACHED, OK, measure_cells
from tools.harness.journal import append, record
from tools.harness.kinds import KINDS
from tools.harness.report import Row, line, markdown


def _options(names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(names))
    every = summary.CONTENDERS
    parser.add_argument("--contenders", nargs="+", choices=every, default=every)
    parser.add_argument("--kernels", nargs="+", choices=KINDS, default=KINDS, help="of ours")
    parser.add_argument("--results", type=Path, default=Path("build/gpu.jsonl"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to stop measuring")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case named {unknown.pop()}")
    return options


def _report(rows: list[Row], results: Path) -> None:
    comparisons = [row for case in CASES for row in summary.comparison(rows, case.name)]
    for title, table in {"comparison": comparisons, "aims": summary.aims(rows)}.items():
        for row in table:
            append(results, {"table": title, **row})
        print(f"\n{markdown(title.capitalize(), table)}")
    print("A * says that a cell of a peer is missing, which might have been faster.")
    print(f"{sum(row['status'] == OK for row in rows)} of {len(rows)} cells were measured.")


def main() -> None:
    start = time.monotonic()
    from bench.gpu import plan, selections  # PyTorch's import counts towards --seconds

    names = [x.name for x in CASES] + [x.name for x in selections.CASES]
    options, rows = _options(names), []
    options.results.parent.mkdir(parents=True, exist_ok=True)
    cells = plan.cells(options.cases or names, options.contenders, options.kernels)
    if not cells:
        sys.exit("Those contenders take none of those cases.")
    for row in measure_cells(cells, options.seconds - (time.monotonic() - start)):
        (append if row["status"] == NOT_REACHED else record)(options.results, row)
        rows.append(row)
    _report(rows, options.results)
    # In a dry run the peers are stand-ins, which fail only by a fault of this benchmark.
    needed = summary.CONTENDERS if DRY_RUN else (summary.OURS, summary.GRAPH)
    if faults := summary.faults(rows, needed):
        sys.exit("\n".join(["These cells have no right result:", *map(line, faults)]))


if __name__ == "__main__":
    main()
