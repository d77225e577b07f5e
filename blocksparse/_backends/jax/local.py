"""A call on one device: XLA's custom call, with the axes of `vmap` folded into its batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blocksparse._backends.jax import library
from blocksparse._backends.jax.call import Arrays, Call
from blocksparse._backends.pieces import BATCH

# Folding copies an input that `vmap` shares. Past this many bytes, a loop is the lesser cost.
_MOST_COPIED = 2**28


def run(call: Call, *operands: Any) -> list[jax.Array]:
    inputs = call.named(operands)
    if not call.mapped:
        return _custom_call(call, inputs)
    return _folded(call, inputs) if _should_fold(call, inputs) else _looped(call, inputs)


def _custom_call(call: Call, inputs: Arrays) -> list[jax.Array]:
    typed = {k: np.int64(x) if isinstance(x, int) else np.float32(x) for k, x in call.attributes}
    target, results = library.TARGET, call.output_types(inputs)
    if call.is_for_own_gpus and (workspace := library.workspace_in_a_graph(call, inputs)):
        target = library.TARGET_IN_GRAPH
        results.append(jax.ShapeDtypeStruct((workspace,), np.uint8))
    outputs = jax.ffi.ffi_call(target, results)(
        *inputs.values(),
        op=call.op,
        inputs=" ".join(inputs),
        allow_tf32=np.int64(call.allow_tf32),
        **typed,
    )
    return outputs[: len(call.described.outputs)]


def _batch_axis(call: Call, name: str) -> int | None:
    """Its place in an input of `call`, even where its size is 1."""
    axes = [*call.leading_axes(name), *(x.rstrip("?") for x in call.described.inputs[name].axes)]
    return axes.index(BATCH) if BATCH in axes else None


def _should_fold(call: Call, inputs: Arrays) -> bool:
    mapped, axes = call.mapped[0], call.input_axes(inputs)
    if BATCH not in call.separable_axes() or any(_batch_axis(call, x) is None for x in mapped):
        return False
    if any(BATCH not in own for own in call.output_axes(inputs)):
        return False  # a sum over the batch would mix the mapped elements
    shared = [x for name, x in inputs.items() if name not in mapped and BATCH in axes[name]]
    count = inputs[mapped[0]].shape[0]
    copied = count * sum(math.prod(x.shape) * x.dtype.itemsize for x in shared)
    return not isinstance(copied, int) or copied <= _MOST_COPIED


def _folded(call: Call, inputs: Arrays) -> list[jax.Array]:
    mapped, inner, axes = call.mapped[0], call.without_outer_map(), call.input_axes(inputs)
    count, batch = inputs[mapped[0]].shape[0], call.sizes(inputs)[BATCH]

    def fold(name: str, x: Any) -> Any:
        at = _batch_axis(inner, name)
        if at is None or (name not in mapped and BATCH not in axes[name]):
            return x
        x = jnp.moveaxis(x if name in mapped else x[None], 0, at)
        before, after = x.shape[:at], x.shape[at + 2 :]
        x = jnp.broadcast_to(x, (*before, count, batch, *after))
        return x.reshape(*before, count * batch, *after)

    def unfold(x: jax.Array, at: int) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:at], count, batch, *x.shape[at + 1 :]), at, 0)

    folded = {name: fold(name, x) for name, x in inputs.items()}
    outputs = run(inner, *folded.values())
    return [unfold(x, len(inner.leading_axes())) for x in outputs]  # the batch is their first axis


def _looped(call: Call, inputs: Arrays) -> list[jax.Array]:
    def step(element: Arrays) -> list[jax.Array]:
        return run(call.without_outer_map(), *{**inputs, **element}.values())

    return jax.lax.map(step, {name: inputs[name] for name in call.mapped[0]})
