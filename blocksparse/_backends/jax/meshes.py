"""What a mesh adds to an array's type: varying axes under `shard_map`, and explicit shardings.

JAX 0.5 has neither, and later versions differ in their names for the first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from blocksparse._backends.jax.call import UNNAMED, Arrays, Axes, Call


def _type_of(x: Any) -> Any:
    return jax.typeof(x) if hasattr(jax, "typeof") else None


def is_in_a_mesh() -> bool:
    mesh = jax.sharding.get_abstract_mesh() if hasattr(jax.sharding, "get_abstract_mesh") else None
    return bool(getattr(mesh, "axis_names", ()))


def _varying_axes(x: Any) -> frozenset[Any]:
    kind = _type_of(x)
    if hasattr(kind, "manual_axis_type"):
        return kind.manual_axis_type.varying
    return getattr(kind, "vma", frozenset())


def varying_alike(inputs: Arrays) -> dict[str, Any]:
    """Makes each input vary between devices wherever one does.

    The gradient of this step is the sum over devices that a shared input needs.
    """
    everywhere = frozenset().union(*map(_varying_axes, inputs.values()))

    def widen(x: Any) -> Any:
        missing = tuple(sorted(everywhere - _varying_axes(x), key=str))
        if not missing:
            return x
        if hasattr(jax.lax, "pcast"):
            return jax.lax.pcast(x, missing, to="varying")
        return jax.lax.pvary(x, missing)

    return {name: widen(x) for name, x in inputs.items()}


def type_varying_like(other: Any, output: jax.ShapeDtypeStruct) -> Any:
    if not hasattr(jax, "typeof"):
        return jax.core.ShapedArray(output.shape, output.dtype)
    sharding = NamedSharding(other.sharding.mesh, PartitionSpec())
    return other.update(shape=output.shape, dtype=output.dtype, weak_type=False, sharding=sharding)


def sharded_like(other: Any, x: jax.Array) -> jax.Array:
    """An explicit sharding is part of a type, and a gradient must have its input's."""
    sharding = getattr(_type_of(other), "sharding", None)
    if sharding is None or not getattr(sharding.mesh, "explicit_axes", ()):
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        return jax.sharding.auto_axes(
            lambda x: x, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )(x)


def with_explicit_axes(function: Callable[..., Any], call: Call, inputs: Arrays) -> Sequence[Any]:
    """Calls `function` with XLA in charge of the sharding, and gives its outputs their types.

    An output is sharded like the input with which it has most axes in common, and so a gradient
    like what it belongs to.
    """
    shardings = {name: getattr(_type_of(x), "sharding", None) for name, x in inputs.items()}
    meshes = [x.mesh for x in shardings.values() if x is not None]
    mesh = next((x for x in meshes if getattr(x, "explicit_axes", ())), None)
    if mesh is None:
        return function(*inputs.values())
    input_axes = call.input_axes(inputs)

    def sharding_of(axes: Axes) -> NamedSharding:
        named = set(axes) - {UNNAMED}
        like = max(inputs, key=lambda name: len(named.intersection(input_axes[name])))
        spec = getattr(shardings[like], "spec", ())
        by_axis = dict(zip(input_axes[like], spec, strict=False))
        return NamedSharding(mesh, PartitionSpec(*map(by_axis.get, axes)))

    outputs = [sharding_of(axes) for axes in call.output_axes(inputs)]
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=outputs)
        return automatic(*inputs.values())
