"""Gives each text of a call the positions that it would have alone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blocksparse._transformers.calls.call import Call, Results, concatenated
from blocksparse._transformers.masks import documents
from blocksparse._transformers.masks.mask import Mask, is_zero

Attend = Callable[[Call], Results]


def _picker(order: Tensor) -> Callable[[Tensor], Tensor]:
    samples = torch.arange(order.shape[0], device=order.device)[:, None]
    return lambda x: x.to(order.device)[samples, order]


def _real_rows_first(tokens: Tensor, offset: Any, count: int) -> tuple[Tensor, Tensor]:
    """An order of the `count` rows from `offset` on, and how many real tokens come before them."""
    rows = torch.arange(count, device=tokens.device) + offset
    real = tokens[:, rows.clamp(max=tokens.shape[1] - 1)] & (rows < tokens.shape[1])
    is_earlier = torch.arange(tokens.shape[1], device=tokens.device) < offset
    return (~real).byte().argsort(dim=1, stable=True), (tokens & is_earlier).sum(1)


def without_gaps(call: Call, attend: Attend, needs_start_at_zero: bool = False) -> Results:
    """Moves the padding behind the real rows, unless an offset for each sample can skip it."""
    mask, ids = call.mask, call.mask.rule.documents
    if mask.tokens is None or not (mask.has_gaps or needs_start_at_zero or ids is not None):
        return attend(call)
    (batch, q_len), k_len = call.q.shape[:2], call.k.shape[1]
    tokens = mask.tokens.to(call.q.device).expand(batch, -1)
    q_order, q_offset = _real_rows_first(tokens, mask.query_offset(), q_len)
    k_order, k_offset = _real_rows_first(tokens, mask.k_offset, k_len)
    moved = mask._replace(
        q_offset=0 if is_zero(mask.q_offset) else q_offset,
        k_offset=0 if is_zero(mask.k_offset) else k_offset,
        padding=0,
    )
    call = call.picked(_picker(q_order), _picker(k_order))._replace(mask=moved)
    if ids is not None:  # the padding joins the last document
        real, ids = _picker(k_order)(tokens), _picker(k_order)(ids)
        call = call.with_documents(torch.where(real, ids, 0).cummax(1).values)
    restore = _picker(q_order.argsort(dim=1))
    return tuple(restore(x) for x in attend(call))


def under_layout(call: Call, layout: Any, origin: documents.Origin, **placed: Any) -> Results:
    """Packed documents are the op's sequences. `placed` is for a call that has none."""
    ids = call.mask.rule.documents
    if ids is None:
        return call.run(layout, **placed)
    parts = [
        sample.run(layout, cu_seqlens=bounds)
        for sample, bounds in zip(call.samples(), documents.bounds_of(ids, origin), strict=True)
    ]
    return concatenated(parts, 0)


@torch.compiler.disable  # it reads the bounds on the host
def one_by_one(call: Call, attend: Attend) -> Results:
    """Each text in a call of its own. The padding must lie behind the real rows."""
    (batch, length), ids, rule = call.q.shape[:2], call.mask.rule.documents, call.mask.rule
    ids = torch.zeros(batch, length, dtype=torch.int64) if ids is None else ids.cpu()
    ends = [length] * batch
    if (real := call.mask.tokens) is not None:  # a mask that the model has read has no `key_mask`
        ends = real[:, :length].expand(batch, -1).sum(1).clamp(min=1).tolist()
    samples = []
    for sample, end in enumerate(ends):
        lengths = ids[sample, :end].unique_consecutive(return_counts=True)[1].tolist()
        parts = []
        for first, past in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            alone = Mask(rule._replace(documents=None), past - first, 0)
            parts.append(attend(call.part(sample, slice(first, past))._replace(mask=alone)))
        parts.append(tuple(x.new_zeros(1, length - end, *x.shape[2:]) for x in parts[0]))
        samples.append(concatenated(parts, 1))
    return concatenated(samples, 0)
