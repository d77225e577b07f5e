"""One JAX primitive for any op, with its rules for types, `vmap` and lowering."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from blocksparse._backends.jax import local, meshes, private
from blocksparse._backends.jax.call import Arrays, Call

_PRIMITIVE = Primitive("blocksparse")
_PRIMITIVE.multiple_results = True


def bind(call: Call, inputs: Arrays) -> Sequence[jax.Array]:
    ordered = {name: inputs[name] for name in call.inputs}  # JAX sorts a dict by its keys
    return meshes.with_explicit_axes(partial(_PRIMITIVE.bind, call=call), call, ordered)


@_PRIMITIVE.def_impl
def _evaluate(*operands: Any, call: Call) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_PRIMITIVE.bind, call=call))(*operands)


@_PRIMITIVE.def_abstract_eval
def _output_types(*operands: Any, call: Call) -> list[Any]:
    outputs = call.output_types(call.named(operands))
    return [private.type_varying_like(operands[0], x) for x in outputs]


def _map(_: Any, operands: Sequence[Any], places: Sequence[int | None], *, call: Call) -> Any:
    """Only notes the new axis. It is folded on each device, so that it can be sharded too."""
    mapped = tuple(name for name, at in call.named(places).items() if at is not None)
    leading = [
        x if at is None else jnp.moveaxis(x, at, 0) for x, at in zip(operands, places, strict=True)
    ]
    if mapped:
        call = replace(call, mapped=(mapped, *call.mapped))
    outputs = _PRIMITIVE.bind(*leading, call=call)
    return outputs, [0 if mapped else None] * len(outputs)


def _refuse_derivative(*_: Any, call: Call) -> Any:
    raise NotImplementedError(call.described.why_no_derivative)


def _devices_to_divide_among(context: Any) -> Sequence[Any]:
    """None inside `shard_map`, which has divided the work, or for a program that runs elsewhere."""
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)
    has_fixed_sizes = all(isinstance(n, int) and n > 0 for x in context.avals_in for n in x.shape)
    if count == 1 or not has_fixed_sizes or module.lowering_parameters.for_export:
        return []
    devices = module.backend.devices() if module.backend else []
    return devices[:count] if len(devices) >= count else []


def _is_for_own_gpus(context: Any) -> bool:
    """An exported program may run on other GPUs or kernels, which need other workspace."""
    module = context.module_context
    return tuple(module.platforms) == ("cuda",) and not module.lowering_parameters.for_export


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    call = replace(call, is_for_own_gpus=_is_for_own_gpus(context))
    if devices := _devices_to_divide_among(context):
        # It leans on JAX's internals, which a program for one device should not depend on.
        from blocksparse._backends.jax import partitioning

        return partitioning.lower(context, operands, call, devices)
    return mlir.lower_fun(partial(local.run, call), multiple_results=True)(context, *operands)


batching.fancy_primitive_batchers[_PRIMITIVE] = _map
ad.primitive_jvps[_PRIMITIVE] = _refuse_derivative
mlir.register_lowering(_PRIMITIVE, _lower)
private.allow_in_shard_map(_PRIMITIVE)
