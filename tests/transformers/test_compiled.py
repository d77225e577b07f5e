"""A model's forward as one graph, from its first call on."""

import pytest
import torch
from transformers import masking_utils

from tests.transformers import test_indexed, tiny
from tests.transformers.tiny import REAL, STREAMING, TOKENS, assert_close, generated, with_gradients


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled(model, backend="eager"):
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_training_step_under_a_pattern(backend):
    stock = tiny.model(num_hidden_layers=1)
    model, exact = compiled(tiny.ours(stock, STREAMING, 8), backend), tiny.exact(stock)
    want = exact(TOKENS, attention_mask=tiny.additive(tiny.streaming(tiny.LENGTH))).logits
    got = model(TOKENS, use_cache=False).logits
    assert_close(with_gradients(model, got), with_gradients(exact, want))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"block_size": 16, "top_blocks": 3}])
@torch.no_grad()
def test_a_models_own_window_at_several_lengths_with_no_dense_mask(options, monkeypatch):
    stock = tiny.model("gemma2")
    model = compiled(tiny.ours(stock, **options))
    for length in 45, 31, 38:
        tokens, real = TOKENS[:, :length], REAL[:, :length]
        want = tiny.exact(stock)(tokens, attention_mask=real).logits
        with monkeypatch.context() as patch:
            patch.setattr(masking_utils, "sdpa_mask", None)
            got = model(tokens, attention_mask=real).logits
        assert_close(got[real.bool()], want[real.bool()])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["indices", "block_indices"])
@torch.no_grad()
def test_a_model_that_chooses_its_own_keys(kind):
    stock = test_indexed.minimax(16) if kind == "block_indices" else test_indexed.deepseek()
    got, want = (
        x(TOKENS, attention_mask=REAL, use_cache=False)[0][REAL.bool()]
        for x in (compiled(tiny.ours(stock)), stock)
    )
    assert_close(got, want)


def test_generating_with_a_static_cache():
    stock = tiny.model(num_hidden_layers=1)
    model = compiled(tiny.ours(stock, "window(8, 0)", 8))
    want = generated(tiny.exact(tiny.model("mistral", num_hidden_layers=1)), TOKENS, REAL)
    assert_close(generated(model, TOKENS, REAL, cache_implementation="static"), want)


SETTINGS = [{}, {"pattern": STREAMING}, {"top_blocks": 3}]


def batch(length):
    """With padding between the tokens of one sample."""
    tokens = TOKENS.repeat(1, 30)[:, :length].clone()
    real = torch.ones_like(tokens)
    real[1, 5:16] = 0
    return {"input_ids": tokens, "attention_mask": real}


def assert_same_at_real_tokens(got, want, length):
    real = batch(length)["attention_mask"].bool()
    assert_close(*(x(**batch(length), use_cache=False).logits[real] for x in (got, want)))


@pytest.mark.slow
@pytest.mark.parametrize("options", SETTINGS)
@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_export_for_a_range_of_lengths(options, strict):
    model = tiny.ours(tiny.model(num_hidden_layers=1), block_size=8, **options)
    lengths = {1: torch.export.Dim("length", min=20, max=2048)}
    program = torch.export.export(
        model,
        (),
        batch(45) | {"use_cache": False},
        dynamic_shapes={"input_ids": lengths, "attention_mask": lengths, "use_cache": None},
        strict=strict,
    )
    values = [x.meta.get("val") for x in program.graph.nodes if "expand" not in x.name]
    shapes = [x.shape for x in values if isinstance(x, torch.Tensor)]
    assert max(sum(isinstance(n, torch.SymInt) for n in shape) for shape in shapes) == 1  # no mask
    for length in 45, 1100:
        assert_same_at_real_tokens(program.module(), model, length)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("options", SETTINGS)
@torch.no_grad()
def test_one_graph_for_a_declared_range_of_lengths(kind, options):
    model = tiny.ours(tiny.model(kind, num_hidden_layers=1), block_size=8, **options)
    whole, first = torch.compile(model, fullgraph=True, backend="eager"), batch(45)
    for x in first.values():
        torch._dynamo.mark_dynamic(x, 1, min=20, max=2048)
    whole(**first, use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in 30, 1100:
            assert_same_at_real_tokens(whole, model, length)
