"""Runs the JAX tests on the oldest version that pyproject.toml declares."""

import re
import sys

import pytest

from tools.harness.processes import ROOT, python, run

pytestmark = pytest.mark.slow
pytest.importorskip("jax")  # the old one borrows its dependencies


def test_the_oldest_jax(tmp_path):
    (oldest,) = set(re.findall(r'"jax>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    packages = [f"{name}=={oldest}" for name in ("jax", "jaxlib")]
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "jax", *packages
    )
    environment = {
        "PYTHONPATH": tmp_path / "jax",
        "BLOCKSPARSE_CACHE_DIR": tmp_path / "cache",
        "JAX_PLATFORMS": "cpu",
    }
    version = python("import jax; print(jax.__version__)", **environment).stdout.strip()
    assert version in (oldest, f"{oldest}.0")
    tests = [f"tests/backends/jax/test_{name}.py" for name in ("attention", "devices", "private")]
    run(sys.executable, "-m", "pytest", "-q", *tests, "-k", "not keras", **environment)
