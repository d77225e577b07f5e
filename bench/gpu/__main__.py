"""Times the CUDA kernels and their peers. It fails if one of our own cells does."""

import argparse
import math
import sys
from pathlib import Path

from bench.gpu import plan, selections, summary
from bench.gpu.cases import CASES
from bench.gpu.device import DRY_RUN
from bench.isolation import OK, measure_cells
from bench.journal import append, record
from bench.report import markdown


def main() -> None:
    names = [x.name for x in CASES] + [x.name for x in selections.CASES]
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(names))
    parser.add_argument("--results", type=Path, default=Path("build/gpu.jsonl"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to stop measuring")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"there is no case named {unknown.pop()}")
    options.results.parent.mkdir(parents=True, exist_ok=True)

    cases, rows = [case for case in CASES if case.name in (options.cases or names)], []
    choosing = [case for case in selections.CASES if case.name in (options.cases or names)]
    for row in measure_cells(plan.cells(cases, choosing), options.seconds):
        record(options.results, row)
        rows.append(row)
    comparisons = [summary.comparison(rows, case.name) for case in cases]
    for title, table in {"comparison": comparisons, "aims": summary.aims(rows)}.items():
        for row in table:
            append(options.results, {"table": title, **row})
        print(f"\n{markdown(title.capitalize(), table)}")

    # In a dry run the peers are stand-ins, which fail only by a fault of this benchmark.
    needed = [x for x in rows if DRY_RUN or x["contender"] in (summary.OURS, summary.GRAPH)]
    print(f"{sum(row['status'] == OK for row in rows)} of {len(rows)} cells were measured.")
    if missing := [f"{x['case']} ({x['contender']})" for x in needed if x["status"] != OK]:
        sys.exit(f"There is no result for {', '.join(missing)}.")


if __name__ == "__main__":
    main()
