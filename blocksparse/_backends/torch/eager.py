"""The short path, for calls that nothing intercepts. It leaves all that is unusual to `PyTorch`.

A profiler is shown the operators, but within the same steps of autograd: a checkpoint must save the
same tensors when it is recomputed, and the profiler may have started meanwhile.

Functions are imported by name: on this path, looking them up in `torch` would show in the time.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import _profiler_enabled

from blocksparse import _checks, _kernels
from blocksparse._backends.interface import Tables
from blocksparse._backends.ops import OPS, layout_attributes
from blocksparse._backends.torch import calls, direct, tracers
from blocksparse._backends.torch.backend import PyTorch
from blocksparse._backends.torch.passes import JoinedPasses, Passes
from blocksparse._backends.torch.weighted_sum import WeightedSum
from blocksparse._layout import Layout

_FLOAT_TYPES = frozenset(getattr(torch, name) for name in _checks.FLOAT_TYPES)


class _Eager(PyTorch):
    """Plain tensors need no operator. On the CPU and without a gradient, numbers stay numbers."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._is_cpu = self.op_checks_values = device == calls.CPU
        self._runners: dict[str, _kernels.TorchRunner] = {}  # those that keep no tables

    def can_warn(self) -> bool:
        return True

    shape: Any = staticmethod(operator.attrgetter("shape"))

    def dense_inputs(self, q: Any, k: Any, v: Any) -> dict[str, Tensor]:
        if (
            type(q) is type(k) is type(v) is Tensor
            and q.dtype is k.dtype is v.dtype in _FLOAT_TYPES
            and not _is_any_autocast_enabled()
        ):
            return {"q": q, "k": k, "v": v}
        return super().dense_inputs(q, k, v)

    def scalar(self, name: str, value: Any) -> Any:
        if self._is_cpu and type(value) is float:
            return _checks.finite_number(name, value)
        return super().scalar(name, value)

    def vector(self, name: str, value: Any) -> Any:
        if self._is_cpu and type(value) is int and value.bit_length() < 64:
            return value
        return super().vector(name, value)

    def block_ids(self, name: str, value: Any) -> Tensor:
        if self._is_cpu and type(value) is Tensor and value.dtype is torch.int32 and value.is_cpu:
            return value
        return super().block_ids(name, value)

    def weighted_sum(self, outs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        is_plain = _kernels.are_plain((*outs, *weights), self._device, True)
        if is_plain and _FLOAT_TYPES.issuperset(x.dtype for x in outs):
            return WeightedSum.apply(*outs, *weights)
        return super().weighted_sum(outs, weights)

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        if self._can_run(inputs, not is_grad_enabled()):
            return self._call(self._bare_runner(op, labels), inputs, attributes, wanted)
        inputs = self._as_tensors(inputs)
        if calls.has_stand_in() or not self._can_run(inputs, True):
            return super().run(op, inputs, attributes, labels, wanted)
        run = functools.partial(self._run_in_step, attributes, labels)
        return direct.Direct.apply(direct.Call(OPS[op], list(inputs), run), *inputs.values())

    def run_layout(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        layout: Layout,
        tables: Tables,
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        if not self._can_run(inputs, not is_grad_enabled()):
            return super().run_layout(op, inputs, attributes, layout, tables, labels, wanted)
        return self._call(self._runner(op, layout, tables, labels), inputs, attributes, wanted)

    def run_passes(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        passes: Sequence[Layout],
        tables: Tables,
        labels: Mapping[str, str],
    ) -> Sequence[Any]:
        if not _kernels.are_plain(inputs.values(), self._device, True):
            return super().run_passes(op, inputs, attributes, passes, tables, labels)
        call = Passes(self, self._runner, OPS[op], list(inputs), passes, tables, attributes, labels)
        return JoinedPasses.apply(call, *self._as_tensors(inputs).values())

    def _run_in_step(
        self,
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        op: str,
        inputs: Mapping[str, Tensor],
        wanted: int,
    ) -> Sequence[Tensor]:
        """A backward pass may have observers that its forward pass had not."""
        if not tracers.is_intercepted() and self._can_run(inputs, not is_grad_enabled()):
            return self._call(self._bare_runner(op, labels), inputs, attributes, wanted)
        return super().run(op, inputs, attributes, labels, wanted)

    def _bare_runner(self, op: str, labels: Mapping[str, str]) -> _kernels.TorchRunner:
        if op not in self._runners:
            self._runners[op] = _kernels.TorchRunner(op, {}, {}, labels, self._device)
        return self._runners[op]

    def _runner(
        self, op: str, layout: Layout, tables: Tables, labels: Mapping[str, str]
    ) -> _kernels.TorchRunner:
        key = self, op, tables
        return layout._derived.get(key) or layout._once(
            key, functools.partial(self._make_runner, op, layout, tables, labels)
        )

    def _can_run(self, inputs: Mapping[str, Any], may_require_grad: bool) -> bool:
        return (
            _kernels.are_plain(inputs.values(), self._device, may_require_grad)
            and not _profiler_enabled()
            and (self._is_cpu or not _kernels.falls_back(self._device.index))
        )

    def _call(
        self,
        runner: _kernels.TorchRunner,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        wanted: int,
    ) -> Sequence[Any]:
        if self._is_cpu:
            return runner.on_cpu(inputs, attributes, wanted, get_num_threads())
        return calls.on_cuda(runner, inputs, attributes, self._device.index)

    def _as_tensors(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            name: self.convert(x).view(1) if type(x) is int else self.convert(x)
            for name, x in inputs.items()
        }

    def _make_runner(
        self, op: str, layout: Layout, tables: Tables, labels: Mapping[str, str]
    ) -> _kernels.TorchRunner:
        shared = self.tables(layout, tables), layout_attributes(layout)
        return _kernels.TorchRunner(op, *shared, labels, self._device)


_ON_CPU = _Eager(calls.CPU)
_on_gpu = functools.cache(_Eager)


def backend_for(x: Any, *_: Any) -> PyTorch:
    if not tracers.is_intercepted() and (type(x) is Tensor or isinstance(x, torch.nn.Parameter)):
        if x.is_cpu:
            return _ON_CPU
        if x.is_cuda:
            return _on_gpu(x.device)
    return PyTorch(getattr(x, "device", None))
