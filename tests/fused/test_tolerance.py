"""`tolerance` in each framework."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse._backends import numpy as numpy_backend
from tools.cases import oracle
from tools.cases.attention import Dense, fused
from tools.cases.inputs import normal
from tools.harness.processes import ROOT

Q, K, V = normal(0, (1, 900, 2, 16), (1, 900, 1, 16), (1, 900, 1, 8))
ARRAYS = 4 * Q, K, V
SMALL = Q[:, :20]


def attend(q, k, v):
    return bs.attention(q, k, v, causal=True, tolerance=0.1, return_lse=True)


def assert_as_the_kernels(results):
    want = fused(numpy_backend.run, Dense(causal=True), *ARRAYS, tolerance=np.float32(0.1))
    oracle.assert_close(results, want)
    exact_lse = fused(numpy_backend.run, Dense(causal=True), *ARRAYS)[1]
    assert (exact_lse - want[1]).mean() > 0.005


def test_eagerly_and_compiled(framework):
    for function in (attend, framework.compile(attend)):
        assert_as_the_kernels(function(*map(framework.tensor, ARRAYS)))


def test_each_pass_of_a_reordered_layout_keeps_its_share():
    torch = pytest.importorskip("torch")
    pattern = bs.patterns.parse("causal & (window(700, 0) | strided(8))")
    layout = pattern.layout(4096, reorder=True)
    assert len(layout._passes) > 1
    q, k = map(torch.tensor, normal(1, *[(1, 4096, 1, 16)] * 2))
    exact, sparse = (
        bs.attention(4 * q, k, k, layout, tolerance=t, return_lse=True)[1] for t in (0, 0.1)
    )
    left_out = -torch.expm1(sparse - exact)
    assert left_out.min() > -1e-5 and left_out.max() <= 0.1 and left_out.mean() > 0.005


def test_sinks_join_the_keys_that_are_kept(framework):
    def with_sinks(q, k, v, sinks):
        return bs.attention(q, k, v, causal=True, tolerance=0.1, sink_logits=sinks)

    sinks = np.float32([9, -np.inf])
    out, lse = fused(numpy_backend.run, Dense(causal=True), *ARRAYS, tolerance=np.float32(0.1))
    want = out / (1 + np.exp(sinks - lse))[..., None]
    for function in (with_sinks, framework.compile(with_sinks)):
        oracle.assert_close(function(*map(framework.tensor, (*ARRAYS, sinks))), want)


@pytest.mark.parametrize("name", ["q", "sink_logits"])
def test_a_gradient_is_refused(framework, name):
    inputs = {name: framework.tensor(SMALL) for name in "qkv"}
    inputs["sink_logits"] = framework.tensor(np.zeros(2, np.float32)) if name != "q" else None

    def loss(x):
        return bs.attention(**inputs | {name: x}, tolerance=0.1)[0, 0, 0, 0]

    x = inputs[name]
    with pytest.raises(NotImplementedError, match="tolerance is forward only"):
        if hasattr(x, "requires_grad_"):
            loss(x.requires_grad_()).backward()
        elif hasattr(x, "at"):
            pytest.importorskip("jax").grad(loss)(x)
        else:
            with pytest.importorskip("tensorflow").GradientTape() as tape:
                tape.watch(x)
                y = loss(x)
            tape.gradient(y, x)


def test_a_tolerance_of_0_trains_with_dropout():
    x = pytest.importorskip("torch").tensor(SMALL, requires_grad=True)
    bs.attention(x, x, x, tolerance=0, dropout=0.5, seed=1).sum().backward()
    assert x.grad.any()


def test_bad_arguments(framework):
    x = framework.tensor(SMALL)
    for bad in (-0.1, 1, np.nan, np.inf):
        with pytest.raises(ValueError, match=r"^tolerance must be"):
            bs.attention(x, x, x, tolerance=bad)
    for bad in (None, True, "0.1", x[0, 0, 0, 0]):
        with pytest.raises(TypeError, match=r"^tolerance must be a number"):
            bs.attention(x, x, x, tolerance=bad)
    with pytest.raises(ValueError, match="tolerance cannot be combined with dropout"):
        bs.attention(x, x, x, tolerance=0.1, dropout=0.1, seed=0)
    assert np.isfinite(np.asarray(bs.attention(x, x, x, tolerance=1 - 1e-12))).all()


def test_a_stored_saved_model():
    """It is never written again: every release must open it."""
    model = pytest.importorskip("tensorflow").saved_model.load(
        ROOT / "tests/data/saved_tolerance_v1"
    )
    assert_as_the_kernels(model.attend(*ARRAYS))


def test_a_stored_program():
    """Likewise."""
    torch = pytest.importorskip("torch", minversion="2.13")
    import blocksparse.torch  # noqa: F401 (it defines the operators)

    program = torch.export.load(ROOT / "tests/data/exported_tolerance_v1.pt2").module()
    assert_as_the_kernels(program(*map(torch.tensor, ARRAYS)))
