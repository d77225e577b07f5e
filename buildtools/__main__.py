"""`python -m buildtools` rebuilds what has changed, in the checkout."""

from buildtools.package import build_package
from buildtools.places import MODULE_FILE, ROOT

build_package(ROOT / "blocksparse" / MODULE_FILE)
