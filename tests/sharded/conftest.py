import pytest

from tools.harness.workers import workers


@pytest.fixture(scope="package")
def on_four_workers():
    pytest.importorskip("torch")
    with workers(4) as run_on_all:
        yield run_on_all
