"""`blocksparse.attention` answers each framework in kind, and misreads no argument in any."""

import numpy as np
import pytest

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

PATTERN = bs.patterns.window(9, 0)
LAYOUT = PATTERN.layout(40, block_size=16)
(X,) = normal(0, (2, 40, 2, 8))
REAL = np.arange(40) < np.array([[25], [40]])


def dense(real=True):
    return oracle.attention(X, X, X, X, LAYOUT.to_mask() & real, 8**-0.5)[0]


def test_results_are_of_the_framework_that_asked(framework):
    x = framework.tensor(X)
    result = bs.attention(x, x, x, LAYOUT, return_lse=True)
    assert all(isinstance(y, framework.kind) for y in (*result, *bs.merge([result, result])))
    oracle.assert_close(result[0], dense())


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_an_additive_key_mask_is_refused(framework, dtype):
    x, mask = framework.tensor(X), np.where(REAL, 0, -10000).astype(dtype)
    for given in (mask, framework.tensor(mask)):
        with pytest.raises(ValueError, match=r"key_mask .* additive .* `mask == 0`"):
            bs.attention(x, x, x, LAYOUT, key_mask=given)


def test_a_traced_additive_key_mask_gives_nan_in_its_sample(framework):
    @framework.compile
    def attend(x, mask):
        return bs.attention(x, x, x, LAYOUT, key_mask=mask, return_lse=True)

    mask = np.int32([REAL[0], np.where(REAL[0], 0, -1)])
    out, lse = map(np.asarray, attend(framework.tensor(X), framework.tensor(mask)))
    oracle.assert_close(out[0], dense(REAL[0])[0])
    assert np.isnan(out[1]).all() and np.isnan(lse[1]).all()


def test_a_masked_entry_of_key_mask_is_hidden(framework):
    x, mask = framework.tensor(X), np.ma.masked_array(np.ones_like(REAL), ~REAL)
    for given in (mask, list(mask)):
        oracle.assert_close(
            bs.attention(x, x, x, LAYOUT, key_mask=given), dense(REAL[:, None, None])
        )


def test_masked_ids_in_a_list_are_refused():
    with pytest.raises(ValueError, match="blocks must have a value everywhere"):
        bs.Selection([np.ma.masked_array([[[0, 1]]], [[[False, True]]])], 8)


def test_other_masked_entries_are_refused(framework):
    x = framework.tensor(X)
    for name, value in {
        "bias": np.zeros((1, 1, 1, 40), "float32"),
        "segment_ids": np.zeros((2, 40), int),
        "q_offset": np.zeros(2, int),
        "scale": np.float32(8**-0.5),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} must have a value everywhere"):
            bs.attention(x, x, x, LAYOUT, **{name: np.ma.masked_array(value, True)})
        nothing_masked = {name: np.ma.masked_array(value, False)}
        oracle.assert_close(bs.attention(x, x, x, LAYOUT, **nothing_masked), dense())


@pytest.mark.parametrize("kind", [np.uint64, np.ulonglong, np.uint32])
def test_unsigned_offsets(framework, kind):
    q, k = framework.tensor(X[:, 30:]), framework.tensor(X[:, 20:])
    other_byte_order = np.array([30, 30], np.dtype(kind).newbyteorder())
    for offset in (kind(30), np.array([30, 30], kind), [kind(30), 30], other_byte_order):
        out = bs.attention(q, k, k, LAYOUT, q_offset=offset, k_offset=kind(20))
        oracle.assert_close(out, dense()[:, 30:])


def test_an_unsigned_seed_keeps_its_bits(framework):
    def dropped(seed):
        x = framework.tensor(X)
        return np.asarray(bs.attention(x, x, x, LAYOUT, dropout=0.5, seed=seed))

    for seed in (np.uint64(2**64 - 3), [np.uint64(2**64 - 3), 0]):
        np.testing.assert_array_equal(dropped(seed), dropped(-3))


def test_a_float_key_mask_names_the_way_out(framework):
    x = framework.tensor(X)
    with pytest.raises(TypeError, match="got float16; pass `mask != 0`"):
        bs.attention(x, x, x, LAYOUT, key_mask=framework.tensor(REAL.astype("float16")))


@pytest.mark.parametrize("softcap", [1e30, 1e38, float(np.finfo("float32").max)])
def test_a_huge_softcap_is_no_cap(framework, softcap):
    x = framework.tensor(X)
    oracle.assert_close(bs.attention(x, x, x, LAYOUT, softcap=softcap), dense())


def test_the_axis_order_of_scaled_dot_product_attention_gets_a_warning(framework):
    x = framework.tensor(X.swapaxes(1, 2).copy())
    with pytest.warns(UserWarning, match=r"40 heads and 2 keys.*swapaxes\(1, 2\)"):
        bs.attention(x, x, x, LAYOUT)


def test_an_element_mask_given_as_blocks_gets_a_warning(framework):
    x, layout = framework.tensor(X), bs.Layout(LAYOUT.to_mask()[0], 8)
    with pytest.warns(UserWarning, match=r"as the layout has blocks.*Layout.from_mask"):
        bs.attention(x, x, x, layout)
    out = framework.compile(lambda x: bs.attention(x, x, x, layout))(x)  # it may be meant
    visible = layout.to_mask()[:, :40, :40]
    oracle.assert_close(out, oracle.attention(X, X, X, X, visible, 8**-0.5)[0])


@pytest.mark.parametrize(
    ("layout", "way_out"),
    [
        (PATTERN, r"pattern.layout\(length\)"),
        ("causal", r"parse\(text\)"),
        (LAYOUT.to_mask(), "from_mask"),
        (bs.BlocksparseTransformer(LAYOUT), "its attribute `layout`"),
    ],
)
def test_what_is_given_in_place_of_a_layout_names_the_way_out(layout, way_out):
    with pytest.raises(TypeError, match=way_out):
        bs.attention(X, X, X, layout)
