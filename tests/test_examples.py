import re
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch

import blocksparse as bs
from examples import distributed, recall
from tests.support.oracle import assert_close
from tests.support.processes import ROOT, run


@pytest.mark.parametrize("split", ["batch", "sequence"])
def test_two_workers_give_the_gradients_of_one_process(split, tmp_path):
    run(sys.executable, distributed.__file__, split, "--steps", 2, "--output", tmp_path / "g.npy")
    weights = tf.Variable(distributed.initial_weights())
    with tf.GradientTape() as tape:
        loss = distributed.loss_of(weights, distributed.whole_input())
    assert_close(np.load(tmp_path / "g.npy"), tape.gradient(loss, weights))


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


@pytest.mark.slow
def test_top_blocks_recall_what_a_window_cannot():
    printed = run(sys.executable, recall.__file__).stdout
    accuracies = dict(re.findall(r"(\w+): accuracy ([\d.]+)%", printed))
    assert float(accuracies["window"]) < 5 and float(accuracies["top_blocks"]) > 90


@pytest.mark.slow
def test_the_server_prints_what_python_does(tmp_path):
    done = run(
        ROOT / "examples/serve/run.sh", tmp_path, "Sparse attention, served.", PYTHON=sys.executable
    )
    in_python, in_cpp = (np.array(line.split(), float) for line in done.stdout.splitlines())
    assert in_python.shape == (8,)
    assert_close(in_cpp, in_python)
    assert "libpython" not in run("ldd", tmp_path / "serve").stdout
    assert bs.Layout.load(tmp_path / "model/assets/layout.npz").metadata["vocabulary"][0] == "a"


@pytest.mark.slow
def test_gpt2_gives_the_logits_of_transformers(tmp_path):
    from examples import gpt2_long

    tokens = np.random.default_rng(0).integers(0, 50257, (1, 150), np.int32)
    np.save(tmp_path / "tokens.npy", tokens)
    code = (
        "import numpy as np, torch, transformers\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained('{gpt2_long.MODEL}')\n"
        "np.save('logits.npy', model(torch.tensor(np.load('tokens.npy'))).logits.detach())"
    )
    run(sys.executable, "-c", code, cwd=tmp_path)
    got = gpt2_long.build(gpt2_long.load_weights(), "causal")(tokens)
    np.testing.assert_allclose(got, np.load(tmp_path / "logits.npy"), rtol=0, atol=1e-3)
    assert run(sys.executable, gpt2_long.__file__, "--windows", 1).stdout.count("perplexity") == 2
