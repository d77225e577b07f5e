"""The fused op's options for a model's call, and for parts of it."""

from typing import Any

import torch
from torch import Tensor

from blocksparse._transformers.masks import Mask

Options = dict[str, Any]


def is_zero(offset: Any) -> bool:
    return isinstance(offset, int) and offset == 0


def offsets(mask: Mask, q: Tensor, k: Tensor, from_first_real: bool) -> Options:
    """Those that are needed: with any, the op takes no reordered passes."""
    q_offset, k_offset = mask.q_offset, mask.k_offset
    if q_offset is None:
        raise ValueError(
            "a dense attention mask does not say where the queries lie in the cache, which the "
            "pattern needs. Pass a mask [batch, length], or no cache."
        )
    if from_first_real and not is_zero(mask.padding):
        q_offset, k_offset = q_offset - mask.padding, k_offset - mask.padding
    if not is_zero(k_offset):
        return {"q_offset": q_offset, "k_offset": k_offset}
    return {} if is_zero(q_offset) and q.shape[1] == k.shape[1] else {"q_offset": q_offset}


def part_of(options: Options, sample: int, rows: slice) -> Options:
    """For some rows of one sample, both as queries and as keys."""

    def of_sample(x: Tensor) -> Tensor:
        return x if x.shape[0] == 1 else x[sample : sample + 1]

    part = dict(options)
    if "key_mask" in options:
        part["key_mask"] = of_sample(options["key_mask"])[:, rows]
    if "segment_ids" in options:
        part["segment_ids"] = tuple(of_sample(x)[:, rows] for x in options["segment_ids"])
    if "bias" in options:
        bias = of_sample(options["bias"])[..., rows]
        part["bias"] = bias if bias.shape[2] == 1 else bias[:, :, rows]
    if "seed" in options:  # or all parts would drop the same weights
        part["seed"] = torch.randint_like(options["seed"], 2**62)
    return part
