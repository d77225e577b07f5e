"""The passes of a reordered layout as one step of autograd, for eager calls.

Differentiating their join would keep each pass's output, and go over all of them several times.
But a pass's gradient is the op's own if it is given the joined output, and its share of what comes
from upstream.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from blocksparse._backends.interface import Backend
from blocksparse._backends.join import shares
from blocksparse._backends.ops import Op
from blocksparse._backends.torch import operators

# With a margin to kMostDecodedQueries and QueryStatistics::is_coarse of the kernels.
_MOST_DECODED_QUERIES = 64
_LARGEST_TRUSTED_LSE = 512


@dataclass(frozen=True)
class Passes:
    """All of a call but the tensors that its passes have in common."""

    to: Backend
    op: Op
    names: Sequence[str]  # of those tensors
    tables: Sequence[Mapping[str, Tensor]]  # of each pass
    attributes: Mapping[str, Any]
    labels: Mapping[str, str]

    def call(self, inputs: Mapping[str, Tensor], op: str) -> Sequence[Tensor]:
        return operators.call(op, inputs, self.attributes, self.labels)


def _is_trusted(lse: Tensor) -> bool:
    """Whether the gradient op will take the weights from this lse, and not sum them anew.

    Given the joined lse, they are then the shares already. Asking a GPU would be a wait.
    """
    if not lse.is_cpu or lse.shape[1] <= _MOST_DECODED_QUERIES:
        return False
    return not ((lse.abs() > _LARGEST_TRUSTED_LSE) & lse.isfinite()).any()


class JoinedPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(passes.names, tensors, strict=True))
        results = [passes.call({**inputs, **own}, passes.op.name) for own in passes.tables]
        outs, lses = zip(*results, strict=True)
        ctx.passes, ctx.lses, (ctx.shares, lse) = passes, lses, shares(passes.to, lses)
        total = outs[0].float().mul_(ctx.shares[0][..., None])
        for own, share in zip(outs[1:], ctx.shares[1:], strict=True):
            total.addcmul_(own, share[..., None])
        out = total.to(outs[0].dtype)
        ctx.save_for_backward(*tensors, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        passes, (*tensors, out, lse) = ctx.passes, ctx.saved_tensors
        inputs = dict(zip(passes.names, tensors, strict=True))
        wanted, totals = list(compress(inputs, ctx.needs_input_grad[1:])), dict[str, Tensor]()
        is_trusted = _is_trusted(lse)
        for tables, own_lse, share in zip(passes.tables, ctx.lses, ctx.shares, strict=True):
            if is_trusted:
                results, upstream = (out, lse), (d_out, d_lse)
            else:
                results = out, own_lse
                upstream = (d_out * share[..., None]).to(out.dtype), d_lse * share
            given = passes.op.gradient_inputs({**inputs, **tables}, results, upstream)
            run = partial(passes.call, given)
            for name, x in passes.op.gradients(wanted, inputs, run, operators.sum_like).items():
                totals[name] = totals[name].add_(x) if name in totals else x
        return None, *map(totals.get, inputs)
