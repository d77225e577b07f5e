"""The modules that choose their own keys, by an indexer. Their ids go by rows of the cache."""

import math
from typing import Any

import torch
from torch import Tensor

from blocksparse._checks import BLOCK_SIZES
from blocksparse._fused.selection import Selection
from blocksparse._transformers import private
from blocksparse._transformers.calls.call import Call, Results


def _by_head(name: str, ids: Any, q: Tensor) -> Tensor:
    """As `[batch, heads or fewer, q_len, count]`."""
    batch, q_len = q.shape[:2]
    if isinstance(ids, Tensor) and not ids.is_floating_point():
        by_head = ids[:, None] if ids.ndim == 3 else ids
        if by_head.ndim == 4 and by_head.shape[::2] == (batch, q_len):
            return by_head
    got = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
    raise ValueError(
        f"{name} must be integers [{batch}, {q_len}, count] or [{batch}, heads, {q_len}, count], "
        f"got {got}"
    )


def _split(ids: Tensor, parts: int) -> Tensor:
    """The ids of each block's parts. A negative one stays negative."""
    return (ids[..., None] * parts + torch.arange(parts, device=ids.device)).flatten(-2)


def with_keys(call: Call, indices: Any) -> Call:
    """Hides the keys that `indices` does not list."""
    flags = private.selection_mask(_by_head("indices", indices, call.q), call.k.shape[1])
    if flags.shape[1] > 1:
        flags = flags.repeat_interleave(call.q.shape[2] // flags.shape[1], 1)
    return call.within(flags)


def in_blocks(call: Call, block_indices: Any, module: Any, counts: Tensor | None) -> Results:
    """The model gives no mask with them. `counts` is the one that its module was given."""
    size = private.indexer_block_size(module)
    if size is None or counts is None:
        raise ValueError(
            "block_indices needs the block size of the module's indexer and the module's own "
            f"attention_mask, but {type(module).__name__} does not have both"
        )
    ids = _by_head("block_indices", block_indices, call.q)
    q_offset, real = private.read_counts(counts, call.q.shape[1], call.k.shape[1])
    call = call.with_options(q_offset=q_offset, key_mask=real)
    if call.mask.rule.documents is not None:  # the ids count from the start of the pack
        call = call.with_options(segment_ids=call.mask.rule.documents)
    part = math.gcd(size, max(BLOCK_SIZES))
    if part not in BLOCK_SIZES:
        return with_keys(call, _split(ids, size)).run(None, causal=True)
    blocks = _split(ids, size // part).transpose(1, 2).int()
    return call.run(Selection(blocks, part, causal=True, per_query=True))
