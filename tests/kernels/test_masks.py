"""The fused ops without a layout, and under a mask, against dense float64."""

from hypothesis import given, settings

from tests.kernels.strategies import dense_cases, masked_cases


@settings(max_examples=60)
@given(case=dense_cases())
def test_without_a_layout(run, case):
    case.check(run)


@settings(max_examples=120)
@given(case=masked_cases())
def test_under_a_mask(run, case):
    case.check(run)
