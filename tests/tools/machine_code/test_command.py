"""The command on the package's own kernels, as they are and with planted faults."""

import re
import sys

import pytest

from tools.harness.processes import python, run
from tools.machine_code.command import main
from tools.machine_code.targets import Case, Step

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

WITH_EDITED_CODE = """
import runpy, sys
from tests.tools.machine_code.small_kernels import edited
from tools.machine_code.binaries import Binaries

read, edit = Binaries.read, sys.argv[-2:]
del sys.argv[-2:]
Binaries.read = lambda *arguments: edited(read(*arguments), *edit)
runpy.run_module("tools.machine_code", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def needs_hopper(toolkit):
    if 90 not in toolkit.chips:
        pytest.skip("this build has no code for sm_90")


def test_all_targets_are_met():
    printed = run(sys.executable, "-m", "tools.machine_code").stdout
    assert printed.endswith("\nall targets met\n")
    for kind, opcode in (("mma", "HMMA"), ("hopper", "HGMMA")):
        full = re.search(rf"^full, {kind}\n( .*\n)+", printed, re.MULTILINE)[0]
        assert re.findall(r"\bHG?MMA\b", full) == [opcode] * 3


@pytest.mark.parametrize(
    ("kind", "pattern", "replacement", "finding"),
    [
        ("mma", "^DEPBAR.*", "NOP", "error nan"),
        ("hopper", "^FENCE.*", "NOP", "FAULT: .*without a later proxy fence"),
        ("hopper", "^WARPGROUP.DEPBAR.*", "NOP", "FAULT: .*between an HGMMA and its wait"),
        # The upper half of a descriptor, with 0 for its stride of 1,024 bytes.
        ("hopper", "0x40000040", "0x40000000", "MISSED: the error is over"),
    ],
    ids=["copy's wait", "fence", "product's wait", "descriptor"],
)
def test_a_fault_in_a_kernel_fails_the_run(kind, pattern, replacement, finding):
    printed = python(WITH_EDITED_CODE, "--kind", kind, "window", pattern, replacement, status=1)
    assert re.search(finding, printed.stdout)
    assert printed.stdout.endswith(f"\ntargets missed: window ({kind})\n")


@pytest.mark.parametrize("steps", [[], [Step("forward", 1, 0, 1)]], ids=["no step", "no launch"])
def test_a_case_that_launches_nothing_fails(capsys, steps):
    assert main(["--kind", "mma"], {"idle": Case(lambda: iter(steps))}) == 1
    assert capsys.readouterr().out.endswith("\ntargets missed: idle (mma)\n")
