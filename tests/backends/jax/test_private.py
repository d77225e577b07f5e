"""A release of JAX that changes something private that we rely on fails here, by its name."""

import dataclasses

import pytest

jax = pytest.importorskip("jax")

from blocksparse._backends.jax import library, private  # noqa: E402


def test_the_list_of_targets_that_may_be_exported():
    from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

    library.load()
    assert library.TARGET in _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE


def test_gspmd_sharding_op_sharding_and_to_xla_hlo_sharding():
    def tiling(counts, copies, ids):
        sharding = private.tiled_sharding(jax.devices()[:1] * 4, counts, copies, ids)
        return private.tiling_of(jax.ShapeDtypeStruct((4, 4), "float32", sharding=sharding))

    assert list(map(list, tiling([1, 2], 2, [0, 2, 1, 3]))) == [[1, 2, 2], [0, 2, 1, 3]]
    assert tiling([1, 1], 4, [0, 1, 2, 3]) is None


def test_the_device_assignment_of_a_sharding_context():
    from jax._src.sharding_impls import ShardingContext

    fields = {field.name for field in dataclasses.fields(ShardingContext)}
    assert {"device_assignment", "num_devices"} <= fields


@pytest.mark.skipif(not private.HAS_SHARD_MAP, reason="its types do not tell what varies")
def test_the_varying_axes_of_a_type():
    found = []

    def note(x):
        found.extend(map(private.varying_axes, (x, private.vary(x, ("a",)))))
        assert private.is_in_a_mesh()
        return x

    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], ["a"]), jax.sharding.PartitionSpec()
    jax.shard_map(note, mesh=mesh, in_specs=whole, out_specs=whole)(jax.numpy.ones(2))
    assert found == [set(), {"a"}] and not private.is_in_a_mesh()
