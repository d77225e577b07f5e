"""The fused op, `merge` and `top_blocks` as operators, for autograd, tracers and `torch.func`.

Exported programs store the operators' names and schema, so neither may change. `names` has a word
for each tensor: the op's name for it and, after a colon, the user's if that differs. The op's
attributes are `sizes`, in the op's order, except for the rates, which the schema names. A uint32
operand may come as int32 with the same bits.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from blocksparse._backends.ops import (
    DENSE,
    DENSE_PACKED,
    DENSE_PAGED,
    IN_SAMPLES,
    MERGE,
    MERGE_SINK,
    OPS,
    PACKED,
    PACKED_TOP_BLOCKS,
    PAGED,
    SELECTED,
    SELECTED_PACKED,
    SELECTED_PAGED,
    TOP_BLOCKS,
    Op,
)
from blocksparse._backends.torch import autograd, batching, calls, private, tracers

# Each op's attributes, as the schema takes them.
_RATES = {
    name: [x for x in op.attributes if x in ("softcap", "dropout")] for name, op in OPS.items()
}
_SIZES = {name: [x for x in op.attributes if x not in _RATES[name]] for name, op in OPS.items()}
_ATTRIBUTES = {name: _SIZES[name] + _RATES[name] for name in OPS}

Tensors = list[torch.Tensor]
_LIBRARY = torch.library.Library("blocksparse", "DEF")


@lru_cache
def _parse(names: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """The op's names, and the user's by those."""
    words = [word.partition(":") for word in names.split()]
    labels = {name: label for name, _, label in words if label}
    return tuple([name for name, _, _ in words]), labels


def _words(inputs: Iterable[str], labels: Mapping[str, str]) -> str:
    return " ".join([f"{name}:{labels[name]}" if name in labels else name for name in inputs])


def _by_name(tensors: Sequence[torch.Tensor], names: str) -> dict[str, torch.Tensor]:
    return dict(zip(_parse(names)[0], tensors, strict=True))


def _attributes(op: Op, sizes: Iterable[int], *rates: float) -> dict[str, Any]:
    return dict(zip(_ATTRIBUTES[op.name], (*sizes, *rates), strict=True))


def _run(op: Op, tensors: Sequence[torch.Tensor], names: str, *attributes: Any) -> Tensors:
    inputs, labels = _by_name(tensors, names), _parse(names)[1]
    return calls.run(op.name, inputs, _attributes(op, *attributes), labels)


def _without_data(op: Op, tensors: Tensors, names: str, sizes: list[int], *rates: float) -> Tensors:
    inputs = _by_name(tensors, names)
    # A traced call is checked when it runs, where the compiler does not wrap the error.
    if tensors[0].is_meta or any(
        x.ndim != len(op.inputs[name].axes)
        for name, x in inputs.items()
        if not op.inputs[name].optional
    ):
        calls.check(op.name, inputs, _attributes(op, map(int, sizes), *rates), _parse(names)[1])
    return calls.empty_outputs(op, inputs, _attributes(op, sizes, *rates))


def _mapped(
    op: Op, info: Any, dims: Any, tensors: Tensors, names: str, *attributes: Any
) -> tuple[Tensors, list[int]]:
    def call_with(some: dict[str, torch.Tensor]) -> Tensors:
        return _OPERATORS[op.name](list(some.values()), _words(some, _parse(names)[1]), *attributes)

    inputs, by_name = _by_name(tensors, names), _attributes(op, *attributes)
    outputs = batching.mapped(op, call_with, inputs, by_name, dims[0], info.batch_size)
    return outputs, [0] * len(outputs)


class _Step:
    """An operator's `autograd.Step`."""

    def __init__(self, op: Op, arguments: tuple[Any, ...], keys: Any = None) -> None:
        self.op, self.names = op, _parse(arguments[0])[0]
        self.numbers: Mapping[str, float] = {}
        self.arguments = arguments  # the operator's, from `names` on
        self._keys = keys  # the dispatcher's, within the operator

    def run(self, tensors: Sequence[torch.Tensor]) -> Tensors:
        if _can_skip_operator(tensors):
            return _run(self.op, tensors, *self.arguments)
        operator = _OPERATORS[self.op.name]
        return private.below_autograd(operator, self._keys, tensors, *self.arguments)

    def run_gradient(self, op: str, inputs: Mapping[str, Any]) -> Sequence[torch.Tensor]:
        return _call(op, list(inputs.values()), " ".join(inputs), *self.arguments[1:])


class _Transformable(autograd.Blocksparse):
    """The form that `torch.func` needs, outside the operator. It takes longer to apply."""

    generate_vmap_rule = True
    setup_context = staticmethod(autograd.remember)

    @staticmethod
    def forward(step: _Step, *tensors: torch.Tensor) -> Any:
        return tuple(_OPERATORS[step.op.name](list(tensors), *step.arguments))


