"""The fused op against FlexAttention, and the dense attention of PyTorch, zentorch and Keras."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean
from typing import Any

from bench.harness.agreement import TOLERANCES, check_agreement, normal_inputs
from bench.harness.memory import peak_bytes
from bench.harness.peak import fma_peak
from bench.peers import tensorflow_steps as tf_steps
from bench.peers import torch_steps, zentorch_steps
from blocksparse import Layout, _kernels
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS, forward_gflop, standard, training_gflop


def forward(
    layout: Layout, dtype: str, heads: int = HEADS, size: int = HEAD_SIZE, dense: bool = False
) -> Row:
    arrays = normal_inputs((1, layout.shape[1], heads, size), dtype)
    flex_block, flex = torch_steps.best_flex(layout, arrays)
    runs = {"ours": tf_steps.step(tf_steps.fused(layout), arrays, train=False), "Flex": flex}
    if dense:
        zentorch = torch_steps.dense(layout, dtype, zentorch_steps.attention)
        runs["SDPA"] = torch_steps.step(torch_steps.dense(layout, dtype), arrays, train=False)
        runs["zentorch"] = torch_steps.step(zentorch, arrays, train=False)
    if dense and dtype == "float32":
        runs["Keras"] = tf_steps.step(tf_steps.dense(layout), arrays, train=False)
    check_agreement(runs, TOLERANCES[dtype])
    seconds = median_seconds(runs, rounds=5)
    rate = forward_gflop(layout, heads, size) / seconds["ours"]
    row = {**milliseconds(seconds), "Flex's block": flex_block, "GFLOP/s": rate}
    ratios = {name: seconds[name] / seconds["ours"] for name in runs if name != "ours"}
    if dense and dtype == "float32":
        row["% of peak"] = 100 * rate / fma_peak(_kernels.default_instruction_set())
    return {**row, "× Flex": ratios["Flex"], "× fastest peer": min(ratios.values())}


def _training_step(name: str, layout: Layout) -> Callable[[], Any]:
    arrays = normal_inputs((1, layout.shape[1], HEADS, HEAD_SIZE))
    if name == "SDPA":
        return torch_steps.step(torch_steps.dense(layout), arrays, train=True)
    attend = tf_steps.fused(layout) if name == "ours" else tf_steps.dense(layout)
    return tf_steps.step(attend, arrays, train=True)


def _training(layout: Layout, causal: Layout) -> Row:
    shape = (1, layout.shape[1], HEADS, HEAD_SIZE)
    runs = {name: _training_step(name, layout) for name in ("ours", "SDPA", "Keras")}
    check_agreement(runs, 2e-5)
    memory = {
        f"{name}, MB": peak_bytes(partial(_training_step, name, layout)) / 1e6 for name in runs
    }
    dense = median_seconds({name: runs.pop(name) for name in ("SDPA", "Keras")}, rounds=3)

    runs["bfloat16"] = tf_steps.step(
        tf_steps.fused(layout), normal_inputs(shape, "bfloat16"), train=True
    )
    causal_arrays = normal_inputs((1, causal.shape[1], HEADS, HEAD_SIZE))
    runs["causal"] = torch_steps.step(torch_steps.causal, causal_arrays, train=True)
    seconds = median_seconds(runs, rounds=11)
    rate = training_gflop(layout) / seconds["ours"]
    causal_rate = training_gflop(causal) / seconds["causal"]
    return {
        **milliseconds({"ours": seconds["ours"], **dense}),
        **memory,
        "GFLOP/s": rate,
        "× causal SDPA's rate": rate / causal_rate,
        "× in bfloat16": seconds["ours"] / seconds["bfloat16"],
    }


def with_means(rows: Mapping[str, Row]) -> Sequence[Row]:
    ratios = [column for column in next(iter(rows.values())) if column.startswith("×")]
    means = {
        column: geometric_mean(float(row[column]) for row in rows.values()) for column in ratios
    }
    return [{"workload": name, **row} for name, row in {**rows, "geometric mean": means}.items()]


def measure() -> Tables:
    layouts = standard()
    return {
        **{
            f"Fused forward in {dtype}": with_means(
                {name: forward(layout, dtype, dense=True) for name, layout in layouts.items()}
            )
            for dtype in TOLERANCES
        },
        "Fused forward and backward in float32": with_means(
            {name: _training(layout, layouts["causal"]) for name, layout in layouts.items()}
        ),
    }
