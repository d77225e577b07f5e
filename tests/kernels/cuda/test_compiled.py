"""What nvcc makes of the kernels, and the emulator's reading of PTX against NVIDIA's."""

import importlib.metadata
import re
from collections import Counter
from pathlib import Path

import pytest

from buildtools.cmake import built
from buildtools.cuda import find_toolkit
from buildtools.places import ROOT, SOURCE
from tools.harness.processes import python, run

HERE = Path(__file__).parent
READS_TOO_EARLY = """#include "kernels/cuda/attention/hopper/ptx.h"
using namespace blocksparse::cuda::hopper;
__global__ void kernel(float* out, uint64_t tile) {
  float c[4][4] = {};
  open_batch();
  wgmma<blocksparse::Float16, true>(c, tile, tile);
  out[0] = c[0][0];
  wgmma<blocksparse::Float16, true>(c, tile, tile);
  close_batch();
  wait_for_batches();
  out[1] = c[0][0];
}"""


@pytest.fixture(scope="module")
def toolkit():
    return find_toolkit() or pytest.skip("there is no nvcc")


@pytest.fixture
def with_cute(toolkit):
    wheel = importlib.metadata.distribution("nvidia-cutlass")
    headers = wheel.locate_file("cutlass_library/source/include")
    return [toolkit.nvcc, "-std=c++17", "-arch=sm_80", f"-I{headers}", f"-I{SOURCE}"]


@pytest.fixture(scope="module")
def objects(toolkit):
    """Those of the library as it is now; the folder may hold others from earlier builds."""
    with built("with_cuda_kernels", toolkit.cmake_settings()) as folder:
        members = run("ar", "t", folder / "with_cuda" / "libkernels.a").stdout.split()
        return [path for path in folder.glob("nvcc/with_cuda_kernels/*.o") if path.name in members]


@pytest.fixture(scope="module")
def logs(objects):
    return "".join(path.with_suffix(".log").read_text() for path in objects)


def test_no_16_bit_kernel_spills_at_head_sizes_to_128(toolkit, logs):
    report = (
        r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    )
    kernels = re.findall(report, logs, re.DOTALL)
    checked = [kernel for kernel in kernels if not re.search("If|Tf32|Li256E", kernel[0])]
    chips = [f"sm_{chip}" for chip in toolkit.chips] + ["sm_90a"] * (90 in toolkit.chips)
    forward = Counter(chip for name, chip, _, _ in checked if "13ForwardKernel" in name)
    assert forward == dict.fromkeys(chips, 12)
    assert [kernel for kernel in checked if kernel[2:] != ("0", "0")] == []


def test_ptxas_serialises_no_wgmma(toolkit, logs, tmp_path):
    source = tmp_path / "early.cu"
    source.write_text(READS_TOO_EARLY)
    for_hopper = "-gencode=arch=compute_90a,code=sm_90a", "-Xptxas=-v", "-cubin"
    planted = run(
        toolkit.nvcc, "-std=c++17", f"-I{SOURCE}", *for_hopper, source, "-o", tmp_path / "cubin"
    )
    assert "serialized" in planted.stdout + planted.stderr
    assert not re.findall(r".*(?:serialized|is injected).*", logs)


def test_all_ptx_is_in_two_headers_and_keeps_its_order():
    texts = {
        path: path.read_text() for path in SOURCE.glob("kernels/**/*.*") if "cpu" not in path.parts
    }
    headers = {path: text for path, text in texts.items() if re.search(r"\basm\b", text)}
    assert set(headers) == {
        SOURCE / "kernels/cuda/primitives/ptx.h",
        SOURCE / "kernels/cuda/attention/hopper/ptx.h",
    }
    statements = re.findall(r'\basm\b(?:[^";]|"[^"]*")*', "".join(headers.values()))
    on_memory = [x for x in statements if re.search(r"cp.async|ldmatrix|absent|wgmma|fence", x)]
    assert len(on_memory) == 10
    assert all(text.startswith("asm volatile") and '"memory"' in text for text in on_memory)


def test_the_wait_leaves_no_copy_pending(toolkit, tmp_path):
    """The emulator has its own wait. `wait_group` would leave out copies that are not committed."""
    source = tmp_path / "wait.cu"
    source.write_text(
        '#include "kernels/cuda/primitives/ptx.h"\n'
        "__global__ void kernel() { blocksparse::cuda::wait_for_copies(); }"
    )
    ptx = run(*toolkit.command(), "-arch=sm_80", "-ptx", source, "-o", "/dev/stdout").stdout
    assert re.findall(r"cp\.async.*;", ptx) == ["cp.async.wait_all;"]


