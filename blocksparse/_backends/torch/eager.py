"""The backend of eager calls on plain tensors, and the choice among PyTorch's backends."""

import functools
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blocksparse import _checks
from blocksparse._backends import sinks
from blocksparse._backends.interface import Tables
from blocksparse._backends.ops import layout_attributes
from blocksparse._backends.torch import calls, private, tracers
from blocksparse._backends.torch.backend import PyTorch
from blocksparse._backends.torch.direct import DirectOp
from blocksparse._layout import Layout

_FLOAT_TYPES = frozenset(getattr(torch, name) for name in _checks.FLOAT_TYPES)
_TYPE_NAMES = {getattr(torch, x): x for x in (*_checks.FLOAT_TYPES, "bool", "int32", "int64")}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Eager(PyTorch):
    """Plain tensors need no operator. Numbers stay numbers, which kernels take by value."""

    _has_heads_first = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._gpu: int | None = device.index
        self.op_checks_values = self.op_takes_sinks = device == calls.CPU
        self._without_tables: dict[str, DirectOp] = {}

    def can_warn(self) -> bool:
        return True

    shape: Any = staticmethod(operator.attrgetter("shape"))

    def type_name(self, x: Tensor) -> str:
        return _TYPE_NAMES.get(x.dtype) or super().type_name(x)

    # Most arguments come as the op takes them, and PyTorch needs a microsecond to find that out.

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        is_cast = _TYPE_NAMES.get(x.dtype) == dtype and x.device == self._device
        return x if is_cast else super().cast(x, dtype)

    def flatten(self, x: Tensor) -> Tensor:
        return x if x.dim() == 1 else super().flatten(x)

    def tensor(self, name: str, value: Any) -> Tensor:
        return value if type(value) in _PLAIN_TYPES else super().tensor(name, value)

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

    def real(self, name: str, value: Any) -> Tensor:
        return value if self._is_ready(value, torch.float32) else super().real(name, value)

    def bools(self, name: str, value: Any) -> Tensor:
        return value if self._is_ready(value, torch.bool) else super().bools(name, value)

    def integers(self, name: str, value: Any) -> Tensor:
        return value if self._is_ready(value, torch.int64) else super().integers(name, value)

    def vector(self, name: str, value: Any) -> Any:
        if type(value) is int and value.bit_length() < 64:
            return value
        if isinstance(value, np.signedinteger):
            return int(value)
        return super().vector(name, value)

    def block_ids(self, name: str, value: Any) -> Tensor:
        return value if self._is_ready(value, torch.int32) else super().block_ids(name, value)

    def _is_ready(self, value: Any, dtype: torch.dtype) -> bool:
        return type(value) in _PLAIN_TYPES and value.dtype is dtype and value.device == self._device

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        direct = self._without_tables.get(op)
        if direct is None:
            direct = DirectOp(op, {}, {}, labels, self._device, self._has_heads_first)
            self._without_tables[op] = direct
        return self._run(direct, inputs, attributes, wanted)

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
        key = self, op, tables
        direct = layout._derived.get(key) or layout._once(
            key, functools.partial(self._with_tables, op, layout, tables, labels)
        )
        return self._run(direct, inputs, attributes, wanted)

    def _with_tables(
        self, op: str, layout: Layout, tables: Tables, labels: Mapping[str, str]
    ) -> DirectOp:
        shared = self.tables(layout, tables), layout_attributes(layout)
        return DirectOp(op, *shared, labels, self._device, self._has_heads_first)

    def _run(
        self, direct: DirectOp, inputs: Mapping[str, Any], attributes: calls.Attributes, wanted: int
    ) -> Sequence[Any]:
        if calls.can_skip_operator(inputs.values(), self._device, self._gpu):
            return calls.launch(direct.runner, inputs, attributes, wanted, self._gpu, direct.tables)
        if "sink_logits" not in inputs or "sink_logits" in direct.op.inputs:
            return direct.record(inputs, attributes)
        others, logits = sinks.apart(self, inputs)
        return sinks.join(self, self._run(direct, others, attributes, 2), logits)


class _EagerWithHeadsFirst(_Eager):
    """For `q`, `k` and `v` of `[batch, heads, length, size]`, and a result in that order."""

    _has_heads_first = True

    @staticmethod
    def shape(x: Tensor) -> Any:
        shape = x.shape
        return (shape[0], shape[2], shape[1], shape[3]) if len(shape) == 4 else shape


_ON_CPU, _HEADS_FIRST_ON_CPU = _Eager(calls.CPU), _EagerWithHeadsFirst(calls.CPU)
_on_gpu, _heads_first_on_gpu = functools.cache(_Eager), functools.cache(_EagerWithHeadsFirst)


def backend_for(x: Any, *_: Any) -> PyTorch:
    if not tracers.is_intercepted() and type(x) in _PLAIN_TYPES:
        if x.is_cpu:
            return _ON_CPU
        if x.is_cuda:
            return _on_gpu(x.device)
    if isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        from blocksparse._backends.torch.dtensor import Distributed

        return Distributed(x)
    return PyTorch(getattr(x, "device", None))


def takes_heads_first(q: Tensor) -> bool:
    """Whether `heads_first_backend_for` serves a call, which then needs no views."""
    return not tracers.is_intercepted() and type(q) is Tensor and (q.is_cpu or q.is_cuda)


def heads_first_backend_for(q: Tensor, *_: Any) -> PyTorch:
    return _HEADS_FIRST_ON_CPU if q.is_cpu else _heads_first_on_gpu(q.device)
