"""On a machine with a GPU these run there, through the FFI handler."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from tests.frameworks import problem
from tests.support import oracle
from tests.support.inputs import normal
from tests.support.oracle import assert_close

jax = pytest.importorskip("jax")
from blocksparse.jax import attention  # noqa: E402

jax.config.update("jax_default_matmul_precision", "highest")


@pytest.mark.parametrize("jit", [False, True])
def test_every_option(jit):
    def results(q, k, v, d_out, options):
        def attend(q, k, v, scale):
            return attention(
                q, k, v, problem.LAYOUT, scale=scale, **options, **problem.PLAIN_OPTIONS
            )

        (out, lse), pull = jax.vjp(attend, q, k, v, problem.SCALE)
        *gradients, d_scale = pull((d_out, jax.numpy.ones_like(lse)))
        return [out, *gradients, lse, d_scale]

    results = jax.jit(results) if jit else results
    assert_close(results(*problem.ARRAYS, problem.TENSOR_OPTIONS), problem.expected())


def test_vmap_and_merge_in_bfloat16():
    halves = [half.layout(40) for half in (patterns.sinks(20), ~patterns.sinks(20))]
    q, k = normal(0, (3, 1, 40, 2, 8), (1, 40, 2, 8), dtype="bfloat16")
    got = jax.vmap(
        lambda q: bs.merge(attention(q, k, k, half, return_lse=True) for half in halves)[0]
    )(q)
    assert got.dtype == "bfloat16"
    assert_close(got[:, 0], oracle.attention(q[:, 0], k, k, q[:, 0], True, 8**-0.5)[0], 1.5e-2)


def test_integers_keep_all_64_bits_and_a_key_is_a_seed():
    x, ids = normal(0, (1, 60, 1, 4))[0], np.arange(60)[None] // 30
    results = [attention(x, x, x, problem.LAYOUT, segment_ids=ids << shift) for shift in (0, 40)]
    assert_close(*results, 0)
    seeds = jax.random.key(5), [0, 5]
    assert_close(*(attention(x, x, x, problem.LAYOUT, dropout=0.5, seed=seed) for seed in seeds), 0)


def test_errors():
    x = np.ones((1, 60, 1, 4), np.float32)
    with pytest.raises(TypeError, match="v must be float32, bfloat16 or float16"):
        attention(x, x, x.astype(float), problem.LAYOUT)
    with pytest.raises(TypeError, match="q must be a tensor"):
        attention([[1.0], []], x, x, problem.LAYOUT)
    with pytest.raises(ValueError, match="key_mask must have shape"):
        attention(x, x, x, problem.LAYOUT, key_mask=[[1]])
    with pytest.raises(NotImplementedError, match="chain"):
        jax.grad(lambda x: jax.grad(lambda x: attention(x, x, x, problem.LAYOUT).sum())(x).sum())(x)
