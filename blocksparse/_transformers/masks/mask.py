"""A model's mask, described in memory that follows the length and not its square."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from transformers import masking_utils

from blocksparse._backends.torch import tracers
from blocksparse._transformers.masks.rules import Rule

Offset: TypeAlias = int | Tensor

_HIDDEN = -5000  # masks are also filled with -10,000, which 16 bits round


def is_zero(offset: Any) -> bool:
    return isinstance(offset, int) and offset == 0


def is_visible(dense: Tensor) -> Tensor:
    return dense if dense.dtype == torch.bool else dense > _HIDDEN


class Mask(NamedTuple):
    rule: Rule
    length: int  # no position lies past it
    # The positions of the first rows. None if they are not known.
    q_offset: Offset | None
    k_offset: Offset = 0
    real: Tensor | None = None  # [batch, k_len], unless all keys are
    padding: Offset = 0  # [batch]: before each sample's first real token
    dense: Tensor | None = None  # bool or additive, for what the rule does not say
    tokens: Tensor | None = None  # [batch, positions from 0 on]: which are real, unless all are
    has_gaps: bool = False  # padding may lie between real tokens
    is_foreign: bool = False  # it came dense, and nothing else is known of it
    # How many keys this is the mask of, and the mask of another sequence's keys, which follow.
    joined: tuple[int, Any] | None = None
    # How many queries this is the mask of, and those that the model has kept.
    kept: tuple[int, slice] | None = None

    def query_offset(self) -> Offset:
        if self.q_offset is None:
            raise ValueError(
                "a dense attention mask does not say where the queries lie in the cache, which a "
                "pattern and top_blocks need. Pass a mask [batch, length], or no cache."
            )
        return self.q_offset

    def with_queries_last(self, q_len: int, k_len: int) -> "Mask":
        """For two-way attention over a cache, which a model may have left out of its mask."""
        if not self.rule.hides_nothing:
            return self
        return self._replace(
            q_offset=(k_len if self.tokens is None else self.tokens.shape[1]) - q_len
        )


def can_read(x: Tensor) -> bool:
    """Not under a tracer, nor while a CUDA graph is captured."""
    return not (tracers.any_active() or x.is_meta or masking_utils.is_tracing(x))


def _is_surely_true(flags: Tensor) -> bool:
    """On a GPU this waits, once for all layers, as the mask of `sdpa` does."""
    return can_read(flags) and bool(flags.all())


def padded(mask: Mask, real: Tensor | None, k_len: int) -> Mask:
    """`real` has a flag for each position from 0 on. The keys past its end are not real."""
    if real is None:
        return mask
    real = real.bool().clone()
    whole = masking_utils.prepare_padding_mask(real, k_len, mask.k_offset)
    if _is_surely_true(whole):
        return mask
    padding: Offset = 0 if _is_surely_true(real[:, :1]) else (real.cumsum(1) == 0).sum(1)
    starts = real[:, :1].sum(1) + (real[:, 1:] & ~real[:, :-1]).sum(1)
    own = whole[:, mask.k_offset : mask.k_offset + k_len]
    return mask._replace(
        real=None if _is_surely_true(own) else own.clone(),
        padding=padding,
        tokens=real,
        has_gaps=not _is_surely_true(starts <= 1),
    )


def with_dense(mask: Mask, dense: Tensor) -> Mask:
    """It replaces the rule. Where the tokens lie is still known."""
    rule = Rule(
        documents=mask.rule.documents, is_exact=False, has_causal_part=mask.rule.has_causal_part
    )
    return mask._replace(rule=rule, dense=dense)


def as_operand(name: str, x: Any, q: Tensor, k_len: int) -> Tensor:
    """The op's `bias` from what `eager` would add to the scores, or its `mask` from a bool."""
    if not isinstance(x, Tensor) or x.ndim not in (3, 4):
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a tensor [batch, heads, q_len, k_len], got {got}")
    if x.is_floating_point() and x.dtype != q.dtype:
        x = x.float()
    x = (x if x.ndim == 4 else x[None]).to(q.device)
    return x.expand(-1, -1, -1, k_len) if x.shape[3] == 1 else x
