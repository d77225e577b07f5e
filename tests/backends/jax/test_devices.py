"""JAX fixes its number of devices when it starts, so these tests need a process of their own."""

import sys

import pytest

from tools.harness.processes import run

pytest.importorskip("jax")


@pytest.mark.slow
def test_on_four_devices():
    run(
        *(sys.executable, "-m", "pytest", "-q", "tests/backends/jax/on_devices.py"),
        "tests/sharded/in_jax.py",
        JAX_PLATFORMS="cpu",
        XLA_FLAGS="--xla_force_host_platform_device_count=4",
    )
