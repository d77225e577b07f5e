"""Where the measurements run."""

import os

# A dry run takes the same steps on small inputs, with the emulator behind the CPU device.
DRY_RUN = bool(os.environ.get("BENCH_DRY_RUN"))
DEVICE = "cpu" if DRY_RUN else "cuda"
