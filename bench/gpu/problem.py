"""A case's tensors, and which keys each of its queries sees."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from bench.gpu.cases import Case
from bench.gpu.rules import Rule
from tools.harness.device import DEVICE

_SCORES_AT_ONCE = 2**26


class Problem:
    """The same numbers in every process. Tensors are `[batch, length, heads, size]`."""

    def __init__(self, case: Case, rule: Rule) -> None:
        torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
        torch.manual_seed(0)  # for the peers' dropout too
        self.case, batch, length = case, case.batch, case.tokens
        keys = batch, length, case.kv_heads, case.head_size
        queries = batch, 1 if case.decoding else length, case.group * case.kv_heads, case.head_size
        self.q, self.k, self.v, self.d_out = (
            torch.randn(shape, dtype=getattr(torch, case.dtype), device=DEVICE)
            for shape in (queries, keys, keys, queries)
        )
        self.tensors = [self.q, self.k, self.v, self.d_out]
        rng = np.random.default_rng(0)
        # Samples of half to all of the length; and documents of a quarter of it, on average.
        real = np.arange(length) < rng.integers(length // 2, length, (batch, 1))
        documents = (rng.random((batch, length)) < 3 / length).cumsum(axis=1)
        self.key_mask = torch.tensor(real, device=DEVICE) if case.padding else None
        self.segment_ids = torch.tensor(documents, device=DEVICE) if case.segments else None
        self.rule = _with_masks(rule, self.key_mask, self.segment_ids)

    def visible(self, rule: Rule, sample: int) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of queries, each with its bool `[queries, keys]`. All at once could be gigabytes."""
        keys = torch.arange(self.case.tokens, device=DEVICE)
        positions, step = keys[-self.q.shape[1] :, None], _SCORES_AT_ONCE // len(keys)
        for start in range(0, len(positions), step):
            rows = slice(start, start + step)
            yield rows, rule(sample, 0, positions[rows], keys)

    def count(self, rule: Rule) -> int:
        """The visible scores of one head, in all samples."""
        samples = range(self.case.batch)
        return int(sum(seen.sum() for n in samples for _, seen in self.visible(rule, n)))

    def is_causal(self) -> bool:
        """Whether no query sees a later key."""
        return not self.count(lambda sample, head, i, j: self.rule(sample, head, i, j) & (j > i))


def _with_masks(rule: Rule, real: torch.Tensor | None, ids: torch.Tensor | None) -> Rule:
    def masked(sample: Any, head: Any, i: Any, j: Any) -> Any:
        seen = rule(sample, head, i, j)
        if real is not None:
            seen = seen & real[sample, j]
        return seen if ids is None else seen & (ids[sample, i] == ids[sample, j])

    return masked
