import sys

import numpy as np
import pytest

import blocksparse as bs
from tools.cases.oracle import assert_close
from tools.harness.processes import ROOT, run


@pytest.mark.slow
@pytest.mark.parametrize("split", ["batch", "sequence"])
def test_two_workers_have_the_losses_of_one(split):
    pytest.importorskip("torch")
    lines = run(sys.executable, "examples/distributed.py", split, "--steps", 6).stdout.splitlines()
    _, of_one, of_two = np.loadtxt(lines[1:]).T
    assert len(of_one) == 6 and of_one[-1] < of_one[0] - 0.1
    assert_close(of_two, of_one, 1e-5)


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
