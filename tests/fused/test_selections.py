"""`Selection` and `top_blocks` as every framework has them, and what is refused."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import learned, selected
from tests.fused.learned import LENGTH
from tests.fused.selected import SIZE, any_ids, top_ids, visible
from tools.cases import oracle
from tools.cases.attention import kept_by_dropout
from tools.cases.oracle import assert_close, assert_same_bits
from tools.harness.processes import run

AT = np.arange(LENGTH)


@pytest.fixture
def results(framework, request):
    return getattr(learned, f"in_{request.node.callspec.params['framework']}")


@pytest.mark.parametrize("per_query", [False, True])
def test_every_gradient(framework, results, per_query):
    """The compiled function takes the selection as an argument."""
    floats = learned.problem()
    ids = any_ids(2, LENGTH, 2, 4) if per_query else any_ids(1, LENGTH // SIZE, 4, 4)
    selection = bs.Selection(framework.tensor(ids), SIZE, causal=True, per_query=per_query)
    attend = framework.compile(learned.attend) if per_query else learned.attend
    want = learned.expected(floats, visible(ids, AT, AT, True, per_query))
    assert_close(results(lambda x: attend(x, selection), floats), want)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_every_gradient_in_a_pack(framework, results, compiled):
    def attend(floats, bounds):
        chosen = bs.top_blocks(floats["q"], floats["k"], SIZE, 4, causal=True, cu_seqlens=bounds)
        return learned.attend(floats, chosen, cu_seqlens=bounds)

    attend, floats = framework.compile(attend) if compiled else attend, learned.problem(batch=1)
    for bounds in np.int32([[0, 43, 46, LENGTH], [0, 1, 70, LENGTH]]):
        want = learned.expected(floats, selected.in_pack(floats["q"], floats["k"], bounds)[1])
        assert_close(results(partial(attend, bounds=framework.tensor(bounds)), floats), want)


def test_top_blocks_in_segments(framework):
    def choose(q, k, ids):
        return bs.top_blocks(q, k, SIZE, 4, causal=True, segment_ids=ids).blocks

    q, k, *_ = selected.arrays(1, 120)
    want, segments = selected.in_pack(q, k, [0, 56, 120])[0], np.int32([np.arange(120) >= 56])
    want += 7 * segments[..., None, None] * (want >= 0)
    for function in choose, framework.compile(choose):
        np.testing.assert_array_equal(function(*map(framework.tensor, (q, k, segments))), want)


@pytest.mark.parametrize("causal", [False, True])
def test_the_other_options(framework, causal):
    q, k, v, d_out = selected.arrays()
    q_offset, k_offset, rows = np.int32([-3, 90]), np.int32([-3, 70]), np.arange(60, dtype="int32")
    i, j, ids = (
        q_offset[:, None] + rows,
        k_offset[:, None] + rows,
        any_ids(2, 8, 1, 9, key_blocks=17),
    )
    real, segments = np.stack([rows % 7 > 0] * 2), np.stack([rows // 50, rows // 40])
    given = {"q_offset": q_offset, "k_offset": k_offset, "key_mask": real, "segment_ids": segments}
    given = {name: framework.tensor(x) for name, x in given.items()}
    selection = bs.Selection(framework.tensor(ids), SIZE, causal=causal)
    floats = map(framework.tensor, (q, k, v))
    got = bs.attention(*floats, selection, scale=0.3, softcap=2, dropout=0.25, seed=5, **given)

    seen = visible(ids, i, j, causal, False) & real[:, None, None]
    seen &= (segments[:, :, None] == segments[:, None])[:, None]
    kept = kept_by_dropout(0.25, (5, 0), 4, i.clip(0), 130) / 0.75
    kept = np.take_along_axis(kept, j.clip(0)[:, None, None], 3)
    assert_close(got, oracle.attention(q, k, v, d_out, seen, 0.3, 2, kept=kept)[0])


def test_pages(framework):
    arguments, want = selected.paged()
    for attend in (selected.attend_in_pages, framework.compile(selected.attend_in_pages)):
        assert_close(attend(*map(framework.tensor, arguments)), want)


def test_ids_of_any_integer_type_are_not_wrapped(framework):
    floats = [framework.tensor(x) for x in selected.arrays(1, 24)[:3]]

    def attend(ids):
        return bs.attention(*floats, bs.Selection(ids, SIZE))

    def ids(other, dtype):
        return np.array([[[[other, 2]]] * 3], dtype)

    narrow = [ids(-1, "int8"), ids(255, "uint8"), ids(-256, "int16"), ids(2**31, "uint32")]
    wide = [ids(2**32, "int64"), ids(1 - 2**32, "int64"), ids(2**63 + 1, "uint64")]
    others = [*map(framework.tensor, narrow), *wide, wide[0].tolist(), wide[0][..., ::-1]]
    want = attend(framework.tensor(ids(2, "int32")))
    assert_same_bits(map(attend, others), [want] * len(others))


@pytest.mark.parametrize(("per_query", "per_key_head"), [(True, False), (False, True)])
def test_top_blocks(framework, per_query, per_key_head):
    q, k, *_ = selected.arrays()
    q, real = q[:, :21], np.int32(np.arange(60) // 20 != np.array([[1], [5]]))
    grouping = {"per_query": per_query, "per_key_head": per_key_head}

    def choose(q, k, real, at):
        options = {"key_mask": real, "q_offset": at, "k_offset": 5}
        return bs.top_blocks(q, k, SIZE, 6, causal=True, **grouping, **options)

    choose = framework.compile(choose) if per_query else choose
    got = choose(*map(framework.tensor, (q, k, real, np.int32(37))))
    assert (got.block_size, got.causal, got.per_query) == (SIZE, True, per_query)
    assert isinstance(got.blocks, framework.kind)
    want = top_ids(q, k, 6, real != 0, 37, 5, **grouping).astype("int32")
    np.testing.assert_array_equal(np.asarray(got.blocks), want, strict=True)


def test_an_additive_mask_is_refused_or_gives_no_blocks(framework):
    def choose(q, k, mask):
        return bs.top_blocks(q, k, SIZE, 2, key_mask=mask).blocks

    mask = np.ones((2, 60), np.int32)
    mask[1, 3] = -1
    arguments = [*map(framework.tensor, (*selected.arrays()[:2], mask))]
    with pytest.raises(ValueError, match=r"key_mask .* additive"):
        choose(*arguments)
    ids = np.asarray(framework.compile(choose)(*arguments))
    assert (ids[0] >= 0).all() and (ids[1] == -1).all()


IDS = np.zeros((1, 2, 1, 3), np.int32)
BAD_ATTENTION = [
    (IDS > 0, {}, TypeError, "blocks must have an integer type, got bool"),
    (np.float32(IDS), {}, TypeError, "blocks must have an integer type, got float32"),
    (IDS[0], {}, ValueError, "blocks must have 4 dim"),
    (IDS[:, :1], {}, ValueError, "blocks must have shape .* block of queries"),
    (IDS, {"cu_seqlens": [0, 16]}, ValueError, "cu_seqlens cannot .* per_query=False"),
    (IDS, {"q_offset": -1}, ValueError, "q_offset must be from 0"),
    (IDS, {"q_offset": 0, "k_offset": 2**24}, ValueError, "k_offset must be at most"),
]
BAD_CHOICE = [
    ({"block_size": 12}, ValueError, "block_size must be 8, 16, 32 or 64"),
    ({"count": 0}, ValueError, "count must be from 1"),
    ({"count": 2.0}, TypeError, "count must be a whole number"),
    ({"count": 2, "causal": True}, ValueError, "count must be at least 3 with causal"),
    ({"per_key_head": None}, TypeError, "per_key_head must be True or False"),
    ({"key_mask": [[True]]}, ValueError, "key_mask must have shape"),
    ({"segment_ids": [[0]]}, ValueError, "segment_ids must have shape"),
    ({"segment_ids": [[0] * 16], "per_query": False}, ValueError, "segment_ids .* per_query=False"),
    ({"cu_seqlens": [0, 16], "per_query": False}, ValueError, "cu_seqlens .* per_query=False"),
    ({"cu_seqlens": [0, 17]}, ValueError, "cu_seqlens must ascend"),
    ({"cu_seqlens": [0, 16], "k_offset": 0}, ValueError, "k_offset cannot be given with cu_seq"),
    ({"k_offset": 0}, ValueError, "k_offset needs q_offset"),
    ({"q_offset": [-1]}, ValueError, "q_offset must be from 0"),
]


def check_refusals(x):
    for ids, options, error, message in BAD_ATTENTION:
        with pytest.raises(error, match=message):
            bs.attention(x, x, x, bs.Selection(ids, SIZE), **options)
    for options, error, message in BAD_CHOICE:
        with pytest.raises(error, match=message):
            bs.top_blocks(x, x, **{"block_size": SIZE, "count": 3} | options)
    with pytest.raises(ValueError, match="q_offset is required"):
        bs.attention(x[:, 1:], x, x, bs.Selection(IDS, SIZE, causal=True))
    with pytest.raises(ValueError, match="q must have 4 dim"):
        bs.top_blocks(x[0], x, SIZE, 3)


def test_what_is_refused_is_named(framework):
    check_refusals(framework.tensor(np.ones((1, 16, 1, 8), np.float32)))


def test_it_is_refused_where_no_kernel_reads_the_values():
    """As on a GPU."""
    check_refusals(learned.torch.empty(1, 16, 1, 8, device="meta"))


def test_a_selection_is_checked_and_immutable():
    for arguments, error, message in [
        ({"blocks": None}, TypeError, "blocks must be a tensor"),
        ({"blocks": [[0], [0, 1]]}, ValueError, "blocks must be a rectangular"),
        ({"block_size": 128}, ValueError, "block_size must be"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"per_query": 1}, TypeError, "per_query must be True or False"),
    ]:
        with pytest.raises(error, match=message):
            bs.Selection(**{"blocks": IDS, "block_size": SIZE} | arguments)
    selection = pickle.loads(pickle.dumps(bs.Selection(IDS, np.int64(8), causal=np.True_)))
    assert repr(selection).endswith("(1, 2, 1, 3)>, 8, causal=True, per_query=False)")
    for name in ("blocks", "block_size", "causal", "per_query"):
        with pytest.raises(AttributeError):
            setattr(selection, name, getattr(selection, name))


def test_it_is_a_pytree_though_it_imports_no_framework():
    pytest.importorskip("jax")
    script = (
        "import sys, blocksparse as bs\n"
        "selection = bs.Selection([[[[0]]]], 8)\n"
        "assert not {'tensorflow', 'torch', 'jax', 'matplotlib'} & set(sys.modules)\n"
        "import jax\n"
        "assert jax.tree.leaves(selection)[0] is selection.blocks\n"
    )
    run(sys.executable, "-c", script)


def test_plot_takes_one_sample_and_head(framework, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("blocksparse._draw.selection.plot_selection", lambda ids, *_, **__: ids)
    ids = any_ids(2, 5, 4, 3)
    selection = bs.Selection(framework.tensor(ids), SIZE)
    assert (selection.plot(sample=1, head=-2) == ids[1, :, 2]).all()
    with pytest.raises(ValueError, match="head must be from -4 to 3"):
        selection.plot(head=4)


def test_plot_knows_where_the_queries_lay(framework, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(
        "blocksparse._draw.selection.plot_selection",
        lambda ids, *_, title, q_offset: (len(ids), q_offset),
    )
    q, k = map(framework.tensor, selected.arrays()[:2])
    offsets = framework.tensor(np.int32([57, 21]))
    assert bs.top_blocks(q[:, :3], k, SIZE, 3, q_offset=57).plot(sample=1) == (3, 57)
    chosen = bs.top_blocks(q[:, :3], k, SIZE, 3, q_offset=offsets)
    assert chosen.plot(sample=-1) == (3, 21) and chosen.plot(q_offset=4) == (3, 4)
    chosen = bs.top_blocks(q[:1], k[:1], SIZE, 3, cu_seqlens=[0, 9, 50], q_offset=offsets)
    assert [chosen.plot(sample=n) for n in range(2)] == [(9, 57), (41, 21)]
