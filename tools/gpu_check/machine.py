"""Records what the check runs on, and fails if the built kernels cannot run there."""

import sys
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

from blocksparse import _kernels
from tools.gpu_check.gpus import installed_gpus
from tools.harness.device import DRY_RUN
from tools.harness.journal import record

_PACKAGES = "torch", "triton", "jax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13"

gpus = ["the emulator"] if DRY_RUN else [f"{x.name}, driver {x.driver}" for x in installed_gpus()]
row = {
    "table": "machine",
    "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
    "GPU": "; ".join(gpus),
    **{name: x.version for name in _PACKAGES for x in metadata.distributions(name=name)},
}
record(Path(sys.argv[1]), row)
sys.exit(_kernels.cuda_obstacle() or None)
