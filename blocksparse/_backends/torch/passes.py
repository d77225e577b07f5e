"""The passes of a reordered layout as one step of autograd, for eager calls.

Differentiating their join would keep each pass's output, and go over all of them several times.
But a pass's gradient is the op's own if it is given the joined output, and its share of what comes
from upstream.

On the CPU, the kernels join each pass's results as they store them, and the joined lse makes the
weights the shares already. A huge lse is too coarse for that, so such a call starts over.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from blocksparse import _kernels
from blocksparse._backends.interface import Backend, Tables
from blocksparse._backends.join import shares
from blocksparse._backends.ops import Op, layout_attributes
from blocksparse._backends.torch import calls, operators, tracers
from blocksparse._layout import Layout

# With a margin to kMostDecodedQueries and QueryStatistics::is_coarse of the kernels.
_MOST_DECODED_QUERIES = 64
_LARGEST_TRUSTED_LSE = 512


@dataclass(frozen=True)
class Passes:
    """All of a call but the tensors that its passes have in common."""

    to: Backend
    runner: Callable[[str, Layout, Tables, Mapping[str, str]], _kernels.TorchRunner]
    run: Callable[..., Sequence[Tensor]]  # as `operators.call`, but it takes numbers too
    op: Op
    names: Sequence[str]  # of those tensors
    numbers: Mapping[str, float]  # the other inputs
    layouts: Sequence[Layout]
    tables: Tables
    attributes: Mapping[str, Any]
    labels: Mapping[str, str]

    def call(self, layout: Layout, inputs: Mapping[str, Tensor], op: str) -> Sequence[Tensor]:
        """One pass."""
        inputs = {**inputs, **self.numbers, **self.to.tables(layout, self.tables)}
        attributes = {**layout_attributes(layout), **self.attributes}
        return self.run(op, inputs, attributes, self.labels)

    def call_all(self, inputs: Mapping[str, Tensor], op: str, wanted: int) -> Sequence[Tensor]:
        """All passes, joined in place. Outputs after the first `wanted` may hold anything."""
        # Gathered rows cost most to read back, so a pass in the plain order goes last.
        layouts = sorted(self.layouts, key=lambda x: x._orders is None)
        runners = [self.runner(op, x, self.tables, self.labels) for x in layouts]
        return _kernels.TorchRunner.passes_on_cpu(
            runners, {**inputs, **self.numbers}, self.attributes, wanted, torch.get_num_threads()
        )


def _may_join_in_place(inputs: Mapping[str, Tensor]) -> bool:
    """Nothing would record the calls, and the CPU's kernels would run them, in tiles."""
    return (
        tracers.is_unobserved()
        and _kernels.can_add_passes()
        and _kernels.are_plain(inputs.values(), calls.CPU, not torch.is_grad_enabled())
        and inputs["q"].ndim == 4
        and inputs["q"].shape[1] > _MOST_DECODED_QUERIES
    )


def _is_trusted(lse: Tensor) -> bool:
    """Whether the gradient op will take the weights from this lse, and not sum them anew."""
    return not lse.numel() or lse.nan_to_num(0, 0, 0).abs_().max().item() <= _LARGEST_TRUSTED_LSE


class JoinedPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(passes.names, tensors, strict=True))
        ctx.passes, ctx.of_each_pass, is_joined = passes, [], False
        if _may_join_in_place(inputs):
            out, lse = passes.call_all(inputs, passes.op.name, 2)
            is_joined = _is_trusted(lse)
        if not is_joined:
            results = [passes.call(layout, inputs, passes.op.name) for layout in passes.layouts]
            outs, lses = zip(*results, strict=True)
            weights, lse = shares(passes.to, lses)
            ctx.of_each_pass = list(zip(lses, weights, strict=True))
            total = outs[0].float().mul_(weights[0][..., None])
            for own, share in zip(outs[1:], weights[1:], strict=True):
                total.addcmul_(own, share[..., None])
            out = total.to(outs[0].dtype)
        ctx.save_for_backward(*tensors, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        gradients = JoinedPasses._gradients(ctx, d_out, d_lse)
        if tracers.is_last_backward_pass():  # autograd itself frees only the saved tensors
            del ctx.passes, ctx.of_each_pass
        return None, *gradients

    @staticmethod
    def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Iterable[Tensor | None]:
        (*tensors, out, lse), passes = ctx.saved_tensors, ctx.passes
        inputs = dict(zip(passes.names, tensors, strict=True))
        wanted = frozenset(compress(inputs, ctx.needs_input_grad[1:]))

        def gradients(run: Callable[[str], Sequence[Tensor]]) -> dict[str, Tensor]:
            return passes.op.gradients(wanted, inputs, run, operators.sum_like)

        given = passes.op.gradient_inputs(inputs, (out, lse), (d_out, d_lse))

        def run_all(op: str) -> Sequence[Tensor]:
            return passes.call_all(given, op, passes.op.outputs_needed(op, wanted))

        if not ctx.of_each_pass and _may_join_in_place(given):
            return map(gradients(run_all).get, inputs)
        totals = dict[str, Tensor]()
        for at, layout in enumerate(passes.layouts):
            if ctx.of_each_pass:
                own_lse, share = ctx.of_each_pass[at]
                upstream = (d_out * share[..., None]).to(out.dtype), d_lse * share
                given = passes.op.gradient_inputs(inputs, (out, own_lse), upstream)
            for name, x in gradients(partial(passes.call, layout, given)).items():
                totals[name] = totals[name].add_(x) if name in totals else x
        return map(totals.get, inputs)
