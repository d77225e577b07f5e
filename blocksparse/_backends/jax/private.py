"""All that we use of JAX's private interfaces, and all that differs between its versions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

# The experimental `shard_map` of older versions refuses symbolic zeros, and needs a rule for each
# primitive, since their types do not tell what varies between devices.
HAS_SHARD_MAP = hasattr(jax, "shard_map")


def allow_in_shard_map(primitive: Any) -> None:
    if not HAS_SHARD_MAP:
        from jax.experimental import shard_map

        shard_map.register_standard_check(primitive)
        shard_map.register_standard_rewrite(primitive)


def allow_export(target: str) -> None:
    """JAX has no public way to call a target stable, and Keras's `export` disables no check."""
    from jax._src.export import _export

    getattr(_export, "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE", set[str]()).add(target)


def _type_of(x: Any) -> Any:
    return jax.typeof(x) if hasattr(jax, "typeof") else None


def explicit_sharding(x: Any) -> Any:
    """None unless the mesh of its type has explicit axes."""
    sharding: Any = getattr(_type_of(x), "sharding", None)
    return sharding if sharding and getattr(sharding.mesh, "explicit_axes", ()) else None


def is_in_a_mesh() -> bool:
    mesh = jax.sharding.get_abstract_mesh() if hasattr(jax.sharding, "get_abstract_mesh") else None
    return bool(getattr(mesh, "axis_names", ()))


def varying_axes(x: Any) -> frozenset[Any]:
    kind = _type_of(x)
    if hasattr(kind, "manual_axis_type"):
        return kind.manual_axis_type.varying
    return getattr(kind, "vma", frozenset())


def vary(x: Any, axes: tuple[Any, ...]) -> Any:
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(x, axes, to="varying")
    return jax.lax.pvary(x, axes)


def type_varying_like(other: Any, output: jax.ShapeDtypeStruct) -> Any:
    if not hasattr(jax, "typeof"):
        return jax.core.ShapedArray(output.shape, output.dtype)
    sharding = NamedSharding(other.sharding.mesh, PartitionSpec())
    return other.update(shape=output.shape, dtype=output.dtype, weak_type=False, sharding=sharding)


# The rest serves programs for several devices alone, so its imports are late.


def tiling_of(x: Any) -> tuple[Sequence[int], Sequence[int]] | None:
    """The tiles along each axis, and their devices. None if `x` is not cut."""
    tiling = x.sharding and x.sharding._to_xla_hlo_sharding(x.ndim)
    if tiling is None or not tiling.is_tiled():
        return None
    return tiling.tile_assignment_dimensions(), tiling.tile_assignment_devices()


def tiled_sharding(devices: Sequence[Any], counts: list[int], copies: int, ids: list[int]) -> Any:
    """With `counts` tiles along the axes, each on `copies` of the devices that `ids` lists."""
    from jax._src.lib import xla_client
    from jax._src.sharding_impls import GSPMDSharding

    if copies == len(devices):
        return GSPMDSharding.get_replicated(devices)
    tiling = xla_client.OpSharding()
    tiling.type = xla_client.OpSharding.Type.OTHER
    tiling.replicate_on_last_tile_dim = copies > 1
    tiling.tile_assignment_dimensions = [*counts, copies] if copies > 1 else counts
    tiling.tile_assignment_devices = ids
    return GSPMDSharding(devices, tiling)


def lowering_on(devices: Sequence[Any], context: Any) -> Any:
    """The context of a lowering rule, with the devices that custom partitioning asks it for."""
    module = context.module_context
    placed = dataclasses.replace(module.axis_context, device_assignment=tuple(devices))
    return context.replace(module_context=module.replace(axis_context=placed))
