"""An op's step in autograd's graph, on every route."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from blocksparse._backends.ops import OPS, Op, gradient_plan


class Step(Protocol):
    """All of a call but its tensors, in one object that `torch.func` does not look into."""

    op: Op
    names: tuple[str, ...]  # the op's, of those tensors
    numbers: Mapping[str, float]  # the inputs that go by value

    def run(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """All the outputs, with no gradient."""

    def run_gradient(self, op: str, inputs: Mapping[str, Any]) -> Sequence[Tensor]:
        """One of the gradient ops, with the call's attributes."""


@lru_cache
def _needed(
    op: str, names: tuple[str, ...], has_gradient: tuple[bool, ...]
) -> tuple[frozenset[str], list[str], list[bool]]:
    """The inputs whose gradients are wanted. Then the names of the inputs and outputs that those
    need, and a flag for each that says so.
    """
    wanted = frozenset(compress(names, has_gradient))
    plan = gradient_plan(op, wanted) if OPS[op].gradient_ops else ()
    read = {"tolerance"}.union(*(OPS[x].inputs for x in plan))  # which refuses every gradient
    tensors = [*names, *OPS[op].outputs]
    flags = [name in read for name in tensors]
    return wanted, list(compress(tensors, flags)), flags


def remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    step = inputs[0]
    wanted, kept, flags = _needed(step.op.name, step.names, ctx.needs_input_grad[1:])
    ctx.notes = step, wanted, kept
    ctx.save_for_backward(*compress((*inputs[1:], *output), flags))


def _sum_like(terms: Tensor, x: Tensor) -> Tensor:
    return terms.sum_to_size(x.shape).to(x.dtype)


class Blocksparse(torch.autograd.Function):
    """It takes a `Step` and then its tensors."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = tuple(inputs[0].run(inputs[1:]))
        remember(ctx, inputs, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        step, wanted, kept = ctx.notes
        given = dict(zip(kept, ctx.saved_tensors, strict=True), **step.numbers)
        given.update(zip(step.op.upstream_names, upstream, strict=True))

        def run(op: str) -> Sequence[Tensor]:
            return step.run_gradient(op, OPS[op].own_inputs(given))

        return None, *map(step.op.gradients(wanted, given, run, _sum_like).get, step.names)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(ctx.notes[0].op.why_no_derivative)
