"""The recipes of the manual, against the same models with their own attention and a mask."""

import copy

import numpy as np
import pytest

from tools.cases.pages import examples
from tools.harness.processes import ROOT

pytestmark = pytest.mark.slow
torch, jax, flax, _ = map(pytest.importorskip, ("torch", "jax", "flax", "diffusers"))


@pytest.fixture(scope="module")
def page():
    names = {"__name__": "page"}
    torch.manual_seed(0)
    exec("\n".join(examples(ROOT / "docs/stand-ins.md")), names)
    return names


def test_diffusers(page):
    model, visible = page["transformer"], torch.tensor(page["layout"].to_mask())
    assert page["layout"]._passes

    def narrow(_, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] & visible}

    blocks = *model.transformer_blocks, *model.single_transformer_blocks
    for block in blocks:
        block.attn.set_processor(page["HunyuanVideoAttnProcessor2_0"]())
    assert (model(**page["inputs"]).sample - page["noise"]).abs().max() > 1e-2
    for block in blocks:
        block.attn.register_forward_pre_hook(narrow, with_kwargs=True)
    torch.testing.assert_close(page["noise"], model(**page["inputs"]).sample)


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_multihead_attention(page, needs_gradients):
    sparse, x = copy.deepcopy(page["encoder_layer"]).eval(), torch.randn(2, 256, 64)
    stock = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    stock.load_state_dict(sparse.state_dict())
    hidden = ~torch.tensor(sparse.self_attn.layout.to_mask()[0])
    padding = torch.arange(256) >= torch.tensor([[256], [250]])
    noise = (torch.rand(8, 256, 256) < 0.3) & ~torch.eye(256, dtype=bool)
    with torch.set_grad_enabled(needs_gradients):
        torch.testing.assert_close(sparse(x), stock(x, hidden))
        torch.testing.assert_close(sparse(x, noise, padding), stock(x, hidden | noise, padding))
        got = sparse.self_attn(x, x, x, padding, attn_mask=noise)[0]
        want = stock.self_attn(x, x, x, padding, attn_mask=hidden | noise)[0]
        torch.testing.assert_close(got, want)


def test_flax(page):
    (i, j), parameters = np.indices((8, 8)), {"params": page["variables"]["params"]}
    stock = jax.jit(flax.linen.MultiHeadDotProductAttention(4).apply)
    want = stock(parameters, page["tokens"][:, :8], mask=(j <= i) & (j > i - 4))
    np.testing.assert_allclose(np.concatenate(page["outputs"], 1), want, atol=1e-5)
    dropping = page["decoder"].clone(decode=False, dropout_rate=0.1, deterministic=False)
    with pytest.raises(ValueError, match="no dropout"):
        dropping.apply(parameters, page["tokens"], rngs={"dropout": jax.random.key(0)})
