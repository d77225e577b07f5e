"""Builds the package's native parts again, with the emulator in place of both devices."""

import functools

from buildtools.cmake import built
from buildtools.package import install
from buildtools.places import MODULE_FILE, ROOT

SITE = ROOT / "build" / "emulated"


@functools.cache
def build():
    """The path of the module."""
    with built("emulated") as folder:
        install(folder / "emulated", SITE / MODULE_FILE)
    return SITE / MODULE_FILE
