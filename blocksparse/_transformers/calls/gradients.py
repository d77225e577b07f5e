"""Gradients for a call with a tolerance, which the op itself refuses.

A model in `eval()` is often called without `torch.no_grad()`, and then records a graph that is
seldom used. Such a call takes the tolerance too. If a backward pass does come, it runs the exact
attention on the same inputs, and differentiates that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._backends.torch import tracers

Attend = Callable[..., tuple[Tensor, ...]]


class _WithExactGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attend: Attend, tolerance: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.attend = attend
        ctx.save_for_backward(*inputs)
        return attend(tolerance, *(x.detach() for x in inputs))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            results = ctx.attend(0.0, *inputs)
        return None, None, *torch.autograd.grad(results, inputs, gradients)


def with_tolerance(attend: Attend, arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    """`attend(**arguments)`, of which one is `tolerance`."""
    names = [name for name, x in arguments.items() if isinstance(x, Tensor) and x.requires_grad]
    if not names or not torch.is_grad_enabled():
        return attend(**arguments)
    if tracers.any_active():  # a compiler or a transform asks for the gradients at once
        return attend(**arguments | {"tolerance": 0.0})
    constants = {name: x for name, x in arguments.items() if name not in names}

    def of_inputs(tolerance: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        return attend(**constants | dict(zip(names, inputs, strict=True), tolerance=tolerance))

    return _WithExactGradients.apply(
        of_inputs, arguments["tolerance"], *(arguments[name] for name in names)
    )
