"""The rates of the chain's kernels in bfloat16, and of PyTorch's on as much dense work."""

import functools
from collections.abc import Callable
from functools import partial

import torch

from bench.gpu.cases import Case
from bench.gpu.clock import time_passes
from bench.gpu.layouts import layout_of
from bench.gpu.reference import relative_error
from blocksparse._backends import numpy as numpy_backend
from blocksparse._backends.torch import calls
from blocksparse._measure.kernel_calls import KernelCall, chain_calls
from tools.harness.device import DEVICE
from tools.harness.isolation import checked
from tools.harness.report import Row


@functools.cache
def kernel_calls(case: Case) -> dict[str, KernelCall]:
    """For one sample."""
    return chain_calls(layout_of(case), 1, case.kv_heads, case.head_size, "bfloat16")


def on_device(call: KernelCall, batch: int) -> Callable[[], list[torch.Tensor]]:
    """The call on a batch of copies of its sample."""
    inputs = {name: calls.from_numpy(x, DEVICE) for name, x in call.inputs.items()}
    for name in inputs.keys() & {"a", "b", "x", "y", "dy"}:
        inputs[name] = torch.cat([inputs[name]] * batch)
    return partial(calls.run, call.op, inputs, call.attributes)


def _check(kernels: dict[str, KernelCall], results: dict[str, torch.Tensor]) -> float:
    """Against the CPU's kernels."""
    errors = []
    for name, call in kernels.items():
        (want,) = numpy_backend.run(call.op, call.inputs, call.attributes)
        errors.append(relative_error(results[name], calls.from_numpy(want, DEVICE)))
        if not errors[-1] <= 1e-2:
            raise AssertionError(f"{name} differs from the CPU's by {errors[-1]:.2g}")
    return max(errors)


def measure(case: Case) -> Row:
    row, results = {}, {}
    for name, call in kernel_calls(case).items():
        (timing,), ((got,),) = time_passes(on_device(call, case.batch))
        row[f"{name}, {call.unit}"] = case.batch * call.rate(timing.device)
        results[name] = got[-1:]
    return {**row, **checked(partial(_check, kernel_calls(case), results))}


def measure_pytorch(case: Case) -> Row:
    """`bmm` for nn, and its softmax for ours, on rows of the layout's mean length."""
    layout, kernels = layout_of(case), kernel_calls(case)
    packed = calls.from_numpy(kernels["softmax"].inputs["x"], DEVICE).flatten().repeat(case.batch)
    rows = case.batch * case.kv_heads * layout.shape[1]
    length = packed.numel() // rows // 8 * 8  # aligned, for its fast kernels
    dense = packed[: rows * length].view(case.batch * case.kv_heads, -1, length)
    values = torch.randn(
        case.batch * case.kv_heads, length, case.head_size, dtype=dense.dtype, device=DEVICE
    )
    runs = {"nn": partial(torch.bmm, dense, values), "softmax": partial(torch.softmax, dense, 2)}
    row, samples = {}, case.batch * dense.numel() / packed.numel()
    for name, run in runs.items():
        (timing,), _ = time_passes(run)
        row[f"{name}, {kernels[name].unit}"] = samples * kernels[name].rate(timing.device)
    return row
