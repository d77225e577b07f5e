"""Strides and a grid with `reorder=True`, against their plain layouts and FlexAttention."""

from collections.abc import Callable
from typing import Any

from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers import torch_steps
from blocksparse import Layout
from blocksparse._measure.timing import median_seconds
from blocksparse.patterns import causal, neighborhood, strided, window
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS

BLOCK_SIZE = 16
FLEX_BLOCK_SIZES = (32, 128)
_Rule = Callable[..., Any]  # FlexAttention's, of a sample, a head, a query and a key


def _stride(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & ((i - j) % 64 == 0)


def _window_or_stride(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return (j <= i) & ((i - j <= 64) | ((i - j) % 64 == 0))


def _grid(sample: Any, head: Any, i: Any, j: Any) -> Any:
    return ((i // 56 - j // 56).abs() <= 3) & ((i % 56 - j % 56).abs() <= 3)


WORKLOADS = [
    (causal() & strided(64), 4096, _stride),
    (causal() & (window(64, 0) | strided(64)), 4096, _window_or_stride),
    (neighborhood((56, 56), 7), 56 * 56, _grid),
]


def _row(layouts: dict[str, Layout], rule: _Rule, train: bool) -> Row:
    """FlexAttention has no backward pass on a CPU."""
    length = layouts["plain"].shape[1]
    arrays = normal_inputs((1, length, HEADS, HEAD_SIZE))
    runs = {name: torch_steps.ours(layout, arrays, train) for name, layout in layouts.items()}
    if not train:
        flex_block, runs["Flex"] = torch_steps.fastest_flex(
            rule, (length, length), FLEX_BLOCK_SIZES, arrays
        )
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs)
    ratios = {f"× {x}": seconds[x] / seconds["reordered"] for x in runs if x != "reordered"}
    if not train:
        return {**milliseconds(seconds), "Flex's block": flex_block, **ratios}
    fewer = layouts["plain"].num_computed / layouts["reordered"].num_computed
    return {"× fewer scores": fewer, **milliseconds(seconds), **ratios}


def measure() -> Tables:
    training, forward = [], []
    for pattern, length, rule in WORKLOADS:
        layouts = {
            name: pattern.layout(length, block_size=BLOCK_SIZE, reorder=reorder)
            for name, reorder in (("reordered", True), ("plain", False))
        }
        label: Row = {"pattern": str(pattern), "tokens": length}
        training.append({**label, **_row(layouts, rule, train=True)})
        forward.append({**label, **_row(layouts, rule, train=False)})
    return {"Reordered training in float32": training, "Reordered forward in float32": forward}
