"""Eager gradients of a reordered layout whose tiles fit one panel, which do not read `out`."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import _kernels
from tests.fused.learned import LENGTH, attend, expected, in_torch, problem, upstream
from tools.cases import oracle
from tools.cases.oracle import assert_close
from tools.cases.orders import ONE_PANEL_CASES, SPARE, OrderCase
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")
from tools.cases.through_torch import through_runner  # noqa: E402


def visible(length):
    return np.tri(length, dtype=bool) & (np.subtract(*np.ogrid[:length, :length]) % 8 == 0)


PATTERN = bs.patterns.parse("causal & strided(8)")
LAYOUT = reordered(PATTERN, LENGTH, block_size=8)
VISIBLE = visible(LENGTH)
NO_TERMS = dict.fromkeys(["relative_bias", "bias", "sink_logits", "alibi_slopes"])


@pytest.mark.parametrize("block_size", [8, 16, 32])
@pytest.mark.parametrize("terms", [{}, NO_TERMS], ids=["every term", "none"])
def test_every_gradient(block_size, terms):
    layout = reordered(PATTERN, LENGTH, block_size=block_size)
    floats = problem(**terms) | {"scale": np.float32(0.3)}
    got, want = in_torch(lambda x: attend(x, layout), floats), expected(floats, VISIBLE)
    assert_close(got[:-1], want[:-1])
    assert_close(got[-1], want[-1], floor=np.abs(floats["q"] * want[2] / floats["scale"]).sum())


@pytest.mark.skipif(not _kernels.can_add_passes(), reason="another device stands in for the CPU")
@pytest.mark.parametrize(
    ("options", "reads_out"),
    [({}, False), ({"softcap": 2.0}, True), ({"dropout": 0.5, "seed": 1}, True)],
)
def test_out_is_read_only_where_the_weights_do_not_tell(options, reads_out):
    q, k, v = (torch.tensor(problem()[name], requires_grad=True) for name in "qkv")
    out = bs.attention(q, k, v, LAYOUT, **options)
    out.data.fill_(np.nan)
    out.backward(torch.ones_like(out))
    assert q.grad.isnan().any() == reads_out


def test_tiles_of_one_panel_and_of_several_in_one_call():
    length = 8 * 80
    layout, floats = reordered(PATTERN, length, block_size=8), problem(1, length, **NO_TERMS)
    got = in_torch(lambda x: attend(x, layout), floats)
    k, v = (np.repeat(floats[name], 2, 2) for name in "kv")
    d_out, d_lse = upstream(floats)
    want = oracle.attention(floats["q"], k, v, d_out, visible(length)[None], 8**-0.5, d_lse=d_lse)
    assert_close([got[0], got[2]], want[:2])


@pytest.mark.parametrize("shift", [300, 3000, -30000], ids=["large", "coarse", "far below"])
def test_a_query_with_one_key_has_no_gradient_however_its_lse_is_rounded(shift):
    floats = problem(**NO_TERMS | {"relative_bias": (4, 21)})
    floats["relative_bias"] += shift
    d_out, d_lse = upstream(floats)
    dq = in_torch(lambda x: attend(x, LAYOUT), floats, [d_out, 0 * d_lse])[2]
    assert np.abs(dq[:, :8]).max() < 1e-5 * np.abs(dq).max()


def test_queries_that_see_no_key_and_hidden_keys_that_are_nan():
    floats, real = problem(**NO_TERMS | {"sink_logits": (4,)}), np.arange(LENGTH) % 8 != 3
    want = expected(floats, VISIBLE & real)
    floats["k"][:, ~real] = floats["v"][:, ~real] = np.nan
    got = in_torch(lambda x: attend(x, LAYOUT, key_mask=np.stack([real, real])), floats)
    assert_close(got, want)


def test_nan_in_one_querys_gradient_spares_the_keys_that_it_does_not_see():
    floats = problem(**NO_TERMS)
    d_out, d_lse = upstream(floats)
    d_lse[:, 11] = np.nan
    dk = in_torch(lambda x: attend(x, LAYOUT), floats, [d_out, d_lse])[3]
    assert np.flatnonzero(np.isnan(dk).any((0, 2, 3))).tolist() == [3, 11]


@pytest.mark.parametrize("case", ONE_PANEL_CASES)
def test_orders_that_no_planner_would_choose(case):
    case.check(through_runner)


def test_few_keys_that_lie_too_far_apart_for_one_panel():
    def counting(rng, tokens, slots):
        return np.r_[np.arange(tokens), np.full(slots - tokens, SPARE)]

    both_ends = bs.patterns.from_function(lambda i, j: (i >= 0) & ((j < 8) | (j >= 192)))
    # A worker has room for 16 tiles of such long keys.
    OrderCase(8, 70, 200, 4096, 4, pattern=both_ends, order=counting).check(through_runner)
