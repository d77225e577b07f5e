"""Importing a framework after blocksparse."""

import pytest

from tools.harness.processes import python


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_framework_that_lacks_what_we_register_with_still_imports(framework, tmp_path):
    (tmp_path / f"{framework}.py").write_text("answer = 42\n")
    code = (
        "import sys, blocksparse\n"
        "sys.path.insert(0, sys.argv[1])\n"
        f"import {framework}\n"
        f"print({framework}.answer)\n"
    )
    done = python(code, tmp_path)
    assert done.stdout == "42\n" and "Selection is no pytree" in done.stderr
