"""How many sequences packed documents declare, since a GPU has thread blocks for each."""

import contextlib
from unittest import mock

import pytest
import torch
from transformers import masking_utils

from blocksparse._backends.torch import calls
from blocksparse._transformers.masks import documents
from tests.backends.torch.test_eager import Watching
from tests.transformers import tiny
from tests.transformers.tiny import LENGTH, STREAMING, TOKENS, assert_close

LAYERS = 3


def packed(*lengths):
    """One sample's keywords, for each way to say where its documents lie."""
    positions = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    flash = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return {
        "position_ids": {**positions, "use_cache": False},
        "cu_seq_lens": {**positions, **flash},
        "both": {**positions, **flash, "use_cache": False},
        "dense mask": {**positions, "attention_mask": (ids[:, None] == ids).tril()[None, None]},
    }


def each_alone(stock, *lengths):
    exact, texts = tiny.exact(stock), TOKENS[:1].split(lengths, 1)
    masks = [tiny.additive(tiny.streaming(n)) for n in lengths]
    return torch.cat([exact(x, m).logits for x, m in zip(texts, masks, strict=True)], 1)


@pytest.fixture
def stock():
    torch.compiler.reset()
    return tiny.model(num_hidden_layers=LAYERS)


@pytest.fixture
def declared(monkeypatch):
    """The sequences of each packed call."""
    counts, run = [], calls.run

    def counting(op, inputs, *others):
        if "q_bounds" in inputs:
            counts.append(len(inputs["q_bounds"]) - 1)
        return run(op, inputs, *others)

    monkeypatch.setattr(calls, "run", counting)
    return counts


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(documents, "_count", spy := mock.Mock(wraps=documents._count))
    return spy


def through_operators():
    return torch.autograd.profiler.profile()


@pytest.mark.parametrize("way", packed(LENGTH))
@torch.no_grad()
def test_few_documents_are_declared_and_seldom_counted(stock, declared, reads, way):
    model = tiny.ours(stock, STREAMING, 8)
    for lengths in (14, 31), (5, 20, 1, 19):
        with through_operators():
            got = model(TOKENS[:1], **packed(*lengths)[way]).logits
        assert_close(got, each_alone(stock, *lengths))
    first, second = (3, 7) if way == "both" else (2, 4)  # the two ways might not agree
    assert declared == [first] * LAYERS + [second] * LAYERS
    assert reads.call_count == {"cu_seq_lens": 0, "dense mask": 2 * LAYERS}.get(way, 2)


@torch.inference_mode()
def test_a_mask_that_is_edited_in_place_is_read_again(stock):
    model, keywords = tiny.ours(stock, STREAMING, 8), packed(14, 31)["dense mask"]
    model(TOKENS[:1], **keywords)
    for name, x in packed(5, 20, 20)["dense mask"].items():
        keywords[name].copy_(x)
    assert_close(model(TOKENS[:1], **keywords).logits, each_alone(stock, 5, 20, 20))


@pytest.mark.parametrize("why", ["compiled", "captured"])
@pytest.mark.parametrize(("way", "count"), [("cu_seq_lens", 3), ("both", LENGTH)])
@torch.no_grad()
def test_where_nothing_may_be_read(stock, declared, reads, why, way, count):
    model, context = tiny.ours(stock, STREAMING, 8), contextlib.nullcontext()
    if why == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        context = mock.patch.object(masking_utils, "is_tracing", return_value=True)
    with context, through_operators():
        got = model(TOKENS[:1], **packed(5, 20, 20)[way]).logits
    assert_close(got, each_alone(stock, 5, 20, 20))
    assert declared == [count] * LAYERS and not reads.called


@torch.no_grad()
def test_positions_may_cut_further_than_the_bounds(stock):
    model = tiny.ours(stock, STREAMING, 8)
    keywords = packed(25, 20)["both"] | packed(5, 20, 20)["position_ids"]
    assert_close(model(TOKENS[:1], **keywords).logits, each_alone(stock, 5, 20, 20))
    with Watching():
        assert_close(model(TOKENS[:1], **keywords).logits, each_alone(stock, 5, 20, 20))


def test_a_mask_may_change_after_a_step_in_which_some_layers_were_recomputed(stock):
    model, keywords = tiny.ours(stock, STREAMING, 8).train(), packed(14, 31)["dense mask"]
    model.gradient_checkpointing_enable()
    model.model.layers[0].gradient_checkpointing = False
    model(TOKENS[:1], **keywords, use_cache=False).logits.sum().backward()
    for name, x in packed(5, 20, 20)["dense mask"].items():
        keywords[name].copy_(x)
    got = model(TOKENS[:1].expand(2, -1), **keywords, use_cache=False).logits
    assert_close(got[1:].detach(), each_alone(stock, 5, 20, 20).detach())


@pytest.mark.parametrize("way", packed(LENGTH))
@pytest.mark.parametrize("options", [{}, {"pattern": STREAMING}, {"top_blocks": 3}])
@torch.no_grad()
def test_nan_in_a_document_stays_there(stock, way, options):
    model = tiny.ours(stock, block_size=8, **options)
    embeddings = model.get_input_embeddings()(TOKENS[:1])
    embeddings[:, 3] = torch.nan
    got = model(inputs_embeds=embeddings, **packed(5, 40)[way]).logits
    assert got[:, 3:5].isnan().all()
    assert_close(got[:, 5:], model(TOKENS[:1, 5:]).logits)
