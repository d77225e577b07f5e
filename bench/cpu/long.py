"""Long sequences under a sliding window: the cost of a token must not grow with the length."""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

import blocksparse as bs
from bench.harness.agreement import normal_inputs
from bench.harness.memory import peak_bytes
from bench.peers import tensorflow_steps as steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS

WINDOW = bs.patterns.window(511, 0)


def _training_step(length: int) -> Callable[[], object]:
    arrays = normal_inputs((1, length, HEADS, HEAD_SIZE))
    return steps.step(steps.fused(WINDOW.layout(length)), arrays, train=True)


def _training() -> list[Row]:
    runs = {length: _training_step(length) for length in (8192, 131072)}
    seconds, rows = median_seconds(runs, rounds=5), []
    for length in runs:
        tensor = 4 * length * HEADS * HEAD_SIZE
        # Against q, k, v, the output and their gradients, of which four exist before the step.
        extra = (peak_bytes(partial(_training_step, length)) - 4 * tensor) / (8 * tensor)
        if extra < 0:
            raise AssertionError("the step seems to take less memory than its results")
        time = 1e6 * seconds[length] / length
        rows.append({"tokens": length, "µs a token": time, "extra memory, %": 100 * extra})
    return list(rows)


def _decoding_step(length: int) -> Callable[[], object]:
    layout, cache = WINDOW.layout(length), tf.random.normal([2, 1, length, HEADS, HEAD_SIZE])
    inputs = [cache[0, :, :1], cache[0], cache[1], tf.constant(length - 1)]
    step = tf.function(lambda q, k, v, at: bs.attention(q, k, v, layout, q_offset=at))
    return lambda: step(*inputs)


def measure() -> Tables:
    training = _training()
    decoding = median_seconds({n: _decoding_step(n) for n in (4096, 131072)}, rounds=15)
    return {
        f"A training step under {WINDOW}": training,
        f"A decoding step under {WINDOW}": [
            {"cache": n, "µs": 1e6 * s} for n, s in decoding.items()
        ],
    }
