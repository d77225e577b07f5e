import sys

import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from examples import distributed
from tools.cases.oracle import assert_close
from tools.harness.processes import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("split", ["batch", "sequence"])
def test_two_workers_give_the_gradients_of_one_process(split, tmp_path):
    run(sys.executable, distributed.__file__, split, "--steps", 2, "--output", tmp_path / "g.npy")
    weights = tf.Variable(distributed.initial_weights())
    with tf.GradientTape() as tape:
        loss = distributed.loss_of(weights, distributed.whole_input())
    assert_close(np.load(tmp_path / "g.npy"), tape.gradient(loss, weights))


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
