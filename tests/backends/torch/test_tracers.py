"""The fused op under all that records or transforms PyTorch's calls."""

import copy
import gc
import io
import itertools

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from tests.fused import learned, problem
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.harness.processes import ROOT, python

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from blocksparse._backends.torch.backend import PyTorch  # noqa: E402
from blocksparse.torch import attention  # noqa: E402
from tests.backends.torch.test_attention import assert_close  # noqa: E402

X, Y = normal(0, *[(2, 40, 2, 8)] * 2)
_I, _J = np.ogrid[:40, :40]
_unused_lengths = itertools.count(41)


def expected(x, scale=0.3, reach=9):
    """[out, gradient] of attention of `x` to itself, for the loss sum(out * x) at a fixed x."""
    visible = (_J <= _I) & (reach >= _I - _J)
    out, *gradients, _ = oracle.attention(x, x, x, x, visible[: x.shape[1], : x.shape[1]], scale)
    return [out, sum(gradients)]


class Block(torch.nn.Module):
    """Neither its layout nor an equal one has been used."""

    def __init__(self, reach=9):
        super().__init__()
        self.layout = patterns.window(reach, 0).layout(next(_unused_lengths), block_size=16)

    def forward(self, x, scale=0.3):
        return bs.attention(x, x, x, self.layout, scale=scale)


def assert_trains(function, own):
    leaf = own.clone().requires_grad_()
    out = function(leaf)
    assert_close([out, *torch.autograd.grad(out, leaf, own)], expected(own.cpu().numpy()))


def through_a_file(module, x):
    file = io.BytesIO()
    module.save(x, file)
    file.seek(0)
    return module.load(file)


TRACERS = {
    "export": lambda f, x: through_a_file(
        torch.export, torch.export.export(f, (x,), strict=False)
    ).module(),
    "strict export": lambda f, x: torch.export.export(f, (x,), strict=True).module(),
    "jit.trace": lambda f, x: through_a_file(torch.jit, torch.jit.trace(f, x)),
    "make_fx": lambda f, x: make_fx(lambda x: f(x))(x),
    "make_fx before dispatch": lambda f, x: make_fx(lambda x: f(x), pre_dispatch=True)(x),
    "make_fx on fakes": lambda f, x: make_fx(lambda x: f(x), tracing_mode="fake")(x),
    "make_fx on symbols": lambda f, x: make_fx(lambda x: f(x), tracing_mode="symbolic")(x),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_a_layouts_first_use_and_a_later_one(tensor, tracer):
    block = Block()
    for _ in range(2):
        assert_trains(TRACERS[tracer](block, tensor(X)), tensor(Y))
        assert_trains(block, tensor(Y))


@pytest.mark.parametrize("strict", [False, True])
def test_export_for_any_batch_and_length(tensor, strict):
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=40)}
    program = torch.export.export(Block(), (tensor(X),), dynamic_shapes=[sizes], strict=strict)
    assert_trains(program.module(), tensor(np.concatenate([X, Y])[:, :23]))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no newer version's file")
def test_a_program_that_the_first_release_exported():
    program = torch.export.load(ROOT / "tests/data/exported_v1.pt2").module()
    visible = (
        patterns.per_head(
            patterns.causal() & (patterns.window(5, 0) | patterns.sinks(2)),
            ~patterns.strided(3) & patterns.neighborhood((5, 8), 3)
            | patterns.random_blocks(1, 8, seed=4),
        )
        .layout(40)
        .to_mask()
    )
    *arrays, d_out = normal(1, *[(1, 40, 2, 4)] * 4)
    inputs, real = [torch.tensor(x, requires_grad=True) for x in arrays], _J % 7 != 3
    out = program(*inputs, torch.tensor(real))
    want = oracle.attention(*arrays, d_out, visible & real, 0.5, softcap=3.0)
    assert_close([out, *torch.autograd.grad(out, inputs, torch.tensor(d_out))], want[:4])


@pytest.mark.parametrize(
    "name",
    [
        *(
            form + suffix
            for form in ("attention", "packed_attention")
            for suffix in ("", "_grad", "_tables_grad", "_bias_grad")
        ),
        "paged_attention",
    ],
)
def test_the_schema_that_exported_programs_store(name):
    assert str(getattr(torch.ops.blocksparse, name).default._schema) == (
        f"blocksparse::{name}(Tensor[] tensors, str names, SymInt[] sizes, float softcap, "
        "float dropout) -> Tensor[]"
    )


def test_equal_layouts_share_a_compilation_and_others_do_not(tensor):
    counter, first = CompileCounterWithBackend("eager"), Block()
    compiled = torch.compile(lambda block, x: block(x), fullgraph=True, backend=counter)
    for _ in range(3):
        assert_trains(lambda x: compiled(copy.deepcopy(first), x), tensor(X))
    assert counter.frame_count == 1
    first.layout = patterns.window(4, 0).layout(first.layout.shape[1], block_size=16)
    assert_close([compiled(first, tensor(X))], expected(X, reach=4)[:1])


