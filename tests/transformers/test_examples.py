import re
import sys

import numpy as np
import pytest
import torch

from examples import recall, sparse_model
from tests.transformers import tiny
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


def test_the_share_of_keys_that_a_window_keeps():
    model, length = tiny.model(num_hidden_layers=16, head_dim=64), 256
    tokens, names = (
        tiny.TOKENS[:1].repeat(1, 6)[:, :length],
        sparse_model.implementations([], [4], 16),
    )
    results = sparse_model.compared(model, names, tokens, 1)
    i, j = np.ogrid[:length, :length]
    share = ((j <= i) & ((i - j <= 32) | (j < 4))).sum() / (j <= i).sum()
    assert results["window(32, 0) | sinks(4)"].kept == pytest.approx(share, abs=0.02)
    assert results["exact"].kept == 1 and abs(results["exact"].divergence) < 1e-5


def test_the_divergence_is_from_the_exact_predictions():
    exact, other = torch.tensor([[[0.5, 0.5]] * 3, [[0.9, 0.1]] * 3]).log()
    assert sparse_model.divergence(exact, other) == pytest.approx(np.log(0.5 / 0.3))


@pytest.mark.slow
def test_a_tolerance_loses_least_in_a_real_model(tmp_path):
    options = "--new-tokens", 2, "--tolerances", 0.05, "--chart", tmp_path / "chart.png"
    printed = run(sys.executable, sparse_model.__file__, *options).stdout
    rows = [line.split() for line in printed.splitlines()[-3:]]
    tolerance, top, window = (float(row[-4]) for row in rows)
    assert 0 < tolerance < 0.01 < top < window
    assert float(rows[0][-5].rstrip("%")) < 75 and (tmp_path / "chart.png").stat().st_size > 0
