"""Key offsets, packed sequences and pages in each framework, and what is refused."""

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import placed
from tests.fused.placed import CASES, LAYOUT, PACKED, PAGED, attend
from tools.cases.oracle import assert_close
from tools.harness.processes import ROOT

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
FORWARD_ONLY = "page_table is forward only"


def tensorflow_results(function, case, *more):
    import tensorflow as tf

    *inputs, d_out = map(tf.constant, case.arrays)
    if not case.has_gradient:
        return [function(*inputs, *more)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = function(*inputs, *more)
    return [out, *tape.gradient(out, inputs, d_out)]


@each_case
@pytest.mark.parametrize("mode", ["eager", "unknown shapes", "xla"])
def test_tensorflow(case, mode):
    import tensorflow as tf

    def unknown(x):
        return tf.TensorSpec(None, x.dtype)

    signature = [*map(unknown, case.arrays[:3]), placed.mapped(unknown, case.options)]
    function = {
        "eager": attend,
        "unknown shapes": tf.function(attend, input_signature=signature),
        "xla": tf.function(attend, jit_compile=True),
    }[mode]
    options = placed.mapped(tf.constant, case.options)
    assert_close(tensorflow_results(function, case, options), case.expected())


@pytest.mark.parametrize("name", CASES)
def test_a_stored_saved_model(name):
    """It is never written again: every release must open it."""
    import tensorflow as tf

    model, case = tf.saved_model.load(str(ROOT / "tests/data/saved_sequences_v1")), CASES[name]
    function = getattr(model, name.replace(" ", "_"))
    assert_close(tensorflow_results(function, case, case.options), case.expected())


def test_tensorflow_has_no_gradient_through_pages():
    import tensorflow as tf

    q = tf.Variable(PAGED.arrays[0])
    with tf.GradientTape() as tape:
        out = attend(q, *PAGED.arrays[1:3], PAGED.options)
    with pytest.raises(NotImplementedError, match=FORWARD_ONLY):
        tape.gradient(out, q)


def jax_results(case, q, k, v, d_out, options):
    import jax

    if not case.has_gradient:
        return [attend(q, k, v, options)]
    out, pull = jax.vjp(lambda *x: attend(*x, options), q, k, v)
    return [out, *pull(d_out)]


@each_case
@pytest.mark.parametrize("maps_all", [False, True])
def test_jax_under_jit_and_vmap(case, maps_all):
    jax = pytest.importorskip("jax")
    arguments = [*case.arrays, case.options]
    axes = [0 if maps_all or at in (0, 4) else None for at in range(5)]
    stacked = [
        x if axis is None else jax.tree.map(lambda y: np.stack([y, y]), x)
        for x, axis in zip(arguments, axes, strict=True)
    ]
    got = jax.jit(jax.vmap(lambda *x: jax_results(case, *x), axes))(*stacked)
    assert_close(got, [np.stack([x, x]) for x in case.expected()])


def test_jax_has_no_derivative_through_pages():
    jax = pytest.importorskip("jax")
    for derive in (jax.grad, jax.jacfwd):
        with pytest.raises(NotImplementedError, match=FORWARD_ONLY):
            derive(lambda q: attend(q, *PAGED.arrays[1:3], PAGED.options).sum())(PAGED.arrays[0])


def test_two_bounds_are_one_sequence_and_no_pair(framework):
    q, k, v = (framework.tensor(x[:, :36]) for x in PACKED.arrays[:3])
    want = PACKED.expected()[0] * (np.arange(36) < 30)[:, None, None]
    for bounds in ([0, 30], (np.int32(0), np.int32(30)), np.uint8([0, 30])):
        assert_close(bs.attention(q, k, v, LAYOUT, cu_seqlens=bounds), want)


@pytest.mark.parametrize(("page", "bad_samples"), [(1, []), (0, [0]), (3, [1]), (2, [0, 1])])
def test_an_additive_mask_of_a_pool_gives_nan_where_its_page_is_used(framework, page, bad_samples):
    mask = np.ones((5, 16), np.int32)
    mask[page, 1] = -1
    options = placed.mapped(framework.tensor, {**PAGED.options, "key_mask": mask})
    got = np.asarray(framework.compile(attend)(*map(framework.tensor, PAGED.arrays[:3]), options))
    is_bad = np.isin([0, 1], bad_samples)
    assert np.isnan(got[is_bad]).all()
    assert_close(got[~is_bad], PAGED.expected()[0][~is_bad])


def test_a_narrow_page_table_finds_an_additive_mask_in_a_large_pool(framework):
    pool, layout = np.ones((256, 8, 1, 4), np.float32), bs.Layout([[1]], 8)

    def step(q, pool, table, mask):
        options = {"page_table": table, "k_lengths": [8], "q_offset": 0, "key_mask": mask}
        return bs.attention(q, pool, pool, layout, **options)

    arrays = pool[:1], pool, np.uint8([[3]]), -np.ones((256, 8), np.int32)
    assert np.isnan(np.asarray(framework.compile(step)(*map(framework.tensor, arrays)))).all()


@pytest.mark.filterwarnings("error")
def test_pools_and_packed_rows_get_no_hint():
    """Such shapes would hint at swapped axes, or at an element mask, in a plain call."""
    layout, x = bs.Layout(np.eye(8), 8), np.ones((1, 8, 64, 1), np.float32)
    bs.attention(x, x, x, layout, cu_seqlens=[0, 8])
    bs.attention(x, x, x, layout, page_table=[[0]], k_lengths=[8], q_offset=0)


PAGES = {"page_table": [[0]], "k_lengths": [8], "q_offset": 0}
REFUSED = [
    ({"k_offset": 0}, "k_offset needs q_offset"),
    ({"q_offset": -1}, "q_offset must be from 0 to 24"),
    ({"q_offset": [25], "k_offset": -3}, "q_offset must be at most 24"),
    ({"q_offset": -3, "k_offset": np.int32([25])}, "k_offset must be at most 24"),
    ({"q_offset": 0, "k_offset": [0, 0]}, "k_offset must be a scalar or have shape"),
    ({"cu_seqlens": [1, 16]}, "cu_seqlens must start with 0"),
    ({"cu_seqlens": [0, 9, 8]}, "cu_seqlens must ascend .* from 9 to 8"),
    ({"cu_seqlens": [0, 17]}, "cu_seqlens must ascend .* 16 queries"),
    ({"cu_seqlens": [[0, 16]]}, "cu_seqlens must have 1 dim"),
    ({"cu_seqlens": 16}, "cu_seqlens must have 1 dim"),
    ({"cu_seqlens": [0, 4, 16], "q_offset": [36, 29]}, "q_offset must be from 0 to 28"),
    ({"cu_seqlens": [0, 4, 16], "q_offset": [0, 0, 0]}, "q_offset must be a scalar or have"),
    ({"cu_seqlens": ([0, 16], [0, 16])}, "pair of cu_seqlens needs q_offset"),
    ({"cu_seqlens": ([0, 16], [0, 8, 16]), "q_offset": 0}, "cu_seqlens must have shape"),
    ({"cu_seqlens": [0, 16], "k_offset": 0, "q_offset": 0}, "k_offset cannot .* cu_seqlens"),
    ({"k_lengths": [8]}, "k_lengths needs page_table"),
    ({**PAGES, "k_lengths": None}, "page_table needs k_lengths"),
    ({**PAGES, "q_offset": None}, "page_table needs q_offset"),
    ({**PAGES, "k_offset": 0}, "k_offset cannot .* page_table"),
    ({**PAGES, "cu_seqlens": [0, 16]}, "cu_seqlens cannot .* page_table"),
    ({**PAGES, "segment_ids": [[0] * 16]}, "segment_ids cannot .* page_table"),
    ({**PAGES, "page_table": [[1]]}, r"page_table\[0, 0\] must be one of the 1 pages"),
    ({**PAGES, "page_table": [0]}, "page_table must have 2 dim"),
    ({**PAGES, "k_lengths": [17]}, "k_lengths must be from 0 to 16"),
    ({**PAGES, "k_lengths": [-1]}, "k_lengths must be from 0 to 16"),
    ({**PAGES, "k_lengths": [8, 8]}, "k_lengths must have shape"),
]


def test_what_the_host_can_tell_is_refused_by_name(framework):
    x = framework.tensor(np.ones((1, 16, 1, 8), np.float32))
    for options, message in REFUSED:
        with pytest.raises(ValueError, match=message):
            bs.attention(x, x, x, LAYOUT, **options)
    for name in ("k_offset", "cu_seqlens"):
        with pytest.raises(TypeError, match=f"{name} must have an integer type"):
            bs.attention(x, x, x, LAYOUT, q_offset=0, **{name: [0.0]})


def test_it_is_refused_where_no_kernel_reads_the_values():
    """As on a GPU."""
    torch = pytest.importorskip("torch")
    x = torch.empty(1, 16, 1, 8, device="meta")
    for options, message in REFUSED:
        on_host = {
            name: y if y is None else torch.tensor(y)
            for name, y in options.items()
            if not isinstance(y, tuple)
        }
        for given in (options, options | on_host):
            with pytest.raises(ValueError, match=message):
                bs.attention(x, x, x, LAYOUT, **given)
