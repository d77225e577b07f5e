"""Selections under PyTorch's tracers and transforms."""

import io

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import selected
from tests.fused.selected import SIZE, any_ids, choose_and_attend, expected
from tools.cases import oracle
from tools.harness.processes import ROOT

torch = pytest.importorskip("torch")
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

from tests.backends.torch.test_attention import assert_close  # noqa: E402


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, *more):
        return self.function(q, k, v, *more)


def check(function, tensor, arrays, per_query=True):
    inputs = [tensor(x, requires_grad=True) for x in arrays[:3]]
    out = function(*inputs)
    grads = torch.autograd.grad(out, inputs, tensor(arrays[3]))
    assert_close([out, *grads], expected(*arrays, per_query))


def test_the_short_path_calls_no_operator(tensor, monkeypatch):
    arrays = selected.arrays()
    check(choose_and_attend, tensor, arrays)
    monkeypatch.delattr("blocksparse._backends.torch.operators.call")
    assert_close([choose_and_attend(*map(tensor, arrays[:3]))], expected(*arrays)[:1])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compilation_serves_all_lengths(tensor, backend):
    compiled = torch.compile(choose_and_attend, fullgraph=True, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (60, 33, 48):
            check(compiled, tensor, selected.arrays(3, length))


def test_ids_from_the_host_under_compile(tensor):
    floats, ids = [*map(tensor, selected.arrays(length=8)[:3])], [[[[0, -1]]]]

    def attend(q, k, v, ids):
        return bs.attention(q, k, v, bs.Selection(ids, SIZE))

    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    for given in (ids, np.array(ids)):
        assert torch.equal(compiled(*floats, given), attend(*floats, given))


def test_new_ids_are_not_compiled_again(tensor):
    floats, counter = [*map(tensor, selected.arrays()[:3])], CompileCounterWithBackend("eager")
    compiled = torch.compile(Model(bs.attention), fullgraph=True, backend=counter)
    for seed in range(3):
        selection = bs.Selection(tensor(any_ids(2, 8, 2, 3, seed=seed)).long(), SIZE, causal=True)
        assert torch.equal(compiled(*floats, selection), bs.attention(*floats, selection))
    assert counter.frame_count == 1


def test_export_with_a_dynamic_length(tensor):
    inputs = tuple(map(tensor, selected.arrays()[:3]))
    shapes = [{1: torch.export.Dim("length", min=2 * SIZE, max=4096)}] * 3

    class Fixed(torch.nn.Module):
        def forward(self, q, k, v):
            return choose_and_attend(q, k, v)

    program = torch.export.export(Fixed(), inputs, dynamic_shapes=shapes, strict=False)
    check(program.module(), tensor, selected.arrays(length=37))


def test_an_exported_program_takes_a_selection(tensor):
    floats = [*map(tensor, selected.arrays()[:3])]
    first, second = (bs.Selection(tensor(any_ids(1, 8, 4, 3, seed=n)), SIZE) for n in range(2))
    program = torch.export.export(Model(bs.attention), (*floats, first), strict=False)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert torch.equal(loaded(*floats, second), bs.attention(*floats, second))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no newer version's file")
def test_a_stored_program():
    """It is never written again: every release must open it."""
    program = torch.export.load(ROOT / "tests/data/exported_selections_v1.pt2").module()
    arguments, want = selected.paged()
    arguments = [*map(torch.tensor, arguments)]
    check(lambda *x: program(x, arguments)[0], torch.tensor, selected.arrays(), per_query=False)
    floats = tuple(map(torch.tensor, selected.arrays()[:3]))
    assert_close(program(floats, arguments)[1:], [want])


def test_vmap_of_grad(tensor):
    def loss(q, k, v, d_out):
        return (choose_and_attend(q, k, v) * d_out).sum()

    elements = [selected.arrays(seed=seed) for seed in range(3)]
    stacked = [tensor(np.stack(x)) for x in zip(*elements, strict=True)]
    want = [np.stack(x) for x in zip(*(expected(*x)[1:] for x in elements), strict=True)]
    assert_close(torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*stacked), want)


def test_vmap_over_selections_that_the_samples_share(tensor):
    arrays, ids, at = selected.arrays(), any_ids(3, 1, 8, 2, 3), np.arange(60)
    floats = [*map(tensor, arrays[:3])]
    got = torch.vmap(lambda x: bs.attention(*floats, x))(bs.Selection(tensor(ids), SIZE))
    seen = [selected.visible(x, at, at, False, False) for x in ids]
    assert_close(got, [oracle.attention(*arrays, x, 8**-0.5)[0] for x in seen])


def test_choosing_passes_no_tangent_on(tensor):
    q, k = map(tensor, selected.arrays()[:2])
    _, tangent = torch.func.jvp(lambda q: bs.top_blocks(q, k, SIZE, 3).blocks * 1.0, (q,), (q,))
    assert not tangent.any()


def test_fake_tensors():
    with torch._subclasses.FakeTensorMode():
        q, k = torch.empty(2, 20, 4, 8), torch.empty(2, 50, 2, 8)
        selection = bs.top_blocks(q, k, SIZE, 5, per_key_head=True)
        assert (selection.blocks.shape, selection.blocks.dtype) == ((2, 20, 2, 5), torch.int32)
        assert bs.attention(q, k, k, selection).shape == q.shape


def test_autocast_chooses_from_what_it_attends_to(tensor):
    q, k, v = map(tensor, selected.arrays()[:3])
    with torch.autocast(q.device.type, torch.bfloat16):
        got = choose_and_attend(q, k.bfloat16(), v)
    assert torch.equal(got, choose_and_attend(q.bfloat16(), k.bfloat16(), v.bfloat16()))
