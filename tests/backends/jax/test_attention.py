"""On a machine with a GPU these run there, through the FFI handler."""

import gc
import re
from importlib.util import find_spec

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from tests.fused import problem
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.cases.inputs import normal
from tools.cases.oracle import assert_close
from tools.harness.processes import python

jax = pytest.importorskip("jax")
export = pytest.importorskip("jax.export")
from blocksparse._backends.jax.backend import JAX  # noqa: E402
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


def program(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text()


@pytest.mark.parametrize(
    ("mapped", "dropout", "folds"),
    [
        ("q k offset real", 0, True),
        ("q", 0, True),
        ("offset", 0, True),
        ("q scale", 0, False),
        ("q k", 0.3, True),
        ("seed", 0.3, False),
    ],
)
def test_vmap_gives_each_element_what_it_gets_alone(mapped, dropout, folds):
    q, k, d_out = normal(0, (3, 2, 9, 4, 8), (3, 2, 30, 2, 8), (2, 9, 4, 8))
    stacked = {
        **{"q": q, "k": k, "offset": np.int32([3, 9, 20]), "seed": np.int32([5, 6, 7])},
        "scale": np.float32([0.2, 0.3, 0.4]),
        "real": np.arange(3 * 2 * 30).reshape(3, 2, 30) % 7 > 0,
    }
    mapped = {name: stacked[name] for name in mapped.split()}
    shared = {name: x[0] for name, x in stacked.items()}

    def results(q, k, offset, seed, scale, real):
        options = {"q_offset": offset, "key_mask": real, "dropout": dropout, "seed": seed}
        out, pull = jax.vjp(
            lambda q, k, scale: attention(q, k, k, problem.LAYOUT, scale=scale, **options),
            *(q, k, scale),
        )
        return [out, *pull(d_out)]

    def expected(q, k, offset, seed, scale, real):
        i = np.stack([offset + np.arange(9)] * 2)
        visible = (problem.LAYOUT.to_mask()[0, i, :30] & real[:, None])[:, None]
        kept = kept_by_dropout(dropout, (int(seed), 0), 4, i, 30) / (1 - dropout)
        out, dq, dk, dv, _ = oracle.attention(q, k, k, d_out, visible, scale, kept=kept)
        return [out, dq, dk + dv, (dq * q).sum() / scale]

    function = jax.vmap(lambda own: results(**shared | own))
    got = function(mapped)
    for at in range(3):
        own = {name: x[at] for name, x in mapped.items()}
        assert_close([x[at] for x in got], expected(**shared | own))
    assert ("stablehlo.while" not in program(function, mapped)) == folds


def test_nested_vmaps_fold_into_one_call_and_have_a_gradient():
    q, k, d_out = normal(0, (2, 20, 3, 2, 8), (4, 2, 20, 1, 8), (4, 3, 2, 20, 2, 8))
    over_q = jax.vmap(lambda q, k: attention(q, k, k, problem.LAYOUT), (2, None))
    both = jax.vmap(over_q, (None, 0))
    out, pull = jax.vjp(both, q, k)
    visible, want = problem.LAYOUT.to_mask()[0, :20, :20], [0 * d_out, 0.0 * q, 0.0 * k]
    for m, n in np.ndindex(4, 3):
        one = oracle.attention(q[:, :, n], k[m], k[m], d_out[m, n], visible, 8**-0.5)
        want[0][m, n] = one[0]
        want[1][:, :, n] += one[1]
        want[2][m] += one[2] + one[3]
    assert_close([out, *pull(d_out)], want)
    assert re.search(r"@blocksparse.*tensor<24x20x2x8xf32>", program(both, q, k))


def test_vmap_does_not_copy_a_large_shared_cache():
    q = jax.ShapeDtypeStruct((1024, 1, 1, 64, 64), "float32")
    cache = jax.ShapeDtypeStruct((1, 60, 64, 64), "float32")
    decode = jax.vmap(lambda q, k: attention(q, k, k, problem.LAYOUT, q_offset=59), (0, None))
    assert "stablehlo.while" in program(decode, q, cache)


def test_symbolic_shapes():
    def results(x):
        out, pull = jax.vjp(lambda q: attention(q, x, x, problem.LAYOUT, q_offset=0), x)
        return [out, jax.vmap(pull)(x[None])[0][0]]

    ours = [export.DisabledSafetyCheck.custom_call("blocksparse")]
    symbolic = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length, 2, 8"), "float32")
    exported = export.export(jax.jit(results), disabled_checks=ours)(symbolic)
    for x in normal(0, (1, 7, 2, 8), (3, 40, 2, 8)):
        visible = problem.LAYOUT.to_mask()[0, : x.shape[1], : x.shape[1]]
        assert_close(exported.call(x), oracle.attention(x, x, x, x, visible, 8**-0.5)[:2])
    with pytest.raises(ValueError, match="k must have shape"):
        jax.eval_shape(lambda x: attention(x, x[..., :4], x, problem.LAYOUT), symbolic)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("keras"), reason="needs Keras")
