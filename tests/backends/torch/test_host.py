"""What PyTorch's binding does around the kernels: numbers, TF32, streams and CUDA graphs."""

import contextlib
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns
from blocksparse._fused.tables import attention_inputs
from tests.fused import selected
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.cases.inputs import normal
from tools.cases.reordering import reordered
from tools.harness.processes import python

torch = pytest.importorskip("torch")
from blocksparse._backends.torch import backend, calls  # noqa: E402
from tests.backends.torch.test_attention import assert_close  # noqa: E402
from tests.backends.torch.test_eager import Watching  # noqa: E402


@contextlib.contextmanager
def no_fills(monkeypatch):
    """Each would be a kernel's launch on a GPU."""
    with monkeypatch.context() as patch:
        patch.setattr(torch, "full", lambda *x, **_: pytest.fail(f"filled in {x}"))
        yield


@pytest.mark.parametrize(
    ("scale", "whole"), [(0.3, int), (1, int), (np.float32(0.25), np.int32)], ids=str
)
@pytest.mark.parametrize(("q_offset", "k_offset"), [(21, 5), (0, 0), (-3, -7), (30, None)])
def test_numbers_go_by_value_without_gradients(
    tensor, monkeypatch, scale, whole, q_offset, k_offset
):
    layout = patterns.window(20, 5).layout(60, block_size=16)
    arrays = normal(0, (2, 20, 2, 8), (2, 50, 2, 8), (2, 50, 2, 8), (2, 20, 2, 8))
    inputs = [tensor(x, requires_grad=True) for x in arrays[:3]]
    numbers = {"scale": scale, "q_offset": whole(q_offset), "seed": whole(-7)}
    if k_offset is not None:
        numbers["k_offset"] = whole(k_offset)
    with no_fills(monkeypatch), torch.no_grad():
        by_value = bs.attention(*inputs, layout, dropout=0.25, **numbers)
    out = bs.attention(*inputs, layout, dropout=0.25, **numbers)
    gradients = torch.autograd.grad(out, inputs, tensor(arrays[3]))
    assert torch.equal(by_value, out)
    i, j = q_offset + np.arange(20), (k_offset or 0) + np.arange(50)
    visible = layout.to_mask()[0][np.ix_(i, j)] & (i[:, None] >= 0) & (j >= 0)
    kept = kept_by_dropout(0.25, (-7, 0), 2, np.stack([i.clip(0)] * 2), 60)[..., j] / 0.75
    want = oracle.attention(*arrays, visible, float(scale), None, 0.0, kept)
    assert_close([out, *gradients], want[:4])


def test_numbers_go_by_value_under_a_selection(tensor, monkeypatch):
    arrays = selected.arrays()
    inputs, offsets = [tensor(x) for x in arrays[:3]], {"q_offset": 11}
    offsets["k_offset"] = 3
    with no_fills(monkeypatch):
        chosen = bs.top_blocks(
            *inputs[:2], selected.SIZE, 4, causal=True, per_query=True, **offsets
        )
        out = bs.attention(*inputs, chosen, scale=0.4, **offsets)
    ids = selected.top_ids(*arrays[:2], 4, **offsets)
    visible = selected.visible(ids, 11 + np.arange(60), 3 + np.arange(60), True, True)
    assert_close([out], oracle.attention(*arrays, visible, 0.4)[:1])


def test_allows_tf32_follows_each_of_pytorchs_switches():
    """In a process of its own, since PyTorch refuses a mix of its old and new switches."""
    python(
        """
import torch
from blocksparse._backends.torch.private import allows_tf32

matmul = torch.backends.cuda.matmul
assert not allows_tf32()
torch.backends.cudnn.allow_tf32 = True
assert not allows_tf32()
for precision in ("high", "medium", "highest"):
    torch.set_float32_matmul_precision(precision)
    assert allows_tf32() == (precision != "highest")
for matmul.allow_tf32 in (True, False):
    assert allows_tf32() == matmul.allow_tf32
if hasattr(matmul, "fp32_precision"):
    for torch.backends.fp32_precision, matmul.fp32_precision, allows in [
        ("tf32", "none", True), ("tf32", "ieee", False), ("ieee", "tf32", True),
        ("ieee", "none", False), ("none", "none", False),
    ]:
        assert allows_tf32() == allows
"""
    )


def _layout(reach=11):
    """Of a kind that no other test keeps, since equal layouts share their tables."""
    return patterns.window(reach, 3).layout(123, block_size=16)


(X,) = normal(0, (1, 123, 2, 8))
WANT = oracle.attention(X, X, X, X, _layout().to_mask(), 0.3)


def _tables(layout, device):
    return backend.PyTorch(device).tables(layout, attention_inputs)


