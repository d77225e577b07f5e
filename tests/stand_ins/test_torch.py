"""The stand-in against PyTorch's own function in float64."""

import inspect
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blocksparse as bs
from tests.fused import learned
from tests.stand_ins.masks import ERRORS, assert_close, patchy
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")

from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as stock  # noqa: E402

from blocksparse._stand_ins import torch as stand_in  # noqa: E402
from blocksparse.torch import scaled_dot_product_attention as ours  # noqa: E402
from tests.backends.torch.test_eager import Watching  # noqa: E402


def normal(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def results(attend, floats, dtype=None):
    """The output, and the gradients of `floats`."""
    floats = [x.detach().to(dtype or x.dtype).requires_grad_() for x in floats]
    out = attend(*floats)
    (upstream,) = normal(out.shape, dtype=torch.bfloat16, seed=9)
    return [out, *torch.autograd.grad(out, floats, upstream.to(out.dtype))]


def compare(attend, reference, floats, error=None):
    got, want = results(attend, floats), results(reference, floats, torch.float64)
    error = error or ERRORS[str(floats[0].dtype).removeprefix("torch.")]
    assert_close(*([x.detach().double().numpy() for x in own] for own in (got, want)), error)
    return got[0]


@st.composite
def calls(draw):
    def some_of(shape, least_axes):
        """A shape that broadcasts to `shape`."""
        shape = [draw(st.sampled_from([size, size, size, 1])) for size in shape]
        return shape[draw(st.integers(0, len(shape) - least_axes)) * draw(st.booleans()) :]

    leading = draw(st.lists(st.sampled_from([1, 2, 3, 4]), max_size=4))
    q_len, k_len = (draw(st.sampled_from([1, 3, 17, 64, 70, 130])) for _ in range(2))
    d, dv = (draw(st.sampled_from([1, 8, 20])) for _ in range(2))
    enable_gqa = bool(leading) and draw(st.booleans())
    of_q = leading if enable_gqa or draw(st.booleans()) else some_of(leading, 0)
    of_k, of_v = (some_of(leading, enable_gqa) for _ in range(2))
    if enable_gqa:
        of_q = [*leading[:-1], 4]
        of_k[-1], of_v[-1] = draw(st.sampled_from([(1, 1), (2, 2), (2, 2), (4, 4), (1, 2)]))
    scores = of_q if enable_gqa else np.broadcast_shapes(of_q, of_k)
    shapes = (*of_q, q_len, d), (*of_k, k_len, d), (*of_v, k_len, dv)
    options = {"enable_gqa": enable_gqa, "scale": draw(st.sampled_from([None, 0.1]))}
    return shapes, (*scores, q_len, k_len), some_of((*scores, q_len, k_len), 2), options


@settings(max_examples=300)
@given(
    calls(),
    st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from(["none", "causal", "bool", "bool", "expanded", "float", "learned"]),
    st.booleans(),
    st.integers(0, 99),
)
def test_like_pytorch(call, dtype, kind, is_contiguous, seed):
    shapes, scores, mask_shape, options = call
    floats = normal(*shapes, dtype=dtype, seed=seed)
    if not is_contiguous:
        floats = [x.transpose(0, -2).contiguous().transpose(0, -2) for x in floats]
    mask = torch.tensor(patchy(mask_shape, seed))
    additive = normal(mask_shape, dtype=dtype)[0].masked_fill(~mask, -np.inf)
    masks = {"bool": mask, "expanded": mask.expand(scores), "float": additive}
    floats += [additive] * (kind == "learned")

    def calling(attend):
        def call(q, k, v, learned=None):
            mask = masks.get(kind, learned)
            mask = mask.to(q.dtype) if kind == "float" else mask
            return attend(q, k, v, mask, is_causal=kind == "causal", **options)

        return call

    out = compare(calling(ours), calling(stock), floats)
    assert out.dtype == dtype and (out.is_contiguous() or not floats[0].is_contiguous())


@pytest.mark.parametrize("of_mask", [None, (), (1, 1), (2, 1), (1, 3)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_contiguous_tensors_of_four_axes(of_mask, is_causal):
    floats = normal((2, 3, 40, 8), (2, 3, 70, 8), (2, 3, 70, 4))
    floats += [] if of_mask is None else normal((*of_mask, 40, 70))
    hidden = torch.full((40, 70), -np.inf).triu(1 if is_causal else 70)

    def reference(q, k, v, bias=0):
        return stock(q, k, v, hidden.double() + bias)

    assert compare(lambda *x: ours(*x, is_causal=is_causal), reference, floats).is_contiguous()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., :8],  # as from a joint projection
        lambda x: x[:, :, :20],
        lambda x: x[:1].expand(2, -1, -1, -1),
        lambda x: x.transpose(1, 2),
        lambda x: x.transpose(1, 2)[..., :8],
        lambda x: x[0].transpose(0, 1),
        lambda x: x[None, ..., :8],
    ],
)
def test_the_result_of_strided_inputs_can_be_viewed_like_pytorchs(view):
    x = view(normal((2, 3, 40, 24))[0])
    got, want = ours(x, x, x), stock(x, x, x)
    torch.testing.assert_close(got, want)
    assert got.stride() == want.stride()


