"""`blocksparse.merge` in each framework."""

import ml_dtypes
import pytest

import blocksparse as bs
from tests.fused import learned
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.cases.oracle import assert_close
from tools.harness.processes import ROOT

SHAPE = (2, 6, 4, 8)
SMALL = {"batch": 1, "bias": None, "relative_bias": None, "alibi_slopes": None}


def problem(count=2, shape=SHAPE):
    """The outs and then the lses by name, the gradients from upstream, and all that must come."""
    *outs, d_out = normal(0, *[shape] * (count + 1))
    *lses, d_lse = normal(1, *[shape[:-1]] * (count + 1))
    out, lse, d_outs, d_lses = oracle.merge(outs, lses, d_out, d_lse)
    floats = {f"x{n}": x for n, x in enumerate([*outs, *lses])}
    return floats, [d_out, d_lse], [out, lse, *d_outs, *d_lses]


def merged(floats):
    count = len(floats) // 2
    return bs.merge([(floats[f"x{n}"], floats[f"x{count + n}"]) for n in range(count)])


@pytest.mark.parametrize(("count", "shape"), [(1, SHAPE), (2, SHAPE), (3, SHAPE), (2, (5, 3))])
def test_eager_and_compiled(framework, request, count, shape):
    results = getattr(learned, f"in_{request.node.callspec.params['framework']}")
    floats, seeds, want = problem(count, shape)
    for function in (merged, framework.compile(merged)):
        assert_close(results(function, floats, seeds), want)


def test_many_results_are_rounded_once():
    tf = pytest.importorskip("tensorflow")
    outs, lses = normal(0, *[SHAPE] * 5, dtype="bfloat16"), normal(1, *[SHAPE[:3]] * 5)
    out, _ = bs.merge(zip(map(tf.constant, outs), lses, strict=True))
    exact = oracle.merge(outs, lses, outs[0], 0)[0]
    assert out.dtype == tf.bfloat16
    assert (out.numpy() == exact.astype(ml_dtypes.bfloat16)).mean() > 0.99


@pytest.mark.parametrize("types", [("float64", "float64"), ("float32", "float16")])
def test_the_result_has_the_first_type(types):
    torch, (floats, _, want) = pytest.importorskip("torch"), problem()
    tensors = {name: torch.tensor(x) for name, x in floats.items()}
    tensors |= {f"x{n}": tensors[f"x{n}"].to(getattr(torch, types[n])) for n in range(2)}
    out, lse = merged(tensors)
    assert (out.dtype, lse.dtype) == (tensors["x0"].dtype, torch.float32)
    assert_close([out, lse], want[:2], 1e-3)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_vmap_with_a_result_that_the_elements_share(name):
    module, (floats, seeds, want) = pytest.importorskip(name), problem()
    stack = module.stack if name == "torch" else module.numpy.stack

    def in_both_elements(x):
        own = {key: stack([x[key], x[key]]) for key in ("x0", "x2")}
        return [y.mean(0) for y in module.vmap(lambda own: merged(x | own))(own)]

    assert_close(getattr(learned, f"in_{name}")(in_both_elements, floats, seeds), want)


def test_a_stored_saved_model():
    """It holds gradient ops too, and is never written again: every release must open it."""
    tf, (floats, seeds, want) = pytest.importorskip("tensorflow"), problem()
    model = tf.saved_model.load(str(ROOT / "tests/data/saved_merge_v1"))
    assert_close(model.merge(floats, seeds), want + want[2:4])
    floats = learned.problem(**SMALL)
    want = learned.expected(floats)
    assert_close(model.attend(floats, learned.upstream(floats)), want)


def test_a_stored_program():
    """It joins two passes and a sink, and is never written again."""
    torch = pytest.importorskip("torch", minversion="2.13")
    import blocksparse.torch  # noqa: F401

    program = torch.export.load(ROOT / "tests/data/exported_merge_v1.pt2").module()
    floats = learned.problem(**SMALL)
    assert_close(learned.in_torch(program, floats), learned.expected(floats))
