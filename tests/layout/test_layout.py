import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import blocksparse as bs
from tools.cases.inputs import BLOCK_SIZES, random_mask
from tools.harness.processes import python


@given(
    st.integers(0, 99),
    st.integers(1, 3),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from(BLOCK_SIZES),
)
def test_a_mask_comes_back_whole(seed, heads, q_len, k_len, size):
    mask = random_mask(seed, heads, q_len, k_len, size)
    layout = bs.Layout.from_mask(mask, size)
    np.testing.assert_array_equal(layout.to_mask(), mask)
    assert bs.Layout.from_mask(scipy.sparse.csr_array(mask[0]), size) == bs.Layout.from_mask(
        mask[0], size
    )
    blocks = np.zeros((heads, -(-q_len // size), -(-k_len // size)), bool)
    head, i, j = mask.nonzero()
    blocks[head, i // size, j // size] = True
    np.testing.assert_array_equal(layout.to_blocks(), blocks)
    np.testing.assert_array_equal(layout.to_scipy(heads - 1).toarray(), blocks[-1])
    assert (layout.shape, layout.num_visible) == (mask.shape, mask.sum())
    assert layout.density == pytest.approx(blocks.mean())
    assert pickle.loads(pickle.dumps(layout)) == layout


def test_equality_does_not_depend_on_the_making():
    def causal(shape, head, query, key, block):
        return np.tri(*shape) if query == key else np.ones(shape)

    same = [bs.Layout(np.tri(3), 8, causal), bs.Layout.from_mask(np.tri(24), 8)]
    others = [bs.Layout(np.tri(3), 8), bs.Layout.from_mask(np.tri(24), 16)]
    others += [bs.Layout.from_mask(np.tri(23), 8), bs.Layout(np.ones((3, 3)), 8, causal)]
    assert len(set(same)) == 1
    assert len({*same, *others}) == 5


def test_a_block_that_the_callback_hides_stays_live():
    layout = bs.Layout([[1]], 8, lambda shape, *_: np.zeros(shape))
    assert (layout.density, layout.num_visible) == (1, 0)


def test_a_callback_may_reuse_its_array():
    shared = np.empty((8, 8), bool)

    def callback(shape, head, query, key, block):
        shared[:] = key == 0
        return shared

    assert bs.Layout([[1, 1]], 8, callback).to_mask()[0, 0].tolist() == [True] * 8 + [False] * 8


def test_sparse_entries_add_up_and_zeros_are_not_live():
    entries = scipy.sparse.coo_array(([1, 0, 2, -2, 3], ([1, 0, 0, 0, 0], [0, 0, 1, 1, 2])))
    assert bs.Layout(entries) == bs.Layout([[0, 0, 1], [1, 0, 0]])


def test_a_sparse_mask_is_never_made_dense():
    assert bs.Layout.from_mask(scipy.sparse.eye(2**20)).num_visible == 2**20


def test_nothing_outside_can_change_it():
    blocks = np.eye(2, dtype=bool)
    layout = bs.Layout(blocks)
    blocks[:] = True
    layout.to_scipy().indices[:] = 0
    layout.to_blocks()[:] = True
    assert layout == bs.Layout(np.eye(2))
    with pytest.raises(AttributeError):
        layout.block_size = 8


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 0],), ValueError, "blocks must have shape"),
        (([[1, 0], [1]],), ValueError, "rectangular"),
        (([[0.5]],), ValueError, "whole numbers, got 0.5"),
        ((bs.patterns.causal(),), TypeError, r"pattern causal\(\).*pattern.layout\(length\)"),
        (([[np.inf]],), ValueError, "whole numbers, got inf"),
        (([["1"]],), TypeError, "whole numbers"),
        ((None,), TypeError, "whole numbers"),
        ((np.ones((0, 3)),), ValueError, "lengths from 1"),
        (([[1]], 12), ValueError, "block_size"),
        (([[1]], "8"), TypeError, "block_size"),
        (([[1]], 8, 3), TypeError, "mask_callback"),
        (([[1]], 8, lambda *_: None), TypeError, "mask_callback"),
        (
            ([[1]], 8, lambda *_: np.ones(8)),
            ValueError,
            r"mask_callback must return shape \[8, 8\]",
        ),
        ((scipy.sparse.coo_array((1, 2**21 + 1)), 8), ValueError, "16,777,216.*from_mask"),
        ((np.broadcast_to(1, (2**22, 2**22)), 8), ValueError, "lengths from 1"),
        ((np.ones((4097, 4096), bool), 8), ValueError, "live blocks.*from_mask"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.Layout(*arguments)


def test_no_framework_is_needed():
    done = python(
        "import sys\n"
        "import blocksparse as bs\n"
        "bst = bs.BlocksparseTransformer([[1]], 8, 1)\n"
        "assert not {'tensorflow', 'torch', 'jax', 'matplotlib'} & set(sys.modules)\n"
        "sys.modules['tensorflow'] = None\n"
        "bst.softmax(0)",
        status=1,
    )
    assert "pip install tensorflow" in done.stderr.splitlines()[-1]


DOORS = {
    "blocks": lambda x: bs.Layout(x, 8),
    "list": lambda x: bs.Layout(x.tolist(), 8),
    "sparse blocks": lambda x: bs.Layout(scipy.sparse.csr_array(x), 8),
    "transformer": lambda x: bs.BlocksparseTransformer(x, 8, 1),
    "mask": lambda x: bs.Layout.from_mask(x, 8),
    "sparse mask": lambda x: bs.Layout.from_mask(scipy.sparse.csr_array(x), 8),
    "callback": lambda x: bs.Layout([[1]], 8, lambda *_: x),
    "function": lambda x: bs.patterns.from_function(lambda i, j: x[i, j]).layout(8, block_size=8),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("hidden", [-1, -0.5, -1e9, -np.inf, np.finfo("float32").min])
def test_an_additive_mask_is_refused(door, hidden):
    with pytest.raises(ValueError, match=r"additive.*mask == 0"):
        DOORS[door](np.where(np.tri(8), 0, hidden))


def test_an_additive_mask_that_hides_nothing_is_refused():
    with pytest.raises(ValueError, match=r"additive.*mask != 0"):
        bs.Layout.from_mask(np.zeros((8, 8)))
    assert bs.Layout.from_mask(np.zeros((8, 8), bool)).num_visible == 0


@pytest.mark.parametrize("door", ["blocks", "mask", "callback", "function"])
@pytest.mark.parametrize("beneath", [True, 1, -np.inf, np.nan])
def test_a_masked_entry_is_hidden(door, beneath):
    visible = np.tri(8, dtype=bool)
    masked = np.ma.masked_array(np.where(visible, True, beneath), ~visible)
    assert DOORS[door](masked) == DOORS[door](visible)
    if door != "function":
        assert DOORS[door](list(masked)) == DOORS[door](visible)


def test_masked_values_are_refused_by_what_needs_no_framework():
    bst, x = bs.BlocksparseTransformer([[1]], 8, 1), np.ma.masked_equal(np.eye(8, dtype=int), 1)
    for name, call in {
        "A": lambda: bst.nt_test(x[None], x[None]),
        "x": lambda: bst.masked_softmax_test(x[None, None, None]),
        "weights": lambda: bs.plot_attention(bst, x[None, None, None]),
        "blocks": lambda: bs.Selection(x[None, :, None], 8).plot(),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} must have a value .* 8 of 64"):
            call()


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_bfloat16_mask_is_read(framework):
    def bfloat16(x):
        if framework == "numpy":
            return x.astype(ml_dtypes.bfloat16)
        torch = pytest.importorskip("torch")
        return torch.tensor(x, dtype=torch.bfloat16, requires_grad=True)

    for door in ("blocks", "mask", "callback"):
        assert DOORS[door](bfloat16(np.tri(8))) == DOORS[door](np.tri(8, dtype=bool))
        with pytest.raises(ValueError, match="additive"):
            DOORS[door](bfloat16(np.where(np.tri(8), 0, -np.inf)))


def test_a_mask_that_is_read_in_several_pieces():
    mask = np.random.default_rng(0).integers(0, 2, (2, 2100, 1101), np.int8)
    np.testing.assert_array_equal(bs.Layout.from_mask(mask, 16).to_mask(), mask)


@pytest.mark.parametrize(
    ("build", "stages"),
    [
        (lambda: DOORS["callback"](np.tri(8)), ["calling mask_callback"]),
        (lambda: DOORS["mask"](np.tri(8)), ["reading the mask", "masking blocks"]),
        (lambda: DOORS["function"](np.tri(8)), ["finding live blocks"]),
        (lambda: bs.patterns.strided(3).layout(100), ["finding live blocks", "masking blocks"]),
    ],
)
def test_only_a_long_build_shows_progress(build, stages, capsys, monkeypatch):
    monkeypatch.setattr("blocksparse._structure.progress.QUIET_SECONDS", 1e9)
    build()
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("blocksparse._structure.progress.QUIET_SECONDS", 0)
    build()
    shown = capsys.readouterr().err
    assert all(stage in shown for stage in stages)


def test_a_build_starts_no_thread_and_leaves_multiprocessing_alone():
    python(
        "import multiprocessing, threading, blocksparse as bs\n"
        "bs.patterns.causal().layout(100)\n"
        "assert threading.active_count() == 1\n"
        "multiprocessing.set_start_method('spawn')"
    )


def test_the_chain_names_an_element_mask_given_as_blocks():
    pytest.importorskip("tensorflow")
    bst, x = bs.BlocksparseTransformer(np.tri(16), 8, 1), np.ones((1, 17, 4), "float32")
    with pytest.raises(ValueError, match=r"128.*from_mask"):
        bst.query_key_op(x[:, :16], x[:, :16])
    with pytest.raises(ValueError, match=r"^(?!.*from_mask)"):
        bst.query_key_op(x, x)
