import platform
import re
from pathlib import Path

from blocksparse import _kernels
from buildtools.places import SOURCE
from tools.harness.processes import python, run

SHOW = "from blocksparse import _kernels; print(_kernels.default_instruction_set())"


def test_the_best_is_the_default():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {
        "avx512_bf16": {*avx512, "avx512_vnni", "avx512_bf16"},
        "avx512_vnni": {*avx512, "avx512_vnni"},
        "avx512": avx512,
        "avx2": {"avx2", "fma", "f16c"},
        "neon_dot": {"asimddp"},
        "neon": {"asimd"},
        "generic": set(),
    }
    best = next(name for name in needs if needs[name] <= flags)
    assert python(SHOW, BLOCKSPARSE_ISA="").stdout.strip() == best


def test_the_environment_chooses():
    assert python(SHOW, BLOCKSPARSE_ISA="generic").stdout.strip() == "generic"


def test_one_that_the_processor_lacks_is_an_error():
    absent = "neon" if platform.machine() == "x86_64" else "avx2"
    message = python(SHOW, status=1, BLOCKSPARSE_ISA=absent).stderr.splitlines()[-1]
    assert re.search(f"BLOCKSPARSE_ISA .*generic.*{absent}", message)


def test_each_exports_only_its_table():
    """The linker could pick any other symbol, with its instructions, for every caller."""
    archive = Path(_kernels.__file__).parent / "_native" / "libkernels.a"
    symbols = run("nm", "--print-file-name", "--extern-only", "--defined-only", archive).stdout
    names = [x.stem for x in SOURCE.glob("kernels/cpu/isa/*.cc") if f":{x.name}.o:" in symbols]
    assert set(names) >= set(_kernels.instruction_sets())
    for name in names:
        exported = re.findall(rf":{name}\.cc\.o:\w+ (\w) (\S+)", symbols)
        assert len(exported) == 1 and exported[0][0] in "DR", exported
