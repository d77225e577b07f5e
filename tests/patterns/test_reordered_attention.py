"""Attention over the planner's passes against dense float64."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from tools.cases.reordering import reordered

torch = pytest.importorskip("torch")


def with_gradients(attend, tensors):
    *inputs, upstream = (x.clone().requires_grad_() for x in tensors)
    out = attend(*inputs)
    return [x.detach().double() for x in (out, *torch.autograd.grad(out, inputs, upstream))]


@pytest.mark.parametrize("missing", [0, 23])
@pytest.mark.parametrize(
    ("text", "q_len", "k_len", "size"),
    [
        ("causal & (window(9, 0) | strided(12) | sinks(1))", 250, 300, 8),
        ("causal & per_head(fixed(64, 4), strided(16) & ~window(16, 16))", 400, 400, 16),
        ("neighborhood((20, 22), 5, dilation=(1, 2), prefix=2) | global_tokens(2)", 442, 442, 16),
        ("neighborhood((4, 14, 14), (2, 7, 7), border=shift, stride=(2, 7, 7))", 700, 784, 64),
        ("strided(16) & ~sinks(100) | random_blocks(1, 32) & ~sinks(64)", 512, 512, 32),
    ],
)
def test_results_and_gradients(text, q_len, k_len, size, missing):
    layout = reordered(P.parse(text), q_len, k_len, block_size=size)
    assert layout._passes
    queries, keys = q_len - missing, k_len - missing
    visible = torch.tensor(layout.to_mask()[:, :queries, :keys])
    random = np.random.default_rng(0)
    tensors = [
        torch.tensor(random.normal(size=(1, n, 2, 16))) for n in (queries, keys, keys, queries)
    ]

    def dense(q, k, v):
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) / 4).exp() * visible
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-100)
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    want = with_gradients(dense, tensors)
    unread = ~layout.to_blocks().any(axis=(0, 1)).repeat(size)[:keys]
    tensors[1][:, unread] = tensors[2][:, unread] = np.nan
    got = with_gradients(lambda *x: bs.attention(*x, layout), [x.float() for x in tensors])
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5)
