"""Each target can be missed, and a miss fails the run."""

import math

import pytest

from tools.machine_code.binaries import Code
from tools.machine_code.launches import UNIT_FLOPS, Launch
from tools.machine_code.targets import Result, Step

RIGHT = Step("forward", 2 * UNIT_FLOPS, 1e-3, 1e-2)
PRODUCTS = ["HGMMA.64x16x16.F32 R8, gdesc[UR4], R8", "HGMMA.64x16x16.F32 R8, gdesc[UR4], R8, gsb0"]


def launch(loop, rest=("EXIT",)):
    code = Code("7ForwardKernel", 128, [], [*loop, *rest])
    in_loop = [1] * len(loop) + [0] * len(rest)
    return Launch(code, 90, 128, 0, in_loop, [1 - n for n in in_loop], UNIT_FLOPS)


def test_the_cost_counts_all_launches():
    result = Result(RIGHT, [launch(PRODUCTS, ["LDSM.16.M88.4 R0, [R0]"]), launch([])], 2, True)
    assert (result.cost, list(result.misses())) == (2, [])


@pytest.mark.parametrize(
    ("result", "miss"),
    [
        (Result(RIGHT, []), "no kernel was launched"),
        (Result(RIGHT._replace(error=0.02), [launch(PRODUCTS)]), "the error is over 0.01"),
        (Result(RIGHT._replace(error=math.nan), [launch(PRODUCTS)]), "the error is over 0.01"),
        (Result(RIGHT, [launch(PRODUCTS)], 1.4), "the cost is over its budget"),
    ],
)
def test_misses_of_any_kernel(result, miss):
    assert list(result.misses()) == [miss]


@pytest.mark.parametrize(
    ("launches", "miss"),
    [
        ([launch([])], "not all matrix work is HGMMA"),
        ([launch(PRODUCTS), launch(["HMMA.16816.F32 R0"])], "not all matrix work is HGMMA"),
        ([launch([*PRODUCTS, "@P0 LDSM.16.M88.4 R0, [R0]"])], "Forward has LDSM in its loop"),
        ([launch(PRODUCTS, ["STL [R1], R0"])], "Forward spills"),
        ([launch(PRODUCTS[1:] * 2)], "Forward is serialised"),
    ],
)
def test_misses_of_the_hopper_kernels(launches, miss):
    assert list(Result(RIGHT, launches, needs_hopper=True).misses()) == [miss]
