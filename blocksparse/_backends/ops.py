"""The ops as src/kernels/common/ops describes them. All that a binding knows of one is here."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from blocksparse import _kernels
from blocksparse._layout import Layout

Tensor = Any  # a framework's tensor, or anything that it converts to one

# The fused op's forms under a layout, under a selection, and with neither.
IN_SAMPLES = "BlocksparseAttention"
PACKED = "BlocksparsePackedAttention"
PAGED = "BlocksparsePagedAttention"
SELECTED = "BlocksparseSelectedAttention"
SELECTED_PACKED = "BlocksparseSelectedPackedAttention"
SELECTED_PAGED = "BlocksparseSelectedPagedAttention"
DENSE = "BlocksparseDenseAttention"
DENSE_PACKED = "BlocksparseDensePackedAttention"
DENSE_PAGED = "BlocksparseDensePagedAttention"

TOP_BLOCKS = "BlocksparseTopBlocks"
PACKED_TOP_BLOCKS = "BlocksparsePackedTopBlocks"
CHOOSING_OPS = (TOP_BLOCKS, PACKED_TOP_BLOCKS)

MERGE = "BlocksparseMerge"
MERGE_SINK = "BlocksparseMergeSink"
MERGE_ATTRIBUTES = {"version": _kernels.FORMAT_VERSION}
MERGE_LABELS = {"out_a": "out", "out_b": "out", "lse_a": "lse", "lse_b": "lse"}  # the user's names

NO_SECOND_DERIVATIVE = (
    "fused attention has no second or forward-mode derivative, and neither has merge. "
    "BlocksparseTransformer's three-op chain has both: query_key_op, masked_softmax and "
    "weight_value_op."
)
NO_GRADIENT_THROUGH_PAGES = (
    "attention with page_table is forward only. To train, gather each sample's pages into k and v "
    "of [batch, k_len, kv_heads, size]; otherwise stop the gradients of its inputs."
)
NO_GRADIENT_UNDER_TOLERANCE = (
    "attention with a tolerance is forward only. To train, pass tolerance=0; otherwise stop the "
    "gradients of its inputs."
)


class Operand(NamedTuple):
    type: str  # a type's name, or a variable such as "T"
    axes: tuple[str, ...]  # "_" has no name, and "batch?" has the size of "batch" or 1
    optional: bool
    may_have_strides: bool  # else it must be contiguous


class Op(NamedTuple):
    name: str
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    attributes: tuple[str, ...]
    strided_inputs: frozenset[str]  # those that may have strides
    upstream_names: tuple[str, ...]  # of the outputs' gradients
    gradient_ops: dict[str, dict[str, str]]  # each one's outputs, by the input that they serve

    @property
    def why_no_derivative(self) -> str:
        return NO_GRADIENT_THROUGH_PAGES if "page_table" in self.inputs else NO_SECOND_DERIVATIVE

    def output_specs(
        self, inputs: Mapping[str, tuple[str, Sequence[Any]]], attributes: Mapping[str, Any]
    ) -> list[Any]:
        """Each output's (type, shape) from the inputs', whose sizes may be symbolic. No checks."""
        types, sizes = dict[str, str](), dict[str, Any]()
        for name, (dtype, shape) in inputs.items():
            types.setdefault(self.inputs[name].type, dtype)
            sizes = dict(zip(self.inputs[name].axes, shape, strict=False)) | sizes
        if self.name in CHOOSING_OPS:
            sizes |= _sizes_of_ids(sizes, attributes)

        def shape_of(name: str, output: Operand) -> list[Any]:
            if any(axis.endswith("?") for axis in output.axes):  # a gradient, broadcast alike
                return list(inputs[name.removeprefix("d_")][1])
            return [sizes.get(axis, 0) for axis in output.axes]  # 0 for an absent input's axis

        return [(types.get(x.type, x.type), shape_of(name, x)) for name, x in self.outputs.items()]

    def gradient_inputs(
        self, inputs: Mapping[str, Tensor], outputs: Sequence[Tensor], upstream: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """All that any of the gradient ops takes."""
        names = [*self.outputs, *self.upstream_names]
        return {**inputs, **dict(zip(names, [*outputs, *upstream], strict=True))}

    def own_inputs(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of the given tensors that it takes."""
        operands = self.inputs
        return {name: x for name, x in given.items() if name in operands}

    def gradients(
        self,
        wanted: Iterable[str],
        inputs: Mapping[str, Tensor],
        run: Callable[[str], Sequence[Tensor]],
        sum_like: Callable[[Tensor, Tensor], Tensor],
    ) -> dict[str, Tensor]:
        """Of those wanted inputs that have one, from the fewest and cheapest gradient ops.

        `run` calls one of them. `sum_like(terms, x)` sums over the axes along which `x` would be
        broadcast, and casts to its type.
        """
        if "tolerance" in inputs:
            raise NotImplementedError(NO_GRADIENT_UNDER_TOLERANCE)
        if not self.gradient_ops:
            raise NotImplementedError(self.why_no_derivative)
        gradients: dict[str, Tensor] = {}
        for op, served in gradient_plan(self.name, frozenset(wanted)).items():
            results = run(op)
            for name, place, is_whole in served:
                terms = results[place]
                gradients[name] = terms if is_whole else sum_like(terms, inputs[name])
        return gradients


class _Served(NamedTuple):
    input: str
    place: int  # among the gradient op's outputs
    is_whole: bool  # that output has the input's type and axes


@functools.cache
def gradient_plan(name: str, wanted: frozenset[str]) -> dict[str, list[_Served]]:
    """The gradient ops to run, and the inputs that each serves, in the order of its outputs."""
    op, plan, missing = OPS[name], dict[str, list[_Served]](), set(wanted)
    while True:
        # Of those that serve equally many, the first is the cheapest.
        best = max(op.gradient_ops, key=lambda x: len(missing & op.gradient_ops[x].keys()))
        input_of = {output: x for x, output in op.gradient_ops[best].items() if x in missing}
        if not input_of:
            return plan
        plan[best] = [
            _Served(input_of[output], place, operand[:2] == op.inputs[input_of[output]][:2])
            for place, (output, operand) in enumerate(OPS[best].outputs.items())
            if output in input_of
        ]
        missing -= {*input_of.values()}


def _sizes_of_ids(sizes: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    step = 1 if attributes["per_query"] else attributes["block_size"]
    return {
        "block_rows": (sizes["q_len"] + step - 1) // step,
        "block_heads": sizes["kv_heads" if attributes["per_key_head"] else "heads"],
        "count": attributes["count"],
    }


def _operands(described: Sequence[tuple[str, str, list[str], bool, bool]]) -> dict[str, Operand]:
    return {name: Operand(kind, tuple(axes), *flags) for name, kind, axes, *flags in described}


def _op(name: str, inputs: Any, outputs: Any, attributes: list[str], *gradient: Any) -> Op:
    operands = _operands(inputs)
    strided = frozenset(key for key, x in operands.items() if x.may_have_strides)
    results = _operands(outputs)
    upstream = tuple(f"d_{key}" for key in results)
    return Op(name, operands, results, tuple(attributes), strided, upstream, *gradient)


OPS = {described[0]: _op(*described) for described in _kernels.describe_ops()}


def layout_attributes(layout: Layout, heads: int | None = None) -> dict[str, int]:
    """The chain's ops also need `heads`."""
    q_len, k_len = layout._lengths
    shared = {"block_size": layout.block_size, "q_len": q_len, "k_len": k_len}
    return {"version": _kernels.FORMAT_VERSION, **shared, **({"heads": heads} if heads else {})}
