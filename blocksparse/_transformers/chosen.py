"""A prompt under `top_blocks`, where each text gets the blocks that it would get alone."""

import itertools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from blocksparse._fused.top_blocks import top_blocks
from blocksparse._transformers.masks import Mask
from blocksparse._transformers.options import Options, is_zero, offsets, part_of
from blocksparse.torch import attention

_LONGEST_STEP = 64  # of decoding, which may check several guessed tokens at once


class Choice(NamedTuple):
    """The arguments of `top_blocks`."""

    block_size: int
    blocks: int
    causal: bool
    per_query: bool


def applies(mask: Mask, q_len: int, block_size: int) -> bool:
    """Not where the model's own window or chunks hide something: the choice cannot see those."""
    if q_len <= (block_size if is_zero(mask.q_offset) else _LONGEST_STEP):
        return False
    left, right, segments, _, is_exact = mask.rule
    if not is_exact:
        if not torch.compiler.is_compiling():
            warnings.warn(
                "top_blocks cannot choose under a mask that is dense or has a rule of its own, so "
                "this call attends to all that the mask allows",
                stacklevel=3,
            )
        return False
    if left is None:
        return segments is None and right in (None, 0)
    return left >= mask.length - 1 and (right is None or right == 0 or right >= mask.length - 1)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, choice: Choice, choosers: Tensor
) -> Tensor:
    """`choosers` stand in for the queries while the blocks are chosen."""
    shared: Options = {name: options.get(name) for name in ("key_mask", "q_offset", "k_offset")}
    size, count, causal, per_query = choice
    chosen = top_blocks(choosers, k, size, count, causal=causal, per_query=per_query, **shared)
    return attention(q, k, v, chosen, **options)


@torch.compiler.disable  # it reads the bounds on the host
def _by_document(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor, options: Options, choice: Choice
) -> Tensor:
    outs = []
    for sample, own_ids in enumerate(ids.cpu()):
        lengths = own_ids.unique_consecutive(return_counts=True)[1].tolist()
        for first, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            own_q, own_k, own_v = (x[sample : sample + 1, first:end] for x in (q, k, v))
            part = part_of(options, sample, slice(first, end))
            outs.append(_attend(own_q, own_k, own_v, part, choice, own_q))
    return torch.cat(outs, 1).view(*q.shape[:3], -1)


def _without_padding(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, choice: Choice
) -> Tensor:
    """A block of queries must begin at a text's start, and its padding have no say."""
    batch, length = q.shape[:2]
    samples, rows = (torch.arange(n, device=q.device) for n in (batch, length))
    samples = samples[:, None]
    start = torch.as_tensor(options.get("q_offset", 0), device=q.device).expand(batch)
    skipped = (-start).clamp(min=0)[:, None]
    moved = (rows + skipped).clamp(max=length - 1)
    in_keys = moved + torch.as_tensor(mask.q_offset, device=q.device) - mask.k_offset
    real = options["key_mask"].to(q.device)[samples, in_keys] & (rows + skipped < length)

    options = {**options, "q_offset": start + skipped[:, 0]}
    if "segment_ids" in options:
        of_queries, of_keys = options["segment_ids"]
        options["segment_ids"] = of_queries.to(q.device)[samples, moved], of_keys
    if "bias" in options and options["bias"].shape[2] > 1:
        bias = options["bias"].expand(batch, -1, -1, -1).transpose(1, 2)
        options["bias"] = bias[samples, moved].transpose(1, 2)
    q = q[samples, moved]
    out = _attend(q, k, v, options, choice, torch.where(real[..., None, None], q, 0))
    return out[samples, (rows - skipped).clamp(min=0)]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options, choice: Choice) -> Tensor:
    if mask.rule.documents is not None:
        return _by_document(q, k, v, mask.rule.documents, options, choice)
    options = {**options, **offsets(mask, q, k, True)}
    if mask.real is not None and not choice.per_query:
        return _without_padding(q, k, v, mask, options, choice)
    return _attend(q, k, v, options, choice, q)