@pytest.mark.parametrize("survivor", [0, 1])
def test_a_layout_outlives_an_equal_one(tensor, survivor):
    block = Block()
    block = [block, copy.deepcopy(block)][survivor]
    gc.collect()
    assert_trains(block, tensor(X))


def test_two_layouts_in_one_compiled_function(tensor):
    wide, narrow = Block(), Block(reach=2)
    both = torch.compile(lambda x: [wide(x), narrow(x)], fullgraph=True, backend="aot_eager")
    assert_close(both(tensor(X)), [expected(X)[0], expected(X, reach=2)[0]])


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_changing_scale_is_not_compiled_for_each_value(tensor, backend, dynamic):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(Block(), fullgraph=True, backend=counter, dynamic=dynamic)
    for scale in np.linspace(-0.4, 0.7, 11).tolist():
        assert_close([compiled(tensor(X), scale)], expected(X, scale)[:1])
    assert counter.frame_count <= 3


def test_a_numpy_scale_compiles(tensor):
    compiled = torch.compile(Block(), fullgraph=True, backend="aot_eager")
    for scale in (1 / np.sqrt(8), np.float32(0.5)):
        assert_close([compiled(tensor(X), scale)], expected(X, scale)[:1])


@pytest.mark.slow
def test_the_shared_functions_compile_as_the_first_use_of_pytorch():
    python("""
import numpy as np, torch
import blocksparse as bs
from tools.cases import inputs
from tools.cases import oracle

halves = [half.layout(40) for half in (bs.patterns.sinks(20), ~bs.patterns.sinks(20))]

@torch.compile(fullgraph=True, backend="aot_eager")
def attend(x):
    return bs.merge([bs.attention(x, x, x, half, return_lse=True) for half in halves])

(x,) = inputs.normal(0, (1, 40, 2, 8))
want = oracle.attention(x, x, x, x, True, 8**-0.5)
for _ in range(2):
    oracle.assert_close([y.numpy() for y in attend(torch.tensor(x))], [want[0], want[4]])
""")


@pytest.mark.slow
@pytest.mark.parametrize(
    "traced",
    [
        "torch.compile(torch.func.grad(loss), fullgraph=True, backend='aot_eager')",
        "make_fx(torch.func.grad(loss))(x)",
    ],
)
def test_an_eager_call_does_not_import_the_compiler_and_a_later_one_can(traced):
    python(f"""
import sys, torch
from torch.fx.experimental.proxy_tensor import make_fx
import blocksparse as bs

layout, x = bs.patterns.sinks(20).layout(40), torch.randn(1, 40, 2, 8, requires_grad=True)

def loss(x):
    return bs.attention(x, x, x, layout).sum()

bs.top_blocks(x, x, 8, 2)
loss(x.detach())
assert "torch._dynamo" not in sys.modules
loss(x).backward()
want, x = x.grad, x.detach()
torch.testing.assert_close({traced}(x), want)
""")


def test_meta_tensors(tensor):
    block, x = Block(), torch.empty(X.shape, device="meta", requires_grad=True)
    with torch.device("meta"):
        out, lse = attention(x, x, x[..., :3], block.layout, scale=0.5, return_lse=True)
    (gradient,) = torch.autograd.grad(out.sum(), x)
    assert [y.shape for y in (out, lse, gradient)] == [(2, 40, 2, 3), (2, 40, 2), X.shape]
    assert out.is_meta and lse.is_meta
    with pytest.raises(ValueError, match="segment_ids must have shape"):
        attention(x, x, x, block.layout, segment_ids=[[0]])
    with pytest.raises(ValueError, match="q must have"):
        attention(x[0], x, x, block.layout)
    assert_trains(block, tensor(X))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fake_tensors(tensor, device):
    block = Block()
    with FakeTensorMode():
        x = torch.empty(X.shape, dtype=torch.bfloat16, device=device)
        inside = block(x)
    for out in (inside, block(x)) if device == "cpu" else (inside,):
        assert (type(out), out.shape, out.dtype, out.device) == (
            type(x),
            x.shape,
            x.dtype,
            x.device,
        )
    assert_trains(block, tensor(X))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_values_are_readable_only_where_they_are_plain():
    def note(x):
        seen.append(PyTorch(x.device).readable(x) is None)
        return x.sum()

    x, seen = torch.tensor([1.0, -2.0]), []
    torch.vmap(note)(x), torch.func.grad(note)(x), note(x.to("meta"))
    torch.jit.trace(note, x, check_trace=False)
    make_fx(note)(x), make_fx(note, pre_dispatch=True)(x), note(FakeTensorMode().from_tensor(x))
    torch.compile(note, fullgraph=True, backend="eager")(x)
    assert seen == [True] * 8
    for plain in (x.bfloat16(), x.long(), torch.nn.Parameter(x)):
        assert PyTorch(x.device).readable(plain).tolist() == [1, -2]


