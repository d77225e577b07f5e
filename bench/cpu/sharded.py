"""One sequence over several devices: what its partitions ask of them, and two local processes."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

import blocksparse as bs
from blocksparse._measure.memory import resident_rise
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workers import workers
from tools.harness.workloads import HEAD_SIZE, HEADS

LENGTH = 32768
WINDOW = "causal & (window(512, 0) | sinks(4))"
PLANS = [
    ("causal", LENGTH, 4),
    (WINDOW, LENGTH, 4),
    ("causal & fixed(512, 64)", LENGTH, 4),
    ("causal", 2**18, 256),
    ("causal & fixed(4096, 64)", 2**20, 256),
    ("causal & (window(4096, 0) | sinks(4))", 2**22, 256),
]
_MEGABYTES_A_KEY = 2 * 8 * 128 * 2 / 1e6  # with its value, for 8 key heads of 128 in bfloat16
_STEPS = {"attention alone": False, "with its projections": True}


def _ring_time(layout: bs.Layout, count: int) -> int:
    """In live blocks. Devices hold mirrored pairs of chunks, and each hop waits for the busiest."""
    blocks = layout.to_scipy().tocoo()
    chunk = np.arange(blocks.shape[0]) * 2 * count // blocks.shape[0]
    owner = np.minimum(chunk, 2 * count - 1 - chunk)
    device, hop = owner[blocks.row], (owner[blocks.row] - owner[blocks.col]) % count
    return int(
        np.bincount(hop * count + device, minlength=count**2).reshape(count, -1).max(1).sum()
    )


def _plan(text: str, length: int, count: int) -> Row:
    layout = bs.patterns.parse(text).layout(length)
    start = time.perf_counter()
    partition = layout.partition(count)
    seconds, work = time.perf_counter() - start, partition.num_computed
    rows = np.diff(layout.to_scipy().indptr)
    return {
        "pattern": text,
        "tokens": length,
        "devices": count,
        "planning, s": seconds,
        "busiest / mean": work.max() / work.mean(),
        "in a ring": _ring_time(layout, count) * count / rows.sum(),
        "gathering": rows.reshape(count, -1).sum(1).max() * count / rows.sum(),
        "most received, MB": partition.num_received.max() * _MEGABYTES_A_KEY,
        "in a ring or gathering, MB": (length - length // count) * _MEGABYTES_A_KEY,
    }


def _training_step(has_projections: bool, count: int, length: int = LENGTH) -> Callable[[], object]:
    """This process's part, if `count` processes share the sequence."""
    if dist.get_rank() >= count:
        return lambda: None
    layout = bs.patterns.parse(WINDOW).layout(length)
    attend = functools.partial(bs.attention, layout=layout)
    if count > 1:
        attend = functools.partial(bs.sharded_attention, partition=layout.partition(count))
    shape, width = (1, length // count, HEADS, HEAD_SIZE), HEADS * HEAD_SIZE
    if not has_projections:
        inputs, d_out = [torch.randn(shape, requires_grad=True) for _ in "qkv"], torch.randn(shape)
        return lambda: torch.autograd.grad(attend(*inputs), inputs, d_out)
    x, d_y = torch.randn(*shape[:2], width, requires_grad=True), torch.randn(*shape[:2], width)
    *of_inputs, of_output = layers = [torch.nn.Linear(width, width) for _ in range(4)]

    def step() -> object:
        y = of_output(attend(*(layer(x).view(shape) for layer in of_inputs)).flatten(2))
        gradients = torch.autograd.grad(y, [x, *(layer.weight for layer in layers)], d_y)
        for of_weights in gradients[1:] if count > 1 else ():
            dist.all_reduce(of_weights)
        return gradients

    return step


_kept_step = functools.cache(_training_step)


def _run_step(has_projections: bool, count: int) -> None:
    _kept_step(has_projections, count)()


def _bytes_of_step(has_projections: bool, count: int) -> int:
    """With its inputs and results, and without what any first step loads."""
    _training_step(has_projections, count, 1024)()
    return resident_rise(lambda: _training_step(has_projections, count)()) or 0


def _two_processes(name: str) -> Row:
    with workers(2) as run_on_all:
        memory = {n: max(run_on_all(_bytes_of_step, _STEPS[name], n)) for n in (2, 1)}
        runs = {n: functools.partial(run_on_all, _run_step, _STEPS[name], n) for n in (1, 2)}
        seconds = median_seconds(runs, rounds=5)
    return {
        "step": name,
        "one, ms": 1e3 * seconds[1],
        "two, ms": 1e3 * seconds[2],
        "× one": seconds[1] / seconds[2],
        "one, MB": memory[1] / 1e6,
        "each of two, MB": memory[2] / 1e6,
        "share": memory[2] / memory[1],
    }


def measure() -> Tables:
    return {
        "Partitions, computed": [_plan(*plan) for plan in PLANS],
        f"A training step under {WINDOW}, in processes of one thread": [
            *map(_two_processes, _STEPS)
        ],
    }
