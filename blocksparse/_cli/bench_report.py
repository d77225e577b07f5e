"""A comparison with dense attention, as JSON's keys and as a table with a verdict."""

from collections.abc import Sequence
from typing import Any

from blocksparse._cli.words import in_bytes
from blocksparse._measure.comparison import Comparison, Cost
from blocksparse._measure.steps.interface import Sparse

_EVEN = 1.1  # a smaller factor is within the noise of timing
_STEPS = {"training": "a training step", "forward": "a forward call"}
Row = dict[str, Any]


def _cost(cost: Cost) -> Row:
    return {
        "forward_ms": 1e3 * cost.forward,
        "training_ms": cost.training and 1e3 * cost.training,
        "peak_bytes": cost.peak_bytes,
    }


def _ratio(dense: Any, sparse: Any) -> float | None:
    return dense / sparse if dense else None


def _name(row: Row) -> str:
    return f"block {row['block_size']}{', reordered' * row['reordered']}"


def fastest(sparse: Sequence[Row], step: str = "training") -> Row:
    return min(sparse, key=lambda row: row[f"{step}_ms"])


def _verdict(sparse: Sequence[Row], has_dense: bool) -> str:
    best = {step: fastest(sparse, step) for step in _STEPS if sparse[0][f"{step}_ms"]}
    if not has_dense:
        times = (
            f"{row[f'{step}_ms']:,.2f} ms for {_STEPS[step]} ({_name(row)})"
            for step, row in best.items()
        )
        return f"Sparse takes {' and '.join(times)}."
    factors = [row[f"{step}_speedup"] for step, row in best.items()]
    outcome = "Sparse and dense are about even"
    if min(factors) >= _EVEN:
        outcome = "Sparse beats dense"
    elif max(factors) <= 1 / _EVEN:
        outcome = "Dense beats sparse"
    elif max(factors) >= _EVEN or min(factors) <= 1 / _EVEN:
        outcome = "It depends"
    speeds = (
        f"{row[f'{step}_speedup']:.2f}x in {_STEPS[step]} ({_name(row)})"
        for step, row in best.items()
    )
    return f"{outcome}: {', '.join(speeds)}."


def summary(contenders: Sequence[Sparse], found: Comparison) -> Row:
    dense, trains = found.dense, found.sparse[0].training is not None
    sparse = [
        {
            "block_size": layout.block_size,
            "reordered": bool(layout._passes) and trains,
            "num_computed": layout.num_computed if trains and not top_blocks else None,
            **_cost(cost),
            "forward_speedup": _ratio(dense and dense.cost.forward, cost.forward),
            "training_speedup": _ratio(dense and dense.cost.training, cost.training),
        }
        for (layout, top_blocks, _), cost in zip(contenders, found.sparse, strict=True)
    ]
    peer = None
    if dense:
        forms = {
            "forward_form": dense.forms[0],
            "training_form": dense.forms[1] if trains else None,
        }
        peer = {"causal": dense.causal, **forms, **_cost(dense.cost)}
    return {"sparse": sparse, "dense": peer, "verdict": _verdict(sparse, dense is not None)}


def table(report: Row) -> str:
    steps = [step for step in ("forward", "training") if report["sparse"][0][f"{step}_ms"]]

    def line(name: str, row: Row) -> str:
        cells = [f"{name:20}"]
        for step in steps:
            speedup = row.get(f"{step}_speedup")
            cells += [f"{row[f'{step}_ms']:10.2f} ms", f"{speedup:7.2f}x" if speedup else " " * 8]
        peak = "unknown" if row["peak_bytes"] is None else in_bytes(row["peak_bytes"])
        return f"{''.join(cells)}{peak:>10}"

    where, dense = report["framework"], report["dense"]
    if threads := report["framework_threads"]:
        where += f", {threads} thread{'s' * (threads > 1)}"
    headings = "".join(f"{step:>13}{'':8}" for step in steps)
    lines = [report["verdict"], "", f"In {where}", f"{'':20}{headings}{'memory':>10}"]
    notes = list(report["notes"])
    if dense:
        lines.append(line("dense, causal" if dense["causal"] else "dense, no mask", dense))
        forward, training = dense["forward_form"], dense[f"{steps[-1]}_form"]
        forms = forward if forward == training else f"{forward} forward, and {training} in training"
        notes.insert(0, f"Dense is {forms}.")
    lines += [line(_name(row), row) for row in report["sparse"]]
    return "\n".join([*lines, *["", *notes] * bool(notes)])