def test_it_has_pytorchs_arguments_and_pickles():
    names = [x.name for x in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments]
    assert list(inspect.signature(ours).parameters)[: len(names)] == names
    assert b"blocksparse._" not in pickle.dumps(ours) and pickle.loads(pickle.dumps(ours)) is ours


@pytest.mark.parametrize(
    "shape", [(2, 1, 1), (1, 3, 1), (1, 3, 4), (2, 1, 4), (1, 1, 1), (2, 3, 4)]
)
@pytest.mark.parametrize("heads_differ", [False, True])
def test_a_broadcast_mask_is_not_copied(monkeypatch, shape, heads_differ):
    mask, floats = torch.tensor(patchy((*shape, 40, 40))), normal(*[(2, 3, 4, 40, 8)] * 3)
    rule = bs.patterns.per_head(*[bs.patterns.window(9, n) for n in range(4)])
    layout = rule.layout(40, block_size=8) if heads_differ else None
    both = mask & torch.tensor(layout.to_mask()) if heads_differ else mask
    attention, places = stand_in._attention_with_heads_first, set()

    def watched(*arguments, mask, **options):
        places.add(mask.untyped_storage().data_ptr())
        return attention(*arguments, mask=mask, **options)

    monkeypatch.setattr(stand_in, "_attention_with_heads_first", watched)
    expanded = mask.expand(2, 3, 4, 40, 40)
    compare(lambda *x: ours(*x, expanded, layout=layout), lambda *x: stock(*x, both), floats)
    assert places == {mask.untyped_storage().data_ptr()}


@pytest.mark.filterwarnings("error")
def test_many_small_windows_bring_no_warning():
    mask, floats = torch.tensor(patchy((2, 1, 4, 4))), normal(*[(150, 2, 2, 4, 8)] * 3)
    compare(lambda *x: ours(*x, mask), lambda *x: stock(*x, mask), floats)


@pytest.mark.parametrize(
    ("batch", "heads", "q_len", "k_len"),
    [(0, 2, 5, 5), (2, 0, 5, 5), (2, 0, 1, 5), (2, 2, 0, 5), (2, 2, 5, 0)],
)
def test_empty_axes(batch, heads, q_len, k_len):
    q, k = normal((batch, heads, q_len, 8), (batch, heads, k_len, 8))
    for options in ({}, {"is_causal": True}, {"attn_mask": torch.ones(q_len, k_len) > 0}):
        assert torch.equal(ours(q, k, k, **options), torch.zeros_like(q))


