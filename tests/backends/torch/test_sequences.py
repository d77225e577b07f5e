"""Key offsets, packed sequences, pages and strides under PyTorch's tracers and transforms."""

import numpy as np
import pytest

from tests.fused import placed
from tests.fused.placed import CASES, LEFT_PADDED, PAGED, attend
from tools.harness.processes import ROOT

torch = pytest.importorskip("torch")
from tests.backends.torch.test_attention import assert_close  # noqa: E402

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


class Attend(torch.nn.Module):
    def forward(self, q, k, v, options):
        return attend(q, k, v, options)


def arguments(case, tensor):
    inputs = [tensor(x, requires_grad=case.has_gradient) for x in case.arrays[:3]]
    return *inputs, placed.mapped(tensor, case.options)


def check(case, tensor, out, inputs):
    d_out = tensor(case.arrays[3])
    gradients = torch.autograd.grad(out, inputs[:3], d_out) if case.has_gradient else ()
    assert_close([out, *gradients], case.expected())


@each_case
@pytest.mark.parametrize("mode", ["eager", "arrays", "compile", "export"])
def test_results_and_gradients(tensor, case, mode):
    function, inputs = Attend(), arguments(case, tensor)
    if mode == "arrays":
        inputs = (*inputs[:3], case.options)
    elif mode == "compile":
        function = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    elif mode == "export":
        function = torch.export.export(function, inputs, strict=False).module()
    check(case, tensor, function(*inputs), inputs)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no newer version's file")
def test_a_stored_program():
    """It is never written again: every release must open it."""
    program = torch.export.load(ROOT / "tests/data/exported_sequences_v1.pt2").module()
    inputs = [arguments(case, torch.tensor) for case in CASES.values()]
    for case, out, own in zip(CASES.values(), program(*inputs), inputs, strict=True):
        check(case, torch.tensor, out, own)


def test_changing_int_offsets_are_compiled_once_or_twice(tensor):
    q, k, v = (tensor(x[:, :20]) for x in LEFT_PADDED.arrays[:3])
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for at in range(-10, 10):  # 8 would be its limit
        options = {"q_offset": at, "k_offset": at - 1}
        assert torch.equal(compiled(q, k, v, options), attend(q, k, v, options))


@each_case
@pytest.mark.parametrize("shared", [None, 0], ids=["shared keys", "own keys"])
def test_vmap_and_vjp(tensor, case, shared):
    def results(q, k, v, options):
        if not case.has_gradient:
            return [attend(q, k, v, options)]
        out, pull = torch.func.vjp(lambda *x: attend(*x, options), q, k, v)
        return [out, *pull(tensor(case.arrays[3]))]

    def twice(x):
        return tensor(np.stack([x, x]))

    keys = map(tensor if shared is None else twice, case.arrays[1:3])
    mapped = torch.vmap(results, (0, shared, shared, 0))
    got = mapped(twice(case.arrays[0]), *keys, placed.mapped(twice, case.options))
    assert_close(got, [np.stack([x, x]) for x in case.expected()])


def test_pages_have_no_gradient(tensor):
    q, *rest = arguments(PAGED, tensor)
    out = attend(q.clone().requires_grad_(), *rest)
    assert_close([out], PAGED.expected())
    for derive in (
        lambda: out.sum().backward(),
        lambda: torch.func.grad(lambda q: attend(q, *rest).sum())(q),
        lambda: torch.func.jvp(lambda q: attend(q, *rest), (q,), (q,)),
    ):
        with pytest.raises(NotImplementedError, match="page_table is forward only"):
            derive()


def heads_first_slice(x):
    """The same values, as a view of a longer cache [batch, heads, length, size]."""
    cache = x.new_full((x.shape[0], x.shape[2], x.shape[1] + 5, x.shape[3] + 1), float("nan"))
    return cache[:, :, 2:-3, 1:].transpose(1, 2).copy_(x)


@pytest.mark.parametrize(
    "backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_views_reach_the_kernels_where_they_lie(tensor, monkeypatch, backend):
    from blocksparse._backends.torch import calls

    q, k, v, d_out = views = [heads_first_slice(tensor(x)) for x in LEFT_PADDED.arrays]
    inputs, options = (
        [x.requires_grad_() for x in (q, k, v)],
        placed.mapped(tensor, LEFT_PADDED.options),
    )
    seen, launch = [], calls.launch
    monkeypatch.setattr(calls, "launch", lambda *x: seen.append(x[1]) or launch(*x))
    if not backend:  # what a runner would copy with
        monkeypatch.setattr(torch.Tensor, "contiguous", None)
    function = torch.compile(attend, fullgraph=True, backend=backend) if backend else attend
    out = function(*inputs, options)
    assert_close([out, *torch.autograd.grad(out, inputs, d_out)], LEFT_PADDED.expected())
    # The compiler chooses the memory order of a gradient that comes from outside its graph.
    for name, x in zip(["q", "k", "v", "d_out"][: 3 if backend else 4], views, strict=False):
        assert all(call[name].data_ptr() == x.data_ptr() for call in seen if name in call)
    assert len(seen) == 2


def test_only_what_cannot_be_read_in_place_is_copied(tensor, monkeypatch):
    q, k, v, options = arguments(PAGED, tensor)
    q, k, v = heads_first_slice(q), heads_first_slice(k), v.mT.contiguous().mT
    options["page_table"] = table = options["page_table"].long().mT.contiguous().mT
    copied, contiguous = [], torch.Tensor.contiguous
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda x: copied.append(x) or contiguous(x))
    assert_close([attend(q, k, v, options)], PAGED.expected())
    assert [x.data_ptr() for x in copied] == [v.data_ptr(), table.data_ptr()]
