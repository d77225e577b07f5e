"""The hostile inputs of `tolerance` find a screen whose bound is a little too small."""

from functools import partial
from pathlib import Path

import pytest

from blocksparse import _kernels
from tools.cases import tolerance
from tools.harness.processes import ROOT, run
from tools.runner import running

pytestmark = pytest.mark.exhaustive

SCREEN = "kernels/cpu/micro/screen.h"
# The text, what takes its place, and the inputs that must notice.
FAULTS = {
    "the keys' error": ("lane) * error", "lane) * error * 0.8f", "needle in the keys rounding"),
    "the query's error": ("lane) * size", "lane) * size * 0.8f", "needle in the queries rounding"),
    "the lower bound": ("weight - margin", "weight - margin * 0.8f", "decoy"),
    "the budget": ("sums[v] <= 1", "sums[v] <= 1.5f", "flat tail"),
}


def compile_to(output, *arguments):
    run("c++", "-std=c++17", "-O1", *arguments, f"-I{ROOT}/src", "-o", output)
    return output


@pytest.fixture(scope="module")
def main(tmp_path_factory):
    return compile_to(
        tmp_path_factory.mktemp("runner") / "main.o", "-c", ROOT / "tools/runner/runner.cc"
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_bound_is_caught(main, tmp_path, fault):
    right, wrong, kind = FAULTS[fault]
    source = (ROOT / "src" / SCREEN).read_text()
    assert source.count(right) == 1
    (tmp_path / SCREEN).parent.mkdir(parents=True)
    (tmp_path / SCREEN).write_text(source.replace(right, wrong))
    # The linker then has no need for the archive's own portable microkernels.
    archive = Path(_kernels.__file__).parent / "_native" / "libkernels.a"
    inputs = main, ROOT / "src/kernels/cpu/isa/generic.cc", archive
    program = compile_to(tmp_path / "runner", f"-I{tmp_path}", *inputs, "-pthread", "-ldl")
    with running(program) as runner, pytest.raises(AssertionError, match="left out"):
        for seed in range(tolerance.SEEDS):
            tolerance.check_hostile(partial(runner, isa="generic"), kind, seed)