@pytest.mark.parametrize("keys", [70, 1])
def test_the_least_float_hides_a_position(keys):
    floats, mask = normal(*[(1, 2, 70, 8)] * 3), torch.tensor(patchy((70, 70), 1))[:, :keys]
    additive = torch.zeros(70, keys).masked_fill(~mask, torch.finfo(torch.float32).min)
    assert mask.any() and not mask.any(1).all()
    torch.testing.assert_close(ours(*floats, additive), stock(*floats, mask))


def test_tolerance():
    q, k, v = normal(*[(1, 1, 2048, 32)] * 3)
    got, want = ours(8 * q, k, v, is_causal=True, tolerance=0.1), stock(8 * q, k, v, is_causal=True)
    assert 1e-3 < (got - want).abs().max() <= 2 * 0.1 * v.abs().max()
    with pytest.raises(ValueError, match="tolerance"):
        ours(q, k, v, dropout_p=0.1, tolerance=0.1)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("q_len", "k_len"), [(1, 90), (70, 90), (90, 90), (90, 20)])
@pytest.mark.parametrize("window", [None, 9])
def test_a_causal_bias(make, q_len, k_len, window):
    floats, bias = normal((2, 2, q_len, 8), *[(2, 2, k_len, 8)] * 2), make(q_len, k_len)
    first = k_len - q_len if make is causal_lower_right else 0
    mask = torch.ones(q_len, k_len, dtype=bool).tril(first).triu(first - (window or 99))
    layout = window and bs.patterns.window(window, window).layout(90, block_size=16)
    compare(lambda *x: ours(*x, bias, layout=layout), lambda *x: stock(*x, mask), floats)


def test_padding_keeps_a_layout_reordered():
    layout = reordered(bs.patterns.strided(16), 256, block_size=16)
    mask, floats = torch.tensor(patchy((2, 1, 1, 256), 1)), normal(*[(2, 2, 256, 8)] * 3)
    both = mask & ((torch.arange(256)[:, None] - torch.arange(256)) % 16 == 0)
    compare(lambda *x: ours(*x, mask, layout=layout), lambda *x: stock(*x, both), floats)
    assert layout._plain._structure is None


def test_dropout_follows_the_generator():
    q, v = torch.zeros(2, 2, 64, 8), torch.eye(64).expand(2, 2, 64, 64)  # the result is the weights
    torch.manual_seed(1)
    first, second = (ours(q, q, v, dropout_p=0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(ours(q, q, v, dropout_p=0.25), first) and not torch.equal(first, second)
    assert first.unique().tolist() == pytest.approx([0, 1 / 48], rel=1e-4)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(first[0], first[1]) and not ours(q, q, v, dropout_p=1).any()
    state = torch.get_rng_state()
    ours(q, q, v)
    assert torch.equal(state, torch.get_rng_state())


def test_samples_that_are_called_one_by_one_drop_other_weights():
    layout = bs.patterns.per_head(bs.patterns.full(), bs.patterns.causal()).layout(16)
    x, mask = torch.ones(2, 3, 2, 16, 8), torch.ones(3, 1, 16, 16) > 0
    assert not torch.equal(*ours(x, x, x, mask, 0.5, layout=layout))


def test_per_sample_gradients():
    def gradients(attend):
        return torch.vmap(torch.func.grad(lambda *x: attend(*x).square().sum()))(*floats, mask)

    floats, mask = normal(*[(3, 2, 40, 8)] * 3), torch.tensor(patchy((3, 40, 40)))
    torch.testing.assert_close(gradients(ours), gradients(stock))


def test_a_checkpoint_drops_the_same_weights():
    from torch.utils.checkpoint import checkpoint

    def seeded(attend):
        torch.manual_seed(0)
        return results(attend, normal(*[(1, 2, 40, 8)] * 3))

    again = seeded(lambda *x: checkpoint(ours, *x, None, 0.5, use_reentrant=False))
    assert all(map(torch.equal, again, seeded(lambda *x: ours(*x, None, 0.5))))


@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32, torch.float16])
def test_autocast(mask_type):
    q, k, v = normal(*[(2, 40, 8)] * 3)
    mask = torch.tensor(patchy((40, 40))).to(mask_type)
    with torch.autocast("cpu"):
        got, want = (attend(q, k.bfloat16(), v, mask) for attend in (ours, stock))
    assert got.dtype == want.dtype == torch.bfloat16
    torch.testing.assert_close(got, want, atol=0.02, rtol=0.02)


