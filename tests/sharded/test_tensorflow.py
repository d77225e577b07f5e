"""TensorFlow fixes its devices when it starts, so these tests need processes of their own."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sharded.problems import Problem, special_masks
from tools.harness.processes import ROOT, python, run

pytestmark = pytest.mark.slow


def test_on_three_replicas():
    run(sys.executable, "-m", "pytest", "-q", "tests/sharded/in_tensorflow.py")


@pytest.fixture
def loopback_only(tmp_path):
    """The environment of a process that cannot listen on any other address."""
    library = tmp_path / "loopback.so"
    run("c++", "-shared", "-fPIC", Path(__file__).with_name("loopback.cc"), "-o", library)
    code = "import socket; s = socket.socket(); s.bind(('127.0.0.2', 0)); print(s.getsockname()[0])"
    assert python(code, LD_PRELOAD=library).stdout.strip() == "127.0.0.1"
    return os.environ | {"LD_PRELOAD": str(library)}


def test_on_two_workers(tmp_path, loopback_only):
    masks = special_masks(2, blocks=3)
    problems = [
        (Problem(2, 2, masks["the first device receives nothing"], 64), "float32"),
        (Problem(0, 2, masks["causal"], 16), "bfloat16"),
    ]
    (tmp_path / "problems").write_bytes(pickle.dumps(problems))
    with socket.socket() as first, socket.socket() as second:  # finds two free ports
        for port in (first, second):
            port.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in (first, second)]}
    command = [sys.executable, "-m", "tests.sharded.replicas", tmp_path]
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2)]
    workers = [
        subprocess.Popen(command, cwd=ROOT, env=loopback_only | {"TF_CONFIG": json.dumps(x)})
        for x in configs
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    got, errors = zip(*(pickle.loads((tmp_path / n).read_bytes()) for n in "01"), strict=True)
    for (problem, dtype), *of_workers in zip(problems, *got, strict=True):
        problem.check(of_workers, 2e-5 if dtype == "float32" else 1.5e-2)
    assert all("its 128 rows of the sequence" in error for error in errors)
