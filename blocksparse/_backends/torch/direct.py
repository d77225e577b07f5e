"""Calls an op without its operator, if nothing traces, profiles or otherwise watches the call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from blocksparse._backends.ops import OPS, Operand
from blocksparse._backends.torch import autograd, calls, operators, private, tracers

Inputs = Mapping[str, Any]  # tensors, and numbers that the kernels take by value


class DirectOp:
    """An op with what all its calls share: a layout's tables and attributes, and a device.

    With `has_heads_first`, the operands that have the type of `q` are `[batch, heads, length,
    size]`. The runner swaps the axes as it reads them, which takes no view and no step of autograd.
    """

    def __init__(
        self,
        op: str,
        tables: Mapping[str, Tensor],
        attributes: calls.Attributes,
        labels: Mapping[str, str],
        device: torch.device,
        has_heads_first: bool,
    ) -> None:
        self.op = OPS[op]
        self.tables, self._attributes, self._labels = tables, attributes, labels
        self._device, self._gpu, self._has_heads_first = device, device.index, has_heads_first
        self.runner = calls.new_runner(op, tables, attributes, labels, device, has_heads_first)
        self.gradient_ops = {
            name: DirectOp(name, tables, attributes, {}, device, has_heads_first)
            for name in self.op.gradient_ops
        }

    def launch(self, inputs: Inputs, attributes: calls.Attributes) -> Sequence[Tensor]:
        """All the outputs, from inputs that need nothing but the kernels."""
        wanted = len(self.op.outputs)
        return calls.launch(self.runner, inputs, attributes, wanted, self._gpu, self.tables)

    def record(self, inputs: Inputs, attributes: calls.Attributes) -> Sequence[Tensor]:
        """For inputs that need more: a step in autograd's graph, or else the operator."""
        # A checkpoint needs the same saved tensors from two runs, of which one may be watched.
        if private.may_hook_saved_tensors() or not calls.can_skip_operator(
            inputs.values(), self._device, self._gpu, records=True
        ):
            return self._through_operator(inputs, attributes)
        step = _Step(self, inputs, attributes)
        return autograd.Blocksparse.apply(step, *map(inputs.get, step.names))

    def run_in_backward(self, inputs: Inputs, attributes: calls.Attributes) -> Sequence[Tensor]:
        """Something may watch a backward pass, though nothing watched the forward one."""
        if tracers.is_intercepted() or not calls.can_skip_operator(
            inputs.values(), self._device, self._gpu
        ):
            return self._through_operator(inputs, attributes)
        return self.launch(inputs, attributes)

    def _through_operator(self, inputs: Inputs, attributes: calls.Attributes) -> Sequence[Tensor]:
        op = self.op
        tensors = {name: self._as_operand(op.inputs[name], x) for name, x in inputs.items()}
        outputs = operators.call(
            op.name, {**tensors, **self.tables}, {**self._attributes, **attributes}, self._labels
        )
        return [self._swapped(*pair) for pair in zip(op.outputs.values(), outputs, strict=True)]

    def _as_operand(self, operand: Operand, x: Any) -> Tensor:
        """An operator takes no numbers. Each is filled in on the device, which needs no wait."""
        if type(x) is int:
            return torch.full((1,), x, dtype=torch.int64, device=self._device)
        if type(x) is float:
            return torch.full((), x, dtype=torch.float32, device=self._device)
        return self._swapped(operand, x)

    def _swapped(self, operand: Operand, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._has_heads_first and operand.type == "T" else x


class _Step:
    """A direct call's `autograd.Step`."""

    def __init__(self, direct: DirectOp, inputs: Inputs, attributes: calls.Attributes) -> None:
        self.op, self._direct, self._attributes = direct.op, direct, attributes
        names, numbers = [], {}
        for name, x in inputs.items():
            if type(x) is int or type(x) is float:
                numbers[name] = x
            else:
                names.append(name)
        self.names = tuple(names)
        self.numbers: Mapping[str, float] = numbers

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        inputs = dict(zip(self.names, tensors, strict=True), **self.numbers)
        return self._direct.launch(inputs, self._attributes)

    def run_gradient(self, op: str, inputs: Inputs) -> Sequence[Tensor]:
        return self._direct.gradient_ops[op].run_in_backward(inputs, self._attributes)
