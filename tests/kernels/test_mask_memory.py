"""The tables and bits that a mask or a bias needs stay in proportion to the inputs."""

import re
from pathlib import Path

import numpy as np
import pytest

from blocksparse._backends import numpy as numpy_backend
from tools import emulator
from tools.cases import oracle
from tools.cases.attention import Dense, Selected, fused
from tools.cases.inputs import normal
from tools.harness.processes import python

MIB = 2**20


def _peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _rise(run, sparsity, q, k, options, more):
    """By how many bytes `more` options raise the peak of this process."""
    fused(run, sparsity, q, k, k, **options)
    before = _peak()
    fused(run, sparsity, q, k, k, **options | more)
    return _peak() - before


def _in_a_new_process(measure):
    name = measure.__name__
    return int(python(f"from {__name__} import {name}; print({name}())").stdout)


@pytest.mark.parametrize("longest", [2, 2**17], ids=["even", "uneven"])
@pytest.mark.parametrize("kind", ["dense", "selection"])
def test_a_bias_in_a_pack_of_many_sequences(kind, longest):
    """A record for each sequence, head and block of the pack would be more than 2**32.

    All sequences have two keys, and all but the first have two queries.
    """
    sequences, heads = 2**16, 4
    k_bounds = 2 * np.arange(sequences + 1)
    q_bounds = np.append(0, k_bounds[1:] + longest - 2)
    q, k, v = normal(0, (1, q_bounds[-1], heads, 1), *[(1, k_bounds[-1], 1, 1)] * 2)
    (bias,) = normal(1, (1, heads, 1, k_bounds[-1]))
    bias[..., ::6] = -np.inf
    ids = np.zeros((1, q_bounds[-1], 1, 1))
    sparsity = Dense(8) if kind == "dense" else Selected(ids, 8, per_query=True)
    bounds = {"q_bounds": q_bounds, "k_bounds": k_bounds}
    out = fused(numpy_backend.run, sparsity, q, k, v, bias=bias, **bounds)[0]

    keys = k_bounds[:-1].repeat(np.diff(q_bounds))[:, None] + np.arange(2)
    scores = q[0].astype(float) * k[0, keys, 0, 0][:, None] + bias[0, :, 0].T[keys].swapaxes(1, 2)
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    oracle.assert_close(out[0, ..., 0], (weights * v[0, keys, 0, 0][:, None]).sum(-1))


def _rise_by_a_bias_for_each_head():
    q, k = normal(0, (1, 2048, 32, 1), (1, 2048, 1, 1))
    mask = np.tile(np.eye(2, dtype=bool), (1, 1, 1024, 1024))
    bias = np.zeros((1, 32, 1, 2048), np.float32)
    return _rise(numpy_backend.run, Dense(), q, k, {"mask": mask}, {"bias": bias})


def test_a_bias_does_not_repeat_the_bits_of_a_mask_on_the_cpu():
    assert _in_a_new_process(_rise_by_a_bias_for_each_head) < 4 * MIB  # 32 copies have 16


# A GPU reserves room for all keys, of which a causal call with few queries then computes few.
def _rise_by_a_mask_of_one_row():
    q, k = normal(0, (1, 2048, 2, 8), (1, 2**15, 1, 8), dtype="float16")
    mask = np.random.default_rng(0).random((1, 2, 1, 2**15)) < 0.5
    options = {"q_offset": [0], "k_offset": [1920]}
    return _rise(emulator.run, Dense(causal=True), q, k, options, {"mask": mask})


@pytest.mark.slow
def test_a_mask_of_one_row_has_no_bits_for_each_query_on_a_gpu():
    assert _in_a_new_process(_rise_by_a_mask_of_one_row) < 4 * MIB  # those would be 16


def _rise_by_padding():
    q, k = normal(0, (8, 1024, 1, 8), (8, 2**14, 1, 8), dtype="float16")
    mask = np.tile(np.eye(2, dtype=bool), (1, 1, 512, 2**13))
    options = {"mask": mask, "q_offset": [0], "k_offset": [960]}
    padding = {"key_mask": np.ones((8, 2**14), bool)}
    return _rise(emulator.run, Dense(causal=True), q, k, options, padding)


@pytest.mark.slow
def test_padding_does_not_repeat_the_bits_of_a_mask_on_a_gpu():
    assert _in_a_new_process(_rise_by_padding) < 4 * MIB  # 7 more copies have 14
