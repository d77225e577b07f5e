from functools import partial

import pytest

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend


def pytest_generate_tests(metafunc):
    """`run` runs a raw op on each backend; `cpu` and `cuda` on those of one kind."""
    on_gpu = metafunc.config.getoption("--torch-device") is not None
    backends = {"cpu": [] if on_gpu else _kernels.instruction_sets()}
    backends["cuda"] = ["torch" if on_gpu else pytest.param("emulated", marks=pytest.mark.slow)]
    backends["run"] = backends["cpu"] + backends["cuda"]
    for name in backends.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, backends[name], indirect=True, scope="session")


def _runner(request):
    if request.param == "torch":
        from tests.support.through_torch import through_torch

        return partial(through_torch, request.config.getoption("--torch-device"))
    if request.param == "emulated":
        from tests import emulator

        return emulator.run
    return partial(numpy_backend.run, isa=request.param)


@pytest.fixture(scope="session")
def run(request):
    return _runner(request)


@pytest.fixture(scope="session")
def cpu(request):
    return _runner(request)


@pytest.fixture(scope="session")
def cuda(request):
    return _runner(request)
