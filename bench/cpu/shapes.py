"""The fused op away from the standard shape: other heads, one thread, other instruction sets."""

from functools import partial

from bench.cpu.fused import forward
from bench.harness.peak import fma_peak
from blocksparse import Layout, _kernels
from blocksparse._backends import numpy as numpy_backend
from blocksparse._measure.kernel_calls import attention_calls
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS, standard


def _two_threads(layout: Layout, heads: int) -> Row:
    calls = attention_calls(layout, 1, heads, heads, HEAD_SIZE, "float32")
    runs = {
        (name, n): partial(numpy_backend.run, *calls[name][:3], threads=n)
        for name in calls
        for n in (1, 2)
    }
    seconds = median_seconds(runs, rounds=15)
    return {"heads": heads, **{name: seconds[name, 1] / seconds[name, 2] for name in calls}}


def _instruction_set(layout: Layout, isa: str) -> Row:
    call = attention_calls(layout, 1, HEADS, HEADS, HEAD_SIZE, "float32")["fused_forward"]
    rate = call.rate(
        median_seconds({isa: partial(numpy_backend.run, *call[:3], isa=isa)}, rounds=15)[isa]
    )
    peak = fma_peak(isa)
    return {
        "instruction set": isa,
        "GFLOP/s": rate,
        "FMA peak": peak,
        "% of peak": 100 * rate / peak,
    }


def measure() -> Tables:
    layouts = standard()
    shapes = [(HEADS, 32), (HEADS, 96), (HEADS, 128), (1, HEAD_SIZE)]
    return {
        "Fused forward in float32 at other shapes": [
            {
                "workload": name,
                "heads": heads,
                "size": size,
                **forward(layouts[name], "float32", heads, size),
            }
            for name in ("fixed", "bigbird")
            for heads, size in shapes
        ],
        "Two threads against one, on bigbird": [
            _two_threads(layouts["bigbird"], n) for n in (HEADS, 1)
        ],
        "Fused forward in float32 on causal, by instruction set": [
            _instruction_set(layouts["causal"], isa) for isa in _kernels.instruction_sets()
        ],
    }
