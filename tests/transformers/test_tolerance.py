"""A tolerance in a model: where it applies, its bound, and what gradients get."""

import pickle

import pytest
import torch

from blocksparse._transformers.calls import call
from blocksparse.transformers import register, summary
from tests.transformers import tiny
from tests.transformers.test_like_eager import encoder_decoder
from tests.transformers.tiny import STREAMING, TOKENS, assert_close, generated, with_gradients

TOLERANCE = 0.1
LONG = torch.randint(2, 40, (1, 2048), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def stock():
    """Its scores are spread widely, so that few keys hold most of the weight."""
    return tiny.model(num_hidden_layers=1, initializer_range=0.4)


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of the op."""
    made, attention = [], call.attention

    def note(**arguments):
        made.append(arguments)
        return attention(**arguments)

    monkeypatch.setattr(call, "attention", note)
    return made


def tolerances(calls):
    return [x.get("tolerance", 0) for x in calls]


def heads_of(model, **inputs):
    """The attention's output, `[batch, length, heads, 8]`."""
    found, module = [], model.model.layers[0].self_attn.o_proj
    with module.register_forward_pre_hook(lambda _, x: found.append(x[0].unflatten(2, (-1, 8)))):
        model(LONG, **inputs)
    return found[0]


@pytest.mark.parametrize(
    "options", [{}, {"pattern": "window(1800, 0)"}, {"top_blocks": 28}], ids=str
)
@torch.no_grad()
def test_keys_are_left_out_within_the_bound(stock, options, calls):
    got = heads_of(tiny.ours(stock, tolerance=TOLERANCE, **options))
    want = heads_of(tiny.ours(stock, **options) if options else tiny.exact(stock))
    error, largest = (got - want).norm(dim=3).max(), calls[0]["v"].norm(dim=3).max()
    assert calls[0]["tolerance"] == TOLERANCE and error <= 2 * TOLERANCE * largest
    if "top_blocks" not in options:  # the op computes a short selection whole
        assert error > 1e-3 * largest


def test_a_plain_call_in_eval_takes_the_tolerance_and_can_be_differentiated(stock):
    model, exact = tiny.ours(stock, tolerance=TOLERANCE), tiny.exact(stock)
    got, want = heads_of(model), heads_of(exact)
    with torch.no_grad():
        assert torch.equal(got, heads_of(model))
    assert not torch.allclose(got, want.float(), atol=1e-2)
    weights = torch.randn(got.shape, generator=torch.Generator().manual_seed(0))
    gradients = [
        torch.autograd.grad((out * weights).sum(), x.get_input_embeddings().weight)
        for x, out in ((model, got), (exact, want))
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("kind", ["gpt_oss", "t5"])
def test_sinks_and_position_biases_get_their_gradients_in_eval(kind):
    stock = encoder_decoder(kind) if kind == "t5" else tiny.model(kind)
    inputs = {"decoder_input_ids": TOKENS} if kind == "t5" else {}
    got, want = (
        with_gradients(x, x(TOKENS, **inputs).logits)
        for x in (tiny.ours(stock, tolerance=1e-6), tiny.exact(stock))
    )
    assert_close(got, want)


def test_training_is_exact(stock, calls):
    model, exact = tiny.ours(stock, tolerance=TOLERANCE).train(), tiny.exact(stock)
    assert_close(*(with_gradients(x, x(LONG).logits) for x in (model, exact)))
    with torch.no_grad():  # as in the first run of a reentrant checkpoint
        model(TOKENS)
    assert tolerances(calls) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_compiled_call_is_exact_if_it_has_gradients(stock, has_gradients):
    torch.compiler.reset()
    model = tiny.ours(stock, tolerance=TOLERANCE)
    with torch.set_grad_enabled(has_gradients):
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(LONG, use_cache=False)
        assert_close(got.logits, (tiny.exact(stock) if has_gradients else model)(LONG).logits)


@pytest.mark.parametrize(("pattern", "start"), [(None, "exact:"), (STREAMING, f"{STREAMING};")])
def test_the_summary_says_that_training_does_not_use_it(stock, pattern, start, tmp_path):
    model = tiny.ours(stock, pattern, tolerance=0.1).train()
    assert set(summary(model).values()) == {f"{start} tolerance=0.1 applies only in eval()"}
    model.save_pretrained(tmp_path)
    (text,) = summary(type(model).from_pretrained(tmp_path)).values()
    assert text.endswith("tolerance=0.1")


def test_generating_takes_it_at_each_step(stock, calls):
    got = generated(tiny.ours(stock, tolerance=1e-6), TOKENS, tiny.REAL)
    assert tolerances(calls) == [1e-6] * 5
    assert_close(got, generated(tiny.exact(stock), TOKENS, tiny.REAL))


@pytest.mark.parametrize(
    ("options", "of_decoder", "of_others"),
    [
        ({}, "tolerance=0.1", "tolerance=0.1"),
        ({"pattern": STREAMING}, f"{STREAMING}, tolerance=0.1", "tolerance=0.1"),
        (
            {"modules": "decoder.*.SelfAttention"},
            "tolerance=0.1",
            "exact: modules does not name it",
        ),
    ],
)
@torch.no_grad()
def test_every_module_takes_it_unless_modules_says_otherwise(options, of_decoder, of_others, calls):
    model = tiny.ours(encoder_decoder("t5"), tolerance=TOLERANCE, **options)
    model(TOKENS, decoder_input_ids=TOKENS)
    texts = list(summary(model).values())
    assert texts == [of_others] * 2 + [of_decoder, of_others] * 2
    assert tolerances(calls) == [TOLERANCE * ("tolerance" in x) for x in texts]


@pytest.mark.parametrize("options", [{}, {"top_blocks": 28}])
@torch.no_grad()
def test_it_is_saved_and_pickled(stock, options, tmp_path):
    model = tiny.ours(stock, tolerance=TOLERANCE, **options)
    want, texts, data = model(LONG).logits, summary(model), pickle.dumps(model)
    model.save_pretrained(tmp_path)
    register(model.config._attn_implementation, **options)
    for again in type(model).from_pretrained(tmp_path), pickle.loads(data):
        assert summary(again) == texts and torch.equal(again(LONG).logits, want)


def test_it_does_not_hide_that_a_model_would_ignore_the_setting():
    with pytest.raises(ValueError, match="its layer has no pattern"):
        tiny.ours(tiny.model(), lambda _: None, tolerance=TOLERANCE)
    with pytest.raises(ValueError, match="AttentionInterface"):
        tiny.ours(tiny.model("mpnet", tiny.transformers.AutoModel), tolerance=TOLERANCE)


@pytest.mark.parametrize("bad", [-0.1, 1, float("nan"), "0.1"])
def test_a_bad_tolerance_is_named(bad):
    with pytest.raises((TypeError, ValueError), match="tolerance"):
        register("x", tolerance=bad)
