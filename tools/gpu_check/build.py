"""Builds the package for this machine's GPU alone, which is several times as fast as for all."""

import os
import runpy
import sys

from tools.gpu_check.gpus import installed_gpus

chips = sorted({gpu.chip for gpu in installed_gpus() if gpu.chip >= 80})
if not chips:
    sys.exit("The kernels need compute capability 8.0 or later, which no GPU here has.")
os.environ["BLOCKSPARSE_CUDA"] = "1"
if not os.environ.get("BLOCKSPARSE_CUDA_ARCHS"):
    os.environ["BLOCKSPARSE_CUDA_ARCHS"] = ",".join(map(str, chips))
runpy.run_module("buildtools", run_name="__main__")
