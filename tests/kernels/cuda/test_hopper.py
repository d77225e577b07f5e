"""Which calls the `wgmma` kernels take. tests/kernels checks the numbers of both kinds."""

from dataclasses import replace
from functools import partial

import pytest

from blocksparse import patterns as P
from tools import emulator
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.biases import Biases
from tools.cases.placements import Packed, Paged
from tools.cases.selection import SelectionCase
from tools.harness.processes import python

pytestmark = pytest.mark.slow

CAUSAL = AttentionCase(64, 200, 200, 64, 64, "bfloat16", pattern=P.causal())


def passes_on_hopper(case, run=emulator.run):
    before = emulator.kernels().hopper_launches()
    case.check(run)
    return emulator.kernels().hopper_launches() - before


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("d", "dv"), [(8, 8), (64, 40), (80, 80), (96, 64), (24, 128), (128, 128)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softcap": 2.0, "key_mask": True, "block_size": 16},
        {"segments": True, "dropout": 0.2},
        {**EVERY_OPTION, "biases": Biases(20, broadcast=(0,))},
    ],
)
def test_all_three_passes_in_16_bits(d, dv, dtype, options):
    assert passes_on_hopper(replace(CAUSAL, d=d, dv=dv, dtype=dtype, **options)) == 3


@pytest.mark.parametrize(
    ("case", "passes"),
    [
        (replace(CAUSAL, placement=Packed((70, 3, 0, 130))), 3),
        (replace(CAUSAL, q_len=40, placement=Paged((200, 77), missing=0.2)), 1),
        (SelectionCase(32, 130, 400, 64, 64, "bfloat16", causal=True), 3),
        (SelectionCase(16, 130, 400, 64, 64, "bfloat16", count=16), 3),
        (SelectionCase(16, 130, 400, 64, 64, "bfloat16", count=4), 0),
        (AttentionCase(16, 400, 400, 64, 64, "bfloat16", density=0.1), 0),
        (replace(CAUSAL, q_len=1, q_offset="one"), 2),  # decoding has its own forward pass
        (replace(CAUSAL, dtype="float32"), 0),
        (replace(CAUSAL, d=136), 0),
        (replace(CAUSAL, dv=60), 0),
    ],
)
def test_which_calls_suit(case, passes):
    assert passes_on_hopper(case) == passes


@pytest.mark.parametrize("major", [8, 10, 12])
def test_no_other_chip_gets_them(major):
    assert passes_on_hopper(CAUSAL, partial(emulator.run, compute_capability=major)) == 0


@pytest.mark.parametrize(
    ("wish", "status", "says"),
    [("", 0, "0\n"), ("hopper", 0, "3\n"), ("Hoper", 1, "must be 'hopper' or unset, got 'Hoper'")],
)
def test_users_must_ask_for_them(wish, status, says):
    emulator.kernels()
    code = """from functools import partial
from blocksparse._backends.numpy import run
from tests.kernels.cuda.test_hopper import CAUSAL, emulator
kernels = emulator._module("_kernels")
CAUSAL.check(partial(run, kernels=kernels))
print(kernels.hopper_launches())"""
    done = python(code, status=status, BLOCKSPARSE_CUDA_KERNELS=wish)
    assert says in done.stdout + done.stderr
