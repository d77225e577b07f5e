"""Runs an op on PyTorch's tensors, with its threads or its stream and allocator."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import get_num_threads, is_grad_enabled

from blocksparse import _kernels
from blocksparse._backends.ops import OPS, Op
from blocksparse._backends.torch import lifetimes, private

Attributes = Mapping[str, float | str]
CPU = torch.device("cpu")
_UNKNOWN = -1  # as a size


def from_numpy(array: np.ndarray, device: torch.device | str) -> torch.Tensor:
    """A copy. It goes as bytes, since PyTorch does not know NumPy's bfloat16."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.size:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.ravel(array).view(np.uint8)
    return tensor.to(device)


def type_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _output_type(name: str) -> torch.dtype:
    """PyTorch can do little with uint32, so such an output is int32 with the same bits."""
    return torch.int32 if name == "uint32" else getattr(torch, name)


def empty_outputs(
    op: Op, inputs: Mapping[str, torch.Tensor], attributes: Attributes
) -> list[torch.Tensor]:
    """Sizes may be symbolic."""
    first = next(iter(inputs.values()))
    specs = op.output_specs(
        {name: (type_name(x), x.shape) for name, x in inputs.items()}, attributes
    )
    return [first.new_empty(shape, dtype=_output_type(dtype)) for dtype, shape in specs]


def _operand_type(op: str, name: str, x: torch.Tensor) -> str:
    """A uint32 operand may come as int32 with the same bits."""
    is_table = x.dtype == torch.int32 and OPS[op].inputs[name].type == "uint32"
    return "uint32" if is_table else type_name(x)


def check(
    op: str, inputs: Mapping[str, torch.Tensor], attributes: Attributes, labels: Mapping[str, str]
) -> None:
    """The op's own checks, for tensors that have no data."""
    views = {}
    for name, x in inputs.items():
        shape = [n if isinstance(n, int) else _UNKNOWN for n in x.shape]
        views[name] = _operand_type(op, name, x), shape, 0
    _kernels.infer(op, views, attributes, labels)


def can_skip_operator(
    inputs: Iterable[Any], device: torch.device, gpu: int | None, records: bool = False
) -> bool:
    """Whether PyTorch's dispatcher would have nothing to do.

    No gradient may be needed, unless the caller `records` the step for autograd itself. The caller
    has seen to it that no tracer or mode is active. `gpu` is the device's index.
    """
    return (
        _kernels.are_plain(inputs, device, records or not is_grad_enabled())
        and not private.is_profiling()
        and (gpu is None or not _kernels.falls_back(gpu))
    )


def new_runner(
    op: str,
    tables: Mapping[str, torch.Tensor],
    attributes: Attributes,
    labels: Mapping[str, str],
    device: torch.device,
    has_heads_first: bool = False,
) -> _kernels.TorchRunner:
    """For calls that share these tables and attributes."""

    def empty_on_gpu(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    empty = private.empty_on_cpu if device == CPU else empty_on_gpu
    return _kernels.TorchRunner(op, tables, attributes, labels, empty, has_heads_first)


@lru_cache
def _runner(op: str, device: torch.device, *labels: tuple[str, str]) -> _kernels.TorchRunner:
    return new_runner(op, {}, {}, dict(labels), device)


def launch(
    runner: _kernels.TorchRunner,
    inputs: Mapping[str, Any],
    attributes: Attributes,
    wanted: int,
    gpu: int | None,
    tables: Mapping[str, torch.Tensor] | None = None,
) -> list[torch.Tensor]:
    """At least the first `wanted` outputs. `tables` are those that the runner keeps, if it does."""
    if gpu is None:
        return runner.on_cpu(inputs, attributes, wanted, get_num_threads())
    with torch.cuda.device(gpu):
        stream = torch.cuda.current_stream(gpu)
        lifetimes.note_use(tables or inputs, stream)
        return runner.on_cuda(inputs, attributes, gpu, stream.cuda_stream, private.allows_tf32())


def run(
    op: str,
    inputs: Mapping[str, torch.Tensor],
    attributes: Attributes,
    labels: Mapping[str, str] | None = None,
) -> list[torch.Tensor]:
    first = next(iter(inputs))
    device = inputs[first].device
    for name, x in inputs.items():
        if x.device != device:
            raise ValueError(f"{name} must be on {device} like {first}, got {x.device}")
    if device != CPU and device.type != "cuda":
        raise ValueError(f"{first} must be on the CPU or a CUDA device, got {device}")
    if device != CPU and _kernels.falls_back(device.index):
        on_host = {name: x.cpu() for name, x in inputs.items()}
        return [x.to(device) for x in run(op, on_host, attributes, labels)]
    runner = _runner(op, device, *(labels or {}).items())
    return launch(runner, inputs, attributes, len(OPS[op].outputs), device.index)
