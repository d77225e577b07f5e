"""Panels in which 64 queries see every key, which AVX-512 computes in one step."""

import numpy as np
import pytest

import blocksparse as bs
from tools.cases import oracle
from tools.cases.attention import AttentionCase, Dense, fused
from tools.cases.biases import Biases

OPTIONS = {
    "plain": {},
    "softcap": {"softcap": 2.0},
    "biases": {"biases": Biases(30)},
    "all": {"softcap": 2.0, "alibi": True, "biases": Biases(30)},
}


def _check(cpu, block_size=64, **fields):
    """The last panel is short, and with small blocks each has several runs."""
    AttentionCase(block_size, 128, 168, pattern=bs.patterns.window(200, 200), **fields).check(cpu)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("block_size", "d", "dv"), [(64, 7, 16), (8, 32, 30), (16, 48, 48), (32, 64, 80), (64, 9, 128)]
)
def test_each_width_of_values(cpu, dtype, block_size, d, dv):
    _check(cpu, block_size, d=d, dv=dv, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", OPTIONS)
def test_each_rule_for_scores(cpu, dtype, options):
    _check(cpu, 16, dtype=dtype, **OPTIONS[options])


def test_a_top_that_keeps_rising_and_a_panel_that_a_bias_hides(cpu):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 256, 1, 16), "f")
    bias = np.tile(np.arange(256, dtype="f") / 4, (1, 1, 256, 1))
    bias[:, :, ::3, :64] = bias[:, :, 5] = -np.inf
    out, _ = fused(cpu, Dense(), q, k, v, bias=bias)
    oracle.assert_close(out, oracle.attention(q, k, v, v, True, 0.25, bias=bias)[0])
    assert not out[:, 5].any()
