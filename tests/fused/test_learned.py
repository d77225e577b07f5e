"""Learned biases, sinks and a reordered layout's passes, in each framework."""

import numpy as np
import pytest

import blocksparse as bs
from tests.fused import learned, placed
from tests.fused.learned import LENGTH, PLAIN, REORDERED, VISIBLE, attend, expected, problem
from tools.cases.oracle import assert_close
from tools.cases.reordering import reordered
from tools.harness.processes import ROOT

ONLY_SINKS = {"relative_bias": None, "bias": None, "alibi_slopes": None}
SHARED = {"relative_bias": (1, 5), "bias": (2, 1, 1, LENGTH)}


@pytest.fixture
def results(framework, request):
    return getattr(learned, f"in_{request.node.callspec.params['framework']}")


def test_the_reordered_layout_has_passes_in_both_kinds_of_order():
    assert sorted(x._orders is None for x in REORDERED._passes) == [False, True]


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [(PLAIN, SHARED), (PLAIN, {}), (REORDERED, {"bias": None})],
    ids=["shared", "plain", "passes"],
)
def test_eager_and_compiled(framework, results, layout, shapes):
    def function(floats):
        return attend(floats, layout)

    floats = problem(**shapes)
    for way in (function,) if shapes is SHARED else (function, framework.compile(function)):
        assert_close(results(way, floats), expected(floats))


@pytest.mark.parametrize("masked", [False, True])
def test_passes_under_a_relative_bias_that_swallows_the_scores(framework, results, masked):
    """Each score rounds to -1e9, so a query takes the mean of all the values that it sees."""
    floats = problem(bias=None, sink_logits=None, alibi_slopes=None)
    floats["relative_bias"][1:] = -1e9
    real = np.arange(LENGTH) < np.array([[LENGTH - masked], [LENGTH]])
    options = {"key_mask": real} if masked else {}
    visible = VISIBLE & real[:, None]
    mean = np.einsum("bij,bjhd->bihd", visible / visible.sum(2, keepdims=True), floats["v"])

    def function(floats):
        return attend(floats, REORDERED, **options)

    want = results(lambda x: attend(x, PLAIN, **options), floats)
    for way in (function, framework.compile(function)):
        got = results(way, floats)
        assert_close(got[0][:, :, 1:], mean.repeat(2, 2)[:, :, 1:])
        assert_close(got, [np.asarray(x) for x in want])


def test_packed_sequences(results):
    """The bias goes by rows, and the rest by positions."""
    floats, bounds = problem(batch=1), [0, 40, LENGTH]
    i, j = np.ogrid[:LENGTH, :LENGTH]
    got = results(lambda x: attend(x, REORDERED, cu_seqlens=bounds), floats)
    assert_close(got, expected(floats, VISIBLE & ((i < 40) == (j < 40))))


def test_pages_with_a_table_and_sinks(framework):
    floats = problem(bias=None)
    given = {name: framework.tensor(x) for name, x in floats.items()}
    given |= {name: framework.tensor(floats[name].reshape(6, 32, 2, -1)) for name in "kv"}
    pages = {"page_table": np.arange(6).reshape(2, 3), "k_lengths": [LENGTH] * 2, "q_offset": 94}
    got = attend(given | {"q": given["q"][:, 94:]}, REORDERED, **pages)
    assert_close(got, [x[:, 94:] for x in expected(floats)[:2]])


def test_extreme_sinks(results):
    floats = problem(**ONLY_SINKS) | {"sink_logits": np.float32([-np.inf, -100, 100, 0])}
    assert_close(results(lambda x: attend(x, REORDERED), floats), expected(floats))


@pytest.mark.parametrize("sinks", [None, [-np.inf, -100, 100, 0]])
def test_a_query_that_sees_no_key_passes_no_gradient_on(results, sinks):
    floats = problem(batch=1, bias=None, sink_logits=None)
    floats |= {"sink_logits": np.float32(sinks)} if sinks else {}
    d_out, d_lse = learned.upstream(floats)
    hidden = np.zeros((1, LENGTH), bool)
    seeds = [d_out * np.nan, d_lse * 0]
    out, lse, *gradients = results(lambda x: attend(x, REORDERED, key_mask=hidden), floats, seeds)
    assert not any(np.any(x) for x in (out, *gradients))
    assert (np.asarray(lse) == (sinks or -np.inf)).all()


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_that_one_pass_sees_stays(framework, name):
    floats = problem(batch=1, bias=None)
    floats[name][0, 10] = np.nan
    out, _ = attend({name: framework.tensor(x) for name, x in floats.items()}, REORDERED)
    assert np.isnan(np.asarray(out)[0, VISIBLE[:, 10]]).all()


