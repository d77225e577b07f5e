"""Joins the cells into one row for each case, and compares them with the aims."""

from collections.abc import Sequence

from bench.isolation import OK
from bench.report import Row

FUSED, CHAIN, SELECTIONS = "fused", "chain", "selections"
OURS, GRAPH = "ours", "ours as a graph"
FLASH, CUDNN, FLEX, PYTORCH = "flash", "cuDNN", "Flex", "PyTorch"
# Our speed over the peer's, in bfloat16, forward plus backward.
_AIMS = [("causal", FLASH, 0.8), ("causal-d128", FLASH, 0.8), ("enwik8", FLEX, 2.0)]
_TOTAL = "total, ms"


def _fastest(rows: Sequence[Row], case: str, contender: str) -> tuple[Row | None, bool]:
    """The contender's fastest cell, and whether all its cells were measured."""
    wanted = FUSED, case, contender
    cells = [row for row in rows if (row["table"], row["case"], row["contender"]) == wanted]
    measured = [row for row in cells if row["status"] == OK]
    return min(measured, key=lambda row: row[_TOTAL], default=None), measured == cells


def _speed_up(ours: Row, peer: Row) -> float:
    return float(peer[_TOTAL]) / float(ours[_TOTAL])


def comparison(rows: Sequence[Row], case: str) -> Row:
    ours, graph = (_fastest(rows, case, contender)[0] for contender in (OURS, GRAPH))
    if ours is None:
        return {"case": case}
    shown = "forward, ms", "backward, ms", "TFLOP/s"
    row = {"case": case, **{column: ours[column] for column in shown if column in ours}}
    row["host, µs"] = ours["total on the host, µs"]
    if graph:
        row["graph, ms"] = graph[_TOTAL]
    for name in (FLASH, CUDNN, FLEX):
        peer, complete = _fastest(rows, case, name)
        if peer is None:
            continue
        row[f"× {name}" + (", dense" if peer["computes"] == "dense" else "")] = _speed_up(
            ours, peer
        )
        if "block" in peer:
            row[f"{name}'s block"] = f"{peer['block']}{'' if complete else ' (not all tried)'}"
    return row


def aims(rows: Sequence[Row]) -> list[Row]:
    verdicts: list[Row] = []
    for case, name, aim in _AIMS:
        (ours, _), (peer, complete) = _fastest(rows, case, OURS), _fastest(rows, case, name)
        row: Row = {"case": case, "peer": name, "aim": aim, "verdict": "unmeasured"}
        if ours and peer:
            ratio = _speed_up(ours, peer)
            # A block size that was not tried could only have made the peer faster.
            verdict = "missed" if ratio < aim else "met" if complete else "undecided"
            row = {**row, "verdict": verdict, "× the peer": ratio}
        verdicts.append(row)
    return verdicts
