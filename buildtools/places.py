"""Where the sources lie, and what the module is called."""

import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"
MODULE_SUFFIX: str = sysconfig.get_config_var("EXT_SUFFIX")
MODULE_FILE = f"_kernels{MODULE_SUFFIX}"
