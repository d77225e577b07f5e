import re
import sys

import numpy as np
import pytest
import torch

from examples import recall, sparse_model
from tools.harness.processes import run


@pytest.mark.parametrize("attend", [recall.in_top_blocks, recall.in_window])
@torch.no_grad()
def test_no_output_of_the_recalling_decoder_depends_on_a_later_token(attend):
    torch.manual_seed(0)
    model, rng = recall.Decoder(attend), np.random.default_rng(0)
    (tokens, _), (others, _) = (recall.samples(rng, 2, 256) for _ in range(2))
    logits, _ = model(tokens)
    for end in 1, 43, 64, 133, 250:
        changed, _ = model(torch.cat([tokens[:, :end], others[:, end:]], 1))
        assert torch.equal(changed[:, :end], logits[:, :end])
        assert not torch.equal(changed[:, end:], logits[:, end:])


@pytest.mark.exhaustive
def test_top_blocks_recall_what_a_window_cannot():
    printed = run(sys.executable, recall.__file__).stdout
    accuracies = dict(re.findall(r"(\w+): accuracy ([\d.]+)%", printed))
    assert float(accuracies["window"]) < 5 and float(accuracies["top_blocks"]) > 90


def test_a_share_of_the_causal_blocks():
    count = sparse_model.blocks_for_share(0.25, 2048, 16)
    shares = [
        np.minimum(np.arange(1, 129), n).sum() / np.tri(128).sum() for n in (count, count + 1)
    ]
    assert shares[0] <= 0.25 < shares[1]


@pytest.mark.slow
def test_top_blocks_lose_less_than_a_window_in_a_real_model():
    printed = run(sys.executable, sparse_model.__file__, "--new-tokens", 2).stdout
    dense, window, top = (float(line.split()[-3]) for line in printed.splitlines()[-3:])
    assert 1 < dense < 4 and abs(top - dense) < 0.1 and top < window
