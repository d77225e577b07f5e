"""One step of decoding through the Keras layer, with a whole cache and with a rolling one."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from blocksparse._measure.timing import median_seconds
from blocksparse.keras import BlocksparseAttention
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS

PATTERN, PROMPT = "causal & (window(255, 0) | sinks(4))", 512
CACHES = {"rolling": (1024, 1 << 20), "whole": (1024, 32768)}
MODES: dict[str, Callable[..., Any]] = {
    "eager": lambda step: step,
    "tf.function": tf.function,
    "XLA": partial(tf.function, jit_compile=True),
}


def _step(layer: BlocksparseAttention, rolling: bool, mode: str) -> Callable[[], Any]:
    """Generates on, and starts again from the prompt before the shortest cache would end."""
    x = tf.random.normal([1, PROMPT, HEADS * HEAD_SIZE], seed=0)
    _, after_prompt = layer(x, cache=layer.empty_cache(1, rolling), cache_update_index=0)
    step = MODES[mode](lambda x, cache, at: layer(x, cache=cache, cache_update_index=at))
    places = itertools.cycle([(at, tf.constant(at)) for at in range(PROMPT, 1024)])
    token, cache = x[:, :1], after_prompt

    def run() -> Any:
        nonlocal cache
        at, index = next(places)
        output, cache = step(token, after_prompt if at == PROMPT else cache, index)
        return output

    return run


def measure() -> Tables:
    rows: list[Row] = []
    for kind, lengths in CACHES.items():
        rolling = kind == "rolling"
        layers = {n: BlocksparseAttention(HEADS, HEAD_SIZE, PATTERN, max_length=n) for n in lengths}
        seconds = {
            mode: median_seconds({n: _step(x, rolling, mode) for n, x in layers.items()}, 21)
            for mode in MODES
        }
        for n, layer in layers.items():
            size = sum(x.numpy().nbytes for x in layer.empty_cache(1, rolling)) / 1e6
            times = {f"{mode}, ms": 1e3 * seconds[mode][n] for mode in MODES}
            rows.append({"cache": kind, "max_length": n, "MB": size, **times})
    return {"A step of the Keras layer": rows}
