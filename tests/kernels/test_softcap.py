"""The CPU's soft cap, at every size of score and of cap."""

import numpy as np
import pytest

from tools.cases import oracle
from tools.cases.attention import Dense, fused

SIZES = np.concatenate([np.geomspace(1e-6, 40, 2000), np.linspace(0, 10, 2000), [1e3, 1e6]])
# With a bias, even one of 0, the kernels apply the general rule.
RULES = {"alone": {}, "with a bias": {"relative_bias": np.zeros((1, 1), "f")}}


def _capped(cpu, dots, softcap, scale=1.0, **options):
    """The lse of a query with one key is its score."""
    q, one = np.float32(dots).reshape(1, -1, 1, 1), np.ones((1, 1, 1, 1), "f")
    _, lse = fused(cpu, Dense(), q, one, one, softcap=softcap, scale=np.float32(scale), **options)
    return lse.ravel()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("softcap", "scale"),
    [
        (50.0, 1),
        (5.0, -0.3),
        (2.0**-60, 1),
        (2.0**90, 1),
        (2.0**-40, 2.0**-100),
        (2.0**-90, 2.0**5),
    ],
)
def test_each_score_is_accurate(cpu, softcap, scale, rule):
    dots = np.float32(np.concatenate([SIZES, -SIZES]) * softcap / scale)
    want = softcap * np.tanh(oracle.float64(dots) * float(np.float32(scale)) / softcap)
    got = _capped(cpu, dots, softcap, scale, **RULES[rule])
    np.testing.assert_allclose(got, want, rtol=5e-7)


@pytest.mark.parametrize(("softcap", "scale"), [(2.0**100, 2.0**-40), (2.0**-100, 2.0**40)])
def test_the_scale_over_the_cap_need_not_fit_a_float(cpu, softcap, scale):
    dots = np.float64([0, 2.0**-120, 1, -(2.0**40), 2.0**120])[[0, 3, 4] if scale < 1 else ...]
    want = softcap * np.tanh(dots * scale / softcap)
    np.testing.assert_allclose(_capped(cpu, dots, softcap, scale), want, rtol=5e-7)


@pytest.mark.parametrize("rule", RULES)
def test_infinity_is_capped_and_nan_stays(cpu, rule):
    got = _capped(cpu, [np.inf, -np.inf, 3e38, np.nan, 0] * 8, 5.0, **RULES[rule])
    np.testing.assert_allclose(got, [5, -5, 5, np.nan, 0] * 8, rtol=2e-7)


def test_a_saturated_score_has_no_gradient(cpu):
    rng = np.random.default_rng(0)
    q, k = (np.float32(rng.choice([-10, 10], (1, 40, 1, 1))) for _ in range(2))
    v, d_out = rng.standard_normal((2, 1, 40, 1, 8), "f")
    _, _, dq, dk, dv, _ = fused(cpu, Dense(), q, k, v, d_out, softcap=2.0)
    assert dv.all() and not dq.any() and not dk.any()


def test_a_hidden_key_changes_no_bit(cpu):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 40, 1, 8), "f")
    other = k.copy()
    other[:, 21:] *= 1e3
    results = (fused(cpu, Dense(causal=True), q, x, v, softcap=50.0) for x in (k, other))
    oracle.assert_same_bits(*([x[:, :21] for x in result] for result in results))
