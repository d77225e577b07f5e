"""The short path, for calls that nothing observes. It leaves all that is unusual to `PyTorch`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from blocksparse import _checks, _kernels
from blocksparse._backends.interface import Tables
from blocksparse._backends.torch import calls, tracers
from blocksparse._backends.torch.backend import PyTorch
from blocksparse._layout import Layout

_FLOAT_TYPES = frozenset(getattr(torch, name) for name in _checks.FLOAT_TYPES)


class _Eager(PyTorch):
    """On the CPU, numbers reach the op as they are. Without a gradient, no operator is called."""

    def __init__(self, device: torch.device, may_autocast: bool) -> None:
        super().__init__(device)
        self._ready_types = frozenset() if may_autocast else _FLOAT_TYPES
        self._is_cpu = self.op_checks_values = device == calls.CPU

    def can_warn(self) -> bool:
        return True

    def shape(self, x: torch.Tensor) -> Any:
        return x.shape

    def floats(self, name: str, value: Any) -> torch.Tensor:
        if type(value) is torch.Tensor and value.dtype in self._ready_types:
            return value
        return super().floats(name, value)

    def scalar(self, name: str, value: Any) -> Any:
        if self._is_cpu and type(value) is float:
            return _checks.finite_number(name, value)
        return super().scalar(name, value)

    def vector(self, name: str, value: Any) -> Any:
        if self._is_cpu and type(value) is int and value.bit_length() < 64:
            return value
        return super().vector(name, value)

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        layout: Layout,
        tables: Tables,
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        device = self._device
        is_plain = _kernels.are_plain(inputs.values(), device, not torch.is_grad_enabled())
        if not (is_plain and (self._is_cpu or not _kernels.falls_back(device.index))):
            tensors = {name: self._as_tensor(x) for name, x in inputs.items()}
            return super().run(op, tensors, attributes, layout, tables, labels, wanted)
        key = self, op, tables
        runner = layout._derived.get(key) or layout._once(
            key, functools.partial(self._runner, op, layout, tables, labels)
        )
        if self._is_cpu:
            return runner.on_cpu(inputs, attributes, wanted, torch.get_num_threads())
        return calls.on_cuda(runner, inputs, attributes, device.index)

    def _as_tensor(self, x: Any) -> torch.Tensor:
        return self.convert(x).view(1) if type(x) is int else self.convert(x)

    def _runner(
        self, op: str, layout: Layout, tables: Tables, labels: Mapping[str, str]
    ) -> _kernels.TorchRunner:
        return _kernels.TorchRunner(op, self._tables(layout, tables), labels, self._device)


@functools.cache
def _unobserved(device: torch.device, may_autocast: bool) -> PyTorch:
    return _Eager(device, may_autocast) if device.type in ("cpu", "cuda") else PyTorch(device)


def backend_for(x: Any) -> PyTorch:
    if tracers.is_unobserved() and isinstance(x, torch.Tensor):
        return _unobserved(x.device, torch._C._is_any_autocast_enabled())
    return PyTorch(getattr(x, "device", None))
