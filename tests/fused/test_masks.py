"""`mask`, `causal` and `layout=None` as every framework has them, and what is refused."""

from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import learned, masked
from tests.fused.learned import LENGTH
from tests.fused.selected import SIZE, any_ids, visible
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.cases.masks import patchy
from tools.cases.oracle import assert_close
from tools.cases.reordering import reordered
from tools.harness.processes import ROOT

AT = np.arange(LENGTH)
CAUSAL = np.tri(LENGTH, dtype=bool)
_BOTH_WAYS = bs.patterns.parse("window(3, 3) | strided(8)")
_IDS = any_ids(2, LENGTH, 2, 4)
SPARSITIES = {
    "none": (None, np.True_),
    "layout": (_BOTH_WAYS.layout(LENGTH, block_size=16), _BOTH_WAYS.layout(LENGTH).to_mask()),
    "reordered": (reordered(_BOTH_WAYS, LENGTH, block_size=8), _BOTH_WAYS.layout(LENGTH).to_mask()),
    "selection": (bs.Selection(_IDS, SIZE, per_query=True), visible(_IDS, AT, AT, False, True)),
}
(X,) = normal(0, (2, 40, 2, 8))


@pytest.fixture
def results(framework, request):
    return getattr(learned, f"in_{request.node.callspec.params['framework']}")


@pytest.mark.parametrize("sparsity", ["none", "layout"])
def test_a_compiled_call_follows_new_masks(framework, results, sparsity):
    (layout, allowed), floats = SPARSITIES[sparsity], learned.problem()
    attend = framework.compile(lambda x, mask: learned.attend(x, layout, causal=True, mask=mask))
    for seed in range(2):
        mask = patchy(np.random.default_rng(seed), (2, 1, LENGTH, LENGTH), 24)
        got = results(partial(attend, mask=framework.tensor(mask)), floats)
        assert_close(got, learned.expected(floats, allowed & CAUSAL & mask))


@pytest.mark.parametrize("shape", [None, (2, 1, 1, LENGTH), (1, 4, LENGTH, LENGTH)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sparsity", SPARSITIES)
def test_what_all_allow_is_visible(sparsity, causal, shape):
    (layout, allowed), floats = SPARSITIES[sparsity], learned.problem(bias=None)
    mask = shape and patchy(np.random.default_rng(0), shape, 24)
    got = learned.in_torch(partial(learned.attend, layout=layout, causal=causal, mask=mask), floats)
    allowed = allowed & (CAUSAL | (not causal)) & (True if mask is None else mask)
    assert_close(got, learned.expected(floats, allowed))


def test_each_form_without_a_layout(framework):
    q, k, v, _ = map(framework.tensor, masked.ARRAYS)
    bounds, *pages = map(framework.tensor, masked.INTEGERS)
    (want, *_), want_in_pages = masked.expected()
    mask, pools = framework.tensor(masked.MASK), map(framework.tensor, masked.pools())
    assert_close(framework.compile(masked.attend)(q, k, v, mask, bounds), want)
    assert_close(framework.compile(masked.attend_in_pages)(q, *pools, *pages), want_in_pages)


def test_a_stored_tensorflow_model():
    """It is never written again: every release must open it."""
    tf = pytest.importorskip("tensorflow")
    model = tf.saved_model.load(str(ROOT / "tests/data/saved_masks_v1"))
    (bounds, *pages), (want, want_in_pages) = masked.INTEGERS, masked.expected()
    assert_close(model.step(*masked.ARRAYS, masked.MASK, bounds), want)
    assert_close(model.in_pages(masked.ARRAYS[0], *masked.pools(), *pages), want_in_pages)


def test_a_stored_pytorch_program():
    """It is never written again: every release must open it."""
    import torch

    import blocksparse.torch  # noqa: F401 (it defines the operators)

    program = torch.export.load(ROOT / "tests/data/exported_masks_v1.pt2").module()
    *inputs, d_out = (torch.tensor(x, requires_grad=True) for x in masked.ARRAYS)
    others = map(torch.tensor, (masked.MASK, *masked.INTEGERS, *masked.pools()))
    (out, in_pages), (want, want_in_pages) = program(*inputs, *others), masked.expected()
    assert_close([out.detach(), *torch.autograd.grad(out, inputs, d_out)], want)
    assert_close(in_pages.detach(), want_in_pages)


def test_vmap_over_masks():
    import jax
    import torch

    masks = patchy(np.random.default_rng(0), (3, 2, 40, 40), 16)[:, None]
    want = [oracle.attention(X, X, X, X, mask, 8**-0.5)[0] for mask in masks]
    for vmap, tensor in (jax.vmap, jax.numpy.asarray), (torch.vmap, torch.tensor):
        attend = partial(bs.attention, *[tensor(X)] * 3)
        assert_close(vmap(lambda mask, f=attend: f(mask=mask))(tensor(masks)), want)


def test_a_huge_expanded_mask_is_read_in_place():
    """A copy would have 2 ** 40 bytes."""
    import torch

    length = 2**20
    q = torch.ones(1, 1, 1, 1).expand(1, length, 1, 1)
    v = torch.arange(length, dtype=torch.float32).view(q.shape)
    mask = (torch.arange(length) % 2 == 0).expand(1, 1, length, length)
    out = bs.attention(q, q, v, bs.patterns.window(1, 0).layout(length), mask=mask)
    assert torch.equal(out, v // 2 * 2)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_another_type_of_mask_is_refused(framework, dtype):
    x, mask = framework.tensor(X), framework.tensor(np.ones((1, 1, 40, 40), dtype))
    with pytest.raises(TypeError, match=rf"mask must be bool.* got {dtype}.* as `bias`"):
        bs.attention(x, x, x, mask=mask)


@pytest.mark.parametrize(
    "shape", [(40, 40), (3, 1, 40, 40), (1, 1, 40, 1), (1, 1, 39, 40)], ids=str
)
def test_another_shape_of_mask_is_refused(framework, shape):
    x = framework.tensor(X)
    with pytest.raises(ValueError, match=r"mask must have (shape \[batch or 1|4 dimensions)"):
        bs.attention(x, x, x, mask=np.ones(shape, bool))


@pytest.mark.parametrize(
    "layout",
    [None, bs.patterns.full().layout(30, 40), bs.Selection(np.zeros((1, 2, 1, 1), int), 16)],
    ids=["none", "layout", "selection"],
)
def test_causal_needs_q_offset_for_unequal_lengths(framework, layout):
    q, k = framework.tensor(X[:, :30]), framework.tensor(X)
    with pytest.raises(ValueError, match="q_offset is required for 30 queries and 40 keys"):
        bs.attention(q, k, k, layout, causal=True)


def test_causal_must_be_a_flag():
    with pytest.raises(TypeError, match="causal must be True or False"):
        bs.attention(X, X, X, causal="yes")


def test_a_mask_and_pages_do_not_combine():
    pages = {"page_table": [[0], [1]], "k_lengths": [40, 40], "q_offset": 0}
    with pytest.raises(ValueError, match="mask cannot be given with page_table"):
        bs.attention(X, X, X, mask=np.ones((1, 1, 1, 40), bool), **pages)