def jagged(values, bounds):
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor(bounds))
    return x.transpose(1, 2) if x.dim() == 4 else x


def values_of(x):
    return (x.transpose(1, 2) if x.dim() == 4 else x).values()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("k_bounds", [[0, 70, 70, 75, 100], [0, 3, 20, 90, 100]])
@pytest.mark.parametrize(("heads", "kv_heads"), [((4,), (4,)), ((4,), (2,)), ((), ())])
def test_jagged_tensors(is_causal, k_bounds, heads, kv_heads):
    q_bounds, options = [0, 70, 70, 75, 100], {"is_causal": is_causal, "enable_gqa": bool(heads)}

    def packed(q, k, v):
        q = jagged(q, q_bounds)
        out = ours(q, jagged(k, k_bounds), jagged(v, k_bounds), **options)
        assert out.shape[:-1] == q.shape[:-1]
        return values_of(out)

    def one_by_one(*floats):
        bounds = zip(floats, (q_bounds, k_bounds, k_bounds), strict=True)
        parts = (x.transpose(0, -2).tensor_split(y[1:-1], -2) for x, y in bounds)
        outs = [stock(*x, **options) for x in zip(*parts, strict=True)]
        return torch.cat(outs, -2).transpose(0, -2)

    compare(packed, one_by_one, normal((100, *heads, 8), (100, *kv_heads, 8), (100, *kv_heads, 4)))


def test_a_jagged_axis_before_the_heads():
    x = torch.nested.nested_tensor_from_jagged(*normal((9, 2, 20, 8)), torch.tensor([0, 4, 9]))
    torch.testing.assert_close(ours(x, x, x).values(), stock(x, x, x).values())


def test_ragged_idx_and_maybe_seqlen():
    """The private attributes of a jagged tensor. Its result keeps what it knows of its lengths."""
    x = torch.nested.nested_tensor(normal((5, 2, 8), (9, 2, 8)), layout=torch.jagged).transpose(
        1, 2
    )
    out = ours(x, x, x)
    assert (out._ragged_idx, out._maybe_min_seqlen, out._maybe_max_seqlen) == (2, 5, 9)


COMPILED = {
    "causal": lambda n: ((2, 4), (2, 2), {"is_causal": True, "enable_gqa": True}),
    "contiguous": lambda n: ((2, 3), (2, 3), {}),
    "windows": lambda n: ((2, 3, 2), (1, 2), {"attn_mask": torch.tensor(patchy((3, 1, n, n + 9)))}),
    "bias": lambda n: ((2,), (2,), {"attn_mask": torch.tensor(patchy((n + 9,)))[None].float()}),
    "lower right": lambda n: ((2, 2), (2, 2), {"attn_mask": causal_lower_right(n, n + 9)}),
}


@pytest.mark.parametrize(  # one is quick, so that it runs on the oldest PyTorch too
    "case", [pytest.param(x, marks=[] if x == "windows" else pytest.mark.slow) for x in COMPILED]
)
def test_compiled(case):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    for n in (30, 70):
        of_q, of_k, options = COMPILED[case](n)
        floats = normal((*of_q, n, 8), *[(*of_k, n + 9, 8)] * 2)
        is_new = n == 30 or case == "lower right"  # which holds its lengths as numbers
        with torch.compiler.set_stance("default" if is_new else "fail_on_recompile"):
            got = results(lambda *x, o=options: compiled(*x, **o), floats)
        torch.testing.assert_close(got, results(lambda *x, o=options: stock(*x, **o), floats))


