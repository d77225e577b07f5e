"""The two-way parts of a causal model's dense mask, such as an image's span or a prefix."""

import torch
from torch import Tensor

from blocksparse._fused.selection import Selection
from blocksparse._transformers.calls.call import Call, Results
from blocksparse._transformers.masks.mask import is_visible

_BLOCK_SIZE = 64


def _mutual(call: Call) -> Tensor:
    """Where two different tokens see each other. Both are then among the call's queries."""
    q_len = call.q.shape[1]
    visible = is_visible(call.options["bias"]).expand(-1, -1, q_len, -1)
    rows = torch.arange(q_len, device=visible.device)
    as_keys = rows + call.mask.query_offset() - call.mask.k_offset
    square = visible[..., as_keys]
    both = square & square.transpose(2, 3) & (rows[:, None] != rows)
    return visible.new_zeros(visible.shape).index_copy(3, as_keys, both)


def _blocks_of(flags: Tensor) -> Selection:
    q_len, k_len = flags.shape[2:]
    padded = torch.nn.functional.pad(
        flags.any(1), (0, -k_len % _BLOCK_SIZE, 0, -q_len % _BLOCK_SIZE)
    )
    live = padded.unflatten(2, (-1, _BLOCK_SIZE)).any(3).unflatten(1, (-1, _BLOCK_SIZE)).any(2)
    ids = torch.arange(live.shape[2], device=flags.device, dtype=torch.int32)
    return Selection(torch.where(live, ids, -1)[:, :, None], _BLOCK_SIZE)


def split(call: Call) -> tuple[Call, Results]:
    """The call without those parts, and their exact results. Both have an lse."""
    call = call.with_options(return_lse=True)
    mutual, bias = _mutual(call), call.options["bias"]
    spans = call.with_options(bias=torch.where(mutual, bias, -torch.inf), sink_logits=None)
    rest = call.with_options(bias=torch.where(mutual, -torch.inf, bias))
    return rest, spans.reseeded().run(_blocks_of(mutual), q_offset=0)