def test_vjp_with_every_option(tensor):
    options = {
        name: tuple(map(tensor, x)) if isinstance(x, tuple) else tensor(x)
        for name, x in problem.TENSOR_OPTIONS.items()
    }

    def attend(q, k, v, scale):
        return attention(q, k, v, problem.LAYOUT, scale=scale, **options, **problem.PLAIN_OPTIONS)

    *arrays, d_out = map(tensor, problem.ARRAYS)
    (out, lse), pull_back = torch.func.vjp(attend, *arrays, tensor(problem.SCALE))
    *gradients, d_scale = pull_back((d_out, torch.ones_like(lse)))
    assert_close([out, *gradients, lse, d_scale], problem.expected())


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_for_each_sample(tensor, compiled):
    block = Block()
    each = torch.vmap(torch.func.grad(lambda x, d_out: (block(x[None]) * d_out).sum()))
    each = torch.compile(each, fullgraph=True, backend="aot_eager") if compiled else each
    assert_close([each(tensor(X), tensor(X))], expected(X)[1:])
    assert_trains(block, tensor(X))


def test_autograd_through_vmap_and_functionalize(tensor):
    assert_trains(lambda x: torch.vmap(Block())(x[:, None])[:, 0], tensor(X))
    assert_close([torch.func.functionalize(Block())(tensor(X))], expected(X)[:1])
    assert torch.vmap(Block())(tensor(X[None][:0])).shape == (0, *X.shape)


@pytest.mark.parametrize("reorder", [False, True])
def test_jacobians_come_from_torch_func_and_not_from_batched_gradients(tensor, reorder):
    layout = learned.REORDERED if reorder else learned.PLAIN
    assert not reorder or layout.num_computed < learned.PLAIN.num_computed
    x, *directions = normal(1, *[(1, learned.LENGTH, 1, 8)] * 4)
    want = [sum(oracle.attention(x, x, x, d, learned.VISIBLE, 0.3)[1:4]) for d in directions]

    def projections(x):
        out = attention(x, x, x, layout, scale=0.3)
        return torch.stack([(out * tensor(d)).sum() for d in directions])

    assert_close(list(torch.func.jacrev(projections)(tensor(x))), want)
    with pytest.raises(RuntimeError, match="Batching rule not implemented for blocksparse"):
        torch.autograd.functional.jacobian(projections, tensor(x), vectorize=True)


@pytest.mark.parametrize(
    ("mapped", "dropout", "calls"),
    [
        ("q", 0.0, 1),
        ("k key_mask", 0.0, 1),
        ("q_offset", 0.0, 1),
        ("scale", 0.0, 3),
        ("v alibi_slopes", 0.0, 3),
        ("q", 0.25, 1),
        ("seed", 0.25, 3),
    ],
)
def test_vmap_is_a_loop_in_as_few_calls_as_may_be(tensor, monkeypatch, mapped, dropout, calls):
    from blocksparse._backends.torch import calls as binding

    shared = dict(zip("qkv", problem.ARRAYS, strict=False), **problem.TENSOR_OPTIONS)
    shared |= {"scale": np.float32(0.3), "q_offset": np.int32(3)}
    del shared["segment_ids"]
    elements = [{name: np.roll(shared[name] * n, n) for name in mapped.split()} for n in (1, 2, 3)]

    def attend(own):
        given = {name: tensor(x) for name, x in shared.items()} | own
        return attention(**given, layout=problem.LAYOUT, dropout=dropout, return_lse=True)

    looped = [attend({name: tensor(x) for name, x in own.items()}) for own in elements]
    stacked = {name: tensor(np.stack([x[name] for x in elements], -1)) for name in mapped.split()}
    seen, run = [], binding.run
    monkeypatch.setattr(binding, "run", lambda *x: seen.append(x) or run(*x))
    got = torch.vmap(attend, in_dims=-1)(stacked)
    assert_close(got, [torch.stack(x).cpu().numpy() for x in zip(*looped, strict=True)])
    assert len(seen) == calls


def test_nested_vmap_draws_and_differentiates_dropout_as_a_loop_does(tensor):
    layout, x = Block().layout, tensor(np.stack([[X, Y], [Y, -X]]), requires_grad=True)

    def loss(x):
        return attention(x, x, x, layout, dropout=0.5, seed=3).square().sum()

    looped = torch.autograd.grad(sum(map(loss, x.flatten(0, 1))), x)[0].cpu().numpy()
    outside = torch.autograd.grad(torch.vmap(torch.vmap(loss))(x).sum(), x)[0]
    assert_close([outside, torch.vmap(torch.vmap(torch.func.grad(loss)))(x)], [looped] * 2)


def test_transforms_refuse_second_and_forward_derivatives(tensor):
    block, x = Block(), tensor(X)
    gradient = torch.func.grad(lambda x: block(x).square().sum())
    with pytest.raises(NotImplementedError, match="chain"):
        torch.func.grad(lambda x: gradient(x).sum())(x)
    with pytest.raises(NotImplementedError, match="chain"):
        torch.func.jvp(block, (x,), (x,))
