"""What a mesh adds to an array's type: varying axes under `shard_map`, and explicit shardings."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from blocksparse._backends.jax import private
from blocksparse._backends.jax.call import Arrays, Call
from blocksparse._backends.pieces import UNNAMED, Axes


def varying_alike(inputs: Arrays) -> dict[str, Any]:
    """Makes each input vary between devices wherever one does.

    The gradient of this step is the sum over devices that a shared input needs.
    """
    everywhere = frozenset().union(*map(private.varying_axes, inputs.values()))

    def widen(x: Any) -> Any:
        missing = tuple(sorted(everywhere - private.varying_axes(x), key=str))
        return private.vary(x, missing) if missing else x

    return {name: widen(x) for name, x in inputs.items()}


def sharded_like(other: Any, x: jax.Array) -> jax.Array:
    """An explicit sharding is part of a type, and a gradient must have its input's."""
    if (sharding := private.explicit_sharding(other)) is None:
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
    shardings = {name: private.explicit_sharding(x) for name, x in inputs.items()}
    mesh = next((x.mesh for x in shardings.values() if x is not None), None)
    if mesh is None:
        return function(*inputs.values())
    input_axes = call.input_axes(inputs)

    def spec_of(name: str) -> dict[str, Any]:
        return dict(zip(input_axes[name], getattr(shardings[name], "spec", ()), strict=False))

    def sharding_of(axes: Axes) -> NamedSharding:
        named = set(axes) - {UNNAMED}
        like = max(inputs, key=lambda name: len(named.intersection(input_axes[name])))
        by_axis = spec_of(like)
        # Ids may have the rows of q and the heads of k.
        if "k" in inputs and spec_of("k").get("kv_heads") == by_axis.get("heads"):
            by_axis.setdefault("kv_heads", by_axis.get("heads"))
        return NamedSharding(mesh, PartitionSpec(*map(by_axis.get, axes)))

    outputs = [sharding_of(axes) for axes in call.output_axes(inputs)]
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=outputs)
        return automatic(*inputs.values())
