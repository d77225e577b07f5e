"""What the options that change scores cost, and what a learned bias adds to a training step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import blocksparse as bs
from bench.harness.agreement import normal_inputs
from bench.harness.memory import peak_bytes
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS

WINDOW = bs.patterns.window(256, 256)
DENSE_LENGTH, LENGTH, LONG_LENGTH = 1024, 4096, 131072

Shapes = dict[str, tuple[int, ...]]  # of the learned options


def _relative(reach: int) -> Shapes:
    return {"relative_bias": (HEADS, 2 * reach + 1)}


BIASES: dict[str, Shapes] = {
    "none": {},
    **{f"relative_bias, R = {reach:,}": _relative(reach) for reach in (128, 256, LENGTH - 1)},
    "alibi_slopes": {"alibi_slopes": (HEADS,)},
    "bias for each key": {"bias": (1, HEADS, 1, LENGTH)},
    "bias for each query and key": {"bias": (1, 1, LENGTH, LENGTH)},
}


def _training_step(length: int, shapes: Shapes) -> Callable[[], object]:
    layout = WINDOW.layout(length)
    *inputs, upstream = map(torch.from_numpy, normal_inputs((1, length, HEADS, HEAD_SIZE)))
    options = {name: 0.01 * torch.rand(shape) for name, shape in shapes.items()}
    learned = [x.requires_grad_() for x in (*inputs, *options.values())]
    return lambda: torch.autograd.grad(bs.attention(*inputs, layout, **options), learned, upstream)


def _time() -> list[Row]:
    runs = {name: _training_step(LENGTH, shapes) for name, shapes in BIASES.items()}
    seconds = median_seconds(runs, rounds=9)
    return [
        {"learned": name, "ms": 1e3 * own, "added, %": 100 * (own / seconds["none"] - 1)}
        for name, own in seconds.items()
    ]


def _dense_step(
    dtype: torch.dtype, size: int, trains: bool, options: dict[str, Any]
) -> Callable[[], object]:
    arrays = normal_inputs((1, DENSE_LENGTH, HEADS, size))
    *inputs, upstream = (torch.from_numpy(x).to(dtype) for x in arrays)
    forward = partial(bs.attention, *(x.requires_grad_(trains) for x in inputs), **options)
    return (lambda: torch.autograd.grad(forward(), inputs, upstream)) if trains else forward


def _against_plain(dtype: torch.dtype, size: int, trains: bool) -> Row:
    options: dict[str, dict[str, Any]] = {
        "plain": {},
        "softcap 50": {"softcap": 50.0},
        "softcap 5": {"softcap": 5.0},
        "dropout": {"dropout": 0.1, "seed": 0},
        "sink_logits": {"sink_logits": torch.zeros(HEADS)},
        "alibi_slopes": {"alibi_slopes": 0.01 * torch.rand(HEADS)},
        "relative_bias": {"relative_bias": torch.rand(HEADS, 257)},
        "bias": {"bias": torch.rand(1, 1, DENSE_LENGTH, DENSE_LENGTH, dtype=dtype)},
    }
    runs = {name: _dense_step(dtype, size, trains, own) for name, own in options.items()}
    seconds = median_seconds(runs, rounds=5)
    plain = seconds.pop("plain")
    return {
        "step": "training" if trains else "forward",
        "type": str(dtype).removeprefix("torch."),
        "head size": size,
        "plain, ms": 1e3 * plain,
        **{name: own / plain for name, own in seconds.items()},
    }


def _memory(reach: int) -> Row:
    tensor = 4 * LONG_LENGTH * HEADS * HEAD_SIZE
    # Against q, k, v, the output and their gradients, of which four exist before the step.
    extra = peak_bytes(partial(_training_step, LONG_LENGTH, _relative(reach))) - 4 * tensor
    if extra < 0:
        raise AssertionError("the step seems to take less memory than its results")
    return {"R": reach, "extra memory, %": 100 * extra / (8 * tensor)}


def measure() -> Tables:
    return {
        f"Options at {DENSE_LENGTH:,} tokens, as multiples of plain attention's time": [
            _against_plain(dtype, size, trains)
            for trains in (False, True)
            for dtype in (torch.float32, torch.bfloat16)
            for size in (32, 64, 128)
        ],
        f"A training step at {LENGTH:,} tokens under {WINDOW}": _time(),
        f"With relative_bias at {LONG_LENGTH:,} tokens": [_memory(256), _memory(LONG_LENGTH - 1)],
    }
