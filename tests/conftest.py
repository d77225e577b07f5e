import os
from typing import Any, NamedTuple

import hypothesis
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
pytest.register_assert_rewrite("tools.cases", "tests.keras", "tests.sharded")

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


@pytest.fixture
def tensor(request):
    """Makes PyTorch's tensors on the device under test."""
    import torch

    device = request.config.getoption("--torch-device") or "cpu"
    torch.set_float32_matmul_precision("highest")
    torch.compiler.reset()
    return lambda x, **options: torch.tensor(x, device=device, **options)


class Framework(NamedTuple):
    tensor: Any
    kind: type
    compile: Any


@pytest.fixture(params=["tensorflow", "torch", "jax"])
def framework(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        module.compiler.reset()
        return Framework(
            module.tensor, module.Tensor, module.compile(fullgraph=True, backend="aot_eager")
        )
    if request.param == "jax":
        return Framework(module.numpy.asarray, module.Array, module.jit)
    return Framework(module.constant, module.Tensor, module.function(jit_compile=True))
