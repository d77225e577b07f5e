"""The threads that run the CPU kernels: our own, PyTorch's, and their floating-point mode."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from blocksparse import patterns as P
from blocksparse._backends import numpy as numpy_backend
from tools.cases import oracle
from tools.cases.attention import fused
from tools.cases.inputs import normal
from tools.harness.processes import python

PRELUDE = """
import ctypes, os, re, resource, signal, threading, numpy as np
from functools import partial
from pathlib import Path
from blocksparse import patterns as P
from blocksparse._backends import numpy as numpy_backend
from tools.cases.attention import fused

signal.alarm(100)
layout = P.causal().layout(256)
x = np.random.default_rng(0).standard_normal((1, 256, 4, 32), np.float32)

def attend(threads):
    return fused(partial(numpy_backend.run, threads=threads), layout, x, x, x)[0].tobytes()

def helpers():
    tasks = Path("/proc/self/task").iterdir()
    return {int(task.name) for task in tasks if (task / "comm").read_text() == "blocksparse\\n"}

def in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(not check())
    assert os.waitpid(child, 0)[1] == 0

want = attend(1)
"""
# As PyTorch loads it.
OPENMP = "import ctypes; openmp = ctypes.CDLL('libgomp.so.1', ctypes.RTLD_GLOBAL)\n"


def scenario(code, before="", **environment):
    python(before + PRELUDE + code, **{"OPENBLAS_NUM_THREADS": 1, **environment})


def test_helpers_last_and_outlive_forks_and_the_interpreter():
    scenario("""
assert not helpers() and attend(3) == want and len(first := helpers()) == 2
assert attend(2) == attend(3) == want and helpers() == first

def keep_calling():
    while True:
        attend(3)

threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(5):
    in_a_child(lambda: attend(3) == want and len(helpers()) == 2)
""")


def test_a_process_that_can_start_no_thread():
    code = """
used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**20, -1))  # less than a stack
assert attend(3) == want and not helpers()
resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
assert attend(4) == want and len(helpers()) == 3
"""
    scenario(code, OPENMP, OMP_NUM_THREADS=3)


def test_openmp_lends_its_team_until_a_fork():
    code = """
before = len(os.listdir("/proc/self/task"))
assert attend(3) == want and not helpers() and len(os.listdir("/proc/self/task")) >= before + 2
in_a_child(lambda: attend(3) == want and len(helpers()) == 2)
assert attend(3) == want and not helpers()
in_a_child(lambda: [openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)])
"""
    scenario(code, OPENMP, OMP_NUM_THREADS=3)


def test_a_fork_after_openmp_ran_and_before_the_import():
    fork = """
import os, sys
openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
if child := os.fork():
    sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    scenario("assert attend(3) == want and len(helpers()) == 2", OPENMP + fork, OMP_NUM_THREADS=3)


@pytest.mark.parametrize("limit", [1, None])
def test_helpers_leave_a_pinned_core_but_not_the_limit_of_the_process(limit):
    allowed = set(sorted(os.sched_getaffinity(0))[:limit])
    code = f"""
assert len(os.sched_getaffinity(0)) == 1 and attend(2) == want
assert [os.sched_getaffinity(helper) for helper in helpers()] == [{allowed}]
"""
    taskset = f"import os; os.sched_setaffinity(0, {allowed})\n"
    scenario(code, taskset + OPENMP, OMP_PROC_BIND="true", OMP_PLACES="threads", OMP_NUM_THREADS=1)


def test_concurrent_calls():
    layout, inputs = P.causal().layout(128), normal(0, *[(1, 128, 4, 32)] * 3)

    def attend(threads):
        return fused(partial(numpy_backend.run, threads=threads), layout, *inputs)

    want = attend(1)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(attend, [2, 3, 5] * 20):
            oracle.assert_same_bits(got, want)


@pytest.mark.parametrize("queries", [1, 100])
def test_denormals_are_flushed_on_every_thread_and_only_inside(cpu, queries):
    run, layout = partial(cpu, threads=3), P.full().layout(queries, 512)
    q, k = np.zeros((8, queries, 4, 16), np.float32), np.zeros((8, 512, 4, 16), np.float32)
    tiny = np.full(k.shape, 2**20, np.uint32).view(np.float32)
    assert not fused(run, layout, q, k, tiny)[0].view(np.uint32).any()
    assert ((tiny + tiny).view(np.uint32) == 2**21).all()


@pytest.mark.parametrize("queries", [1, 100])
def test_float16_keeps_its_own_denormals(cpu, queries):
    q, k = np.zeros((1, queries, 1, 1024), np.float16), np.zeros((1, 1, 1, 1024), np.float16)
    v = np.arange(1024, dtype=np.uint16).view(np.float16).reshape(k.shape)
    assert (fused(cpu, P.full().layout(queries, 1), q, k, v)[0] == v).all()
