"""The short path of eager calls: when it is taken, and that it gives what the operator gives."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import learned, problem
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from blocksparse._backends.torch import backend, operators, private  # noqa: E402
from tests.backends.torch.test_attention import assert_close  # noqa: E402

(X,) = normal(0, (1, 30, 2, 8))
WANT = oracle.attention(X[:, -1:], X, X, X[:, -1:], problem.LAYOUT.to_mask()[:, 29:30, :30], 0.3)


def step(x):
    return bs.attention(x[:, -1:], x, x, problem.LAYOUT, scale=0.3, q_offset=29)


def step_gradient():
    want = WANT[2] + WANT[3]
    want[:, -1:] += WANT[1]
    return want


def test_tables_whose_memory_has_moved_are_found():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, layout = torch.tensor(X), bs.patterns.causal().layout(30, block_size=8)
    before = bs.attention(x, x, x, layout)
    program = make_fx(lambda x: bs.attention(x, x, x, layout))(x).share_memory()
    for table in program.buffers():  # a kept address would miss this
        if table.dtype == torch.uint8:
            table.fill_(255)
    assert torch.equal(bs.attention(x, x, x, layout), program(x))
    assert not torch.equal(before, program(x))


def test_a_tensor_whose_storage_was_freed_is_refused():
    x, freed = torch.tensor(X), torch.tensor(X)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="k has no memory"):
        bs.attention(x, freed, x, problem.LAYOUT)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class WatchingFunctions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("context", "is_observed"),
    [
        (contextlib.nullcontext, False),
        (lambda: torch.device("meta"), False),
        (Watching, True),
        (WatchingFunctions, True),
        (torch.autograd.profiler.profile, True),
    ],
    ids=["plain", "default device", "dispatch mode", "function mode", "profiler"],
)
def test_the_operator_is_called_only_for_an_observer(tensor, context, is_observed, trains):
    x, operator = tensor(X, requires_grad=trains), operators._OPERATORS["BlocksparseAttention"]
    spy = mock.Mock(wraps=operator)
    with mock.patch.dict(operators._OPERATORS, BlocksparseAttention=spy), context():
        out = step(x)
    needs_operator = is_observed or (trains and private.may_hook_saved_tensors())
    assert spy.called == needs_operator and out.requires_grad == trains
    assert_close([out], WANT[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layout", "passes"),
    [
        (learned.PLAIN, 1),
        (reordered(bs.patterns.strided(8), learned.LENGTH, block_size=8), 1),
        (learned.REORDERED, 2),
    ],
    ids=["plain", "one pass", "two passes"],
)
def test_every_route_gives_the_same_bits(tensor, layout, passes, dtype):
    from torch.fx.experimental.proxy_tensor import make_fx

    floats = learned.problem(bias=None)
    inputs = {name: tensor(x) for name, x in floats.items()}
    inputs |= {name: inputs[name].to(dtype) for name in "qkv"}
    d_out, d_lse = map(tensor, learned.upstream(floats))
    seeds = d_out.to(dtype), d_lse

    def attend(inputs):
        return learned.attend(inputs, layout, scale=0.3)

    def train(function):
        leaves = {name: x.clone().requires_grad_() for name, x in inputs.items()}
        results = function(leaves)
        return [*results, *torch.autograd.grad(results, [*leaves.values()], seeds)]

    want = train(attend)
    with torch.autograd.profiler.profile() as profile:
        profiled = train(attend)
    with Watching():
        watched = train(attend)
    with torch.autograd.graph.save_on_cpu():
        hooked = train(attend)
    results, pull = torch.func.vjp(attend, inputs)
    transformed = [*results, *pull(seeds)[0].values()]
    for got in (profiled, watched, hooked, transformed, train(make_fx(attend)(inputs))):
        assert len(got) == len(want) and all(map(torch.equal, got, want))
    assert all(map(torch.equal, attend(inputs), want[:2]))
    names = [x.name for x in profile.function_events]
    assert names.count("blocksparse::attention_tables_grad") >= passes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_option_without_gradients(tensor, mode):
    options = {"scale": problem.SCALE, **problem.TENSOR_OPTIONS, **problem.PLAIN_OPTIONS}
    inputs = [torch.nn.Parameter(tensor(x)) for x in problem.ARRAYS[:3]]
    with mode():
        results = bs.attention(*inputs, problem.LAYOUT, **options)
    assert_close(results, problem.expected()[::4])


def test_an_int_seed_draws_as_its_tensor_does(tensor):
    x = tensor(X)
    for seed in (5, -(2**63), 2**63 - 1):
        plain, held = (
            bs.attention(x, x, x, problem.LAYOUT, q_offset=0, dropout=0.5, seed=given)
            for given in (seed, tensor([seed, 0]))
        )
        assert torch.equal(plain, held)
    for bad, error in [(2**63, ValueError), (True, TypeError), (1.0, TypeError)]:
        with pytest.raises(error, match="q_offset"):
            bs.attention(x, x, x, problem.LAYOUT, q_offset=bad)


def test_tensors_whose_values_are_not_in_their_memory(tensor):
    left_behind = []
    torch.func.grad(lambda x: left_behind.append(x * 1) or x.sum())(tensor(X))
    with torch.no_grad():
        for x in (torch._neg_view(tensor(-X)), *left_behind):
            out = bs.attention(x[:, -1:], x, x, problem.LAYOUT, scale=0.3, q_offset=29)
            assert_close([out], WANT[:1])
    x = tensor(X, requires_grad=True)
    step(x).sgn().sum().backward()  # whose gradient is a lazy zero
    assert not x.grad.any()


def test_a_checkpoint_may_be_recomputed_under_an_observer(tensor):
    x = tensor(X, requires_grad=True)
    out = checkpoint(step, x, use_reentrant=False)
    with Watching():
        out.backward(x[:, -1:].detach())
    assert_close([x.grad], [step_gradient()])


def test_an_observed_checkpoint_may_be_recomputed_without_the_observer(tensor):
    x = tensor(X, requires_grad=True)
    with Watching():
        out = checkpoint(step, x, use_reentrant=False)
    out.backward(x[:, -1:].detach())
    assert_close([x.grad], [step_gradient()])


def test_options_on_the_host_reach_a_gpu_without_a_wait(monkeypatch):
    """From pinned memory that the caller cannot change, and never into a captured graph."""
    to, moves, gpu = torch.Tensor.to, [], torch.device("cuda", 0)
    capture = SimpleNamespace(is_on=False)

    def move(x, target, *args, **options):
        if target != gpu:
            return to(x, target, *args, **options)
        moves.append((hasattr(x, "was_pinned"), options))
        return x

    monkeypatch.setattr(torch.Tensor, "to", move)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: setattr(x, "was_pinned", 1) or x)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capture.is_on)
    own = torch.tensor([3, 4])
    for value in ([3, 4], np.int32([3, 4]), own):
        moved = backend.PyTorch(gpu).integers("k_lengths", value)
        assert moved.tolist() == [3, 4] and moved.data_ptr() != own.data_ptr()
    assert moves == [(True, {"non_blocking": True})] * 3
    capture.is_on = True
    with pytest.raises(ValueError, match="CUDA graph"):
        backend.PyTorch(gpu).integers("k_lengths", [3, 4])


@pytest.mark.parametrize("context", [contextlib.nullcontext, Watching])
def test_only_a_backward_pass_that_is_observed_calls_its_operator(tensor, context):
    x, name = tensor(X, requires_grad=True), "BlocksparseAttentionGrad"
    out, spy = step(x), mock.Mock(wraps=operators._OPERATORS[name])
    with mock.patch.dict(operators._OPERATORS, {name: spy}), context():
        out.backward(x[:, -1:].detach())
    assert spy.called == (context is Watching)
    assert_close([x.grad], [step_gradient()])


@pytest.mark.parametrize("trained", ["q", "k", "v", "scale", "q v"])
def test_some_inputs_alone_get_the_operators_gradients(tensor, trained):
    def gradients():
        floats = dict(zip("qkv", problem.ARRAYS, strict=False), scale=np.float32(0.3))
        leaves = {x: tensor(floats[x], requires_grad=x in trained.split()) for x in floats}
        out = bs.attention(layout=problem.LAYOUT, q_offset=0, **leaves)
        return torch.autograd.grad(out, [leaves[x] for x in trained.split()], out.detach())

    with Watching():
        want = gradients()
    assert all(map(torch.equal, gradients(), want))
