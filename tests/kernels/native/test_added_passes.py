"""The CPU kernels join a pass's results with those that its outputs hold."""

from functools import partial

import pytest

import blocksparse as bs
from buildtools.sources import compile_command, cpu_units, host_compiler
from tests.kernels.native.program import build, running
from tools.cases import oracle
from tools.cases.orders import PASSES_CASES, PassesCase, strided


@pytest.fixture(scope="module")
def program():
    command = compile_command(host_compiler())
    return build(command, cpu_units(command))


@pytest.mark.parametrize("case", PASSES_CASES)
def test_passes_add_up_to_the_plain_results(program, case):
    with running(program) as run:
        for isa in run.instruction_sets:
            case.check(partial(run, isa=isa))


def test_threads_that_share_a_key_head_repeat_bit_for_bit(program):
    pattern, orders = bs.patterns.window(90, 20), (strided, None)
    case = PassesCase(16, 700, 700, 64, 64, batch=1, kv_heads=1, pattern=pattern, orders=orders)
    with running(program) as run:
        oracle.assert_same_bits(*(case.check(partial(run, threads=3)) for _ in range(2)))
