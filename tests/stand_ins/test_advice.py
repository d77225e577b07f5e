"""Errors about a layout name a way out, and that way gives the right result."""

import pytest

import blocksparse as bs

torch = pytest.importorskip("torch")
from torch.nn.attention.bias import causal_lower_right  # noqa: E402

from blocksparse.torch import scaled_dot_product_attention as ours  # noqa: E402

PATTERN = bs.patterns.window(31, 0)
Q, K, V = torch.randn(3, 1, 2, 100, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("is_causal", [False, True])
def test_decoding_with_a_square_layout(is_causal):
    q, layout = Q[:, :, -1:], PATTERN.layout(128)
    with pytest.raises(ValueError, match=r"q_offset.*causal_lower_right"):
        ours(q, K, V, is_causal=is_causal, layout=layout)
    want = (q.double() @ K[:, :, -32:].double().mT / 8**0.5).softmax(-1) @ V[:, :, -32:].double()
    got = ours(q, K, V, causal_lower_right(1, 100), is_causal=is_causal, layout=layout)
    torch.testing.assert_close(got, want.float())


@pytest.mark.parametrize(("lengths", "is_advised"), [((128, 32), True), ((128, 33), False)])
def test_a_block_size_in_the_place_of_k_len(lengths, is_advised):
    with pytest.raises(ValueError, match=f"the layout's {lengths[1]} keys, got 100") as error:
        ours(Q, K, V, layout=PATTERN.layout(*lengths))
    assert ("block_size=" in str(error.value)) == is_advised