def test_keras_can_infer_the_shapes_of_a_block_around_the_layer():
    python(
        """
import keras, numpy as np
from blocksparse.keras import BlocksparseAttention

class Residual(keras.layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return x + self.inner(x)

layer, tokens = BlocksparseAttention(2, 4, "window(3, 0)", max_length=32), keras.Input([None, 6])
model = keras.Model(tokens, Residual(layer)(tokens))
assert model.output_shape == (None, None, 6)
x = np.random.default_rng(0).standard_normal((3, 11, 6), "float32")
np.testing.assert_allclose(model(x), x + layer(x), atol=1e-5)
""",
        KERAS_BACKEND="jax",
    )


@pytest.mark.parametrize(("around", "inside", "tf32"), [(None, "highest", 0), ("highest", None, 1)])
def test_the_backward_pass_has_the_precision_of_the_forward_pass(around, inside, tf32):
    def loss(x):
        with jax.default_matmul_precision(inside):
            return attention(x, x, x, problem.LAYOUT).sum()

    with jax.default_matmul_precision(around):
        text = program(jax.grad(loss), np.ones((1, 8, 1, 4), "float32"))
    assert re.findall(r"allow_tf32 = (\d)", text) == [str(tf32)] * 2


def _allows_tf32_under(precision):
    with jax.default_matmul_precision(precision):
        text = program(lambda x: attention(x, x, x, problem.LAYOUT), np.ones((1, 8, 1, 4), "f4"))
    return {"0": False, "1": True}[re.search(r"allow_tf32 = (\d)", text)[1]]


def test_tf32_serves_only_the_precisions_that_are_no_finer():
    for precision in (None, "default", "bfloat16", "high", "tensorfloat32"):
        assert _allows_tf32_under(precision), precision
    for precision in ("highest", "float32"):
        assert not _allows_tf32_under(precision), precision
    presets = getattr(jax.lax, "DotAlgorithmPreset", ())
    for name in {x.name for x in presets} - {"DEFAULT"}:
        is_finer = name.startswith(("F32", "F64")) or re.search(r"_X\d$", name) is not None
        assert _allows_tf32_under(name) != is_finer, name


def test_without_jit():
    (x,) = normal(0, (2, 1, 20, 2, 8))
    want = oracle.attention(*[x[:, 0]] * 4, problem.LAYOUT.to_mask()[0, :20, :20], 8**-0.5)[0]
    with jax.disable_jit():
        assert_close(jax.vmap(lambda x: attention(x, x, x, problem.LAYOUT))(x)[:, 0], want)


def test_only_values_on_the_cpu_are_readable():
    x = jax.numpy.arange(3.0)
    assert (JAX.readable(x) is None) == (jax.default_backend() != "cpu")
    assert JAX.readable(jax.device_put(x, jax.devices("cpu")[0])).tolist() == [0, 1, 2]
    seen = []
    for transform in (jax.jit, jax.vmap, jax.grad):
        transform(lambda x: seen.append(JAX.readable(x)) or x.sum())(x)
    assert seen == [None] * 3


def test_compiled_code_is_shared_by_like_layouts_and_goes_with_the_last():
    from blocksparse._backends.jax import backend

    def forget():
        backend._program_for.cache_clear()
        gc.collect()
        return len(backend._PROGRAMS)

    x, before = jax.numpy.ones((1, 8, 1, 8)), forget()
    layouts = [bs.patterns.causal().layout(1237, block_size=8) for _ in range(2)]
    for n in range(2):
        jax.grad(lambda q, n=n: bs.attention(q, x, x, layouts[n]).sum())(x)
        assert forget() == before + 1
    layouts.clear()
    assert forget() == before
