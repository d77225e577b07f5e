"""One step of autograd for an eager call, which runs the op and its gradient without operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blocksparse._backends.ops import Op
from blocksparse._backends.torch import operators


class Call(NamedTuple):
    """All of a call but its tensors. It outlives the backward pass, so it holds no layout."""

    op: Op
    names: Sequence[str]  # of those tensors
    run: operators.Run


class Direct(torch.autograd.Function):
    """In a checkpoint it saves what the operator saves, since either may recompute that."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(call.names, tensors, strict=True))
        outputs = call.run(call.op.name, inputs, len(call.op.outputs))
        ctx.call = call
        ctx.save_for_backward(*tensors, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (op, names, run), is_wanted = ctx.call, ctx.needs_input_grad[1:]
        return None, *operators.saved_gradients(
            op, names, ctx.saved_tensors, upstream, is_wanted, run
        )
