"""The interpreter reads HGMMA as CuTe does, and finds each fault that is planted."""

import importlib.metadata
import re

import ml_dtypes
import numpy as np
import pytest

from tests.tools.machine_code.small_kernels import SHARED_BYTES, device_with, edited, product, run
from tools.cases.oracle import assert_close
from tools.machine_code.build import interpreter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cute(toolkit):
    wheel = importlib.metadata.distribution("nvidia-cutlass")
    headers = wheel.locate_file("cutlass_library/source/include")
    return device_with(toolkit, "with_cute.cu", "--expt-relaxed-constexpr", f"-I{headers}")


@pytest.fixture(scope="module")
def planted(toolkit):
    return device_with(toolkit, "planted.cu")


def faults(message):
    return pytest.raises(interpreter().Fault, match=message)


@pytest.mark.parametrize(
    "name",
    [
        "bfloat16_64_plain",
        "bfloat16_128_transposed",
        "bfloat16_128_registers",
        "float16_16_registers",
        "float16_96_swizzle64",
        "float16_32_swizzle32",
        "float16_32_unswizzled",
    ],
)
def test_products_that_cute_lays_out(cute, name):
    dtype, columns, _ = name.split("_")
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    assert_close(*product(cute, cute.code(name), int(columns), dtype), 1e-6)
    assert cute.take_launches()[-1].matrix_flops == 2 * 64 * 64 * int(columns)


def test_the_sound_kernel_and_its_counts(planted):
    assert_close(*product(planted, planted.code("sound")), 1e-6)
    launch = planted.take_launches()[-1]
    loop, rest = launch.mix(launch.in_loop), launch.mix(launch.outside)
    assert (loop["HGMMA"], rest["HGMMA"], loop["BAR"], rest["BAR"]) == (4 * 4, 0, 0, 4 * 2)
    assert launch.matrix_opcodes == ["HGMMA"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_proxy_fence", "HGMMA.*without a later proxy fence"),
        ("early_proxy_fence", "HGMMA.*without a later proxy fence"),
        ("no_copy_wait", "HGMMA.*before that copy's wait"),
        ("no_barrier", "LDGSTS.*another warp's HGMMA reads, with no barrier"),
        ("early_refill", "LDGSTS.*shared tile between an HGMMA and its wait"),
        ("lone_refill", "STS.*another warp's HGMMA reads, with no barrier"),
    ],
)
def test_faults_in_the_source(planted, name, message):
    with faults(f"{name}, thread block 0, warp .*{message}"):
        product(planted, planted.code(name))


def test_a_wrong_descriptor_gives_a_wrong_product(planted):
    got, want = product(planted, planted.code("wrong_stride"))
    assert_close(got, np.tile(want[:, :8], 2), 1e-6)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("WARPGROUP.DEPBAR.*", "NOP", "between an HGMMA and its wait"),
        ("gsb0, 0x0", "gsb0, 0x1", "between an HGMMA and its wait"),
        (", gsb0$", "", "between an HGMMA and its wait"),
        ("WARPGROUP.ARRIVE", "NOP", "no wgmma.fence"),
        ("WARPGROUP.DEPBAR.*", "MOV {operand}, RZ", "changes {operand} between an HGMMA and its"),
        ("WARPGROUP.DEPBAR.*", "MOV {sum}, RZ", "changes {sum} between an HGMMA and its wait"),
        ("WARPGROUP.DEPBAR.*", "MOV R0, {sum}", "reads {sum} between an HGMMA and its wait"),
        ("WARPGROUP.ARRIVE", "FADD.SAT R0, R0, R0", "FADD.SAT.* is not modelled"),
        ("WARPGROUP.ARRIVE", "TEX R0, R0", "TEX.* is not modelled"),
    ],
)
def test_faults_in_the_machine_code(planted, pattern, replacement, message):
    code = planted.code("sound")
    names = re.search(r"HGMMA\S+ (?P<sum>R\d+), (?P<operand>R\d+)", "\n".join(code.instructions))
    with faults(message.format_map(names)):
        product(planted, edited(code, pattern, replacement.format_map(names)))


def move(device, name, offset):
    inputs = {"input": np.float32([3, 5]), "offset": np.int64(offset)}
    return run(device, device.code(name), inputs, 2, threads=32)


def test_accesses_at_the_ends_of_their_memory(planted):
    assert move(planted, "read_at", 4)[0] == 5
    assert move(planted, "write_at", 4)[1] == 3
    assert move(planted, "share_at", SHARED_BYTES - 4)[0] == 3


@pytest.mark.parametrize(
    ("name", "offset", "message"),
    [
        ("read_at", 8, "byte 8 is out of range for input, which has 8"),
        ("read_at", -4, "byte -4 is out of range for input"),
        ("read_at", 2**62, "is in no buffer"),
        ("read_at", 2, "misaligned"),
        ("write_at", 8, "byte 8 is out of range for output"),
        ("write_at", -(2**40), "writes to the input offset"),
        ("share_at", SHARED_BYTES, "out of range for shared memory"),
        ("share_at", -4, "out of range for shared memory"),
    ],
)
def test_bad_addresses(planted, name, offset, message):
    with faults(message):
        move(planted, name, offset)


def test_division_takes_its_slow_routine_in_some_lanes(planted):
    values = np.float32([0, 1e-42, 1e-30, -0.3, 7, 3e38, np.inf, np.nan])
    x, y = (z.ravel() for z in np.meshgrid(values, values))
    got = run(planted, planted.code("divide"), {"x": x, "y": y}, len(x), threads=len(x))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, x / y)
