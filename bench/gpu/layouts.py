"""The layout of each case, and its problem."""

import functools

from bench.gpu.cases import Case
from bench.gpu.problem import Problem
from bench.gpu.rules import RULES, SINKS, SINKS_WINDOW
from bench.peers import torch_steps
from blocksparse import Layout, patterns
from tools.harness import workloads
from tools.harness.device import DEVICE

_standard = functools.cache(workloads.standard)


@functools.cache
def _layout(workload: str, tokens: int) -> Layout:
    causal = patterns.causal()
    if workload in ("causal", "cache"):
        return causal.layout(tokens, block_size=64)
    if workload == "fixed":
        return (causal & patterns.fixed(128, 32)).layout(tokens, block_size=32)
    if workload == "sinks":
        pattern = causal & (patterns.window(SINKS_WINDOW - 1, 0) | patterns.sinks(SINKS))
        return pattern.layout(tokens, block_size=64)
    if workload == "strided":  # a dry run's length would be too short to be reordered
        pattern = causal & (patterns.window(64, 0) | patterns.strided(64))
        return pattern.layout(4096, block_size=16, reorder=True)
    return _standard()[workload]


def layout_of(case: Case) -> Layout:
    return _layout(case.workload, case.tokens)


def problem_of(case: Case) -> Problem:
    rule = RULES.get(case.workload) or torch_steps.block_lookup(layout_of(case), DEVICE)
    return Problem(case, rule)
