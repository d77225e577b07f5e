from functools import partial

import pytest

from blocksparse import _arrays, _kernels


@pytest.fixture(scope="session", params=_kernels.instruction_sets())
def run(request):
    """Runs a raw op on each instruction set that this processor has."""
    return partial(_arrays.run, isa=request.param)
