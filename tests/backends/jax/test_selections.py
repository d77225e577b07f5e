"""Selections under JAX's transforms. jax_on_devices.py shards them."""

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import selected
from tests.fused.selected import SIZE, any_ids, choose_and_attend, expected
from tools.cases.oracle import assert_close, assert_same_bits

jax = pytest.importorskip("jax")
pytest.importorskip("jax.export")
from blocksparse.jax import attention  # noqa: E402


def results(q, k, v, d_out):
    out, pull = jax.vjp(choose_and_attend, q, k, v)
    return [out, *pull(d_out)]


def test_vmap():
    elements = [selected.arrays(seed=seed) for seed in range(3)]
    got = jax.jit(jax.vmap(results))(*map(np.stack, zip(*elements, strict=True)))
    assert_close(got, [*map(np.stack, zip(*(expected(*x) for x in elements), strict=True))])


def test_new_ids_are_not_traced_again_and_may_be_mapped():
    floats, ids, traces = selected.arrays()[:3], any_ids(3, 1, 8, 2, 3), []

    @jax.jit
    def attend(selection):
        traces.append(selection)
        return attention(*floats, selection)

    one_by_one = [attend(bs.Selection(x, SIZE)) for x in ids]
    assert len(traces) == 1
    assert_close(jax.vmap(attend)(bs.Selection(ids, SIZE)), np.stack(one_by_one))


def test_traced_ids_of_64_bits_are_not_wrapped():
    floats, ids = selected.arrays()[:3], np.int64(any_ids(1, 8, 2, 3))
    attend = jax.jit(lambda ids: attention(*floats, bs.Selection(ids, SIZE)))
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        assert_same_bits([attend(np.where(ids < 0, 2**32, ids))], [attend(ids)])


def test_symbolic_shapes():
    batch, length = jax.export.symbolic_shape("batch, length")
    specs = [
        jax.ShapeDtypeStruct((batch, length, *x.shape[2:]), x.dtype) for x in selected.arrays()
    ]
    ours = [jax.export.DisabledSafetyCheck.custom_call("blocksparse")]
    exported = jax.export.export(jax.jit(results), disabled_checks=ours)(*specs)
    arrays = selected.arrays(3, 37)
    assert_close(exported.call(*arrays), expected(*arrays))
