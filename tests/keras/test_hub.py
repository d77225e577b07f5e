"""Runs hub_models.py on KerasHub, with the newest Keras that it can import."""

import sys

import pytest

from tools.harness.processes import run

pytestmark = pytest.mark.slow
# Its other requirements are for tokenizers and downloads, or come with the `peers` extra.
PACKAGES = "keras-hub==0.32.0", "keras==3.15.1"


def test_keras_hubs_models(tmp_path):
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"
    run(*pip, "--target", tmp_path, *PACKAGES)
    run(sys.executable, "-m", "pytest", "-q", "tests/keras/hub_models.py", PYTHONPATH=tmp_path)
