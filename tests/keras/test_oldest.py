"""Runs the layer on the oldest version of Keras that pyproject.toml declares."""

import re
import sys

import pytest

from tools.harness.processes import ROOT, python, run

pytestmark = pytest.mark.slow
# The others take long, or need arguments that Keras's own layers gained later.
CHOSEN = [
    "tests/keras/test_private.py",
    "tests/keras/test_layer.py",
    "tests/keras/test_defaults.py",
    "tests/keras/test_positions.py::test_under_dense_masks_and_in_the_scores",
    "tests/keras/test_sparsify.py::test_a_nested_model_predicts_trains_and_loads",
    "tests/keras/test_as_stock.py::test_the_arguments_of_stock_layers",
    "tests/backends/tensorflow/test_stored_models.py::test_weights_file_version_1",
]


def test_the_oldest_keras(tmp_path):
    (oldest,) = set(re.findall(r'"keras>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"
    run(*pip, "--target", tmp_path, f"keras=={oldest}")
    code = (
        "import sys, keras, pytest\n"
        f"assert keras.__version__ in ('{oldest}', '{oldest}.0')\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    python(code, "-q", "-m", "not slow", *CHOSEN, PYTHONPATH=tmp_path)
