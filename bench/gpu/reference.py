"""Checks what was timed against dense attention in float64, on the last sample of the batch."""

import math
from collections.abc import Sequence

import torch

from bench.gpu.problem import Problem
from bench.gpu.rules import Rule

_NAMES = "out", "dq", "dk", "dv"


def _expected(problem: Problem, rule: Rule, softcap: float | None) -> list[torch.Tensor]:
    q, k, v, d_out = (x[-1].double().transpose(0, 1) for x in problem.tensors)
    out, dq, dk, dv = results = [torch.zeros_like(x) for x in (q, q, k, v)]
    for rows, visible in problem.visible(rule, -1):
        keys = visible.any(0).nonzero()[:, 0]  # under a window, few of a long sequence's
        hidden = ~visible[:, keys]
        for head in range(len(q)):
            key_head = head // problem.case.group
            pieces = q[head, rows], k[key_head, keys], v[key_head, keys]
            some_q, some_k, some_v = pieces = tuple(x.detach().requires_grad_() for x in pieces)
            scores = some_q * q.shape[2] ** -0.5 @ some_k.T
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            some_out = scores.masked_fill(hidden, -math.inf).softmax(-1) @ some_v
            gradients = torch.autograd.grad(some_out, pieces, d_out[head, rows])
            out[head, rows], dq[head, rows] = some_out.detach(), gradients[0]
            dk[key_head, keys] += gradients[1]
            dv[key_head, keys] += gradients[2]
    return [x.transpose(0, 1) for x in results]


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def _check_dropout(name: str, got: torch.Tensor, want: torch.Tensor, rate: float) -> None:
    """Each kernel draws its own weights. All must be unbiased, with the noise of that rate."""
    got, want = got[len(got) // 2 :], want[len(want) // 2 :]  # the first rows have too few draws
    factor = float((got.double() * want).sum() / want.square().sum())
    noise = relative_error(got, want) / math.sqrt(rate / (1 - rate))
    if not (abs(factor - 1) < 0.05 and 0.7 < noise < 1.4):
        raise AssertionError(f"{name} is {factor:.3g} × float64, with {noise:.2g} × its due noise")


def check(
    problem: Problem, results: Sequence[torch.Tensor], dense_rule: Rule | None = None
) -> float:
    """The largest relative error of `[out]` or `[out, dq, dk, dv]`.

    With `dense_rule`, they are a peer's that takes no mask and no softcap.
    """
    case, errors = problem.case, []
    expected = _expected(problem, dense_rule or problem.rule, None if dense_rule else case.softcap)
    tolerance = 1.5e-2 if case.dtype == "bfloat16" else 5e-3 if case.tf32 else 1e-4
    for name, got, want in zip(_NAMES, results, expected, strict=False):
        errors.append(relative_error(got[-1], want))
        if not got.isfinite().all():
            raise AssertionError(f"{name} is not finite")
        if case.dropout:
            _check_dropout(name, got[-1], want, case.dropout)
        elif not errors[-1] <= tolerance:
            raise AssertionError(f"{name} differs from float64 by {errors[-1]:.2g}")
    return max(errors)
