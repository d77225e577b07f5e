"""Every feature through every framework, against the best route and the route's dense attention.

`python -m bench.cpu.routes` times a part of this. Each framework has a process of its own, as in a
user's program, so none meets another's spinning threads or the state of its allocator. They take
turns.
"""

from bench.cpu.routes import comparison, dropped_layouts
from tools.harness.report import Tables


def measure() -> Tables:
    return dropped_layouts.measure() | comparison.measure()
