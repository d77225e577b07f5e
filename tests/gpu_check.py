"""`make gpu-check`: checks and times the CUDA kernels on a GPU, through PyTorch."""

import argparse
import os
import shutil
import subprocess
import sys

from blocksparse import _kernels
from buildtools.cuda import find_toolkit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dry-run", action="store_true", help="small, under python -m tests.emulator")
dry_run = parser.parse_args().dry_run
if obstacle := _kernels.cuda_obstacle():
    sys.exit(obstacle)

device = "cpu" if dry_run else "cuda"
pytest = [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-k", "torch"]
pytest.append(f"--torch-device={device}")
short = [*pytest, "-m", "sanitized"]
steps = {"against float64": short if dry_run else pytest}
beside_nvcc = [] if dry_run else [str(find_toolkit().nvcc.parent), "/usr/local/cuda/bin"]
sanitizer = shutil.which(
    "compute-sanitizer", path=os.pathsep.join(os.get_exec_path() + beside_nvcc)
)
on_gpu = "" if dry_run else "; assert jax.default_backend() == 'gpu', 'JAX sees no GPU'"
steps["JAX's device"] = [sys.executable, "-c", f"import jax{on_gpu}"]
bindings = ["tests/frameworks/test_torch.py", "tests/frameworks/test_jax.py"]
steps["PyTorch and JAX"] = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    *bindings,
    f"--torch-device={device}",
]
missing = [] if dry_run or sanitizer else ["there is no compute-sanitizer"]
for tool in [] if dry_run or missing else ["memcheck", "racecheck", "synccheck"]:
    # PyTorch's allocator would hide an overrun inside its own large blocks.
    steps[tool] = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--tool", tool]
    steps[tool] += ["--error-exitcode", "1", "--launch-timeout", "0", "--report-api-errors", "no"]
    steps[tool] += ["--kernel-name", "kns=blocksparse", *short]
steps["timing"] = [sys.executable, "-m", "bench", "gpu", "--json", "build/gpu.json"]

failed = list(missing)
for name, command in steps.items():
    print(f"== {name}", flush=True)
    environment = (
        os.environ
        | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        | ({"BENCH_DRY_RUN": "1"} if dry_run else {})
    )
    if subprocess.run(command, env=environment).returncode != 0:
        failed.append(name)
if failed:
    sys.exit(f"gpu-check failed: {', '.join(failed)}")
print("gpu-check passed" + (", on the emulator: its times mean nothing" if dry_run else ""))
