"""Packed documents, as ids `[batch, length]` that are equal within each."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from blocksparse._backends.torch import private, tracers
from blocksparse._transformers.masks.mask import can_read


def from_bounds(q_bounds: Tensor | None, k_bounds: Tensor | None, q: Tensor, k: Tensor) -> Tensor:
    """From the keywords of flash attention."""
    if q_bounds is None or k_bounds is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together, but only one was given")
    batch, length = q.shape[:2]
    are_readable = q_bounds.is_cpu and not tracers.any_active()
    if k.shape[1] != length or q_bounds.shape != k_bounds.shape or q_bounds.ndim != 1:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must be equal vectors, for as many queries as keys; "
            f"got shapes {list(q_bounds.shape)} and {list(k_bounds.shape)}, for {length} queries "
            f"and {k.shape[1]} keys"
        )
    are_sound = (q_bounds == k_bounds).all() & (q_bounds.diff() >= 0).all() & (q_bounds[0] == 0)
    are_sound = are_sound & (q_bounds[-1] == batch * length)
    problem = "cu_seq_lens_q and cu_seq_lens_k must be equal, and ascend from 0 to all the tokens"
    if not are_readable:
        private.assert_on_device(are_sound, problem)
    elif not are_sound:
        raise ValueError(
            f"{problem}, got {q_bounds.tolist()} and {k_bounds.tolist()} for {batch * length}. If "
            "they have reached another tower, set the attention of the text_config alone."
        )
    rows = torch.arange(batch * length, device=q.device).view(batch, length)
    return torch.searchsorted(q_bounds.to(q.device, torch.int64), rows, right=True)


def _numbered(starts: Tensor) -> Tensor:
    """`starts` says for each row but the first whether a document begins there."""
    return torch.nn.functional.pad(starts, (1, 0)).cumsum(1)


def within_both(a: Tensor, b: Tensor) -> Tensor:
    return _numbered((a.diff() != 0) | (b.diff() != 0))


def is_surely_one(visible: Tensor) -> bool:
    """It is if each token sees the one before it, which spares reading all of a square mask."""
    return can_read(visible) and bool(visible.diagonal(-1, 1, 2).all())


def from_visible(visible: Tensor, real: Tensor | None) -> Tensor:
    """A square mask falls apart where no real token sees across."""
    length = visible.shape[2]
    rows = torch.arange(length, device=visible.device)
    flags = visible.byte()  # `max` of bytes is faster than `any` and `argmax`
    sees_any, first = flags.max(2)
    counts = sees_any.bool() if real is None else real & sees_any.bool()
    first = torch.where(counts, first, rows)
    last = torch.where(counts, length - 1 - flags.flip(2).max(2).indices, rows)
    is_seen_from_later = first.flip(1).cummin(1).values.flip(1)[:, 1:] < rows[1:]
    sees_later = last.cummax(1).values[:, :-1] >= rows[1:]
    return _numbered(~is_seen_from_later & ~sees_later)


def _count(ids: Tensor) -> int:
    """The most documents that a sample has. On a GPU this waits."""
    return int((ids.diff() != 0).sum(1).max()) + 1


class Origin(NamedTuple):
    """Where a layer's documents come from, unless it is a dense mask."""

    ids: Tensor | None = None  # which Transformers finds anew in each pass, for all layers
    bounds: Tensor | None = None  # the model's `cu_seq_lens_q`


_counts_of_passes = WeakIdKeyDictionary()


def _most_documents(ids: Tensor, origin: Origin) -> int:
    cuts = 0 if origin.bounds is None else origin.bounds.shape[0] - 2
    if origin.ids is None and origin.bounds is not None:
        return cuts + 1
    if not can_read(ids):
        return ids.shape[1]
    if origin.ids is None:  # a dense mask is the caller's, who may change it at any time
        return _count(ids)
    if origin.ids not in _counts_of_passes:
        _counts_of_passes[origin.ids] = _count(origin.ids)
    return _counts_of_passes[origin.ids] + cuts


def bounds_of(ids: Tensor, origin: Origin) -> list[Tensor]:
    """`cu_seqlens` for each sample. Spare documents are empty, but a GPU spends time on each."""
    numbers = torch.arange(_most_documents(ids, origin) + 1, device=ids.device)
    return [torch.searchsorted(own, numbers) for own in _numbered(ids.diff() != 0)]
