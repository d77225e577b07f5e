"""The PyTorch tests on the oldest version that the package declares, from conda-forge."""

import re
import shutil
import sys

import pytest

from tools.harness.processes import ROOT, run

_PACKAGES = ("numpy", "scipy", "wrapt", "ml_dtypes", "tqdm", "filelock", "pytest", "hypothesis")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_the_oldest_pytorch(tmp_path):
    (oldest,) = set(re.findall(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    prefix = tmp_path / "environment"
    try:
        run(
            *("micromamba", "create", "--yes", "--quiet", "--prefix", prefix),
            *("--override-channels", "--channel", "conda-forge", f"pytorch={oldest}.*=cpu*"),
            f"python={sys.version_info.major}.{sys.version_info.minor}",  # as the kernels' module
            *_PACKAGES,
        )
        python = prefix / "bin/python"
        found = run(python, "-c", "import torch; print(torch.__version__)").stdout
        assert found.startswith(f"{oldest}.")
        files = sorted(ROOT.glob("tests/backends/torch/test_*.py"))
        files = [x for x in files if x.stem not in ("test_oldest", "test_emulated_training")]
        files.append(ROOT / "tests/stand_ins/test_torch.py")
        run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", *files)
    finally:
        shutil.rmtree(prefix, ignore_errors=True)  # some gigabytes, which pytest would keep
