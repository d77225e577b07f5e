"""`python -m buildtools` rebuilds what has changed, in the checkout."""

from buildtools.package import MODULE_FILE, build_package
from buildtools.sources import ROOT

build_package(ROOT / "blocksparse" / MODULE_FILE)
