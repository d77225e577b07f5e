"""The short path, for calls that nothing intercepts. It leaves all that is unusual to `PyTorch`.

A profiler is shown the operators, but within the same steps of autograd: a checkpoint must save the
same tensors when it is recomputed, and the profiler may have started meanwhile.

Functions are imported by name: on this path, looking them up in `torch` would show in the time.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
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


def _apart(inputs: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, float]]:
    """The tensors, and the numbers."""
    numbers = {name: x for name, x in inputs.items() if type(x) in (int, float)}
    return {name: x for name, x in inputs.items() if name not in numbers}, numbers


class _Eager(PyTorch):
    """Plain tensors need no operator. Numbers stay numbers, which kernels take by value."""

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
        if type(value) in (float, int) or isinstance(value, (np.floating, np.integer)):
            return _checks.finite_number(name, value)
        return super().scalar(name, value)

    def vector(self, name: str, value: Any) -> Any:
        if type(value) is int and value.bit_length() < 64:
            return value
        if isinstance(value, np.signedinteger):
            return int(value)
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

    def tables(self, layout: Layout, tables: Tables) -> dict[str, Tensor]:
        key = self, tables
        return layout._derived.get(key) or layout._once(
            key, functools.partial(super().tables, layout, tables)
        )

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
        if not self._can_run(inputs, True):
            return super().run(op, self._as_tensors(inputs), attributes, labels, wanted)
        # An operator may use what a checkpoint recomputes here, and needs its numbers as tensors.
        tensors, numbers = _apart(self._as_tensors(inputs) if tracers.may_recompute() else inputs)
        run = functools.partial(self._run_in_step, numbers, attributes, labels)
        return direct.Direct.apply(direct.Call(OPS[op], list(tensors), run), *tensors.values())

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
        runner = self._runner(op, layout, tables, labels)
        if self._is_cpu:
            return self._call(runner, inputs, attributes, wanted)
        kept = self.tables(layout, tables)
        return calls.on_cuda(runner, inputs, attributes, self._device.index, kept)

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
        tensors, numbers = _apart(inputs)
        call = Passes(
            self,
            self._runner,
            self._run_pass,
            OPS[op],
            list(tensors),
            numbers,
            passes,
            tables,
            attributes,
            labels,
        )
        return JoinedPasses.apply(call, *tensors.values())

    def _run_pass(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
    ) -> Sequence[Tensor]:
        wanted = len(OPS[op].outputs)
        if self._is_cpu:  # where `TorchRunner.on_cpu` would take a joined `out` for its own
            return super().run(op, self._as_tensors(inputs), attributes, labels, wanted)
        return self._run_in_step({}, attributes, labels, op, inputs, wanted)

    def _run_in_step(
        self,
        numbers: Mapping[str, float],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        op: str,
        inputs: Mapping[str, Any],
        wanted: int,
    ) -> Sequence[Tensor]:
        """A backward pass may have observers that its forward pass had not."""
        inputs = {**inputs, **numbers}
        if not tracers.is_intercepted() and self._can_run(inputs, not is_grad_enabled()):
            return self._call(self._bare_runner(op, labels), inputs, attributes, wanted)
        return super().run(op, self._as_tensors(inputs), attributes, labels, wanted)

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
