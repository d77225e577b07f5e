"""The short path: an eager call that needs no gradient skips the operator, unless it is watched."""

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blocksparse import _checks, _kernels
from blocksparse._backends.interface import Tables
from blocksparse._backends.ops import layout_attributes
from blocksparse._backends.torch import calls, operators, private, tracers
from blocksparse._backends.torch.backend import PyTorch
from blocksparse._layout import Layout

_FLOAT_TYPES = frozenset(getattr(torch, name) for name in _checks.FLOAT_TYPES)


class _Eager(PyTorch):
    """Plain tensors need no operator. Numbers stay numbers, which kernels take by value."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._gpu: int | None = device.index
        self.op_checks_values = device == calls.CPU
        self._runners: dict[str, _kernels.TorchRunner] = {}  # those that keep no tables

    def can_warn(self) -> bool:
        return True

    shape: Any = staticmethod(operator.attrgetter("shape"))

    def dense_inputs(self, q: Any, k: Any, v: Any) -> dict[str, Tensor]:
        if (
            type(q) is type(k) is type(v) is Tensor
            and q.dtype is k.dtype is v.dtype in _FLOAT_TYPES
            and not private.is_any_autocast_enabled()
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
        if (
            self._gpu is None
            and type(value) is Tensor
            and value.dtype is torch.int32
            and value.is_cpu
        ):
            return value
        return super().block_ids(name, value)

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
        if not calls.can_skip_operator(inputs.values(), self._device, self._gpu):
            return operators.call(op, self._as_tensors(inputs), attributes, labels)
        if op not in self._runners:
            self._runners[op] = _kernels.TorchRunner(op, {}, {}, labels, self._device)
        return calls.launch(self._runners[op], inputs, attributes, wanted, self._gpu)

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
        if not calls.can_skip_operator(inputs.values(), self._device, self._gpu):
            inputs = self._as_tensors(inputs) | self.tables(layout, tables)
            return operators.call(op, inputs, {**layout_attributes(layout), **attributes}, labels)
        key = self, op, tables
        runner, kept = layout._derived.get(key) or layout._once(
            key, functools.partial(self._runner_and_tables, op, layout, tables, labels)
        )
        return calls.launch(runner, inputs, attributes, wanted, self._gpu, kept)

    def _as_tensors(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """An operator takes no numbers. Each is filled in on the device, which needs no wait."""
        tensors = dict(inputs)
        for name, x in inputs.items():
            if type(x) is int:
                tensors[name] = torch.full((1,), x, dtype=torch.int64, device=self._device)
            elif type(x) is float:
                tensors[name] = torch.full((), x, dtype=torch.float32, device=self._device)
        return tensors

    def _runner_and_tables(
        self, op: str, layout: Layout, tables: Tables, labels: Mapping[str, str]
    ) -> tuple[_kernels.TorchRunner, dict[str, Tensor]]:
        kept = self.tables(layout, tables)
        return _kernels.TorchRunner(op, kept, layout_attributes(layout), labels, self._device), kept


_ON_CPU = _Eager(calls.CPU)
_on_gpu = functools.cache(_Eager)


def backend_for(x: Any, *_: Any) -> PyTorch:
    if not tracers.is_intercepted() and (type(x) is Tensor or type(x) is torch.nn.Parameter):
        if x.is_cpu:
            return _ON_CPU
        if x.is_cuda:
            return _on_gpu(x.device)
    if isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        from blocksparse._backends.torch.dtensor import Distributed

        return Distributed(x)
    return PyTorch(getattr(x, "device", None))
