"""JAX behind the interface: its arrays, the layout's tables, and an op with its gradient."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from blocksparse._backends.interface import Backend, Tables
from blocksparse._backends.jax import library, meshes, primitive, private
from blocksparse._backends.jax.call import Arrays, Call, halves
from blocksparse._backends.ops import OPS
from blocksparse._layout import Layout


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: Call, inputs: Arrays) -> Any:
    return tuple(primitive.bind(call, inputs))


def _forward(call: Call, primals: Mapping[str, Any]) -> Any:
    inputs, wanted = dict(primals), list(primals)
    if private.HAS_SHARD_MAP:  # and so symbolic zeros, which tell which gradients are wanted
        inputs = {name: x.value for name, x in primals.items()}
        wanted = [name for name, x in primals.items() if x.perturbed]
    outputs = tuple(primitive.bind(call, inputs))
    return outputs, (inputs, outputs, dict.fromkeys(wanted))  # keys stay static


def _sum_like(terms: jax.Array, x: jax.Array) -> jax.Array:
    terms = terms.sum(range(terms.ndim - x.ndim))
    terms = terms.sum([at for at, size in enumerate(x.shape) if size == 1], keepdims=True)
    return meshes.sharded_like(x, terms.astype(x.dtype))


def _backward(call: Call, kept: Any, upstream: Any) -> Any:
    (inputs, outputs, wanted), described = kept, call.described
    upstream = [
        jnp.zeros_like(output) if isinstance(x, SymbolicZero) else x
        for x, output in zip(upstream, outputs, strict=True)
    ]
    given = described.gradient_inputs(inputs, outputs, upstream)

    def run(op: str) -> Sequence[jax.Array]:
        return primitive.bind(replace(call, op=op, inputs=_in_order(op, given)), given)

    gradients = described.gradients(wanted, inputs, run, _sum_like)
    return ({name: gradients.get(name) for name in inputs},)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=private.HAS_SHARD_MAP)


def _check_and_bind(
    call: Call, labels: tuple[tuple[str, str], ...], inputs: Arrays, integers: Arrays
) -> Any:
    """`integers` are the inputs that are still to be cut into halves."""
    inputs = {**inputs, **{name: halves(x) for name, x in integers.items()}}
    call.check(inputs, dict(labels))
    lengths = call.index_lengths(inputs)
    inputs = {**inputs, **{name: halves(jnp.arange(n)) for name, n in lengths.items()}}
    call = replace(call, inputs=_in_order(call.op, inputs))
    bind = _differentiable if call.described.gradient_ops else primitive.bind
    return bind(call, meshes.varying_alike(inputs))


def _new_program() -> Any:
    """Compiled, or each eager call would be traced anew. Its compiled code goes when it does."""
    return jax.jit(functools.partial(_check_and_bind), static_argnums=(0, 1))


_TABLES = "rows", "row_groups", "column_groups", "mask_bits"
_WITHOUT_LAYOUT = _new_program()
_PROGRAMS: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


@functools.lru_cache(8)  # for a caller who makes a like layout at each step, and keeps none
def _program_for(sizes: Hashable) -> Any:
    """Layouts of the same sizes share one program, and keep it alive."""
    return _PROGRAMS.setdefault(sizes, _new_program())


def _sizes(lengths: Sequence[Any], arrays: Arrays) -> Hashable:
    """What tells a layout's program: its lengths, and the shapes of the tables among `arrays`."""
    return *lengths, *(arrays[name].shape for name in _TABLES if name in arrays)


def _in_order(op: str, inputs: Arrays) -> tuple[str, ...]:
    return tuple(name for name in OPS[op].inputs if name in inputs)


# The precisions that keep at most TF32's 11 bits of a factor. Any other gets float32's accuracy.
_NO_FINER_THAN_TF32 = (
    *(None, "default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32"),
    *("F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32"),
    *("ANY_F8_ANY_F8_F32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    *("ANY_F8_ANY_F8_ANY", "ANY_F8_ANY_F8_ANY_FAST_ACCUM"),
)


def _allows_tf32() -> bool:
    return getattr(jax.config, "jax_default_matmul_precision", None) in _NO_FINER_THAN_TF32


def _tables(layout: Layout, tables: Tables) -> Arrays:
    """Keeps them on a device, but only as plain arrays, which suit every later caller."""
    if private.is_in_a_mesh():
        return tables(layout)
    kept: dict[str, Arrays] = layout._once(("jax", tables), dict)
    if not kept:
        with jax.ensure_compile_time_eval():
            placed = jax.device_put(tables(layout))
        if any(isinstance(x, jax.core.Tracer) for x in placed.values()):
            return tables(layout)
        kept["placed"] = placed
    return kept["placed"]


class Jax(Backend):
    math = jnp

    def convert(self, value: Any) -> Any:
        if isinstance(value, jax.Array):  # `asarray` would be one more op to differentiate
            is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            return jax.random.key_data(value) if is_key else value
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        return np.asarray(value)  # JAX would cut int64 and float64 short

    def cast(self, x: Any, dtype: str) -> Any:
        if dtype == "int64":  # which JAX may lack; `halves` widens them for the op
            return x.astype("int32") if x.dtype.itemsize < 4 else x
        return x if isinstance(x, jax.Array) and x.dtype == dtype else x.astype(dtype)

    def constant(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x)

    def readable(self, x: Any) -> np.ndarray | None:
        if isinstance(x, jax.core.Tracer):
            return None
        if isinstance(x, np.ndarray):
            return x
        is_here = x.is_fully_addressable and all(d.platform == "cpu" for d in x.devices())
        return np.asarray(x) if is_here else None

    def unsigned_ids(self, x: Any) -> Any:
        if x.dtype.itemsize > 4:
            x = x.clip(-1 if x.dtype.kind == "i" else 0, 2**31 - 1)
        return x.astype("int32").astype("uint32")

    def signed_ids(self, x: Any) -> Any:
        return x.astype("int32")

    def tables(self, layout: Layout, tables: Tables) -> Arrays:
        own = _tables(layout, tables)
        layout._once(("jax program", tables), lambda: _program_for(_sizes(layout._lengths, own)))
        return own

    def run(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[Any]:
        library.load()
        # The precision is read now: a local setting has ended when the gradient is traced.
        call = Call(op, _in_order(op, inputs), tuple(attributes.items()), _allows_tf32())
        sizes = _sizes([attributes.get("q_len"), attributes.get("k_len")], inputs)
        operands, ready, integers = OPS[op].inputs, {}, {}
        for name, x in inputs.items():
            if operands[name].type != "int64":
                ready[name] = x
            elif isinstance(x, np.ndarray):  # which the program would cut short
                ready[name] = halves(x)
            else:
                integers[name] = x
        return _PROGRAMS.get(sizes, _WITHOUT_LAYOUT)(call, tuple(labels.items()), ready, integers)


JAX = Jax()
