"""Models that choose their own keys, or have a sink for each token, give what `eager` gives."""

import pytest
import torch
import transformers

from blocksparse.transformers import summary
from tests.transformers import tiny, zoo
from tests.transformers.test_like_eager import PACKED, check
from tests.transformers.tiny import LENGTH, REAL, TOKENS, assert_close, with_gradients

# Many heads, since an indexer's scores tie at 0 where all of them fall below its ReLU.
_DEEPSEEK = {"index_topk": 12, "index_head_dim": 16, "index_n_heads": 32}
_QWEN = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 12}
_QWEN |= {"indexer_compress_ratio": 4, "layer_types": ["indexed_attention"] * 2}
_SHARED = {"indexer_types": ["full", "shared"]}
MODELS = {
    "deepseek_v32": _DEEPSEEK,
    "qwen4_text": _QWEN,
    "glm_moe_dsa": _DEEPSEEK | _SHARED,
    "inkling2_text": {
        **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 8},
        **{"sliding_window_size": 9, "rel_extent": 9, "unpadded_vocab_size": 40},
        "layer_types": ["hybrid_sliding", "hybrid"],
    },
}
MORE_MODELS = {
    "axk2": _DEEPSEEK,
    "hy_v4": _DEEPSEEK | _SHARED,
    "mistral_large4_text": _DEEPSEEK | _SHARED,
    "qwen4_moe_text": _QWEN,
    "glm5_next_text": _DEEPSEEK
    | {"index_kpool": 4, "qk_rope_head_dim": 0, "layer_types": ["indexed_attention"] * 2},
    "dots3_note_text": _DEEPSEEK,
    "deepseek_v4": _DEEPSEEK,
}


@pytest.fixture(autouse=True)
def masks_that_fit_float32(monkeypatch):
    """The softmax of `eager` is in float32, where float64's least value would make padding NaN."""
    finfo = torch.finfo
    monkeypatch.setattr(torch, "finfo", lambda x: finfo(torch.float32 if x == torch.float64 else x))


def model(kind, **options):
    config = zoo.config_of(kind, **options)
    return zoo.build(config, "eager").requires_grad_()


def deepseek():
    return model("deepseek_v32", **_DEEPSEEK)


def minimax(block_size):
    sizes = {"index_n_heads": 2, "num_key_value_heads": 2, "index_head_dim": 8}
    sizes |= {"index_block_size": block_size, "index_topk_blocks": 2, "dense_intermediate_size": 8}
    sizes |= {"mlp_layer_types": ["dense"] * 2}
    return model("minimax_m3_vl_text", **sizes, layer_types=["full_attention", "indexed_attention"])


def trained_and_continued(model, tokens=TOKENS, real=REAL):
    """A padded batch with its gradients, and then its end from each kind of cache."""
    results = [*with_gradients(model, model(tokens, attention_mask=real)[0][real.bool()])]
    length = tokens.shape[1]
    static = transformers.StaticCache(model.config, length + 5)
    with torch.no_grad():
        for cache in transformers.DynamicCache(config=model.config), static:
            for first, past in (0, length - 9), (length - 9, length - 1), (length - 1, length):
                step = model(tokens[:, first:past], attention_mask=real[:, :past], cache=cache)
                results.append(step[0][:, -1])
    return results


@pytest.mark.parametrize(
    "kind", [*MODELS, *(pytest.param(x, marks=pytest.mark.slow) for x in MORE_MODELS)]
)
def test_like_eager(kind):
    check(model(kind, **(MODELS | MORE_MODELS)[kind]), trained_and_continued)


@pytest.mark.parametrize("block_size", [4, 16, 24, 128])
def test_block_indices(block_size):
    """The op's own blocks have 8 to 64 keys."""
    tokens = torch.randint(2, 40, (2, 3 * block_size + 21), generator=torch.manual_seed(0))
    real = torch.ones_like(tokens)
    real[1, :3] = real[1, 9:11] = 0
    check(minimax(block_size), lambda x: trained_and_continued(x, tokens, real))


@torch.no_grad()
def test_packed_documents_stay_apart():
    bounds = torch.tensor([0, 14, LENGTH], dtype=torch.int32)
    packed = {"position_ids": PACKED[:1], "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    changed = torch.cat([TOKENS[1:, :14], TOKENS[:1, 14:]], 1)
    for stock in deepseek(), minimax(64):
        ours = tiny.ours(stock)
        want = tiny.exact(stock)(TOKENS[:1, 14:])[0]
        for tokens in TOKENS[:1], changed:
            assert_close(ours(tokens, **packed, use_cache=False)[0][:, 14:], want)


@torch.no_grad()
def test_indices_hide_keys_that_the_models_own_mask_shows():
    stock, own = tiny.model(), torch.arange(LENGTH)[:, None]
    indices = (own - torch.tensor([0, 3, -2])).expand(2, -1, -1)
    want = tiny.exact(stock)(TOKENS, tiny.additive((own == own.T) | (own - 3 == own.T)))
    assert_close(tiny.ours(stock)(TOKENS, indices=indices).logits, want.logits)
    with pytest.raises(ValueError, match=r"indices must be integers \[2, 45, count\].*\[45, 3\]"):
        tiny.ours(stock)(TOKENS, indices=indices[0])


@torch.no_grad()
def test_a_pattern_leaves_such_a_module_as_it_is():
    ours = tiny.ours(stock := minimax(16), "window(44, 0)")
    assert list(summary(ours).values()) == ["window(44, 0)", "exact: it chooses its own keys"]
    assert_close(ours(TOKENS)[0], tiny.exact(stock)(TOKENS)[0])
    with pytest.raises(ValueError, match=r"no attention module.* it chooses its own keys"):
        tiny.ours(model("glm_moe_dsa", **MODELS["glm_moe_dsa"]), "window(5, 0)")(TOKENS)


@pytest.mark.parametrize("options", [{"pattern": "window(44, 0)"}, {"top_blocks": 6}])
def test_each_tokens_sink_counts_under_a_setting_that_hides_nothing(options):
    stock = model("inkling2_text", **MODELS["inkling2_text"])
    got, want = (
        x(TOKENS, attention_mask=REAL)[0][REAL.bool()]
        for x in (tiny.ours(stock, block_size=8, **options), tiny.exact(stock))
    )
    assert_close(got, want)