@pytest.mark.slow
def test_no_clamp_takes_the_form_that_ptxas_may_miscompile(toolkit, objects):
    """Before version 13.4, VIMNMX.RELU on sm_90 (NVIDIA/cccl#11306), from `clamp(x, 0, n)`."""
    if 90 not in toolkit.chips:
        pytest.skip("this build has no code for sm_90")
    tools = importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
    clamps = 0  # some files have none, but all together must
    for unit in objects:
        chip = "sm_90a" if "sm_90a" in unit.with_suffix(".log").read_text() else "sm_90"
        listing = run(
            tools / "cuobjdump", "-sass", f"-arch={chip}", unit, NVDISASM_PATH=tools
        ).stdout
        assert ".RELU" not in listing, unit.name
        clamps += listing.count("VIMNMX")
    assert clamps > 0


@pytest.mark.slow
def test_lane_maps_equal_those_of_cute(toolkit, with_cute, tmp_path):
    source, program = HERE / "lane_maps_against_cute.cu", tmp_path / "compare"
    run(*with_cute, f"-I{ROOT / 'tools'}", f"-L{toolkit.runtime.parent}", source, "-o", program)
    assert run(program).stdout == "27072 compared, 0 different\n"


@pytest.mark.slow
def test_descriptors_equal_those_of_cute(toolkit, with_cute, tmp_path):
    source, program = HERE / "descriptors_against_cute.cu", tmp_path / "compare"
    run(*with_cute, f"-I{ROOT / 'tools'}", f"-L{toolkit.runtime.parent}", source, "-o", program)
    assert run(program).stderr == "24596 compared, 0 different\n"


def _wiring(body, instruction):
    """The instruction's name, the stores that take its results, and the loads that it takes."""
    roles = {}
    for line in body.splitlines():
        registers = re.findall(r"%[rf]\d+", line)
        if access := re.search(r"(ld|st)\.volatile", line):
            roles[access[1], registers[0]] = len(set(roles.values()))
        elif line.strip().startswith("mov") and len(registers) == 2:
            roles["ld", registers[0]] = roles.get(("ld", registers[1]), 0)
    found = re.search(rf"({instruction}\.[\w.]+)\s+(\{{.*?\}}|%r\d+),([^;]*);", body)
    name, results, operands = found[1], *(re.findall(r"%[rf]\d+", found[n]) for n in (2, 3))
    loads = [] if instruction == "ldmatrix" else [roles["ld", x] for x in operands]
    return set(name.split(".")), [roles["st", x] for x in results], loads


@pytest.mark.slow
def test_operands_are_wired_as_in_nvidias_wrappers(with_cute, tmp_path):
    run(*with_cute, "-ptx", HERE / "ptx_against_cute.cu", "-o", tmp_path / "both.ptx")
    bodies = dict(
        re.findall(r"\.entry (\w+)\((.*?)\bret;", (tmp_path / "both.ptx").read_text(), re.S)
    )
    names = [name.removeprefix("ours_") for name in bodies if name.startswith("ours_")]
    assert len(names) == 9
    for name in names:
        instruction = {"mma": "mma", "ldmatrix": "ldmatrix", "cvt": r"cvt\.rn"}[name.split("_")[0]]
        ours, theirs = (_wiring(bodies[f"{who}_{name}"], instruction) for who in ("ours", "theirs"))
        assert ours == theirs, name
    ours, theirs = (re.findall(r"cp\.async.*;", bodies[f"{who}_wait"]) for who in ("our", "their"))
    assert ours == theirs != []


@pytest.mark.parametrize(
    ("wish", "chips"), [("90", [90]), ("9.0;8.6", [86, 90]), (" sm_80, 80", [80])]
)
def test_a_build_for_chosen_chips(toolkit, monkeypatch, wish, chips):
    monkeypatch.setenv("BLOCKSPARSE_CUDA_ARCHS", wish)
    assert find_toolkit().chips == chips


def test_the_default_build_has_blackwell_where_nvcc_does(toolkit, monkeypatch):
    monkeypatch.delenv("BLOCKSPARSE_CUDA_ARCHS", raising=False)
    knows_it = "sm_120" in run(toolkit.nvcc, "--list-gpu-code").stdout
    assert find_toolkit().chips == ([80, 90, 100, 120] if knows_it else [80, 90])


@pytest.mark.parametrize("wish", ["75", "90,hopper", "9"])
def test_a_chip_that_cannot_be_built_for_is_named(toolkit, monkeypatch, wish):
    monkeypatch.setenv("BLOCKSPARSE_CUDA_ARCHS", wish)
    with pytest.raises(SystemExit, match=f"must list some of 80,86,.* got '{wish}'"):
        find_toolkit()


@pytest.mark.parametrize(
    ("wish", "status", "message"),
    [("", 0, "without its CUDA kernels: there is no"), ("1", 1, "Set CUDA_HOME"), ("2", 1, "0, 1")],
)
def test_a_build_without_nvcc_says_so(tmp_path, wish, status, message):
    code = "from buildtools.cuda import find_toolkit; assert find_toolkit() is None"
    assert message in python(code, status=status, BLOCKSPARSE_CUDA=wish, CUDA_HOME=tmp_path).stderr
