import sys

from tools.machine_code.build import kernels

# Before the package is first imported, so that it never loads its own module.
sys.modules["blocksparse._kernels"] = kernels()

from tools.machine_code.cases import CASES  # noqa: E402
from tools.machine_code.command import main  # noqa: E402

sys.exit(main(sys.argv[1:], CASES))
