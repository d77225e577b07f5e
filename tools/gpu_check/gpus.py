"""Asks the driver for this machine's GPUs. PyTorch could take a minute to say the same."""

import subprocess
import sys
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str
    driver: str
    chip: int  # the compute capability times ten


def installed_gpus() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"nvidia-smi finds no GPU ({error}). `make gpu-check-dry-run` needs none.")
    fields = (line.rsplit(", ", 2) for line in lines.splitlines())
    return [Gpu(name, driver, int(chip.replace(".", ""))) for name, driver, chip in fields]