@pytest.mark.parametrize("shapes", [{}, {"bias": None}], ids=["bias", "passes"])
def test_an_empty_batch_gives_gradients_of_0(results, shapes):
    floats = problem(batch=0, **shapes)
    got = results(lambda x: attend(x, REORDERED), floats)
    assert [x.shape for x in got[2:]] == [x.shape for x in floats.values()]
    assert not any(np.any(x) for x in got)


REFUSED = [
    ("relative_bias", np.zeros((4, 6), "float32"), ValueError, "odd"),
    ("relative_bias", np.zeros((2, 7), "float32"), ValueError, "heads or 1"),
    ("relative_bias", np.zeros(7, "float32"), ValueError, "2 dimensions"),
    ("relative_bias", np.zeros((4, 7), bool), TypeError, "real number"),
    ("bias", np.zeros((LENGTH, LENGTH), "float32"), ValueError, "4 dimensions"),
    ("bias", np.zeros((1, 1, LENGTH, 1), "float32"), ValueError, "k_len"),
    ("bias", np.zeros((1, 1, 1, LENGTH), "float16"), TypeError, "like q"),
    ("bias", VISIBLE[None, None], TypeError, "as `mask`"),
    ("sink_logits", np.zeros(1, "float32"), ValueError, r"\[4\], got \[1\]"),
    ("sink_logits", np.zeros((1, 4), "float32"), ValueError, r"got shape \[1, 4\]"),
    ("sink_logits", 0.0, ValueError, r"got shape \[\]"),
]


def test_what_is_refused_is_named(framework):
    floats = {name: framework.tensor(x) for name, x in problem().items()}
    for name, value, error, message in REFUSED:
        with pytest.raises(error, match=f"^{name} must .*{message}"):
            attend(floats | {name: framework.tensor(value)}, REORDERED)
    with pytest.raises(ValueError, match="bias cannot be given with page_table"):
        attend(floats, **placed.PAGED.options)
    longer = {name: framework.tensor(x) for name, x in problem(length=LENGTH + 1).items()}
    with pytest.raises(ValueError, match=f"the layout's {LENGTH} queries"):
        attend(longer, REORDERED)


def unknown_shapes(function, floats):
    import tensorflow as tf

    return tf.function(function, input_signature=[dict.fromkeys(floats, tf.TensorSpec(None))])


@pytest.mark.parametrize("left_out", [{}, {"bias": None}], ids=["bias", "passes"])
def test_tensorflow_with_unknown_shapes(left_out):
    import tensorflow as tf

    function = unknown_shapes(lambda x: attend(x, REORDERED), problem(**left_out))
    for floats in (problem(**SHARED | left_out), problem(batch=1, length=21, **left_out)):
        assert_close(learned.in_tensorflow(function, floats), expected(floats))
    with pytest.raises(tf.errors.InvalidArgumentError, match="sink_logits"):
        function(problem(sink_logits=(1,), **left_out))


@pytest.mark.parametrize("jit", [False, True])
def test_tensorflow_with_a_bias_of_16_bits(jit):
    import tensorflow as tf

    floats = problem()
    floats |= {name: np.float16(floats[name]) for name in ("q", "k", "v", "bias")}
    d_out, d_lse = learned.upstream(floats)
    function = tf.function(lambda x: attend(x, REORDERED), jit_compile=jit)
    got = learned.in_tensorflow(function, floats, [np.float16(d_out), d_lse])
    assert [x.dtype for x in got[2:]] == [x.dtype for x in floats.values()]
    assert_close(got[:-1], expected(floats)[:-1], 2e-3)


def test_a_stored_saved_model():
    """It holds the gradient ops too, and is never written again: every release must open it."""
    import tensorflow as tf

    model, floats = tf.saved_model.load(str(ROOT / "tests/data/saved_learned_v1")), problem()
    assert_close(model.step(floats, list(learned.upstream(floats))), expected(floats))


@pytest.mark.parametrize(
    ("wanted", "ops"),
    [(["q"], ["Grad"]), (["q", "relative_bias"], ["TablesGrad"]), (["bias"], ["BiasGrad"])],
)
def test_only_the_wanted_gradients_are_computed(framework, results, monkeypatch, wanted, ops):
    from blocksparse._backends.ops import IN_SAMPLES, Op

    calls, gradients = [], Op.gradients

    def noting(self, wanted, inputs, run, sum_like):
        return gradients(self, wanted, inputs, lambda op: calls.append(op) or run(op), sum_like)

    monkeypatch.setattr(Op, "gradients", noting)
    floats = problem(length=24, sink_logits=None)
    given = {name: framework.tensor(x) for name, x in floats.items()}
    got = results(
        lambda x: attend(given | x), {x: floats[x] for x in wanted}, learned.upstream(floats)
    )
    want = dict(zip(floats, expected(floats)[2:], strict=True))
    assert_close(got[2:], [want[name] for name in wanted])
    assert calls == [IN_SAMPLES + op for op in ops]


