import pytest

from buildtools.cuda import find_toolkit


@pytest.fixture(scope="package")
def toolkit():
    return find_toolkit() or pytest.skip("there is no nvcc")
