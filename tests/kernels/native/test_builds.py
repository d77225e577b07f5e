"""The kernels under sanitizers, and on other processors through qemu."""

import os
import platform
import shutil
from functools import partial

import pytest

import blocksparse as bs
from tools.cases import tolerance
from tools.cases.attention import EVERY_OPTION, AttentionCase
from tools.cases.biases import Biases
from tools.cases.chain import ChainCase
from tools.cases.fuzz import fuzz
from tools.cases.inputs import TYPES
from tools.cases.merge import MERGE_CASES
from tools.cases.orders import ORDER_CASES, OrderCase
from tools.cases.placements import Packed, Paged, Shifted
from tools.cases.selection import CHOOSING, GATHERED_ON_THE_CPU, DenseCase, SelectionCase
from tools.runner import build, running

pytestmark = pytest.mark.exhaustive

SHAPES = [(8, 21, 64), (16, 64, 7), (32, 130, 48), (64, 40, 80)]
CASES = [
    case
    for dtype in TYPES
    for size, d, dv in SHAPES
    for case in (
        ChainCase(size, 70, 90, d, dv, dtype, dtype, key_mask=True),
        AttentionCase(size, 70, 90, d, dv, dtype, **(EVERY_OPTION if size in (8, 64) else {})),
    )
]
CASES += [AttentionCase(64, 1, 301, 21, 70, dtype) for dtype in TYPES]
CASES += [AttentionCase(16, 2, 600, **EVERY_OPTION), AttentionCase(8, 9, 0), AttentionCase(8, 0, 9)]
CASES += MERGE_CASES


