"""Runs an op on PyTorch's tensors, with its threads or its stream and allocator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from blocksparse import _kernels
from blocksparse._backends.ops import OPS, Op

Attributes = Mapping[str, float | str]
_UNKNOWN = -1  # as a size


def from_numpy(array: np.ndarray, device: torch.device | str) -> torch.Tensor:
    """A copy. It goes as bytes, since PyTorch does not know NumPy's bfloat16."""
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.size:
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.ravel(array).view(np.uint8)
    return tensor.to(device)


def type_name(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def empty_outputs(op: Op, inputs: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Sizes may be symbolic."""
    first = next(iter(inputs.values()))
    specs = op.output_specs({name: (type_name(x), x.shape) for name, x in inputs.items()})
    return [first.new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in specs]


def check(
    op: str, inputs: Mapping[str, torch.Tensor], attributes: Attributes, labels: Mapping[str, str]
) -> None:
    """The op's own checks, for tensors that have no data."""
    views = {
        name: (type_name(x), [n if isinstance(n, int) else _UNKNOWN for n in x.shape], 0)
        for name, x in inputs.items()
    }
    _kernels.infer(op, views, attributes, labels)


def _view(x: torch.Tensor) -> tuple[Any, ...]:
    whole = type_name(x), x.shape, x.data_ptr()
    return whole if x.is_contiguous() else (*whole, x.stride())


def _has_contiguous_rows(x: torch.Tensor) -> bool:
    return x.ndim > 0 and (x.stride(-1) == 1 or x.shape[-1] == 1)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )


def run(
    op: str,
    inputs: Mapping[str, torch.Tensor],
    attributes: Attributes,
    labels: Mapping[str, str] | None = None,
) -> list[torch.Tensor]:
    strided = OPS[op].strided_inputs
    tensors = {
        name: x if name in strided and _has_contiguous_rows(x) else x.contiguous()
        for name, x in inputs.items()
    }
    first, device = next((name, x.device) for name, x in tensors.items())
    for name, x in tensors.items():
        if x.device != device:
            raise ValueError(f"{name} must be on {device} like {first}, got {x.device}")
    if device.type == "cuda" and _kernels.falls_back(device.index):
        on_host = {name: x.cpu() for name, x in tensors.items()}
        return [x.to(device) for x in run(op, on_host, attributes, labels)]
    views = {name: _view(x) for name, x in tensors.items()}
    outputs = [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        for dtype, shape in _kernels.infer(op, views, attributes, labels or {})
    ]
    call = op, views, attributes, [_view(x) for x in outputs]
    if device.type == "cpu":
        _kernels.run_cpu(*call, torch.get_num_threads(), None)
    elif device.type == "cuda":
        workspace = []

        def allocate(size: int) -> int:
            workspace.append(torch.empty(size, dtype=torch.uint8, device=device))
            return workspace[-1].data_ptr()

        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            _kernels.run_cuda(*call, device.index, stream, _allows_tf32(), allocate)
    else:
        raise ValueError(f"{first} must be on the CPU or a CUDA device, got {device}")
    return outputs
