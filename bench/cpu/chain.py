"""The three-op chain against dense Keras attention, and each of its kernels alone."""

from functools import partial

from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers import tensorflow_steps as steps
from blocksparse import Layout
from blocksparse._backends import numpy as numpy_backend
from blocksparse._measure.kernel_calls import chain_calls
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS, standard


def _against_keras(layout: Layout) -> Row:
    arrays = normal_inputs((1, layout.shape[1], HEADS, HEAD_SIZE))
    runs = {
        "chain": steps.step(steps.chain(layout, HEADS), arrays, train=True),
        "Keras": steps.step(steps.dense(layout), arrays, train=True),
        "Keras with XLA": steps.step(steps.dense(layout), arrays, train=True, xla=True),
    }
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs, rounds=5)
    ratio = min(seconds["Keras"], seconds["Keras with XLA"]) / seconds["chain"]
    return {**milliseconds(seconds), "speed-up": ratio}


def _kernel_rates(layout: Layout) -> Row:
    calls = chain_calls(layout, 1, HEADS, HEAD_SIZE, "float32")
    seconds = median_seconds({name: partial(numpy_backend.run, *calls[name][:3]) for name in calls})
    return {f"{name}, {call.unit}": call.rate(seconds[name]) for name, call in calls.items()}


def measure() -> Tables:
    layouts = standard()
    return {
        "The chain, forward and backward in float32": [
            {"workload": name, **_against_keras(layouts[name])} for name in ("fixed", "bigbird")
        ],
        "The chain's kernels in float32": [
            {"workload": name, **_kernel_rates(layout)} for name, layout in layouts.items()
        ],
    }