def placed_cases(size, q_len, k_len, *others, **options):
    placements = [
        Shifted((-1, 21), (19, -37)),
        Packed((q_len, 0, 1 + q_len // 3), (k_len, 5, 33), padding=(3, 9)),
        Paged((k_len, 45), missing=0.2, shared_pages=1, spare_entries=0),
    ]
    return [
        AttentionCase(size, q_len, k_len, *others, placement=x, memory="mixed", **options)
        for x in placements
    ]


CASES += placed_cases(8, 50, 90, 21, 64, "float16", **EVERY_OPTION)
CASES += placed_cases(64, 70, 150, 64, 64, "bfloat16", seed=1)
CASES += placed_cases(32, 1, 301, 21, 70, shared=True, seed=2)
CASES += placed_cases(16, 4, 301, 64, 40, "bfloat16", shared=True, seed=3, **EVERY_OPTION)
CASES += placed_cases(8, 50, 90, biases=Biases(20, broadcast=(0,)), **EVERY_OPTION)
CASES += placed_cases(64, 70, 90, 8, 8, "float16", biases=Biases(200, True, (1, 2), narrow=True))
CASES += placed_cases(16, 2, 301, 8, 8, "bfloat16", biases=Biases(3, broadcast=(), narrow=True))
CASES += [
    SelectionCase(
        **vars(case), causal=n % 3 > 0, per_query=n % 4 < 2 or isinstance(case.placement, Packed)
    )
    for n, case in enumerate(CASES)
    if isinstance(case, AttentionCase)
]
CASES += [SelectionCase(count=0), SelectionCase(placement=Shifted(*[(2**24 - 70, 9)] * 2, True))]

# Decoding with copies of the keys: short caches, slices of a key head's queries, and chunks.
_PACK = Packed((18, 0, 1, 6), (700, 5, 133, 1100), padding=(3, 9))
CHUNK_CASES = [
    DenseCase(64, 1, 77, 33, 7, "bfloat16", group=5),
    DenseCase(64, 13, 99, 256, 1, "float16", kv_heads=2, group=1),
    AttentionCase(16, 16, 201, 5, 41, "bfloat16", group=9, **EVERY_OPTION),
    DenseCase(8, 17, 231, 64, 96, "bfloat16", kv_heads=3, memory="mixed", dropout=0.25),
    AttentionCase(8, 20, 421, 21, 33, group=7, density=0.99, placement=Shifted((37,), (-9,))),
    DenseCase(16, 19, 301, 1, 8, biases=Biases(20, broadcast=(0,)), softcap=3.0),
    DenseCase(64, d=32, dv=64, dtype="bfloat16", kv_heads=2, placement=_PACK),
    DenseCase(16, 33, dtype="bfloat16", placement=Paged((901, 645), missing=0.1, spare_entries=0)),
    DenseCase(64, 128, 8301, 3, 2, group=1, causal=True, placement=Shifted((8170,), (0,))),
]
CPU_CASES = [*CASES, *ORDER_CASES, *CHUNK_CASES, *GATHERED_ON_THE_CPU.values(), *CHOOSING.values()]


def check_tolerance(run):
    for case in (*tolerance.CASES.values(), *tolerance.DECODING_CASES.values()):
        assert tolerance.check(case, run) > 0
    for kind in tolerance.HOSTILE:
        tolerance.check_hostile(run, kind, seed=0)


def sanitized(kinds, target="runner"):
    return build(target, CXXFLAGS=f"-fsanitize={kinds} -fno-sanitize-recover=all -O1 -w")


def test_the_cpu_kernels_under_address_and_undefined_behaviour_sanitizers():
    with running(sanitized("address,undefined")) as run:
        for isa in run.instruction_sets:
            for case in CPU_CASES:
                case.check(partial(run, isa=isa))
            check_tolerance(partial(run, isa=isa))
        fuzz(run, 3000, is_cpu=True)


def test_the_emulated_cuda_kernels_under_the_same():
    with running(sanitized("address,undefined", "emulated_runner")) as run:
        for case in CASES:
            case.check(run)
        fuzz(run, 500, is_cpu=False)


def test_the_threads_under_thread_sanitizer():
    # ThreadSanitizer needs addresses that recent kernels randomise too widely.
    with running("setarch", "-R", sanitized("thread")) as run:
        ChainCase(16, 500, 400, 64, 64).check(partial(run, threads=3))
        for kv_heads in (1, 3):
            AttentionCase(16, 400, 400, 64, 64, kv_heads=kv_heads).check(partial(run, threads=3))
            OrderCase(16, 400, 400, 64, 64, kv_heads=kv_heads).check(partial(run, threads=3))
        check_tolerance(partial(run, threads=3))
        cut = AttentionCase(8, 512, 512, 448, 448, kv_heads=8, pattern=bs.patterns.window(8, 0))
        cut.check(partial(run, threads=2))
        for broadcast in ((0, 1), (2,)):
            case = AttentionCase(16, 200, 400, batch=3, biases=Biases(30, broadcast=broadcast))
            case.check(partial(run, threads=3))
        for q_len, per_query in ((400, False), (400, True), (2, True)):
            case = SelectionCase(16, q_len, 2000, 64, 64, batch=2, count=50, per_query=per_query)
            case.check(partial(run, threads=3))
        DenseCase(64, 20, 2100, 32, 32, "bfloat16", group=7).check(partial(run, threads=3))
        for q_len, k_len in ((300, 400), (2, 6000)):
            for case in placed_cases(16, q_len, k_len, 64, 64, shared=True):
                case.check(partial(run, threads=3))


@pytest.mark.parametrize(
    ("machine", "processor", "best"),
    [
        ("x86_64", "Nehalem", "generic"),
        ("x86_64", "Haswell", "avx2"),
        ("aarch64", "cortex-a72", "neon"),
        ("aarch64", "neoverse-n1", "neon_dot"),
    ],
)
def test_other_processors(machine, processor, best):
    native = machine == platform.machine()
    compiler = os.environ.get("CXX", "c++") if native else f"{machine}-linux-gnu-g++"
    if not (shutil.which(compiler.split()[0]) and shutil.which(f"qemu-{machine}")):
        pytest.skip(f"this needs {compiler} and qemu-{machine}")
    program = build("static_runner", **({} if native else {"CXX": compiler}))
    with running(f"qemu-{machine}", "-cpu", processor, program) as run:
        assert run.instruction_sets[-1] == best
        check_tolerance(run)
        for case in CPU_CASES if best != "neon_dot" else ():  # which shares those kernels
            case.check(run)
