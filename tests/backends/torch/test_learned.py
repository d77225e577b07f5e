"""Learned biases, sinks and a reordered layout's passes, in what only PyTorch has."""

import pytest

from tests.fused import learned
from tests.fused.learned import LENGTH, PLAIN, REORDERED, attend, expected, in_torch, problem
from tools.cases.oracle import assert_close
from tools.harness.processes import ROOT

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402

import blocksparse.torch  # noqa: E402

with_bias_or_passes = pytest.mark.parametrize(
    "left_out", [{}, {"bias": None}], ids=["bias", "passes"]
)


class Block(torch.nn.Module):
    def forward(self, floats):
        return attend(floats, REORDERED)


def tensors(floats):
    return {name: torch.tensor(x) for name, x in floats.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("bfloat16", 1.5e-2)])
@with_bias_or_passes
def test_16_bits(dtype, tolerance, left_out):
    floats = problem(**left_out)
    given = {name: x.to(getattr(torch, dtype)) for name, x in tensors(floats).items()}
    want = expected({name: x.float().numpy() for name, x in given.items()})
    assert_close(in_torch(Block(), given), want, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_autocast(dtype):
    given = tensors(problem())
    given["bias"] = given["bias"].to(getattr(torch, dtype))
    with torch.autocast("cpu", torch.bfloat16):
        assert [x.dtype for x in Block()(given)] == [torch.bfloat16, torch.float32]
        assert_close(in_torch(Block(), given), expected(problem()), 1.5e-2)


@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x[:, :1].expand(2, 4, -1, -1)])
def test_a_bias_with_strides(view):
    given = tensors(problem())
    got = in_torch(lambda x: attend(x | {"bias": view(x["bias"])}), given)
    leaf = given["bias"].double().requires_grad_()
    want = expected(problem() | {"bias": view(leaf).detach().numpy()})
    (want[6],) = torch.autograd.grad(view(leaf), leaf, torch.tensor(want[6]))
    assert_close(got, want)


@pytest.mark.parametrize("strict", [False, True])
@with_bias_or_passes
def test_export_for_any_length(strict, left_out):
    length = torch.export.Dim("length", max=LENGTH)
    sizes = dict.fromkeys(problem()) | {name: {1: length} for name in "qkv"}
    sizes["bias"] = {2: length, 3: length}
    sizes = {name: x for name, x in sizes.items() if name not in left_out}
    program = torch.export.export(
        Block(), (tensors(problem(length=50, **left_out)),), dynamic_shapes=[sizes], strict=strict
    )
    for floats in (problem(**left_out), problem(length=5, **left_out)):
        assert_close(in_torch(program.module(), floats), expected(floats))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no newer version's file")
def test_a_stored_program():
    """It is never written again: every release must open it."""
    program = torch.export.load(ROOT / "tests/data/exported_learned_v1.pt2").module()
    assert_close(in_torch(program, problem()), expected(problem()))


def test_an_equal_layout_in_another_order_is_compiled_anew():
    torch.compiler.reset()
    counter, floats = CompileCounterWithBackend("eager"), problem(bias=None)
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for layout in (PLAIN, REORDERED, REORDERED.__copy__()):
        assert_close(compiled(tensors(floats), layout), expected(floats)[:2])
    assert counter.frame_count == 2


def test_fake_tensors_get_gradients_of_their_own_shapes():
    floats = problem(relative_bias=None, bias=(1, 1, 1, LENGTH))
    with FakeTensorMode():
        leaves = {name: torch.empty(x.shape, requires_grad=True) for name, x in floats.items()}
        gradients = torch.autograd.grad(Block()(leaves)[0].sum(), list(leaves.values()))
    assert [x.shape for x in gradients] == [x.shape for x in floats.values()]


def test_merge_refuses_a_second_derivative():
    out, lse = (torch.tensor(x, requires_grad=True) for x in learned.upstream(problem(length=3)))
    merged, _ = blocksparse.merge([(out, lse), (0 * out, 0 * lse)])
    (gradient,) = torch.autograd.grad(merged.square().sum(), lse, create_graph=True)
    with pytest.raises(NotImplementedError, match="neither has merge"):
        gradient.sum().backward()
