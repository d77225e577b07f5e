"""`python -m buildtools` rebuilds what has changed, in the checkout."""

import sysconfig

from buildtools.package import build_package
from buildtools.sources import ROOT

build_package(ROOT / "blocksparse" / f"_kernels{sysconfig.get_config_var('EXT_SUFFIX')}")
