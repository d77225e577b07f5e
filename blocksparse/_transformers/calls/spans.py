"""The two-way parts of a causal model's dense mask, such as an image's span or a prefix."""

import torch
from torch import Tensor

from blocksparse._transformers.calls.call import Call, Results


def _mutual(call: Call) -> Tensor:
    """Where two different tokens see each other. Both are then among the call's queries."""
    q_len = call.q.shape[1]
    visible = call.visible().expand(-1, -1, q_len, -1)
    rows = torch.arange(q_len, device=visible.device)
    as_keys = rows + call.mask.query_offset() - call.mask.k_offset
    square = visible[..., as_keys]
    both = square & square.transpose(2, 3) & (rows[:, None] != rows)
    return visible.new_zeros(visible.shape).index_copy(3, as_keys, both)


def split(call: Call) -> tuple[Call, Results]:
    """The call without those parts, and their results under no pattern. Both have an lse."""
    call, mutual = call.with_options(return_lse=True), _mutual(call)
    spans = call.within(mutual).with_options(sink_logits=None)
    return call.within(~mutual), spans.reseeded().run(None)