def test_a_graph_computes_no_gradient_of_constant_slopes_unless_it_is_used():
    import tensorflow as tf

    floats = problem(relative_bias=None, sink_logits=None)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = {name: tf.constant(x) for name, x in floats.items()}
        seeds = [*map(tf.constant, learned.upstream(floats))]
        gradients = tf.gradients(list(attend(given)), list(given.values()), seeds)
        assert_close(session.run(gradients), expected(floats)[2:])
    assert gradients[0].op.type == "BlocksparseAttentionGrad"


def test_one_graph_keeps_apart_passes_that_differ_in_their_order_alone():
    import tensorflow as tf

    floats = problem(length=64, sink_logits=None, **ONLY_SINKS)
    texts = ["strided(8)", "block_diagonal(8)"]
    layouts = [reordered(bs.patterns.parse(x), 64, block_size=8) for x in texts]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        got = session.run([attend(floats, layout) for layout in layouts])
    assert_close(got, [expected(floats, layout.to_mask())[:2] for layout in layouts])


def test_the_transformer_takes_them_on_joined_heads():
    floats = problem(bias=None)
    repeated = {"q": floats["q"], **{name: floats[name].repeat(2, 2) for name in "kv"}}
    joined = {name: x.reshape(2, LENGTH, -1) for name, x in repeated.items()}
    out = bs.BlocksparseTransformer(REORDERED, heads=4).attention(**floats | joined)
    assert_close(out, expected(floats)[0].reshape(2, LENGTH, -1))


def test_a_keras_layer_keeps_the_order_in_its_config():
    from blocksparse.keras import BlocksparseAttention

    layer = BlocksparseAttention(2, 4, REORDERED)
    again = BlocksparseAttention.from_config(layer.get_config())
    assert again._layout.num_computed == REORDERED.num_computed < PLAIN.num_computed
    plain, x = BlocksparseAttention(2, 4, PLAIN), problem()["q"][:, :, 0]
    plain(x), again(x)
    again.set_weights(plain.get_weights())
    assert_close(again(x), plain(x))


MAPPED = [["q"], ["q", "k", "v", "bias"], ["bias"], ["relative_bias", "sink_logits"]]


@pytest.mark.parametrize("bias_batch", [1, 2])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_gradients_for_each_element_of_vmap(library, bias_batch):
    module = pytest.importorskip(library)
    transforms, tensor = (module, np.asarray) if library == "jax" else (module.func, module.tensor)
    first, second = (problem(length=24, seed=n, bias=(bias_batch, 4, 24, 24)) for n in (0, 1))

    def results(*floats):
        outputs, pull = transforms.vjp(lambda *x: attend(dict(zip(first, x, strict=True))), *floats)
        return [*outputs, *pull(tuple(map(tensor, learned.upstream(first))))]

    function = module.jit(results) if library == "jax" else results
    for mapped in MAPPED if library == "torch" else MAPPED[:2]:
        other = first | {name: second[name] for name in mapped}
        given = [np.stack([x, other[name]]) if name in mapped else x for name, x in first.items()]
        axes = tuple(0 if name in mapped else None for name in first)
        got = transforms.vmap(function, axes)(*map(tensor, given))
        assert_close(got, [*map(np.stack, zip(expected(first), expected(other), strict=True))])


@pytest.mark.parametrize("left_out", [{}, {"bias": None}], ids=["bias", "passes"])
def test_jax_with_symbolic_shapes(left_out):
    jax = pytest.importorskip("jax")
    pytest.importorskip("jax.export")

    floats = problem(**left_out)
    batch, length = jax.export.symbolic_shape("batch, length")
    specs = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in floats.items()}
    if "bias" in floats:
        specs["bias"] = jax.ShapeDtypeStruct((1, 4, length, length), "float32")
    for name in "qkv":
        specs[name] = jax.ShapeDtypeStruct((batch, length, *floats[name].shape[2:]), "float32")
    seeds = [
        jax.ShapeDtypeStruct((batch, length, *x.shape[2:]), "float32")
        for x in learned.upstream(floats)
    ]

    def step(given, seeds):
        return learned.in_jax(lambda x: attend(x, REORDERED), {x: given[x] for x in floats}, seeds)

    ours = [jax.export.DisabledSafetyCheck.custom_call("blocksparse")]
    program = jax.export.export(jax.jit(step), disabled_checks=ours)(specs, seeds)
    assert_close(program.call(floats, list(learned.upstream(floats))), expected(floats))
