import os

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
pytest.register_assert_rewrite("tests.support")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],  # a busy machine fails no test
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--torch-device", help="run tests/kernels through PyTorch on this device")
    parser.addoption(
        "--no-hopper-kernels",
        action="store_true",
        help="give PyTorch's calls to the mma.sync kernels, on Hopper too",
    )


def pytest_configure(config):
    if config.getoption("--no-hopper-kernels"):
        from blocksparse import _kernels

        _kernels.allow_hopper_kernels(False)
