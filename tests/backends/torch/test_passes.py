"""When a reordered layout takes its passes, and how PyTorch differentiates their join."""

import contextlib
import gc
import weakref
from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from tests.fused.learned import (
    LENGTH,
    REORDERED,
    attend,
    expected,
    in_torch,
    problem,
    upstream,
)
from tools.cases.oracle import assert_close
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from blocksparse._backends.torch import calls  # noqa: E402


@pytest.fixture
def orders(monkeypatch):
    """For each forward call of the fused op in training, whether it was given an order."""
    seen, launch = [], calls.launch

    def noting(runner, inputs, attributes, wanted, gpu, tables=None):
        if "q" in inputs and "d_out" not in inputs:
            seen.append("q_order" in (tables or inputs))
        return launch(runner, inputs, attributes, wanted, gpu, tables)

    monkeypatch.setattr(calls, "launch", noting)
    return seen


@pytest.mark.parametrize("huge", [None, "one query", "all"])
def test_every_gradient(huge):
    floats, tolerance = problem(bias=None) | {"scale": np.float32(0.3)}, 2e-5
    if huge == "one query":
        floats["q"][0, 70] *= 2000
    elif huge == "all":
        floats |= {name: floats[name] + 1000 for name in ("relative_bias", "sink_logits")}
        tolerance = 4 * np.spacing(np.float32(1000))  # a few roundings of a score and of an lse
    got, want = in_torch(lambda x: attend(x, REORDERED), floats), expected(floats)
    assert_close(got[:-1], want[:-1], tolerance)
    terms = floats["q"] * want[2] / floats["scale"]
    assert_close(got[-1], want[-1], tolerance, floor=np.abs(terms).sum())


def test_huge_equal_scores_in_two_passes_get_equal_weights():
    keys = [87, 94]  # the last query sees one through the stride, and one through the window
    q = 1 + torch.rand(1, LENGTH, 256, 1, generator=torch.Generator().manual_seed(0))
    k, v = torch.ones(1, LENGTH, 1, 1), torch.zeros(1, LENGTH, 1, 1)
    v[0, keys[0]] = 1
    key_mask = np.isin(np.arange(LENGTH), keys)[None]
    out = bs.attention(q, k, v, REORDERED, scale=1e9, key_mask=key_mask)
    assert (out[0, -1] == 0.5).all()


def test_a_backward_pass_may_be_repeated_and_batched():
    floats = {name: problem()[name] for name in "qkv"}
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
    results, seeds = attend(leaves, REORDERED), [*map(torch.tensor, upstream(floats))]
    pull = partial(torch.autograd.grad, results, list(leaves.values()), retain_graph=True)
    twice = [pull(seeds), pull(seeds)]
    batched = torch.vmap(pull)([torch.stack([x, x]) for x in seeds])
    for gradients in (*twice, *zip(*batched, strict=True)):
        assert_close([*(x.detach() for x in results), *gradients], expected(floats))


@pytest.mark.parametrize("profiled", ["forward", "backward"])
@pytest.mark.parametrize("terms", [{}, {"sink_logits": None}], ids=["sinks", "no sinks"])
def test_a_checkpoint_may_be_profiled_in_one_direction_alone(profiled, terms):
    def during(direction):
        return (
            torch.autograd.profiler.profile() if direction == profiled else contextlib.nullcontext()
        )

    floats = problem(bias=None, **terms)
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
    with during("forward") as forward:
        results = checkpoint(attend, leaves, REORDERED, use_reentrant=False)
    with during("backward") as backward:
        gradients = torch.autograd.grad(
            results, [*leaves.values()], [*map(torch.tensor, upstream(floats))]
        )
    assert_close([*(x.detach() for x in results), *gradients], expected(floats))
    assert "blocksparse::attention" in {
        x.name for x in (backward if forward is None else forward).function_events
    }


def test_there_is_no_second_derivative():
    q = torch.tensor(problem()["q"], requires_grad=True)
    out = bs.attention(q, q, q, REORDERED)
    (gradient,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second or forward-mode derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(("length", "taken"), [(LENGTH, [False, True]), (9, [False])])
def test_a_short_input_takes_the_plain_layout(orders, length, taken):
    floats = problem(length=length, bias=None)
    assert_close(in_torch(lambda x: attend(x, REORDERED), floats), expected(floats))
    assert sorted(orders) == taken


def test_a_dense_bias_takes_the_plain_order_unless_there_is_one_pass(orders):
    floats = problem()
    assert_close(in_torch(lambda x: attend(x, REORDERED), floats), expected(floats))
    assert orders == [False]
    single = reordered(bs.patterns.strided(8), LENGTH, block_size=8)
    assert_close(in_torch(lambda x: attend(x, single), floats), expected(floats, single.to_mask()))
    assert orders == [False, True]


@pytest.mark.parametrize("queries", [64, 63])
def test_fewer_queries_under_a_layout_that_is_not_square_take_the_plain_order(orders, queries):
    layout = reordered(bs.patterns.strided(8), 64, LENGTH, block_size=8)
    q, k, v = (torch.tensor(problem()[name], requires_grad=True) for name in "qkv")
    got = bs.attention(q[:, :queries], k, v, layout).detach()
    assert orders == [queries == 64]
    visible = reordered(bs.patterns.strided(8), LENGTH, block_size=8).to_mask()
    assert_close(got, expected({name: problem()[name] for name in "qkv"}, visible)[0][:, :queries])


def test_a_bias_near_the_least_float_hides_like_minus_infinity():
    floats, hidden = problem(), np.arange(LENGTH) < 9  # all that the first queries have

    def results(value):
        return in_torch(attend, floats | {"bias": np.where(hidden, value, floats["bias"])})

    # Only -inf skips its blocks, so the sums run in another order.
    for got, want in zip(results(np.float32(-2.4e38)), results(np.float32("-inf")), strict=True):
        assert_close(got, want)
        np.testing.assert_array_equal(np.asarray(got)[np.asarray(want) == 0], 0)


def test_merge_lets_an_out_change_in_place_if_no_lse_needs_a_gradient():
    leaf, lse = torch.ones(1, 2, 3, 4, requires_grad=True), torch.zeros(1, 2, 3)
    out = 2 * leaf
    merged, _ = bs.merge([(out, lse), (leaf, lse)])
    out.zero_()
    merged += 1
    merged.sum().backward()
    assert (leaf.grad == 1.5).all()


@pytest.mark.parametrize("rule", ["window(5, 0)", "strided(6)", "window(2, 0) | strided(6)"])
def test_a_loss_that_is_kept_holds_no_layout_after_its_backward_pass(rule):
    layout = reordered(bs.patterns.parse(rule), LENGTH, block_size=8)
    parts = [weakref.ref(x) for x in (layout, *layout._passes)]
    q = torch.tensor(problem()["q"], requires_grad=True)
    loss = bs.attention(q, q, q, layout).sum()
    del layout
    gc.collect()
    loss.backward(retain_graph=True)
    once = q.grad.clone()
    loss.backward()
    gc.collect()
    assert torch.equal(q.grad, 2 * once) and not any(part() for part in parts)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