@pytest.fixture
def streams(monkeypatch):
    """Sends the CPU's calls the way of a GPU's, and notes the streams that tensors are lent to."""
    if torch.cuda.is_available():
        pytest.skip("the compiler would need the real streams")
    state = SimpleNamespace(current=1, is_capturing=False, recorded=[])
    launch = calls.launch

    def with_cpu_kernels(runner, inputs, attributes, wanted, _, tables=None):
        def run(inputs, attributes, *_):
            return runner.on_cpu(inputs, attributes, wanted, 1)

        return launch(SimpleNamespace(on_cuda=run), inputs, attributes, wanted, 0, tables)

    def record(x, stream):
        state.recorded.append((x.data_ptr(), stream.cuda_stream))

    monkeypatch.setattr(calls, "launch", with_cpu_kernels)
    monkeypatch.setattr(torch.Tensor, "record_stream", record)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=state.current)
    )
    torch.compiler.reset()
    return state


def _step(route, layout):
    """A function that gives the output, and in training the gradient too."""

    def attend(x):
        return bs.attention(x, x, x, layout, scale=0.3)

    def train(x):
        x = x.detach().requires_grad_()
        out = attend(x)
        return [out, *torch.autograd.grad(out, x, x.detach())]

    def observed(x):
        with Watching():
            return train(x)

    if route == "compiled":
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    return {"runner": lambda x: [attend(x)], "operator": observed}.get(route, train)


def _assert_right(results):
    assert_close(results, [WANT[0], sum(WANT[1:4])][: len(results)])


ROUTES = ["runner", "training", "operator", "compiled"]


@pytest.mark.parametrize("route", ROUTES)
def test_each_table_is_recorded_once_for_each_stream(streams, route):
    layout, x = _layout(), torch.tensor(X)
    step = _step(route, layout)
    for streams.current in (1, 2, 1, 2):
        _assert_right(step(x))
    tables = _tables(layout, x.device).values()
    assert sorted(streams.recorded) == sorted((x.data_ptr(), n) for x in tables for n in (1, 2))


def test_passes_take_numbers_and_record_their_tables(streams, monkeypatch):
    layout = reordered(patterns.window(7, 0) | patterns.strided(8), 88, block_size=8)
    (x,) = normal(0, (1, 88, 2, 8))
    with no_fills(monkeypatch):
        out = bs.attention(*[torch.tensor(x)] * 3, layout, scale=0.4)
    assert_close([out], oracle.attention(x, x, x, x, layout.to_mask(), 0.4)[:1])
    tables = [x for own in layout._passes for x in _tables(own, out.device).values()]
    assert len(layout._passes) > 1 and set(streams.recorded) == {(x.data_ptr(), 1) for x in tables}


@pytest.mark.parametrize("is_captured", [False, True])
def test_only_captured_tables_outlive_their_layout(streams, is_captured):
    layout, x = _layout(17), torch.tensor(X)
    bs.attention(x, x, x, layout)
    streams.is_capturing = is_captured
    bs.attention(x, x, x, layout)
    memory = [weakref.ref(x.untyped_storage()) for x in _tables(layout, x.device).values()]
    del layout
    gc.collect()
    assert {x() is not None for x in memory} == {is_captured}


def _on_a_gpu(tensor):
    x = tensor(X)
    if not x.is_cuda:
        pytest.skip("needs --torch-device=cuda")
    return x


def _overwrite_freed_memory():
    """Takes the small blocks that the current stream has freed, and fills them with zeros."""
    gc.collect()
    return [torch.zeros(512, dtype=torch.uint8, device="cuda") for _ in range(8192)]


@pytest.mark.parametrize("route", ROUTES)
def test_a_layout_may_be_dropped_while_another_stream_lags(tensor, route):
    x, side = _on_a_gpu(tensor), torch.cuda.Stream()
    step = _step(route, _layout())
    step(x)
    _overwrite_freed_memory()  # loading a kernel, or more memory, could wait for the other stream
    with torch.cuda.stream(side):
        side.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(4 * 10**9)  # cycles
        results = step(x)
    del step
    torch.compiler.reset()
    _overwrite_freed_memory()
    torch.cuda.synchronize()
    _assert_right(results)


@pytest.mark.parametrize("route", ["runner", "training"])
def test_a_cuda_graph_may_outlive_its_layout(tensor, route):
    x, graph = _on_a_gpu(tensor), torch.cuda.CUDAGraph()
    step, own = _step(route, _layout()), torch.zeros_like(x)
    step(own)
    with torch.cuda.graph(graph):
        results = step(own)
    del step
    _overwrite_freed_memory()
    own.copy_(x)
    graph.replay()
    _assert_right(results)
