"""A progress bar that appears only once a stage of a build has proved long."""

import sys
import threading

from tqdm import tqdm

QUIET_SECONDS = 1.0


class Progress(tqdm):
    monitor_interval = 0  # or building a layout would start a thread

    def __init__(self, stage: str, blocks: int) -> None:
        looks = {"desc": f"blocksparse: {stage}", "unit": " blocks", "unit_scale": True}
        silent = sys.stderr is None
        super().__init__(total=blocks, delay=QUIET_SECONDS, leave=False, disable=silent, **looks)


# tqdm's own lock would settle the start method of multiprocessing, which is the user's choice.
Progress.set_lock(threading.RLock())
