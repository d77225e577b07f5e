"""Times one contender on one case, and checks the results that were timed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch

from bench.gpu import contenders, reference
from bench.gpu.cases import Case
from bench.gpu.clock import Timing, time_passes
from bench.gpu.contenders import Contender
from bench.gpu.layouts import problem_of
from bench.gpu.problem import Problem
from bench.gpu.summary import THE_CASE
from tools.harness.device import DRY_RUN
from tools.harness.isolation import checked
from tools.harness.report import Row

Enter = Callable[[Problem], AbstractContextManager[Contender]]


def _leaves(contender: Contender, case: Case) -> list[torch.Tensor]:
    return [x.detach().requires_grad_(not case.decoding) for x in contender.tensors[:3]]


def whole_step(contender: Contender, case: Case) -> list[torch.Tensor]:
    # New leaves, since autograd ties a leaf to the stream on which it was first used.
    inputs = _leaves(contender, case)
    out = contender.attend(*inputs)
    gradients = () if case.decoding else torch.autograd.grad(out, inputs, contender.tensors[3])
    return [out.detach(), *gradients]


def _columns(name: str, timing: Timing) -> Row:
    return {f"{name}, ms": 1e3 * timing.device, f"{name} on the host, µs": 1e6 * timing.host}


def _computed(problem: Problem, contender: Contender, scores: int) -> str:
    if contender.dense_rule is None:
        return THE_CASE
    if problem.count(contender.dense_rule) > scores:
        return "dense"
    return "uncapped" if problem.case.softcap else THE_CASE


def measure(case: Case, enter: Enter) -> Row:
    problem = problem_of(case)
    with enter(problem) as contender:
        inputs = _leaves(contender, case)
        backward = partial(torch.autograd.grad, inputs=inputs, grad_outputs=contender.tensors[3])
        later = [] if case.decoding else [backward]
        timings, (out, *gradients) = time_passes(partial(contender.attend, *inputs), *later)
    results = [out.detach(), *(gradients[0] if gradients else ())]
    results = [x.transpose(1, 2) if contender.heads_first else x for x in results]

    scores = problem.count(problem.rule)
    # Two products forward, and five backward.
    flops = (4 if case.decoding else 14) * scores * problem.q.shape[2] * case.head_size
    total = Timing(sum(x.device for x in timings), sum(x.host for x in timings))
    row = {"computes": _computed(problem, contender, scores), **_columns("total", total)}
    for name, timing in zip(("forward", "backward"), timings, strict=False):
        row |= _columns(name, timing)
    verdict = checked(partial(reference.check, problem, results, contender.dense_rule))
    return {**row, "TFLOP/s": 1e-12 * flops / total.device, **verdict}


def _captured(
    step: Callable[[], list[torch.Tensor]],
) -> tuple[Callable[[], object], list[torch.Tensor]]:
    """A function that replays the step, and the tensors that it fills."""
    results = step()  # also puts the layout's tables on the device, which a capture could not
    if DRY_RUN:
        return lambda: [x.copy_(new) for x, new in zip(results, step(), strict=True)], results
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph.replay, results


def measure_graph(case: Case) -> Row:
    """Our forward and backward passes as one CUDA graph."""
    problem = problem_of(case)
    with contenders.ours(problem) as contender:
        replay, results = _captured(partial(whole_step, contender, case))
        for x in results:  # shows a kernel that ran during the capture, and is not in the graph
            x.fill_(torch.nan)
        (timing,), _ = time_passes(replay)
    return {**_columns("total", timing), **checked(partial(reference.check, problem, results))}
