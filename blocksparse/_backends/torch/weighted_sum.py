"""The sum that joins results, for eager calls, where no compiler fuses its steps."""

from typing import Any

import torch


class WeightedSum(torch.autograd.Function):
    """Of `apply(*outs, *weights)`. It adds in place, and keeps no float32 copy of an out."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.count = count = len(tensors) // 2
        ctx.types = [out.dtype for out in tensors[:count]]
        # The outs serve only the weights' gradients, and a caller may else change them in place.
        ctx.save_for_backward(*tensors[0 if any(ctx.needs_input_grad[count:]) else count :])
        total = tensors[0] * tensors[count][..., None]
        for out, weight in zip(tensors[1:count], tensors[count + 1 :], strict=True):
            total.addcmul_(out, weight[..., None])
        return total.to(tensors[0].dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, upstream = ctx.saved_tensors, upstream.float()
        outs, weights = saved[: -ctx.count], saved[-ctx.count :]
        # First, so that the gradients of the outs can reuse the memory of these products.
        of_weights = [(upstream * out).sum(-1) for out in outs]
        of_outs = [
            (upstream * weight[..., None]).to(dtype)
            for dtype, weight in zip(ctx.types, weights, strict=True)
        ]
        return *of_outs, *(of_weights or [None] * ctx.count)
