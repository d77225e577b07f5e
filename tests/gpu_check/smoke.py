"""Runs each kind of kernel once, forward and backward, against dense attention in float64."""

import sys
from functools import partial
from pathlib import Path

from bench.gpu.device import DEVICE, DRY_RUN
from bench.isolation import OK, Cell, measure_cells
from bench.journal import record
from bench.report import Row
from tests.support.attention_cases import EVERY_OPTION, AttentionCase
from tests.support.biases import Biases
from tests.support.chain_cases import ChainCase
from tests.support.placements import Packed, Paged
from tests.support.selection_cases import SelectionCase
from tests.support.through_torch import through_torch

CASES = {
    "bfloat16, size 64": AttentionCase(64, 256, 256, 64, 64, "bfloat16"),
    "float16, size 128": AttentionCase(32, 200, 200, 128, 128, "float16"),
    "float32": AttentionCase(16, 130, 200, 64, 64),
    "every option": AttentionCase(8, 130, 200, 64, 40, "bfloat16", **EVERY_OPTION),
    "decoding": AttentionCase(64, 1, 1500, 128, 128, "bfloat16", group=4, q_offset="one"),
    "packed": AttentionCase(32, 90, 90, 64, 64, "bfloat16", placement=Packed((70, 3, 0, 90))),
    "paged": AttentionCase(16, 2, 400, 64, 64, "float16", placement=Paged((400, 77), missing=0.2)),
    "biases": AttentionCase(16, 90, 130, 64, 64, "bfloat16", biases=Biases(20, broadcast=(0,))),
    "selection": SelectionCase(16, 130, 130, 64, 64, "bfloat16", causal=True),
    "selection for each query": SelectionCase(
        32, 70, 70, 64, 64, "float16", group=4, causal=True, per_query=True, id_heads="kv_heads"
    ),
    "chain, bfloat16": ChainCase(32, 200, 200, 64, 64, "bfloat16", "bfloat16", key_mask=True),
    "chain, float32": ChainCase(8, 90, 130, 64, 64),
}


def check(name: str) -> Row:
    CASES[name].check(partial(through_torch, DEVICE))
    return {}


def main() -> None:
    seconds, wrong = 300 if DRY_RUN else 25, []
    cells = [Cell({"table": "smoke", "case": x}, partial(check, x), seconds) for x in CASES]
    for row in measure_cells(cells):
        record(Path(sys.argv[1]), row)
        if row["status"] != OK:
            wrong.append(row["case"])
    sys.exit(f"These cases failed: {'; '.join(wrong)}" if wrong else None)


if __name__ == "__main__":
    main()
