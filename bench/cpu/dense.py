"""Attention with no sparsity, or only the causal mask, which suits the dense peers best."""

from itertools import product

from bench.harness.agreement import TOLERANCES, check_agreement, normal_inputs
from bench.peers import engines, torch_steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS


def training(length: int, dtype: str) -> Row:
    """Of the dense peers, only SDPA has a backward pass."""
    heads, rounds = (HEADS, 15) if length <= 1024 else (HEADS, 5) if length <= 4096 else (2, 3)
    arrays = normal_inputs((1, length, heads, HEAD_SIZE), dtype)
    runs = {
        "ours": torch_steps.ours(None, arrays, train=True, causal=True),
        "SDPA": torch_steps.step(torch_steps.causal, arrays, train=True),
    }
    check_agreement(runs, TOLERANCES[dtype])
    seconds = median_seconds(runs, rounds)
    label: Row = {"tokens": length, "heads": heads, "type": dtype}
    return {**label, **milliseconds(seconds), "× SDPA": seconds["SDPA"] / seconds["ours"]}


def forward(length: int, size: int, dtype: str, is_causal: bool) -> Row:
    arrays = normal_inputs((1, length, HEADS, size), dtype)
    ours = torch_steps.ours(None, arrays, train=False, causal=is_causal)
    peers = engines.prompt(arrays[:3], is_causal)
    check_agreement({"ours": ours, **peers}, TOLERANCES[dtype])
    seconds = median_seconds({"ours": ours, **peers})
    return {
        "tokens": length,
        "size": size,
        "causal": "yes" if is_causal else "no",
        **milliseconds(seconds),
        "× fastest peer": min(seconds[name] for name in peers) / seconds["ours"],
    }


def measure() -> Tables:
    shapes = [(256, HEAD_SIZE), (1024, HEAD_SIZE), (4096, HEAD_SIZE), (2048, 128)]
    return {
        **{
            f"Dense forward in {dtype}": [
                forward(*shape, dtype, is_causal)
                for is_causal, shape in product((False, True), shapes)
            ]
            for dtype in TOLERANCES
        },
        "Dense causal training": [
            training(4**n, dtype) for dtype in TOLERANCES for n in range(3, 8)
        ],
    }
