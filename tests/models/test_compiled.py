"""A model's forward as one graph, from its first call on."""

import pytest
import torch
from transformers import masking_utils

from tests.models import tiny
from tests.models.tiny import REAL, STREAMING, TOKENS, assert_close, generated, with_gradients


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
    monkeypatch.setattr(masking_utils, "eager_mask", None)
    for length in 45, 31, 38:
        tokens, real = TOKENS[:, :length], REAL[:, :length]
        got, want = (x(tokens, attention_mask=real).logits for x in (model, tiny.exact(stock)))
        assert_close(got[real.bool()], want[real.bool()])


def test_generating_with_a_static_cache():
    stock = tiny.model(num_hidden_layers=1)
    model = compiled(tiny.ours(stock, "window(8, 0)", 8))
    want = generated(tiny.exact(tiny.model("mistral", num_hidden_layers=1)), TOKENS, REAL)
    assert_close(generated(model, TOKENS, REAL, cache_implementation="static"), want)
