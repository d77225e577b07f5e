from functools import partial

import pytest

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend

# Their compute capabilities. On Hopper, the `wgmma` kernels take the calls that suit them.
_EMULATED = {"emulated-mma": 8, "emulated-hopper": 9}
# These differ from another instruction set only in the screen of `tolerance`.
_WITH_ANOTHER_SCREEN = ("avx512_vnni", "neon_dot")


def pytest_generate_tests(metafunc):
    """`run` runs a raw op on each backend; `cpu` and `cuda` on those of one kind."""
    on_gpu = metafunc.config.getoption("--torch-device") is not None
    sets = [] if on_gpu else _kernels.instruction_sets()
    if not metafunc.module.__name__.endswith("test_tolerance"):
        sets = [name for name in sets if name not in _WITH_ANOTHER_SCREEN]
    backends = {"cpu": sets}
    has_one_kind = metafunc.module.__name__.endswith(
        ("test_chain", "test_top_blocks", "test_top_blocks_documents")
    )
    emulated = ["emulated-mma"] if has_one_kind else list(_EMULATED)
    slow = [pytest.param(name, marks=pytest.mark.slow) for name in emulated]
    backends["cuda"] = ["torch"] if on_gpu else slow
    backends["run"] = backends["cpu"] + backends["cuda"]
    for name in backends.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, backends[name], indirect=True, scope="session")


def _runner(request):
    if request.param == "torch":
        from tools.cases.through_torch import through_torch

        return partial(through_torch, request.config.getoption("--torch-device"))
    if request.param in _EMULATED:
        from tools import emulator

        return partial(emulator.run, compute_capability=_EMULATED[request.param])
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
