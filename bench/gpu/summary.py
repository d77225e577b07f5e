"""Joins the cells into one row for each case and kind of kernel, and compares with the aims."""

from collections.abc import Sequence

from tools.harness.isolation import NOT_REACHED, OK, WRONG
from tools.harness.report import Row

FUSED, CHAIN, SELECTIONS = "fused", "chain", "selections"
OURS, GRAPH = "ours", "graph"
FLASH, CUDNN, FLEX, PYTORCH = "flash", "cuDNN", "Flex", "PyTorch"
CONTENDERS = OURS, GRAPH, CUDNN, FLASH, FLEX, PYTORCH
THE_CASE = "the case"  # what a contender computes, unless it lacks an option
# Our speed over the peer's, in bfloat16, forward plus backward.
_AIMS = {"causal-8k": (CUDNN, 0.8), "causal-8k-d128": (CUDNN, 0.8), "enwik8": (FLEX, 2.0)}
_TOTAL = "total, ms"


def _cells(rows: Sequence[Row], case: str, contender: str) -> list[Row]:
    wanted = FUSED, case, contender
    return [row for row in rows if (row["table"], row["case"], row["contender"]) == wanted]


def _ours(rows: Sequence[Row], case: str) -> list[Row]:
    """Also those whose results were wrong."""
    return [row for row in _cells(rows, case, OURS) if _TOTAL in row]


def _fastest(rows: Sequence[Row], case: str, peer: str) -> tuple[Row | None, bool]:
    """The peer's fastest right cell, and whether all its cells were measured."""
    cells = _cells(rows, case, peer)
    measured = [row for row in cells if row["status"] == OK]
    return min(measured, key=lambda row: row[_TOTAL], default=None), measured == cells


def _speed_up(ours: Row, peer: Row) -> float:
    return float(peer[_TOTAL]) / float(ours[_TOTAL])


def _against_peers(rows: Sequence[Row], case: str, ours: Row) -> Row:
    found = [_fastest(rows, case, name) for name in (CUDNN, FLASH, FLEX)]
    peers = [peer for peer, _ in found if peer]
    if not peers:
        return {}
    best = min(peers, key=lambda peer: peer[_TOTAL])
    words = [str(best[x]) for x in ("contender", "block", "computes") if x in best]
    name = " ".join(word for word in words if word != THE_CASE)
    return {
        "× fastest": _speed_up(ours, best),
        "fastest": name + ("" if all(complete for _, complete in found) else " *"),
        **{f"× {peer['contender']}": _speed_up(ours, peer) for peer in peers},
    }


def comparison(rows: Sequence[Row], case: str) -> list[Row]:
    table: list[Row] = []
    for ours in _ours(rows, case):
        shown = "case", "kernels", "status", "forward, ms", "backward, ms", "TFLOP/s"
        row = {column: ours[column] for column in shown if column in ours}
        row |= {"host, µs": ours["total on the host, µs"], **_against_peers(rows, case, ours)}
        for graph in _cells(rows, case, GRAPH):
            if graph["status"] == OK and graph["kernels"] == ours["kernels"]:
                row["graph, ms"] = graph[_TOTAL]
        table.append(row)
    return table


def aims(rows: Sequence[Row]) -> list[Row]:
    verdicts: list[Row] = []
    for case, (name, aim) in _AIMS.items():
        peer, complete = _fastest(rows, case, name)
        row: Row = {"case": case, "peer": name, "aim": aim, "verdict": "unmeasured"}
        if not (peer and _ours(rows, case)):
            verdicts.append(row)
            continue
        for ours in _ours(rows, case):
            ratio = _speed_up(ours, peer)
            # A block size that was not tried could only have made the peer faster.
            verdict = "missed" if ratio < aim else "met" if complete else "undecided"
            verdict = WRONG if ours["status"] == WRONG else verdict
            judged = {"verdict": verdict, "kernels": ours["kernels"], "× the peer": ratio}
            verdicts.append({**row, **judged})
    return verdicts


def faults(rows: Sequence[Row], contenders: Sequence[str]) -> list[Row]:
    """The cells of `contenders` that went wrong. Of those not reached, only an aim's counts."""

    def is_excused(row: Row) -> bool:
        is_aimed = (row["table"], row["contender"]) == (FUSED, OURS) and row["case"] in _AIMS
        return row["status"] == OK or (row["status"] == NOT_REACHED and not is_aimed)

    return [row for row in rows if row["contender"] in contenders and not is_excused(row)]