def test_an_exported_number_of_queries_may_depend_on_data():
    class Pruned(torch.nn.Module):
        def forward(self, x, is_kept):
            return ours(x[:, :, is_kept].contiguous(), x, x)

    (x,), places = normal((2, 3, 20, 8)), torch.arange(20)
    program = torch.export.export(Pruned(), (x, places < 7), strict=False).module()
    for count in (1, 12):
        torch.testing.assert_close(program(x, places < count), stock(x[:, :, :count], x, x))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_compiled_dropout_and_jagged_tensors():
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x = jagged(*normal((30, 2, 8)), [0, 10, 30])
    torch.testing.assert_close(values_of(compiled(x, x, x)), values_of(stock(x, x, x)))
    floats = normal(*[(1, 2, 30, 8)] * 3)
    assert not torch.equal(*(compiled(*floats, dropout_p=0.5) for _ in range(2)))


@pytest.mark.parametrize("q_len", [1, 96])
@pytest.mark.parametrize("layout", [None, learned.REORDERED], ids=["dense", "two passes"])
def test_axes_are_swapped_alike_with_views_and_without(layout, q_len):
    """An eager call makes none, but its backward pass does if something watches that."""
    floats = normal((2, 4, q_len, 8), (2, 2, 96, 8), (2, 2, 8, 96))
    visible = torch.tensor(learned.VISIBLE[:q_len]) if layout else None
    mask = causal_upper_left(q_len, 96) if layout else None

    def attend(q, k, v):
        return ours(q, k, v.mT, mask, 0, False, 0.3, True, layout=layout)

    def train(forward, backward):
        leaves = [x.clone().requires_grad_() for x in floats]
        with forward():
            out = attend(*leaves)
        with backward():
            return [out, *torch.autograd.grad(out, leaves, out.detach())]

    compare(attend, lambda q, k, v: stock(q, k, v.mT, visible, scale=0.3, enable_gqa=True), floats)
    want = train(nullcontext, nullcontext)
    for observer in (Watching, torch.autograd.profiler.profile):
        for contexts in ((observer, nullcontext), (nullcontext, observer)):
            assert all(map(torch.equal, train(*contexts), want))


def test_a_second_derivative_is_refused():
    (x,) = normal((1, 1, 6, 8))
    (gradient,) = torch.autograd.grad(ours(x.requires_grad_(), x, x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second"):
        gradient.sum().backward()


X = torch.ones(2, 4, 6, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ours(X, X[:, :2], X[:, :2]), ValueError, "unless enable_gqa"),
        (lambda: ours(X, X[:, :3], X[:, :3], enable_gqa=True), ValueError, "divide the query's"),
        (lambda: ours(X[0, 0, 0], X, X), ValueError, r"got \[8\]"),
        (lambda: ours(X, X, X, torch.ones(3, 6, 6)), ValueError, "attn_mask must broadcast"),
        (lambda: ours(X[0], X[0], X[0], X[..., :6]), ValueError, "attn_mask must broadcast"),
        (lambda: ours(X, X, X, torch.ones(6, 6).long()), TypeError, "bools or floats"),
        (lambda: ours(X, X, X, causal_lower_right(2, 6)), ValueError, "for 2 queries"),
        (lambda: ours(X, X, X, dropout_p=1.5), ValueError, "dropout_p"),
        (lambda: ours(X.numpy(), X, X), TypeError, "got ndarray"),
        (lambda: ours(*[X.double()] * 3), TypeError, "float64"),
        (lambda: ours(X, X, X, layout=bs.patterns.causal()), TypeError, "pattern.layout"),
        (
            lambda: ours(X[:, :, :1], X, X, layout=bs.patterns.causal().layout(6)),
            ValueError,
            "where 1 queries lie",
        ),
        (lambda: ours(jagged(X[0], [0, 1, 4]), X, X), TypeError, "key has torch.strided"),
        (lambda: ours(*[jagged(X[0], [0, 1, 4])] * 3, X), ValueError, "attn_mask cannot"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
