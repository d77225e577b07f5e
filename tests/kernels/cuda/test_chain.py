"""What only the emulator can tell about the chain's kernels. tests/kernels checks their numbers."""

from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from blocksparse._backends import numpy as numpy_backend
from blocksparse._measure.kernel_calls import chain_calls
from tools import emulator
from tools.cases.chain import ChainCase
from tools.cases.inputs import BLOCK_SIZES, TYPES
from tools.cases.oracle import assert_same_bits

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "d"), [(8, 64), (16, 130), (32, 128), (64, 24)])
def test_bits_do_not_depend_on_the_schedule(size, d, dtype):
    case = ChainCase(size, 100, 300, d, d, dtype, dtype)
    assert_same_bits(case.check(emulator.run), case.check(partial(emulator.run, reversed=True)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_counts(size, d, dtype):
    layout = bs.Layout(np.random.default_rng(0).random((256 // size, 384 // size)) < 0.4, size)
    for name, call in chain_calls(layout, 1, 2, d, dtype).items():
        counters = emulator.count(*call[:3])
        assert counters.bank_conflicts == 0, name
        assert {key for key, n in counters.narrow_accesses.items() if n} <= {"scale"}, name
        if call.unit == "GFLOP/s":
            assert call.work <= counters.matrix_flops <= call.work * (1.1 if size == 8 else 1), name


@pytest.mark.parametrize("allowed", [False, True])
def test_float32_takes_three_products_unless_tf32_is_allowed(allowed):
    for call in list(chain_calls(bs.Layout(np.tri(3), 32), 1, 1, 64, "float32").values())[:3]:
        counters = emulator.count(*call[:3], allow_tf32=allowed)
        assert (counters.matrix_flops, counters.bank_conflicts) == (
            (3 - 2 * allowed) * call.work,
            0,
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_off_a_16_byte_boundary(dtype):
    ChainCase(d=64, dv=64, dtype=dtype, packed_dtype=dtype).check(emulator.run_misaligned)


def test_the_cuda_entry_of_the_python_module():
    op, inputs, attributes, *_ = chain_calls(bs.Layout([[1]], 8), 1, 1, 8, "float32")["nn"]
    views, out = (
        {name: numpy_backend.view(x) for name, x in inputs.items()},
        np.empty((1, 8, 8), "f"),
    )
    emulator.kernels().run_cuda(op, views, attributes, [numpy_backend.view(out)], 0, 0, False, id)
    np.testing.assert_allclose(out[0], inputs["a"][0, 0, 0] @ inputs["b"][0], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"compute_capability": 7}, "compute capability 8.0 .* has 7.x. Use a newer one"),
        (
            {"driver_version": 12040},
            "built with CUDA 13.0, but the driver serves only 12.4. Upgrade",
        ),
        ({"driver_version": 0}, "no NVIDIA driver"),
    ],
)
def test_an_old_gpu_or_driver_is_explained(settings, message):
    with pytest.raises(RuntimeError, match=message):
        ChainCase().check(partial(emulator.run, **settings))
