"""Damaged input, and sizes at which an index could overflow."""

import numpy as np
import pytest

import blocksparse as bs
from blocksparse._backends import numpy as numpy_backend
from tools.cases.attention import AttentionCase
from tools.cases.chain import ChainCase, RawOps
from tools.cases.fuzz import fuzz
from tools.cases.oracle import assert_close
from tools.harness.processes import python


def test_damaged_calls_are_refused_or_run_on_the_cpu(cpu):
    fuzz(cpu, 1000, is_cpu=True)


def test_damaged_calls_are_refused_or_run_on_a_gpu(cuda):
    fuzz(cuda, 1000, is_cpu=False)


@pytest.mark.exhaustive
def test_a_batch_past_the_limit_of_a_cuda_grid_axis(run):
    shape = {"block_size": 8, "q_len": 2, "k_len": 3, "d": 2, "dv": 1, "batch": 65537, "density": 1}
    ChainCase(**shape, heads=1).check(run)
    AttentionCase(**shape, group=1).check(run)


@pytest.mark.exhaustive
def test_more_than_2_to_the_31_packed_scores():
    length, rng = 64 * 513, np.random.default_rng(0)
    ops = RawOps(numpy_backend.run, bs.Layout(np.ones((513, 513))), 1)
    q, k, v = (rng.integers(-2, 3, (2, length, 1)).astype(np.float32) for _ in range(3))
    scale = np.float32(0.5)
    weights = ops.Softmax(x=ops.NT(a=q, b=k, dtype="bfloat16"), scale=scale, dtype="bfloat16")
    assert weights.size > 2**31
    exact = np.exp(
        0.5 * np.arange(-2, 3)[:, None] * k[1, :, 0].astype(float)
    )  # by the query's value
    exact /= exact.sum(axis=1, keepdims=True)
    which = q[1, :, 0].astype(int) + 2
    assert_close(weights[1, 0, -1], exact[which[-64:], -64:], 4e-3)
    assert_close(ops.NN(a=weights, b=k + v)[1], (exact @ (k + v)[1])[which], 4e-3)
    totals = np.bincount(which, q[1, :, 0]) @ exact
    assert_close(ops.TN(a=weights, b=q)[1, :, 0], totals, 1e-2)


def test_no_memory_for_scratch_is_an_exception():
    done = python(
        "import re, resource, numpy as np, blocksparse as bs\n"
        "from blocksparse._backends import numpy as numpy_backend\n"
        "from tools.cases.attention import fused\n"
        "x, layout = np.ones((1, 8, 1, 2**21), np.float32), bs.Layout([[1]], 64)\n"
        "used = 1024 * int(re.search(r'VmSize:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)\n"
        "fused(numpy_backend.run, layout, x, x, x)",
        status=1,
    )
    assert done.stderr.splitlines()[-1].startswith("MemoryError: out of memory for")