def _can_skip_operator(tensors: Sequence[torch.Tensor]) -> bool:
    if tracers.is_intercepted():
        return False
    device = tensors[0].device
    return calls.can_skip_operator(tensors, device, device.index if tensors[0].is_cuda else None)


def _with_autograd(op: Op, keys: Any, tensors: Tensors, *arguments: Any) -> Tensors:
    step = _Step(op, arguments, keys)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(autograd.Blocksparse.apply(step, *tensors))
    return step.run(tensors)


def _define(name: str, op: Op) -> Any:
    """As `torch.library.custom_op` does, whose wrappers take longer than a small op."""
    rates = "".join(f", float {rate}" for rate in _RATES[op.name])
    schema = f"{name}(Tensor[] tensors, str names, SymInt[] sizes{rates}) -> Tensor[]"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.blocksparse, name).default
    run, with_autograd = (private.never_compiled(partial(x, op)) for x in (_run, _with_autograd))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, with_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, lambda *x: _without_data(op, *x), lib=_LIBRARY)
    torch.library.register_vmap(operator, partial(_mapped, op), lib=_LIBRARY)
    return operator


_OPERATORS = {
    op: _define(name, OPS[op])
    for name, op in {
        "attention": IN_SAMPLES,
        "attention_grad": f"{IN_SAMPLES}Grad",
        "attention_tables_grad": f"{IN_SAMPLES}TablesGrad",
        "attention_bias_grad": f"{IN_SAMPLES}BiasGrad",
        "packed_attention": PACKED,
        "packed_attention_grad": f"{PACKED}Grad",
        "packed_attention_tables_grad": f"{PACKED}TablesGrad",
        "packed_attention_bias_grad": f"{PACKED}BiasGrad",
        "paged_attention": PAGED,
        "selected_attention": SELECTED,
        "selected_attention_grad": f"{SELECTED}Grad",
        "selected_attention_tables_grad": f"{SELECTED}TablesGrad",
        "selected_attention_bias_grad": f"{SELECTED}BiasGrad",
        "selected_packed_attention": SELECTED_PACKED,
        "selected_packed_attention_grad": f"{SELECTED_PACKED}Grad",
        "selected_packed_attention_tables_grad": f"{SELECTED_PACKED}TablesGrad",
        "selected_packed_attention_bias_grad": f"{SELECTED_PACKED}BiasGrad",
        "selected_paged_attention": SELECTED_PAGED,
        "dense_attention": DENSE,
        "dense_attention_grad": f"{DENSE}Grad",
        "dense_attention_tables_grad": f"{DENSE}TablesGrad",
        "dense_attention_bias_grad": f"{DENSE}BiasGrad",
        "dense_packed_attention": DENSE_PACKED,
        "dense_packed_attention_grad": f"{DENSE_PACKED}Grad",
        "dense_packed_attention_tables_grad": f"{DENSE_PACKED}TablesGrad",
        "dense_packed_attention_bias_grad": f"{DENSE_PACKED}BiasGrad",
        "dense_paged_attention": DENSE_PAGED,
        "merge": MERGE,
        "merge_grad": f"{MERGE}Grad",
        "merge_lse_grad": f"{MERGE}LseGrad",
        "merge_sink": MERGE_SINK,
        "merge_sink_grad": f"{MERGE_SINK}Grad",
        "merge_sink_lse_grad": f"{MERGE_SINK}LseGrad",
        "top_blocks": TOP_BLOCKS,
        "packed_top_blocks": PACKED_TOP_BLOCKS,
    }.items()
}


@private.when_compiler_loads(torch.compiler.allow_in_graph)
def _call_in_transform(op: str, tensors: Tensors, *arguments: Any) -> Sequence[torch.Tensor]:
    if private.in_functionalize():  # which takes no autograd.Function
        return _OPERATORS[op](tensors, *arguments)
    return _Transformable.apply(_Step(OPS[op], arguments), *tensors)


def _call(op: str, tensors: Tensors, *arguments: Any) -> Sequence[torch.Tensor]:
    if _can_skip_operator(tensors):
        return _run(OPS[op], tensors, *arguments)
    if private.in_transform():
        return _call_in_transform(op, tensors, *arguments)
    # An operator would drop a tangent silently.
    has_tangents = not torch.compiler.is_compiling() and private.in_forward_ad()
    if has_tangents and any(unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(OPS[op].why_no_derivative)
    return _OPERATORS[op](tensors, *arguments)


def call(
    op: str,
    inputs: Mapping[str, torch.Tensor],
    attributes: Mapping[str, Any],
    labels: Mapping[str, str],
) -> Sequence[torch.Tensor]:
    sizes = [attributes[name] for name in _SIZES[op]]
    rates = [attributes[name] for name in _RATES[op]]
    return _call(op, list(inputs.values()), _words(inputs, labels), sizes, *rates)
