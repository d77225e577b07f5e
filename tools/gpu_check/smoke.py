"""Runs each kind of kernel once, forward and backward, against dense attention in float64."""

from functools import partial

from blocksparse import patterns
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.biases import Biases
from tools.cases.chain import ChainCase
from tools.cases.masks import Mask
from tools.cases.placements import Packed, Paged
from tools.cases.selection import DenseCase, SelectionCase
from tools.cases.through_torch import through_torch
from tools.gpu_check.verdict import check_cells
from tools.harness.device import DEVICE, DRY_RUN
from tools.harness.isolation import Cell, checked
from tools.harness.kinds import on_each_kind

_CAUSAL = patterns.causal()
_SINKS = _CAUSAL & (patterns.window(100, 0) | patterns.sinks(4))
CASES = {
    "causal, size 64": AttentionCase(64, 320, 320, 64, 64, "bfloat16", pattern=_CAUSAL),
    "causal, size 128": AttentionCase(64, 300, 300, 128, 128, "bfloat16", pattern=_CAUSAL),
    "softcap, size 96": AttentionCase(64, 200, 200, 96, 96, "bfloat16", softcap=3.0),
    "size 256": AttentionCase(64, 130, 130, 256, 256, "bfloat16", pattern=_CAUSAL),
    "sinks": AttentionCase(64, 700, 700, 64, 64, "bfloat16", pattern=_SINKS),
    "split groups": AttentionCase(
        64, 2200, 2200, 64, 64, "bfloat16", group=1, pattern=patterns.bigbird()
    ),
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
    "gathered queries": SelectionCase(32, 300, 600, 64, 64, "bfloat16", per_query=True),
    "causal without a layout": DenseCase(64, 300, 300, 64, 64, "bfloat16", causal=True),
    "mask": DenseCase(64, 300, 320, 64, 64, "bfloat16", batch=2, mask=Mask((1,))),
    "mask and layout in a pack": AttentionCase(
        16, 90, 90, 64, 64, "float16", placement=Packed((70, 3, 0, 90)), mask=Mask()
    ),
    "chain, bfloat16": ChainCase(32, 200, 200, 64, 64, "bfloat16", "bfloat16", key_mask=True),
    "chain, float32": ChainCase(8, 90, 130, 64, 64),
}


def check(name: str) -> None:
    CASES[name].check(partial(through_torch, DEVICE))


def main() -> None:
    seconds = 300 if DRY_RUN else 30
    cells = [
        Cell({"table": "smoke", "case": x}, partial(checked, partial(check, x)), seconds)
        for x in CASES
    ]
    check_cells([each for cell in cells for each in on_each_kind(cell)])


if __name__ == "__main__":
    main()
