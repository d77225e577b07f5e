"""A call of each kind, with its answer in float64, for frameworks that shard whole tensors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import blocksparse as bs
from tests.fused import learned, placed, problem, selected
from tools.cases import oracle
from tools.cases.inputs import normal


class Call(NamedTuple):
    attend: Callable  # gives a list of outputs, from `floats` and `others`
    floats: list  # q, k, v, and the options that get a gradient
    others: dict  # the remaining tensors
    upstream: list  # the outputs' gradients; none for a call that has no gradient
    expected: list  # the outputs, and the gradient of each of `floats`
    splits_queries: bool = True

    def check(self, got):
        for one, want in zip(got, self.expected, strict=True):
            is_seen = np.isfinite(want)  # all but the lse of a query that sees nothing
            assert (np.isfinite(one) == is_seen).all()
            oracle.assert_close(*(np.where(is_seen, x, 0) for x in (one, want)), floor=1.0)


def _with_options():
    def attend(floats, others):
        options = {"scale": floats[3], **others, **problem.PLAIN_OPTIONS}
        return list(bs.attention(*floats[:3], problem.LAYOUT, **options))

    *arrays, d_out = problem.ARRAYS
    out, dq, dk, dv, lse, d_scale = problem.expected()
    floats, upstream = [*arrays, np.float32(problem.SCALE)], [d_out, np.ones_like(lse, "float32")]
    return Call(attend, floats, problem.TENSOR_OPTIONS, upstream, [out, lse, dq, dk, dv, d_scale])


def _learned(layout, **shapes):
    given = learned.problem(**shapes)
    return Call(
        lambda floats, _: list(learned.attend(dict(zip(given, floats, strict=True)), layout)),
        list(given.values()),
        {},
        list(learned.upstream(given)),
        learned.expected(given),
        layout is learned.PLAIN,
    )


def _placed(case):
    *floats, d_out = case.arrays
    upstream = [d_out] if case.has_gradient else []
    return Call(
        lambda x, y: [placed.attend(*x, y)], floats, case.options, upstream, case.expected()
    )


def _under(visible, attend, others, arrays):
    expected = oracle.attention(*arrays, visible, 8**-0.5)[:4]
    return Call(lambda x, y: [attend(*x, **y)], arrays[:3], others, arrays[3:], expected)


def _padded_for_each_head():
    layout = bs.patterns.per_head(*(bs.patterns.window(3 + 9 * h, h) for h in range(4)))
    layout, pads = layout.layout(60, block_size=8), np.int32([0, 37])
    at = np.arange(60) - pads[:, None]
    i, j = at[:, :, None], at[:, None]
    visible = layout.to_mask()[:, i, j].swapaxes(0, 1) & ((j >= 0) & (j <= i))[:, None]
    attend = functools.partial(bs.attention, layout=layout, causal=True)
    return _under(visible, attend, {"q_offset": -pads, "k_offset": -pads}, selected.arrays())


def _masked():
    mask = np.random.default_rng(0).random((2, 4, 60, 60)) < 0.5
    attend = functools.partial(bs.attention, causal=True)
    return _under(mask & np.tri(60, dtype=bool), attend, {"mask": mask}, selected.arrays())


def _chosen(length=60, **options):
    def attend(q, k, v):
        return bs.attention(q, k, v, bs.top_blocks(q, k, selected.SIZE, 4, causal=True, **options))

    arrays, at = selected.arrays(length=length), np.arange(length)
    ids = selected.top_ids(*arrays[:2], 4, **options)
    visible = selected.visible(ids, at, at, True, options.get("per_query", True))
    return _under(visible, attend, {}, arrays)


def _chosen_in_a_pack():
    def attend(q, k, v, cu_seqlens):
        chosen = bs.top_blocks(q, k, selected.SIZE, 4, causal=True, cu_seqlens=cu_seqlens)
        return bs.attention(q, k, v, chosen, cu_seqlens=cu_seqlens)

    arrays, bounds = selected.arrays(1, 96), np.int32([0, 7, 60, 90])
    return _under(selected.in_pack(*arrays[:2], bounds)[1], attend, {"cu_seqlens": bounds}, arrays)


def _given_ids():
    """Its last row of ids serves half a block of queries, so no piece of those is whole."""
    ids, at = selected.any_ids(1, 8, 2, 4, key_blocks=7), np.arange(60)
    return _under(
        selected.visible(ids, at, at, False, False),
        lambda q, k, v, ids: bs.attention(q, k, v, bs.Selection(ids, selected.SIZE)),
        {"ids": ids},
        selected.arrays(),
    )._replace(splits_queries=False)


def _merged():
    def attend(q, k, v, early):
        parts = (bs.attention(q, k, v, key_mask=x, return_lse=True) for x in (early, 1 - early))
        return bs.merge(parts)[0]

    early = np.int32(np.arange(60) < [[20], [45]])
    return _under(True, attend, {"early": early}, selected.arrays())


def _tolerant():
    """So small a tolerance leaves every key of such inputs in."""
    q, k, v, _ = normal(1, *(x.shape for x in selected.arrays()))
    want = oracle.attention(q, k, v, _, np.tri(60, dtype=bool), 8**-0.5)[:1]
    return Call(
        lambda x, _: [bs.attention(*x, causal=True, tolerance=1e-7)], [q, k, v], {}, [], want
    )


CALLS = {
    "every option": _with_options,
    "learned": lambda: _learned(learned.PLAIN),
    "a bias that all queries share": lambda: _learned(learned.PLAIN, bias=(2, 1, 1, 96)),
    "reordered": lambda: _learned(learned.REORDERED, bias=None, relative_bias=None),
    "packed": lambda: _placed(placed.PACKED),
    "paged": lambda: _placed(placed.PAGED),
    "padded, with a layout for each head": _padded_for_each_head,
    "masked": _masked,
    "chosen": _chosen,
    "chosen for key heads and blocks": lambda: _chosen(64, per_query=False, per_key_head=True),
    "chosen in a pack": _chosen_in_a_pack,
    "given ids": _given_ids,
    "merged": _merged,
    "tolerant": _tolerant,
}
