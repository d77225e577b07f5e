"""Builds the kernels, with no framework present. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))

from buildtools.package import build_package


class BuildKernels(build_ext):
    def run(self) -> None:
        build_package(Path(self.get_ext_fullpath("blocksparse._kernels")).resolve())


setup(
    ext_modules=[Extension("blocksparse._kernels", sources=[])],
    cmdclass={"build_ext": BuildKernels},
)
