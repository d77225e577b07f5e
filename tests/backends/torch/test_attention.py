import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from tests.fused import problem
from tools.cases import oracle
from tools.cases.inputs import normal

torch = pytest.importorskip("torch")
from blocksparse.torch import attention  # noqa: E402


def assert_close(got, want, *tolerance):
    oracle.assert_close([x.detach().float().cpu().numpy() for x in got], want, *tolerance)


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_every_option(tensor, backend):
    def attend(q, k, v, scale, options):
        return attention(q, k, v, problem.LAYOUT, scale=scale, **options, **problem.PLAIN_OPTIONS)

    attend = torch.compile(attend, fullgraph=True, backend=backend) if backend else attend
    inputs = [tensor(x, requires_grad=True) for x in (*problem.ARRAYS[:3], problem.SCALE)]
    options = {
        name: tuple(map(tensor, x)) if isinstance(x, tuple) else tensor(x)
        for name, x in problem.TENSOR_OPTIONS.items()
    }
    out, lse = attend(*inputs, options)
    *gradients, d_scale = torch.autograd.grad(
        (out * tensor(problem.ARRAYS[3])).sum() + lse.sum(), inputs
    )
    assert_close([out, *gradients, lse, d_scale], problem.expected())


def test_a_compiled_function_follows_its_layout_length_and_offset(tensor):
    def attend(q, x, layout, at):
        return attention(q, x, x, layout, scale=0.5, q_offset=at, alibi_slopes=[0.0])

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for reach, length, at in [(3, 30, 0), (3, 31, 5), (3, 40, 9), (9, 40, 9)]:
        layout, (x,) = (
            patterns.window(reach, 0).layout(40, block_size=8),
            normal(0, (1, length, 1, 4)),
        )
        want = oracle.attention(
            x[:, at:], x, x, x[:, at:], layout.to_mask()[:, at:length, :length], 0.5
        )
        assert_close([compiled(tensor(x[:, at:]), tensor(x), layout, at)], want[:1])


def test_a_changing_int_is_compiled_once_or_twice(tensor):
    x = tensor(np.ones((1, 60, 1, 4), np.float32))

    def attend(at):
        return attention(x[:, :1], x, x, problem.LAYOUT, q_offset=at, dropout=0.5, seed=at)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(compiled(at), attend(at)) for at in range(20))  # 8 would be its limit


def test_autocast(tensor):
    x = tensor(np.ones((1, 60, 1, 4), np.float32))
    with torch.autocast(x.device.type, torch.bfloat16):
        assert attention(x, x, x.bfloat16(), problem.LAYOUT).dtype == torch.bfloat16
        with pytest.raises(TypeError, match="k must be float32, bfloat16 or float16"):
            attention(x, x.int(), x, problem.LAYOUT)


def test_merge_of_strided_bfloat16_tensors(tensor):
    (x,) = normal(0, (1, 2, 40, 8), dtype="bfloat16")
    own = tensor(x.astype(np.float32)).bfloat16().transpose(1, 2)
    halves = [patterns.sinks(20), ~patterns.sinks(20)]
    out, lse = bs.merge(
        attention(own, own, own, half.layout(40), return_lse=True) for half in halves
    )
    want = oracle.attention(*[x.swapaxes(1, 2)] * 4, True, 8**-0.5)
    assert out.dtype == torch.bfloat16
    assert_close([out, lse], [want[0], want[4]], 1.5e-2)


def test_errors(tensor):
    x = tensor(np.ones((1, 60, 1, 4), np.float32), requires_grad=True)
    with pytest.raises(TypeError, match="k must be float32, bfloat16 or float16"):
        attention(x, x.double(), x, problem.LAYOUT)
    with pytest.raises(ValueError, match="segment_ids must have shape"):
        attention(x, x, x, problem.LAYOUT, segment_ids=[[0]])
    (gradient,) = torch.autograd.grad(
        attention(x, x, x, problem.LAYOUT).sum(), x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="chain"):
        gradient.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="chain"):
        attention(torch.autograd.forward_ad.make_dual(x, x), x, x, problem.LAYOUT)


@pytest.mark.parametrize("default", ["bfloat16", "float16", "float64"])
def test_the_default_type_rounds_no_option(tensor, default):
    (x,), slopes = normal(0, (1, 60, 2, 8)), [0.1234, -0.0567]
    torch.set_default_dtype(getattr(torch, default))
    try:
        out = attention(*[tensor(x)] * 3, problem.LAYOUT, scale=0.3456, alibi_slopes=slopes)
    finally:
        torch.set_default_dtype(torch.float32)
    bias = -np.array(slopes)[:, None, None] * abs(np.arange(60)[:, None] - np.arange(60))
    want = oracle.attention(x, x, x, x, problem.LAYOUT.to_mask(), 0.3456, bias=bias)
    assert_close([out], want[:1])


def test_a_subclass_is_answered_in_kind(tensor):
    class Tagged(torch.Tensor):
        pass

    (x,) = normal(0, (1, 60, 2, 8))
    leaf = torch.nn.Parameter(tensor(x))
    own = leaf.as_subclass(Tagged)
    out, lse = bs.merge([bs.attention(own, own, own, problem.LAYOUT, return_lse=True)] * 2)
    out.backward(tensor(x))
    want = oracle.attention(x, x, x, x, problem.LAYOUT.to_mask(), 8**-0.5)
    assert type(out) is type(lse) is Tagged
    assert_close([out, leaf.grad, lse], [want[0], sum(want[1:4]), want[4] + np.log(2)])


def test_numbers_are_not_copied_from_the_host(tensor, monkeypatch):
    """Such a copy waits for the GPU."""
    x = tensor(np.ones((1, 60, 1, 4), np.float32))
    for name in ("tensor", "as_tensor", "asarray"):
        monkeypatch.setattr(torch, name, lambda *x, **_: pytest.fail(f"copied {x}"))
    for scale, whole in [(0.5, 0), (2, 0), (np.float32(0.5), np.int64(0))]:
        attention(x, x, x, problem.LAYOUT, scale=scale, q_offset=whole, dropout=0.1, seed=whole)


def test_a_cuda_graph_captures_a_layouts_first_use(tensor):
    (x,) = normal(0, (1, 45, 2, 8))
    own, layout = tensor(0 * x), patterns.window(11, 3).layout(45, block_size=16)
    if not own.is_cuda:
        pytest.skip("needs --torch-device=cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention(own, own, own, layout, scale=0.3, q_offset=0)
    own.copy_(tensor(x))
    before_replay = attention(own, own, own, layout, scale=0.3)
    graph.replay()
    assert_close([out, before_replay], oracle.attention(x, x, x, x, layout.to_mask(), 0.3)[:1] * 2)
